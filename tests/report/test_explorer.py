"""explore.html, driven in Chromium."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from support.made_up import logits, model, rows
from support.readers import Reader, results_of
from support.studies import invented

import jaxfid
from jaxfid.report.explorer import explorer_html, make_explorer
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
    assert events == [path.as_uri()]


@pytest.fixture
def page(browser, audit):
    yield from visit(browser, audit[0] / "explore.html")


def ids(page):
    return page.locator(".prompt .id").all_inner_texts()


def test_it_opens_on_the_worst_prompt_of_the_leading_candidate_and_sorts(page):
    assert page.input_value("#other") == NEAR
    assert ids(page)[0] == page.inner_text(".prompt[open] .id") == "T-17"
    gaps = [float(one) for one in page.locator(".prompt .disagreement").all_inner_texts()]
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
    page.select_option("#group-0", "odd")
    kept = (data[TARGET] == "__proto__") & (data["answer"] != "__proto__") & (data["kind"] == "odd")
    assert set(ids(page)) == set(data.index[kept]) != set()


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
    for shown in (page.locator(".detail").first, report.locator(".example").first):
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
    page.click("#row-7 .matrix button")
    assert page.locator("#row-7 .sides b").all_inner_texts() == [TARGET, FAR]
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
        assert painted() == [sentence]


@pytest.fixture
def large(browser, tmp_path):
    comparison = invented(models=12, prompts=3270, each=5)
    explorer = make_explorer(Results(comparison, [], None), "sentence")
    (tmp_path / "explore.html").write_text(explorer_html(explorer, {}), encoding="utf-8")
    yield from visit(browser, tmp_path / "explore.html")


@pytest.mark.slow
def test_thousands_of_prompts_are_all_found_and_few_are_drawn(large):
    assert large.inner_text("#count") == "3,270 prompts"
    assert large.evaluate("document.querySelectorAll('*').length") < 2000
    large.select_option("#other", index=10)
    large.click("#sort-other")
    large.fill("#search", "3269")
    assert ids(large) == ["3269"]
    assert large.locator(".matrix tr").count() == 1 + 12
