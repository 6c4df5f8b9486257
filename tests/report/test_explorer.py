"""explore.html, driven in Chromium."""

import re
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from support.made_up import logits, model, rows
from support.readers import Reader, results_of
from support.studies import invented

import jaxfid
from jaxfid.report.explorer import explorer_html
from jaxfid.report.folder import OutputFolder
from jaxfid.report.results import Results

MARKUP = "</script><!--<script>alert(1)</script><img src=x onerror=alert(2)>{{ 7*7 }}"
LABELS = ["billing", "billing error", "<b>bug</b>", "__proto__", "other"]
TARGET, NEAR, FAR = "target <i>", "near", "far"
COUNT = 60


def tickets():
    data = pd.DataFrame(rows(COUNT))
    # The emoji is one character to Python and two to JavaScript.
    data["text"] = "I am 🙂 today. " + data["text"]
    data.loc[7, "text"] += f" Then (a+b {MARKUP}."
    return data.assign(key=[f"T-{row}" for row in data.index], answer=LABELS * (COUNT // 5))


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    out = tmp_path_factory.mktemp("explore")

    def odd(values, text):
        return -5 * values if "Item 17 " in text else values

    result = jaxfid.audit(
        [model(FAR, 0.1, LABELS), model(NEAR, 0.95, LABELS, odd)],
        tickets(),
        target=model(TARGET, labels=LABELS),
        labels=LABELS,
        answer="answer",
        by=["kind"],
        store=out / "store",
        out=out,
        settings={"task.id": "key", "analyses": [], "bootstrap.resamples": 20},
    )
    return out, result.prompts.pivot(index="id", columns="model", values="chosen")


def visit(browser, path, fragment="", **options):
    """Yields the page, which must then have asked for nothing and reported nothing."""
    page, events = browser.new_page(**options), []
    page.on("request", lambda one: one.url.startswith("data:") or events.append(one.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.goto(path.as_uri() + fragment)
    yield page
    page.close()
    assert set(events) == {path.as_uri()}


@pytest.fixture
def page(browser, audit):
    yield from visit(browser, audit[0] / "explore.html")


def ids(page):
    return page.locator("#prompts .id").all_inner_texts()


def opened(page):
    return page.locator(".prompt[open] .id").all_inner_texts()


def view(page):
    controls = "[...document.forms[0].elements].map((control) => control.value)"
    return page.evaluate(controls), page.inner_html("#list"), page.inner_text(".status")


def focused(page):
    """The text of what has the focus, which must be on the screen."""
    assert page.evaluate("document.activeElement.tagName") != "BODY"
    box = page.locator(":focus").bounding_box()
    assert -1 < box["y"] < page.viewport_size["height"]
    return page.inner_text(":focus")


def test_it_opens_on_the_worst_prompt_of_the_leading_candidate_and_sorts(page):
    assert page.input_value("#other") == NEAR
    assert ids(page)[0] == page.inner_text(".prompt[open] .id") == "T-17"
    gaps = [float(gap) for gap in page.locator(".prompt .disagreement").all_inner_texts()]
    assert gaps == sorted(gaps, reverse=True) and len(gaps) == 50
    page.click("#sort-id")
    assert ids(page) == [f"T-{row}" for row in range(50)]
    page.click("#next")
    assert ids(page) == [f"T-{row}" for row in range(50, COUNT)]
    page.click("#sort-id")
    assert ids(page)[0] == "T-59"


def test_it_searches_ids_and_text(page):
    page.fill("#search", "t-1")
    assert ids(page)[0] == "T-1" and len(ids(page)) == 11
    page.fill("#search", "(A+B alert")
    assert ids(page) == ["T-7"]
    page.fill("#search", "absent")
    assert page.inner_text("#count") == f"0 of {COUNT} prompts"
    page.click("#reset")
    assert page.inner_text("#count") == f"{COUNT} prompts"


def test_its_filters_agree_with_the_tables(page, audit):
    data = tickets().set_index("key").join(audit[1])
    page.select_option("#case", "Different labels")
    for name in (NEAR, FAR):
        page.select_option("#other", name)
        assert set(ids(page)) == set(data.index[data[name] != data[TARGET]])
    page.select_option("#case", "The same top sentence")
    same = pd.read_csv(audit[0] / "verdict.csv").query("candidate == @FAR")["top1"].dropna()
    assert len(ids(page)) == pytest.approx(same.item() * COUNT)
    page.select_option("#case", f"{TARGET} is wrong")
    page.select_option("#label", "__proto__")
    page.select_option("#by-kind", "odd")
    kept = (data[TARGET] == "__proto__") & (data["answer"] != "__proto__") & (data["kind"] == "odd")
    assert set(ids(page)) == set(data.index[kept]) != set()


def test_a_link_a_reload_back_and_forward_restore_the_view(page, browser, audit):
    steps = [
        lambda: page.click("#sort-id"),
        lambda: page.click("#next"),
        lambda: page.click("#line-55"),
        lambda: page.select_option("#other", FAR),
        lambda: page.select_option("#case", "Different labels"),
        lambda: page.select_option("#label", "<b>bug</b>"),
        lambda: page.locator("#search").press_sequentially("🙂 #&+%"),
        lambda: page.click("#reset"),
    ]
    views = [view(page)]
    for step in steps:
        step()
        assert view(page) != views[-1]
        views.append(view(page))
        for linked in visit(browser, audit[0] / "explore.html", page.url[page.url.index("#") :]):
            assert view(linked) == views[-1]
    page.reload()
    assert view(page) == views[-1]
    for earlier in views[-2::-1]:
        page.go_back()
        assert view(page) == earlier
    page.goto("about:blank")
    page.go_back()
    assert view(page) == views[0]


def test_forward_retraces_the_steps(page):
    page.select_option("#other", FAR)
    page.fill("#search", "t-3")
    last = view(page)
    page.go_back()
    page.go_back()
    assert page.input_value("#other") == NEAR
    page.go_forward()
    page.go_forward()
    assert view(page) == last


def test_filtering_never_loses_the_open_prompt(page):
    page.click("#line-17")
    page.click("#sort-id")
    page.fill("#search", "t-55")
    page.fill("#search", "")
    assert opened(page) == ["T-55"] and page.inner_text("#place") == "Page 2 of 2"
    page.select_option("#by-kind", "even")
    assert "T-55" not in ids(page) and opened(page) == ["T-55"]
    page.click("#row-55 .matrix button[aria-pressed=false]")
    assert page.locator("#row-55 .sides b").all_inner_texts() == [TARGET, FAR]
    assert page.input_value("#by-kind") == "even" and page.input_value("#other") == FAR
    page.click("#reset")
    assert opened(page) == ["T-55"] and focused(page).startswith("T-55")


def test_the_keyboard_keeps_its_place(page):
    def press(selector):
        page.locator(selector).first.focus()
        page.keyboard.press("Enter")
        return focused(page)

    assert press("#sort-id") == "Id"
    assert press("#next").startswith("T-50")
    page.keyboard.press("Space")
    assert opened(page) == ["T-50"] and focused(page).startswith("T-50")
    assert press("#row-50 .matrix button[aria-pressed=false]") == FAR
    assert press("#previous").startswith("T-0")
    assert press("#current").startswith("T-50")
    assert press("#open") == "Close all" and len(opened(page)) == 10
    assert press("#open") == "Open all on this page" and not opened(page)
    page.fill("#search", "t-2")
    assert press("#reset") == f"{COUNT} prompts"
    press("#line-4")
    page.select_option("#by-kind", "odd")
    assert press("#kept summary") == f"{COUNT // 2} of {COUNT} prompts"


@pytest.mark.parametrize(
    "fragment",
    [
        "#other=gone&case=constructor&label=toString&sort=__proto__&order=NaN&page=-3&__proto__=1",
        "#page=x&by-kind=%3Cimg%20src%3Dx%20onerror%3Dalert(1)%3E&other=%E0%A4%A",
        "#open=999+__proto__+17.length+17.0+-1",
        "#row-17",
    ],
)
def test_what_an_address_gets_wrong_is_left_out(page, fragment):
    usual = view(page)
    page.click("#sort-id")
    page.evaluate("(fragment) => { location.hash = fragment; }", fragment)
    page.wait_for_selector("#sort-disagreement[data-order]")
    assert view(page) == usual


def test_an_address_holds_only_data(browser, audit):
    fragment = "#" + urlencode({"search": MARKUP, "page": 99})
    for page in visit(browser, audit[0] / "explore.html", fragment, bypass_csp=True):
        assert page.input_value("#search") == MARKUP and ids(page) == ["T-7"]
        assert page.locator("img").count() == 0


@pytest.fixture(scope="module")
def gaps(tmp_path_factory):
    """One model lacks a label in every third prompt, and another in every edited one."""
    out = tmp_path_factory.mktemp("gaps")

    def some(values, text):
        return values * [1, np.nan] if int(text.split()[1]) % 3 == 0 else values

    def unedited(values, text):
        return values if text.count(".") == 3 else values * [1, np.nan]

    models = [model("whole"), model("some", 0.5, change=some), model("bare", change=unedited)]
    options = {"labels": ["yes", "no"], "store": out / "store", "out": out, "analyses": []}
    jaxfid.compare(models, rows(12), settings={"bootstrap.resamples": 20}, **options)
    return out / "explore.html"


def test_a_missing_value_sorts_last_in_either_order(browser, gaps):
    for page in visit(browser, gaps, "#other=some"):
        for column in ("other", "other", "disagreement", "disagreement"):
            page.click(f"#sort-{column}")
            assert ids(page)[-4:] == ["0", "3", "6", "9"]


def test_what_is_missing_never_reads_as_agreement(browser, gaps):
    for page in visit(browser, gaps, "#other=bare"):
        assert page.inner_text("#sort-disagreement") == "Gap in log-odds"
        assert "no attributions" in page.locator(".sides > div").last.inner_text()
        for case in ("Different top sentences", "The same top sentence"):
            page.select_option("#case", case)
            assert "12 cannot be compared" in page.inner_text("#count")
            assert "bare has no attributions" in page.inner_text("#count")
            assert "No prompt matches" not in page.inner_text("#list")
        page.select_option("#other", "some")
        for case in ("The same top sentence", "Disagreement over 2"):
            page.select_option("#case", case)
            assert "4 cannot be compared" in page.inner_text("#count")


def test_a_model_has_one_scale_of_colour_in_all_prompts(page):
    assert "Darker is stronger" in page.inner_text(".lead")
    page.click("#open")
    for side in ("first", "last"):
        spans = page.locator(f".sides > :{side}-child span[title]")
        painted = spans.evaluate_all("(all) => all.map((s) => [s.title, s.style.backgroundColor])")
        sizes = np.array([float(title[1:]) for title, _ in painted])
        shades = np.array([float(colour[:-1].split(",")[3]) for _, colour in painted])
        (key,) = set(re.findall(r"±([\d.]+)", "".join(spans.locator("../..").all_inner_texts())))
        assert shades == pytest.approx(0.55 * np.minimum(sizes / float(key), 1), abs=0.011)


def test_a_long_prompt_shows_its_strongest_numbers(browser, tmp_path):
    (row,) = data = rows(1, sentences=30)
    jaxfid.compare([model("a")], data, labels=["yes", "no"], store=tmp_path / "s", out=tmp_path)
    effects = [-np.diff(logits(sentence)).item() for sentence in row["text"].split(".")[:-1]]
    for page in visit(browser, tmp_path / "explore.html"):
        notes = [span.get_attribute("data-note") for span in page.locator("[data-note]").all()]
    shown = sorted(float(note.replace("−", "-")) for note in notes)
    assert shown == pytest.approx(sorted(sorted(effects, key=abs)[-5:]), abs=0.006)


def test_both_pages_paint_the_label_that_the_target_chose(page, audit):
    text = tickets()["text"][17]
    sentences = [f"{one.strip()}." for one in text.split(".")[:-1]]
    chosen = logits(text, labels=5).argmax()

    def odds(text):
        values = logits(text, labels=5)
        return values[chosen] - logsumexp(np.delete(values, chosen))

    expected = [odds(text) - odds(text.replace(sentence, "")) for sentence in sentences]
    report = page.context.browser.new_page()
    report.goto((audit[0] / "report.html").as_uri())
    for shown in (page.locator(".detail").first, report.locator("#worst-prompts ~ .example").first):
        spans = shown.locator(".sides > div").first.locator("span[title]").all()
        assert [span.inner_text().strip() for span in spans] == sentences
        found = [float(span.get_attribute("title").replace("−", "-")) for span in spans]
        assert found == pytest.approx(expected, abs=1e-3)
        assert LABELS[chosen] in shown.locator("p").first.inner_text()
    report.locator(".example .onward").nth(1).click()
    assert report.locator(f".prompt[open]{report.url[report.url.index('#') :]}").count() == 1
    report.close()


def test_it_shows_the_estimates_of_a_stand_in_whose_models_qualify(browser, tmp_path):
    options = {"labels": LABELS, "store": tmp_path / "store", "out": tmp_path, "analyses": []}
    options |= {"target": model(TARGET, labels=LABELS), "settings": {"bootstrap.resamples": 20}}
    table = jaxfid.audit([model(NEAR, 0.95, LABELS)], rows(200), **options).stand_in.table
    for page in visit(browser, tmp_path / "explore.html", "#row-17"):
        cells = page.locator("#row-17 .matrix tr").last.locator("td[title]").all_inner_texts()
    found = [float(cell.replace("−", "-")) for cell in cells]
    assert found == pytest.approx(table.query("row == 17")["predicted"].tolist(), abs=0.006)


@pytest.fixture
def unguarded(browser, audit):
    """With the page's own policy lifted, so that its handling of text is what is tested."""
    size = {"width": 390, "height": 800}
    yield from visit(browser, audit[0] / "explore.html", "#row-7", bypass_csp=True, viewport=size)


def test_text_stays_inert_and_fits_a_phone_and_paper(unguarded):
    page = unguarded
    assert MARKUP in page.inner_text("#row-7 .message")
    page.click("#row-7 .matrix button[aria-pressed=false]")
    assert page.locator("#row-7 .sides b").all_inner_texts() == [TARGET, FAR]
    sizes = "(cells) => cells.map((cell) => parseFloat(getComputedStyle(cell).fontSize))"
    assert min(page.locator("#row-7 td[title]").evaluate_all(sizes)) > 11
    page.fill("#search", "<img src")
    assert page.locator("img, i, b b, [onerror]").count() == 0
    assert page.locator("script").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})
    assert page.evaluate("document.documentElement.scrollWidth") <= 688
    assert "“<img src”" in page.inner_text("#count")


@pytest.fixture
def sources(browser, tmp_path):
    data = [{"docs": ["Cats purr.", "Fish swim.", "Dogs bark."], "reply": "Dogs bark. Cats purr."}]
    task, out = {"template": "{docs}", "response": "reply"}, OutputFolder(tmp_path)
    results_of(tmp_path, [Reader("a")], data, task, out, ablation={"unit": "item"})
    yield from visit(browser, tmp_path / "explore.html")


def test_one_model_shows_the_sources_of_each_sentence_of_its_response(sources):
    def painted():
        spans = sources.locator(".message span[title]").all()
        return [one.inner_text().strip() for one in spans if float(one.get_attribute("title"))]

    assert painted() == ["Cats purr.", "Dogs bark."]
    for sentence in ("Dogs bark.", "Cats purr."):
        sources.get_by_role("button", name=sentence).click()
        assert painted() == [sentence] and focused(sources) == sentence
    sources.reload()
    assert painted() == ["Cats purr."]
    sources.go_back()
    assert painted() == ["Dogs bark."]


@pytest.fixture
def large(browser, tmp_path):
    comparison = invented(models=12, prompts=3270, each=5)
    page = explorer_html(Results(comparison, [], None), "sentence", {})
    (tmp_path / "explore.html").write_text(page, encoding="utf-8")
    yield from visit(browser, tmp_path / "explore.html")


@pytest.mark.slow
def test_thousands_of_prompts_are_all_found_and_few_are_drawn(large):
    assert large.inner_text("#count") == "3,270 prompts"
    assert large.evaluate("document.querySelectorAll('*').length") < 2000
    large.select_option("#other", index=10)
    large.click("#sort-other")
    large.fill("#search", "3269")
    assert ids(large) == ["3269"]
    assert large.locator("#row-3269 .matrix tr").count() == 1 + 12
