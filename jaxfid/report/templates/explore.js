// Users' text enters the page only as text nodes and attributes, never as markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const { prompts, models, legend, unit, stand_in: standIn } = data;
const [reference] = models;
const PAGE_SIZE = 50;
const PREVIEW_CHARACTERS = 200;
const MOST_CHOICES = 300; // A filter with more values than this is left to the search.
const MOST_NUMBERED = 24; // With more segments, the table of all models has colours alone.

const state = { other: models[1], sort: null, order: 1, page: 0, pattern: null, found: [] };
const everyPrompt = prompts.map((_, at) => at);
const byId = (id) => document.getElementById(id);
const shownModels = () => (state.other ? [reference, state.other] : [reference]);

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

function readoutText(value) {
  if (value === null) return "–";
  return legend.kind === "expected" ? value.toFixed(2) : signed(value, 2);
}

// Searching

const wholeTexts = data.texts.map((pieces) => pieces.join(""));
const lowerTexts = wholeTexts.map((text) => text.toLowerCase());
const ownTexts = prompts.map((one) =>
  [one.name, one.answer ?? "", ...one.options, ...one.sentences].join("\n").toLowerCase(),
);
const writtenTurns = (at) => prompts[at].turns.filter(([speaker]) => speaker);

function contains(at, word) {
  return ownTexts[at].includes(word) || writtenTurns(at).some(([, text]) => lowerTexts[text].includes(word));
}

// The last user message of each prompt, less the opening words that all of them share.
const openings = (() => {
  const texts = everyPrompt.map((at) => {
    const turns = writtenTurns(at);
    const turn = turns.findLast(([speaker]) => speaker.startsWith("user")) ?? turns.at(-1);
    return turn ? wholeTexts[turn[1]] : "";
  });
  let shared = texts[0];
  for (const text of texts) {
    let length = 0;
    while (length < shared.length && shared[length] === text[length]) length++;
    shared = shared.slice(0, length);
  }
  const start = shared.length < 30 || shared === texts[0] ? 0 : shared.search(/\S*$/);
  return texts.map((text) => (start ? "…" : "") + text.slice(start, start + PREVIEW_CHARACTERS));
})();

function marked(text) {
  if (!state.pattern) return [text];
  return text.split(state.pattern).map((part, at) => (at % 2 ? element("mark", {}, part) : part));
}

function preview(at) {
  if (!state.pattern) return openings[at];
  const texts = writtenTurns(at).map(([, text]) => wholeTexts[text]).reverse();
  for (const text of [...texts, ...prompts[at].sentences, ...prompts[at].options]) {
    const place = text.search(state.pattern);
    const start = Math.max(place - 15, 0);
    if (place >= 0) return marked((start ? "…" : "") + text.slice(start, start + PREVIEW_CHARACTERS));
  }
  return openings[at];
}

// Filters

const differ = (a, b) => a !== null && b !== null && a !== b;
const known = (values) => values.some((value) => value !== null);
const answers = prompts.map((one) => one.answer);
const hasAnswers = known(answers);
const hasLabels = models.some((model) => known(model.chosen));
const filters = [];

function addSelect(id, title, choices, change) {
  const options = choices.map((text) => element("option", {}, shortened(text)));
  const select = element("select", { id, change }, options);
  byId("controls").append(element("label", {}, element("span", {}, title), select));
  return select;
}

// `tests` are pairs of a name and a function of a prompt's place.
function addFilter(id, title, all, tests) {
  const select = addSelect(id, title, [all, ...tests.map(([name]) => name)], refilter);
  filters.push({ select, test: () => tests[select.selectedIndex - 1]?.[1] });
}

function addValueFilter(id, title, values, current = () => values) {
  const distinct = [...new Set(values)].sort((a, b) => (a === null) - (b === null) || compare(a, b));
  if (!known(distinct) || distinct.length > MOST_CHOICES) return;
  const nameOf = (value) => (value === null ? "(unknown)" : value || "(empty)");
  addFilter(id, title, "Any", distinct.map((value) => [nameOf(value), (at) => current()[at] === value]));
}

function addControls() {
  const cases = [];
  if (state.other) {
    const others = models.slice(1);
    const choose = (event) => compareWith(others[event.target.selectedIndex]);
    if (others.length > 1) addSelect("other", "Compare with", others.map((one) => one.name), choose);
    const tops = (at) => [reference.top[at], state.other.top[at]];
    const labels = (at) => [reference.chosen[at], state.other.chosen[at]];
    const same = (a, b) => a !== null && a === b;
    if (hasLabels) {
      cases.push(["Different labels", (at) => differ(...labels(at))]);
      cases.push(["The same label", (at) => same(...labels(at))]);
    }
    if (known(reference.top)) {
      cases.push([`Different top ${unit}s`, (at) => differ(...tops(at))]);
      cases.push([`The same top ${unit}`, (at) => same(...tops(at))]);
    }
    for (const least of [0.5, 1, 2]) {
      cases.push([`Disagreement over ${least}`, (at) => state.other.disagreement[at] > least]);
    }
  }
  if (hasAnswers && hasLabels) {
    cases.push([`${reference.name} is wrong`, (at) => differ(reference.chosen[at], answers[at])]);
  }
  if (cases.length) addFilter("case", "Show", "All prompts", cases);
  if (hasLabels) addValueFilter("answer", "True answer", answers);
  addValueFilter("label", ["Label of ", isolated(reference.name)], reference.chosen);
  if (state.other) {
    const labels = models.slice(1).flatMap((model) => model.chosen);
    const title = ["Label of ", models.length > 2 ? "the other model" : isolated(state.other.name)];
    addValueFilter("other-label", title, labels, () => state.other.chosen);
  }
  data.groups.forEach(([name, values], at) => addValueFilter(`group-${at}`, name, values));
}

// The list

const collator = new Intl.Collator(undefined, { numeric: true });

function compare(a, b) {
  if (Array.isArray(a)) return compare(a[0], b[0]) || compare(a[1], b[1]);
  return typeof a === "string" ? collator.compare(a, b) : a - b;
}

function labelTag(label, against) {
  if (label === null) return null;
  return element("bdi", { class: differ(label, against) ? "label differs" : "label" }, shortened(label));
}

function modelColumn(id, model) {
  const places = new Map(data.labels.map((label, at) => [label, at]));
  // By label, and then by value. The first label is last, as its log-odds are the highest.
  const key = (label, value) => {
    if (legend.kind === "expected" || !hasLabels) return value;
    return label === null ? null : [-(places.get(label) ?? 0), value ?? 0];
  };
  return {
    id,
    title: model.name,
    width: "minmax(0, 1.25fr)",
    key: (at) => key(model.chosen[at], model.value[at]),
    cell: (at) => {
      const label = labelTag(model.chosen[at], reference.chosen[at]);
      // Beside a model's own label, the log-odds of the target's would be misread.
      return legend.kind === "choice" ? (label ?? "–") : [label, " ", quiet(readoutText(model.value[at]))];
    },
  };
}

function disagreementCell(at) {
  const gap = state.other.disagreement[at];
  if (gap === null) return "–";
  const meter = element("span", { class: "meter" });
  meter.style.width = `${Math.min(gap, 3) * 1.1}em`;
  return [gap.toFixed(2), meter];
}

function columns() {
  const longest = prompts.reduce((most, one) => Math.max(most, one.name.length), 3);
  const all = [
    { id: "id", title: "Id", width: `${Math.min(longest, 16) + 1}ch`, key: (at) => prompts[at].name, cell: (at) => marked(prompts[at].name) },
    openings.some(Boolean) && { id: "preview", title: "Prompt", width: "minmax(0, 3.5fr)", key: (at) => openings[at], cell: preview },
    hasAnswers && { id: "answer", title: "True answer", width: "minmax(0, 1.1fr)", key: (at) => answers[at], cell: (at) => labelTag(answers[at], null) ?? "–" },
    modelColumn("reference", reference),
    state.other && modelColumn("other", state.other),
    state.other && { id: "disagreement", title: "Disagreement", width: "9.5em", first: -1, key: (at) => state.other.disagreement[at], cell: disagreementCell },
  ];
  return all.filter(Boolean);
}

function refilter() {
  const query = byId("search").value.trim().toLowerCase();
  const words = query.split(/\s+/).filter(Boolean);
  const literal = (word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  state.pattern = words.length ? new RegExp(`(${words.map(literal).join("|")})`, "i") : null;
  const tests = filters.map((filter) => filter.test()).filter(Boolean);
  const found = everyPrompt.filter((at) => tests.every((test) => test(at)) && words.every((word) => contains(at, word)));
  const column = columns().find((one) => one.id === state.sort);
  if (column) {
    const keys = everyPrompt.map(column.key);
    const unknown = (at) => keys[at] === null;
    found.sort((a, b) => unknown(a) - unknown(b) || (unknown(a) ? 0 : state.order * compare(keys[a], keys[b])));
  }
  // A number is found in many texts, so the prompt of that very id leads.
  const named = (at) => prompts[at].name.toLowerCase() === query;
  state.found = [...found.filter(named), ...found.filter((at) => !named(at))];
  byId("reset").hidden = !tests.length && !words.length;
  showPage(0);
}

function sortBy(column) {
  state.order = state.sort === column.id ? -state.order : (column.first ?? 1);
  state.sort = column.id;
  refilter();
  byId(`sort-${column.id}`).focus();
}

function compareWith(model) {
  state.other = model;
  byId("other").selectedIndex = models.indexOf(model) - 1;
  refilter();
}

function showPage(page) {
  const shown = columns();
  const pages = Math.ceil(state.found.length / PAGE_SIZE);
  state.page = page;
  byId("list").style.setProperty("--columns", shown.map((column) => column.width).join(" "));
  byId("heading").replaceChildren(...shown.map(sortButton));
  const own = state.found.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
  byId("prompts").replaceChildren(...own.map((at) => promptLine(at, shown)));
  if (!own.length) byId("prompts").append(element("p", { class: "quiet" }, "No prompt matches."));
  if (own.length === 1) unfold(own[0]);
  const some = state.found.length < prompts.length ? `${count(state.found.length)} of ` : "";
  byId("count").replaceChildren(`${some}${count(prompts.length)} prompt${prompts.length > 1 ? "s" : ""}`);
  byId("count").append(element("span", { id: "filters" }, filtersInWords()));
  byId("pager").hidden = pages < 2;
  byId("place").textContent = `Page ${count(page + 1)} of ${count(pages)}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page + 1 >= pages;
}

// For paper, which has no controls.
function filtersInWords() {
  const chosen = filters.map(({ select }) => select).filter((select) => select.selectedIndex > 0);
  const parts = chosen.map((select) => `${select.previousSibling.textContent}: ${select.value}`);
  if (state.pattern) parts.unshift(`“${byId("search").value.trim()}”`);
  return parts.map((part) => ` · ${part}`).join("");
}

function sortButton(column) {
  const attributes = { type: "button", id: `sort-${column.id}`, title: "Sort by this", click: () => sortBy(column) };
  return element("button", { ...attributes, "data-order": state.sort === column.id && state.order }, column.title);
}

function promptLine(at, shown) {
  const cells = shown.map(({ id, title, cell }) =>
    id === "id" || id === "preview"
      ? element("span", { class: id }, cell(at))
      : element("span", { class: `figure ${id}` }, element("span", { class: "caption" }, isolated(title), ": "), cell(at)),
  );
  const attributes = { class: "prompt", id: `row-${prompts[at].row}`, toggle: () => line.open && unfold(at) };
  const line = element("details", attributes, element("summary", { class: "line" }, cells));
  return line;
}

function unfold(at) {
  const line = byId(`row-${prompts[at].row}`);
  if (!line) return null;
  if (line.children.length === 1) line.append(detail(at));
  line.open = true;
  return line;
}

// Goes to a prompt wherever it stands, even if the filters hid it.
function reveal(at) {
  if (!state.found.includes(at)) clearFilters();
  showPage(Math.floor(state.found.indexOf(at) / PAGE_SIZE));
  unfold(at).scrollIntoView();
}

function clearFilters() {
  byId("search").value = "";
  for (const { select } of filters) select.selectedIndex = 0;
  refilter();
}

// One prompt

// `sentence` is the number of one sentence of the response, or null for the whole.
function detail(at, sentence = null) {
  const prompt = prompts[at];
  const valuesOf = (model) => (sentence === null ? model.attributions[at] : model.sources?.[at][sentence]) ?? [];
  // The strongest attribution on either side, in each model's own units.
  const relative = (model) => model.attributions[at].reduce((most, value) => Math.max(most, Math.abs(value) / model.typical || 0), 0);
  const strongest = Math.max(...shownModels().map(relative)) || 1;
  const view = {
    at,
    size: reference.attributions[at].length,
    valuesOf,
    scaleOf: (model) => Math.max(strongest * model.typical, data.least_scale),
    topOf: (model) => (sentence === null ? model.top?.[at] : null),
  };
  const tabulated = models.length > 2 || (view.size > 0 && view.size <= MOST_NUMBERED);
  const choose = (number) => {
    const next = detail(at, number);
    node.replaceWith(next);
    next.querySelector("[aria-pressed=true]").focus();
  };
  const node = element(
    "div",
    { class: tabulated && view.size <= MOST_NUMBERED ? "detail numbered" : "detail" },
    remarks(at),
    prompt.sentences.length > 0 && sentenceButtons(prompt.sentences, sentence, choose),
    element("div", { class: "sides" }, shownModels().map((model) => side(model, view))),
    prompt.options.length > 0 && element("ol", { class: "options" }, prompt.options.map((text) => element("li", { dir: "auto" }, marked(text)))),
    tabulated && matrix(view),
  );
  return node;
}

function remarks(at) {
  const said = data.groups.map(([name, values]) => `${name}: ${values[at]}`);
  if (prompts[at].explained) said.unshift(`Painted for “${prompts[at].explained}” against the rest`);
  if (prompts[at].cut_short) said.push("The generated text was cut short");
  return said.length > 0 && element("p", { class: "quiet" }, said.flatMap((text, place) => [place > 0 && " · ", isolated(text)]));
}

function sentenceButtons(sentences, current, choose) {
  const button = (text, number) =>
    element("button", { type: "button", dir: "auto", "aria-pressed": String(number === current), click: () => choose(number) }, text);
  return [
    element("p", { class: "quiet" }, "The response. Choose a sentence to see its own sources."),
    element("div", { class: "sentences" }, button("All of it", null), sentences.map((text, number) => button(marked(text), number))),
  ];
}

// The colours are those of painting.py.
function paint(node, model, view, number) {
  const value = view.valuesOf(model)[number] ?? null;
  node.title = value === null ? "not measured" : signed(value, 3);
  node.classList.toggle("unmeasured", value === null);
  node.classList.toggle("top", view.topOf(model) === number);
  const strength = 0.55 * Math.min(Math.abs(value) / view.scaleOf(model) || 0, 1);
  node.classList.toggle("negative", value < 0 && strength > 0.05);
  node.style.backgroundColor = `rgba(${value > 0 ? "0,114,178" : "213,94,0"},${strength.toFixed(2)})`;
  return node;
}

function side(model, view) {
  const { turns, explained } = prompts[view.at];
  let number = 0;
  const piece = (text, place) => {
    if (place % 2 === 0) return marked(text);
    return paint(element("span", { "data-number": number + 1 }, marked(text)), model, view, number++);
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
  if (view.valuesOf(model).some((value) => value !== null)) facts.push(`; full colour is ±${view.scaleOf(model).toFixed(2)}`);
  const label = labelTag(model.chosen[view.at], reference.chosen[view.at]);
  return element("div", {}, element("b", {}, isolated(model.name)), " ", label, " ", quiet(facts), messages);
}

function matrix(view) {
  const { at, size } = view;
  const numbers = [...Array(size).keys()];
  const dense = size > MOST_NUMBERED;
  const heading = element(
    "tr",
    {},
    element("th", { class: "text" }, "Model"),
    hasLabels && element("th", { class: "text" }, "Label"),
    element("th", {}, legend.unit[0].toUpperCase() + legend.unit.slice(1)),
    dense ? element("th", { class: "text", colspan: size }, "In the order of the text") : numbers.map((number) => element("th", {}, number + 1)),
  );
  const estimated = standIn && { name: "The stand-in’s estimate", typical: reference.typical, attributions: standIn };
  const lines = [...models, estimated].filter(Boolean).map((model) => {
    const shown = shownModels().includes(model);
    const click = () => {
      compareWith(model);
      reveal(at);
    };
    const button = { type: "button", title: "Compare with this model", click };
    const name = shown || model === estimated ? isolated(model.name) : element("button", button, model.name);
    const cell = (number) => {
      const value = view.valuesOf(model)[number] ?? null;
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

// Start

function followAddress() {
  const at = prompts.findIndex((one) => location.hash === `#row-${one.row}`);
  if (at >= 0) reveal(at);
  return at >= 0;
}

function turnPage(step) {
  showPage(state.page + step);
  byId("count").scrollIntoView();
}

addControls();
byId("controls").addEventListener("submit", (event) => event.preventDefault());
byId("search").addEventListener("input", refilter);
byId("reset").addEventListener("click", clearFilters);
byId("open").addEventListener("click", () => state.found.slice(state.page * PAGE_SIZE, (state.page + 1) * PAGE_SIZE).forEach(unfold));
byId("previous").addEventListener("click", () => turnPage(-1));
byId("next").addEventListener("click", () => turnPage(1));
addEventListener("hashchange", followAddress);
if (state.other) Object.assign(state, { sort: "disagreement", order: -1 });
refilter();
if (!followAddress()) unfold(state.found[0]);
