// Users' text enters the page only as text nodes and attributes, never as markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const { prompts, models, legend, unit, stand_in: standIn } = data;
const [reference, ...others] = models;
const PAGE_SIZE = 50;
const PREVIEW_CHARACTERS = 200;
const MOST_CHOICES = 300; // A filter with more values than this is left to the search.
const MOST_NUMBERED = 24; // With more segments, only the strongest few show their values.

// All that the reader has chosen. `read` makes it from the address, and `render` shows it.
let state;
const everyPrompt = prompts.map((_, at) => at);
const byId = (id) => document.getElementById(id);
const other = () => others.find((model) => model.name === state.other);
const shownModels = () => [reference, other()].filter(Boolean);
const current = () => [...state.open.keys()].at(-1);

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) node.append(child);
  return node;
}

const isolated = (text) => element("bdi", {}, text);
const quiet = (...children) => element("span", { class: "quiet" }, ...children);
const count = (number) => number.toLocaleString("en");
const signed = (value, digits) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(digits);
const shortened = (text) => (text.length > 60 ? text.slice(0, 59) + "…" : text);
const unsigned = legend.kind === "expected";
const readoutText = (value) => (value === null ? "–" : unsigned ? value.toFixed(2) : signed(value, 2));
const collator = new Intl.Collator(undefined, { numeric: true });

// What is missing comes last, in either order.
function compare(a, b, order = 1) {
  if (a === null || b === null) return (a === null) - (b === null);
  if (Array.isArray(a)) return compare(a[0], b[0], order) || compare(a[1], b[1], order);
  return order * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

// Searching

const wholeTexts = data.texts.map((pieces) => pieces.join(""));
const lowerTexts = wholeTexts.map((text) => text.toLowerCase());
const ownTexts = prompts.map(({ name, answer, options, sentences }) => [name, answer, ...options, ...sentences].join("\n").toLowerCase());
const writtenTurns = (at) => prompts[at].turns.filter(([speaker]) => speaker);
const contains = (at, word) => ownTexts[at].includes(word) || writtenTurns(at).some(([, text]) => lowerTexts[text].includes(word));
const words = () => state.search.toLowerCase().match(/\S+/g) ?? [];
const literal = (word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
const pattern = () => new RegExp(`(${words().map(literal).join("|") || "(?!)"})`, "i");
const marked = (text) => text.split(pattern()).map((part, at) => (at % 2 ? element("mark", {}, part) : part));

// The last user message of each prompt, less the opening words that all of them share.
const openings = (() => {
  const texts = everyPrompt.map((at) => {
    const turns = writtenTurns(at);
    const turn = turns.findLast(([speaker]) => speaker.startsWith("user")) ?? turns.at(-1);
    return turn ? wholeTexts[turn[1]] : "";
  });
  let length = 0;
  while (length < texts[0].length && texts.every((text) => text[length] === texts[0][length])) length++;
  const start = length < 30 || length === texts[0].length ? 0 : texts[0].slice(0, length).search(/\S*$/);
  return texts.map((text) => (start ? "…" : "") + text.slice(start, start + PREVIEW_CHARACTERS));
})();

function preview(at) {
  const texts = writtenTurns(at).map(([, text]) => wholeTexts[text]).reverse();
  for (const text of [...texts, ...prompts[at].sentences, ...prompts[at].options]) {
    const place = text.search(pattern());
    const start = Math.max(place - 15, 0);
    if (place >= 0) return marked((start ? "…" : "") + text.slice(start, start + PREVIEW_CHARACTERS));
  }
  return openings[at];
}

// Filters. Each choice has a test of a prompt's place, which gives null where it cannot tell.

const differ = (a, b) => (a === null || b === null ? null : a !== b);
const agree = (a, b) => (a === null || b === null ? null : a === b);
const known = (values) => values.some((value) => value !== null);
const answers = prompts.map((prompt) => prompt.answer);
const hasAnswers = known(answers);
const hasLabels = models.some((model) => known(model.chosen));

function caseFilter() {
  const both = (test, field) => (at) => test(reference[field][at], other()[field][at]);
  const above = (least) => (at) => (other().disagreement[at] === null ? null : other().disagreement[at] > least);
  const tests = new Map();
  if (others.length && hasLabels) tests.set("Different labels", both(differ, "chosen")).set("The same label", both(agree, "chosen"));
  if (others.length && known(reference.top)) tests.set(`Different top ${unit}s`, both(differ, "top")).set(`The same top ${unit}`, both(agree, "top"));
  if (others.length) for (const least of [0.5, 1, 2]) tests.set(`Disagreement over ${least}`, above(least));
  if (hasAnswers && hasLabels) tests.set(`${reference.name} is wrong`, (at) => differ(reference.chosen[at], answers[at]));
  return tests.size > 0 && { id: "case", title: "Show", all: "All prompts", tests };
}

function valueFilter(id, title, values, valueAt = (at) => values[at]) {
  const distinct = [...new Set(values)].sort(compare);
  const name = (value) => (value === null ? "(unknown)" : value || "(empty)");
  const tests = new Map(distinct.map(name).map((choice) => [choice, (at) => name(valueAt(at)) === choice]));
  return known(distinct) && distinct.length <= MOST_CHOICES && { id, title, all: "Any", tests };
}

const otherTitle = `Label of ${others.length === 1 ? others[0].name : "the other model"}`;
const filters = [
  caseFilter(),
  hasLabels && valueFilter("answer", "True answer", answers),
  valueFilter("label", `Label of ${reference.name}`, reference.chosen),
  valueFilter("other-label", otherTitle, others.flatMap((model) => model.chosen), (at) => other().chosen[at]),
  ...data.groups.map(([name, values]) => valueFilter(`by-${name}`, name, values)),
].filter(Boolean);
const activeFilters = () => filters.filter(({ id }) => state[id]);

// The prompts that match, in order, and how many more might if they had the values.
function matches() {
  const tests = activeFilters().map(({ id, tests }) => tests.get(state[id]));
  const sought = words();
  const possible = everyPrompt.filter((at) => tests.every((test) => test(at) !== false) && sought.every((word) => contains(at, word)));
  const found = possible.filter((at) => tests.every((test) => test(at)));
  const keys = everyPrompt.map(columns().find(({ id }) => id === state.sort)?.key ?? ((at) => at));
  // A number is found in many texts, so the prompt of that very id leads.
  const query = sought.join(" ");
  const named = prompts.map(({ name }) => name.toLowerCase() === query);
  found.sort((a, b) => named[b] - named[a] || compare(keys[a], keys[b], Number(state.order)));
  return { found, untold: possible.length - found.length };
}

// The list

function labelTag(label, against) {
  if (label === null) return null;
  return element("bdi", { class: differ(label, against) ? "label differs" : "label" }, shortened(label));
}

function modelColumn(id, model) {
  const places = new Map(data.labels.map((label, at) => [label, at]));
  // Beside a model's own label, the log-odds of the target's would be misread.
  const labelAlone = legend.kind === "choice";
  const key = (at) => {
    if ((labelAlone ? model.chosen : model.value)[at] === null) return null;
    // By label, and then by value. The first label is last, as its log-odds are the highest.
    return [unsigned ? 0 : -(places.get(model.chosen[at]) ?? 0), model.value[at]];
  };
  const cell = (at) => {
    const label = labelTag(model.chosen[at], reference.chosen[at]);
    return labelAlone ? (label ?? "–") : [label, " ", quiet(readoutText(model.value[at]))];
  };
  return { id, title: model.name, width: "minmax(0, 1.25fr)", key, cell };
}

function disagreementColumn({ disagreement: gaps, attributions }) {
  const meter = (gap) => element("span", { class: "meter", style: `width: ${Math.min(gap, 3) * 1.1}em` });
  const cell = (at) => (gaps[at] === null ? "–" : [gaps[at].toFixed(2), meter(gaps[at])]);
  const shared = attributions.some((values, at) => known(values.filter((_, number) => reference.attributions[at][number] !== null)));
  return { id: "disagreement", title: shared ? "Disagreement" : `Gap in ${legend.unit}`, width: "9.5em", first: -1, key: (at) => gaps[at], cell };
}

function columns() {
  const longest = prompts.reduce((most, { name }) => Math.max(most, name.length), 3);
  return [
    { id: "id", title: "Id", width: `${Math.min(longest, 16) + 1}ch`, key: (at) => prompts[at].name, cell: (at) => marked(prompts[at].name) },
    openings.some(Boolean) && { id: "preview", title: "Prompt", width: "minmax(0, 3.5fr)", key: (at) => openings[at], cell: preview },
    hasAnswers && { id: "answer", title: "True answer", width: "minmax(0, 1.1fr)", key: (at) => answers[at], cell: (at) => labelTag(answers[at], null) ?? "–" },
    modelColumn("reference", reference),
    ...(other() ? [modelColumn("other", other()), disagreementColumn(other())] : []),
  ].filter(Boolean);
}

function sortButton({ id, title, first = 1 }) {
  const order = state.sort === id && Number(state.order);
  const click = () => go({ sort: id, order: String(order ? -order : first), page: 1 });
  return element("button", { id: `sort-${id}`, title: "Sort by this", "data-order": order, click }, title);
}

const lineId = (at) => `line-${prompts[at]?.row}`;
const closed = (places) => new Map([...state.open].filter(([at]) => !places.includes(at)));
const opened = (places, sentence = null) => new Map([...closed(places), ...places.map((at) => [at, sentence])]);

function promptLine(at, shown) {
  const cells = shown.map(({ id, title, cell }) =>
    id === "id" || id === "preview"
      ? element("span", { class: id }, cell(at))
      : element("span", { class: `figure ${id}` }, element("span", { class: "caption" }, isolated(title), ": "), cell(at)),
  );
  const open = state.open.has(at);
  const click = (event) => {
    event.preventDefault();
    go({ open: open ? closed([at]) : opened([at]) });
  };
  const summary = element("summary", { class: "line", id: lineId(at), click }, cells);
  return element("details", { class: "prompt", id: `row-${prompts[at].row}`, open }, summary, open && detail(at));
}

function status(found, untold) {
  const some = found.length < prompts.length ? `${count(found.length)} of ` : "";
  const bare = models.some((model) => model.scale !== null) ? shownModels().filter((model) => model.scale === null) : [];
  // For paper, which has no controls.
  const chosen = [words().length && `“${state.search.trim()}”`, ...activeFilters().map(({ id, title }) => `${title}: ${state[id]}`)];
  return [
    `${some}${count(prompts.length)} prompt${prompts.length > 1 ? "s" : ""}`,
    element("span", { id: "filters" }, chosen.filter(Boolean).map((part) => ` · ${part}`)),
    quiet(untold > 0 && ` · ${count(untold)} cannot be compared, for a missing value or a tie`),
    quiet(bare.flatMap((model) => [" · ", isolated(model.name), " has no attributions"])),
  ];
}

// One prompt

function detail(at) {
  const prompt = prompts[at];
  const sentence = state.open.get(at); // One of the response's, or null for the whole.
  const size = reference.attributions[at].length;
  const view = {
    at,
    size,
    dense: size > MOST_NUMBERED,
    values: (model) => (sentence === null ? model.attributions[at] : model.sources?.[at][sentence]) ?? [],
    top: (model) => (sentence === null ? model.top?.[at] : null),
  };
  return element(
    "div",
    { class: "detail" },
    remarks(at),
    prompt.sentences.length > 0 && sentenceButtons(at),
    element("div", { class: "sides" }, shownModels().map((model) => side(model, view))),
    prompt.options.length > 0 && element("ol", { class: "options" }, prompt.options.map((text) => element("li", { dir: "auto" }, marked(text)))),
    (models.length > 2 || (size > 0 && !view.dense)) && matrix(view),
  );
}

function remarks(at) {
  const said = data.groups.map(([name, values]) => `${name}: ${values[at]}`);
  if (prompts[at].explained) said.unshift(`Painted for “${prompts[at].explained}” against the rest`);
  if (prompts[at].cut_short) said.push("The generated text was cut short");
  return said.length > 0 && element("p", { class: "quiet" }, said.flatMap((text, place) => [place > 0 && " · ", isolated(text)]));
}

function sentenceButtons(at) {
  const button = (text, number) => {
    const attributes = { id: `sentence-${at}-${number}`, dir: "auto", "aria-pressed": String(number === state.open.get(at)) };
    return element("button", { ...attributes, click: () => go({ open: opened([at], number) }) }, text);
  };
  return [
    element("p", { class: "quiet" }, "The response. Choose a sentence to see its own sources."),
    element("div", { class: "sentences" }, button("All of it", null), prompts[at].sentences.map((text, number) => button(marked(text), number))),
  ];
}

// The colours are those of painting.py.
function paint(node, model, view, number) {
  const value = view.values(model)[number] ?? null;
  node.title = value === null ? "not measured" : signed(value, 3);
  node.classList.toggle("unmeasured", value === null);
  node.classList.toggle("top", view.top(model) === number);
  const strength = 0.55 * Math.min(Math.abs(value) / model.scale || 0, 1);
  node.classList.toggle("negative", value < 0 && strength > 0.05);
  node.style.backgroundColor = `rgba(${value > 0 ? "0,114,178" : "213,94,0"},${strength.toFixed(2)})`;
  return node;
}

function side(model, view) {
  const { turns, explained } = prompts[view.at];
  const values = view.values(model);
  const strongest = [...values.keys()].filter((at) => values[at]).sort((a, b) => Math.abs(values[b]) - Math.abs(values[a])).slice(0, 5);
  let number = 0;
  const piece = (text, place) => {
    if (place % 2 === 0) return marked(text);
    const note = view.dense ? strongest.includes(number) && signed(values[number], 2) : number + 1;
    return paint(element("span", { "data-note": note }, marked(text)), model, view, number++);
  };
  const messages = turns.flatMap(([speaker, text]) => {
    const message = element("div", { class: "message" }, data.texts[text].flatMap(piece));
    if (speaker === "system" && data.texts[text].length === 1) {
      return element("details", { class: "unedited" }, element("summary", {}, "system, not edited"), message);
    }
    const title = speaker ? turns.length > 1 && speaker : `released ${unit}s, whose text is not known`;
    return [title && element("div", { class: "quiet" }, title), message];
  });
  const facts = [legend.unit, explained && " for “", explained && isolated(shortened(explained)), explained && "”"];
  facts.push(` ${readoutText(model.value[view.at])}`);
  if (view.size) facts.push(known(values) ? `; darkest at ±${model.scale?.toPrecision(3)}` : "; no attributions");
  const label = labelTag(model.chosen[view.at], reference.chosen[view.at]);
  return element("div", {}, element("b", {}, isolated(model.name)), " ", label, " ", quiet(facts), messages);
}

function matrix(view) {
  const { at, size, dense } = view;
  const numbers = [...Array(size).keys()];
  const heading = element(
    "tr",
    {},
    element("th", { class: "text" }, "Model"),
    hasLabels && element("th", { class: "text" }, "Label"),
    element("th", {}, legend.unit[0].toUpperCase() + legend.unit.slice(1)),
    dense ? element("th", { class: "text", colspan: size }, "In the order of the text") : numbers.map((number) => element("th", {}, number + 1)),
  );
  const estimated = standIn && { name: "The stand-in’s estimate", scale: reference.scale, attributions: standIn };
  const lines = [...models, estimated].filter(Boolean).map((model, place) => {
    const shown = shownModels().includes(model);
    const click = () => refilter({ other: model.name, open: opened([at], state.open.get(at)) });
    const button = { id: `model-${at}-${place}`, title: "Compare with this model", "aria-pressed": String(shown), click };
    const name = others.length > 1 && others.includes(model) ? element("button", button, model.name) : isolated(model.name);
    const cell = (number) => {
      const value = view.values(model)[number] ?? null;
      return paint(element("td", {}, !dense && (value === null ? "–" : signed(value, 2))), model, view, number);
    };
    return element(
      "tr",
      { class: shown && "shown" },
      element("td", { class: "text name" }, name),
      hasLabels && element("td", { class: "text" }, model.chosen && (labelTag(model.chosen[at], reference.chosen[at]) ?? "–")),
      element("td", {}, model.value && readoutText(model.value[at])),
      numbers.map(cell),
    );
  });
  const caption = element("caption", {}, size > 0 && `The attribution of each ${unit}`);
  return element("div", { class: "scroll" }, element("table", { class: dense ? "matrix dense" : "matrix" }, caption, heading, lines));
}

// The address, such as #search=cat&other=gpt-4o&open=17+3.1, where 3.1 is a sentence of row 3

// What each setting may be. The first is its default, and stands for anything unknown.
const CHOICES = {
  other: others.map((model) => model.name),
  sort: [others.length ? "disagreement" : "", "id", "preview", "answer", "reference", "other"],
  order: others.length ? ["-1", "1"] : ["1", "-1"],
  ...Object.fromEntries(filters.map(({ id, tests }) => [id, ["", ...tests.keys()]])),
};
const placeOfRow = new Map(prompts.map(({ row }, at) => [String(row), at]));
const pageWith = (at, found) => Math.floor(Math.max(found.indexOf(at), 0) / PAGE_SIZE) + 1;
const onPage = (found) => found.slice((state.page - 1) * PAGE_SIZE, state.page * PAGE_SIZE);

function read() {
  const given = new URLSearchParams(location.hash.slice(1).replace(/^row-/, "open="));
  state = { search: (given.get("search") ?? "").slice(0, byId("search").maxLength), open: new Map() };
  for (const [id, choices] of Object.entries(CHOICES)) state[id] = choices.includes(given.get(id)) ? given.get(id) : choices[0];
  const { found } = matches();
  for (const entry of given.get("open")?.split(" ").slice(-PAGE_SIZE) ?? []) {
    const [row, sentence] = entry.split(".");
    const at = placeOfRow.get(row);
    if (at !== undefined) state.open.set(at, [...prompts[at].sentences.keys()].find((number) => String(number) === sentence) ?? null);
  }
  const page = Math.min(parseInt(given.get("page"), 10), pageWith(found.at(-1), found));
  state.page = page >= 1 ? page : pageWith(current(), found);
  if (!given.has("open")) state.open = opened(onPage(found).slice(0, 1));
}

function address() {
  const chosen = Object.entries(CHOICES).filter(([id, [usual]]) => state[id] !== usual || (id === "other" && usual));
  const open = [...state.open].map(([at, sentence]) => prompts[at].row + (sentence === null ? "" : `.${sentence}`));
  const parts = [...chosen.map(([id]) => [id, state[id]]), ["page", state.page], ["open", open.join(" ")]];
  return `#${new URLSearchParams(state.search ? [["search", state.search], ...parts] : parts)}`;
}

// Every action ends here. A run of typing is one step of the history.
function go(changes, step = "choice") {
  Object.assign(state, changes);
  const continues = step === "typing" && history.state === step;
  if (address() !== location.hash) history[continues ? "replaceState" : "pushState"](step, "", address());
  render();
}

// The page follows the open prompt. A lone match opens.
function refilter(changes, step) {
  Object.assign(state, changes);
  const { found } = matches();
  if (found.length === 1) state.open = opened(found, state.open.get(found[0]));
  go({ page: pageWith(current(), found) }, step);
}

function render() {
  const focused = document.activeElement;
  const { top } = focused.getBoundingClientRect();
  read();
  const { found, untold } = matches();
  const [shown, listed, pages] = [columns(), onPage(found), pageWith(found.at(-1), found)];
  const kept = [...state.open.keys()].filter((at) => !found.includes(at));
  for (const control of byId("controls").elements) if (control.value !== state[control.id]) control.value = state[control.id];
  byId("count").replaceChildren(...status(found, untold));
  byId("reset").hidden = !activeFilters().length && !state.search;
  byId("current").hidden = !state.open.size || current() === listed[0];
  byId("current").replaceChildren("Go to prompt ", isolated(shortened(prompts[current()]?.name ?? "")));
  const allOpen = listed.every((at) => state.open.has(at));
  byId("open").hidden = !listed.length;
  byId("open").textContent = allOpen ? "Close all" : "Open all on this page";
  byId("open").onclick = () => go({ open: allOpen ? new Map() : opened(listed.toReversed()) });
  byId("list").style.setProperty("--columns", shown.map((column) => column.width).join(" "));
  byId("heading").replaceChildren(...shown.map(sortButton));
  byId("prompts").replaceChildren(...listed.map((at) => promptLine(at, shown)));
  if (!found.length) byId("prompts").append(element("p", { class: "quiet" }, untold ? "No prompt is known to match." : "No prompt matches."));
  byId("kept").replaceChildren(...kept.map((at) => promptLine(at, shown)));
  byId("outside").hidden = !kept.length;
  byId("pager").hidden = pages < 2;
  byId("place").textContent = `Page ${count(state.page)} of ${count(pages)}`;
  byId("previous").disabled = state.page === 1;
  byId("next").disabled = state.page === pages;
  if (focused === document.body) return;
  // What had the focus keeps it, and stays where it was on the screen.
  const successor = focused.isConnected ? focused : byId(focused.id);
  if (!successor?.offsetParent || successor.disabled) return byId("count").focus();
  successor.focus({ preventScroll: true });
  scrollBy(0, successor.getBoundingClientRect().top - top);
}

function reach(at) {
  byId(lineId(at))?.parentNode.scrollIntoView({ block: "nearest" });
  byId(lineId(at))?.focus();
}

function turnPage(step) {
  go({ page: state.page + step });
  reach(onPage(matches().found)[0]);
}

function goToCurrent(changes) {
  refilter(changes);
  reach(current());
}

// On a step that `go` made, the browser scrolls back by itself.
function followAddress() {
  render();
  if (!history.state && location.hash && matches().found.includes(current())) reach(current());
}

function addSelect(id, title, all) {
  const options = CHOICES[id].map((value) => element("option", { value }, shortened(value) || all));
  const change = (event) => refilter({ [id]: event.target.value });
  byId("controls").append(element("label", {}, isolated(title), element("select", { id, change }, options)));
}

if (others.length > 1) addSelect("other", "Compare with");
for (const { id, title, all } of filters) addSelect(id, title, all);
byId("controls").onsubmit = (event) => event.preventDefault();
byId("search").oninput = ({ target }) => refilter({ search: target.value }, target.value ? "typing" : "choice");
byId("reset").onclick = () => goToCurrent({ search: "", ...Object.fromEntries(filters.map(({ id }) => [id, ""])) });
byId("current").onclick = () => goToCurrent({});
byId("previous").onclick = () => turnPage(-1);
byId("next").onclick = () => turnPage(1);
addEventListener("popstate", followAddress);
followAddress();
