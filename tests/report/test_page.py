import csv
import json
import re
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from support.made_up import LABELS, logits, model, rows
from support.studies import invented

import jaxfid
from jaxfid.config.settings import Settings
from jaxfid.paper.analyses import chosen
from jaxfid.paper.analyses.base import Finding
from jaxfid.report.files import write_results
from jaxfid.report.folder import OutputFolder
from jaxfid.report.painting import painted
from jaxfid.run import analyse

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)<\\script>{{ 7*7 }}'
CELL = "</div></pre><script>alert(3)</script><h1>${oc.env:HOME}"
FORMULA = "=1+1"
TASKS = ["boolq", "winogrande"]
MANIFEST = {key: {} for key in ("models", "failures", "versions", "plugged_in", "config")}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """An audit with markup and formulas in cells, column names, labels and model names."""
    folder, labels = tmp_path_factory.mktemp("report"), [FORMULA + MARKUP, "@no"]
    data = pd.DataFrame(rows(40)).assign(answer=labels[0])
    data["text"] = FORMULA + CELL + data["text"]
    data[FORMULA + MARKUP] = [FORMULA, CELL, "-2+3", "@SUM(1)"] * 10
    jaxfid.audit(
        [model(FORMULA + MARKUP, 0.9, labels), model("+poor", 0.1, labels)],
        data,
        target=model("@target" + MARKUP, labels=labels),
        labels=labels,
        system=CELL,
        answer="answer",
        by=[FORMULA + MARKUP, "size"],
        store=folder / "store",
        out=folder,
        settings={"task.name": MARKUP, "analyses": ["heatmaps", "accuracy"]},
    )
    return folder


def test_the_report_is_offline_and_inert_in_chromium(browser, out):
    # The page's own policy is lifted, so that the escaping is what is tested.
    page = browser.new_page(viewport={"width": 1280, "height": 800}, bypass_csp=True)
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    address = (out / "report.html").as_uri()
    page.goto(address)
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert page.locator("script, [onerror], img:not([src^='data:'])").count() == 0
    assert page.locator("h1").all_inner_texts() == [
        f"Is another model a faithful surrogate for @target{MARKUP}?"
    ]
    assert CELL in page.locator(".example").first.inner_text()
    assert page.evaluate("document.images.length") == 2
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator(".answer").first.bounding_box()["y"] < 400
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert not re.search(r"\b(nan|None)\b|<NA>", page.inner_text("body"))

    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4, less the margins
    assert page.evaluate("document.documentElement.scrollWidth") <= 688


def test_the_pages_policy_blocks_nothing_of_its_own(browser, out):
    page, problems = browser.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.goto((out / "report.html").as_uri())
    assert problems == []


def test_formulas_stay_text_in_every_csv(out):
    quoted = set()
    for path in out.rglob("*.csv"):
        with path.open(newline="") as file:
            for cell in (cell for line in csv.reader(file) for cell in line):
                if cell.startswith(("=", "+", "-", "@")):
                    float(cell)
                if cell.startswith("'="):
                    quoted.add(path.name)
    assert quoted >= {"verdict.csv", "breakdown.csv", "fidelity.csv", "heatmaps.csv"}


def test_the_worst_prompt_is_shown_first(tmp_path):
    odd = model("odd", change=lambda values, text: -5 * values if "Item 17 " in text else values)
    settings = {"analyses": [], "stand_in.enabled": False}
    options = {"labels": LABELS, "store": tmp_path, "settings": settings}
    jaxfid.audit([odd], rows(40), target=model("target"), out=tmp_path, **options)
    shown = re.findall(r'"quiet">Row (\d+)', (tmp_path / "report.html").read_text())
    assert (len(shown), shown[0]) == (8, "17")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    options = {"labels": LABELS, "store": out / "store", "settings": {"analyses": ["baselines"]}}
    return jaxfid.audit(
        [model("near", 0.7)], rows(40), target=model("far"), out=out, **options
    ), out


@pytest.mark.parametrize("width", [1280, 390])
def test_the_first_screen_has_the_recommendation_and_a_painted_prompt(browser, plain, width):
    result, out = plain
    page = browser.new_page(viewport={"width": width, "height": 844})
    page.goto((out / "report.html").as_uri())
    assert result.recommendation.headline in page.locator(".answer").first.inner_text()
    key = page.locator(".opening .key")
    assert key.bounding_box()["y"] < 844 and "Darker is stronger" in key.inner_text()
    row = int(re.search(r"Row (\d+)", page.inner_text(".opening"))[1])
    segments = result.segments[result.segments["row"] == row]
    for side, name in zip(
        page.locator(".opening .sides > div").all(), ("far", "near"), strict=True
    ):
        sizes = segments[segments["model"] == name].set_index("text")["attribution"].abs()
        assert side.locator("[style*=outline]").all_inner_texts() == [sizes.idxmax()]
    floating = (
        "all => all.filter(one => /fixed|sticky/.test(getComputedStyle(one).position)).length"
    )
    assert page.eval_on_selector_all("*", floating) == 0
    assert "not measured" not in page.inner_text("body").lower()


def test_a_model_has_one_scale_of_colours_in_all_prompts(plain):
    result, out = plain
    sizes = result.segments.query("model == 'far'")["attribution"].abs()
    scale = min(sizes.max(), 3 * np.sqrt((sizes**2).mean()))
    sides = re.findall(r"<div><b>far</b>(.*?)</div>", (out / "report.html").read_text(), re.S)
    spans = re.findall(r',([\d.]+)\)[^"]*" title="([^"]+)"', "".join(sides))
    shades, values = np.array(spans, float).T
    assert len(shades) == 9 * 3
    np.testing.assert_allclose(shades, 0.55 * np.minimum(abs(values) / scale, 1), atol=0.006)


def test_the_plot_of_baselines_has_the_verdicts_levels(plain):
    result, out = plain
    table = pd.read_csv(out / "figures/baselines.csv").set_index(["metric", "predictor"])
    verdict = result.verdict.set_index("level")
    for metric, level in (("pred", "prediction"), ("attr", "attribution")):
        expected = verdict.loc[level, ["floor_surface", "value", "beyond_floor"]].astype(float)
        np.testing.assert_allclose(table.loc[metric, "value"], expected, atol=1e-5)


def test_a_target_of_text_alone_is_never_shown_with_log_odds(tmp_path):
    random = np.random.default_rng(0)

    def reply(prompt):
        return random.choice(LABELS, p=softmax(logits(prompt.user)))

    target, options = jaxfid.FunctionScorer("texter", reply), {"settings": {"analyses": []}}
    options |= {"labels": LABELS, "store": tmp_path, "out": tmp_path}
    jaxfid.audit([model("copy")], rows(30, 2), target=target, **options)
    page = (tmp_path / "report.html").read_text().split('id="method"')[0]
    assert "Sampled fidelity [95" in page and "S_attr" in page
    assert not re.search(r"F_attr|F_pred|>Fidelity \[|log-odds [+-]\d", page)
    (line,) = pd.read_csv(tmp_path / "sampling.csv").itertuples()
    assert f"{line.saturated_variants / line.variants:.0%} <span" in page
    caveat = f"smoothed counts of {line.replies} replies"
    assert caveat in page and caveat in (tmp_path / "explore.html").read_text()


def test_painting_keeps_the_text_and_shows_the_sign():
    page = str(painted(["", "ab", " ", "<d", " ", "ef", "!"], np.array([2, -1, np.nan]), 2))
    assert re.sub("<[^>]+>", "", page) == "ab &lt;d ef!"
    assert re.findall(r'title="([^"]+)"', page) == ["+2.000", "-1.000", "not measured"]
    assert page.count("underline") == 1


def test_a_long_prompt_is_cut_around_its_strongest_segment():
    page = str(painted(["", "x" * 5, "x" * 49_995, "HERE", "x" * 50_000], np.array([1.0, -3]), 3))
    assert "HERE" in page
    assert "47,000 more characters" in page
    assert len(page) < 7000


def test_the_report_leads_with_the_recommendation_and_every_link_leads_somewhere(browser, out):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((out / "report.html").as_uri())
    advice = json.loads((out / "verdict.json").read_text())["recommendation"]
    first = page.locator(".card").first.inner_text()
    assert all(advice[part] in first for part in ("headline", "caution", "next_step"))
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    links = page.eval_on_selector_all("a", "all => all.map(a => a.getAttribute('href'))")
    anchors = page.eval_on_selector_all("[id]", "all => all.map(one => '#' + one.id)")
    assert len(set(anchors)) == len(anchors)
    assert all(one in anchors or (out / unquote(one).split("#")[0]).is_file() for one in links)
    assert page.locator("#contents a").count() == page.locator("h2").count()
    assert {*json.loads((out / "manifest.json").read_text())["files"]} <= {*links}

    # On a phone, no figure of the main tables is off the screen.
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    edge = "all => Math.max(...all.map(one => one.getBoundingClientRect().right))"
    assert page.eval_on_selector_all(".stacks td, .slim td, img", edge) <= 390


def test_the_confusion_matrix_has_the_targets_labels_down(out):
    given = pd.read_parquet(out / "prompts.parquet").groupby("model")["chosen"].agg(list)
    said = [np.array(given[name]) == "@no" for name in ("@target" + MARKUP, "+poor")]
    expected = pd.crosstab(*said).to_numpy()
    assert expected[0, 1] != expected[1, 0]
    table = (out / "report.html").read_text().split("+poor (across)")[1].split("</table>")[0]
    assert re.findall(r'">(\d+)\n', table) == [str(count) for count in expected.flat]


def write(folder, tasks, target=None):
    studies = [invented(task, prompts=30 + 5 * at).study for at, task in enumerate(tasks)]
    results = [analyse(study, [], Settings(target=target)) for study in studies]
    undrawn = [Finding(chosen(["heatmaps"])[0], None, {}, "drawing is slow")]
    results = [replace(result, findings=undrawn) for result in results]
    write_results(OutputFolder(folder), results, MANIFEST | {"created": "today"})
    return (folder / "report.html").read_text()


def test_it_opens_with_all_tasks_side_by_side_and_the_claims(tmp_path):
    page = write(tmp_path, TASKS, target="model-2-of-a-long-name")
    opening, contents, _ = re.split("</?nav", page)
    assert re.findall('<h2[^>]* id="([^"]+)"', opening) == [
        *("verdicts", "fidelity-across-the-tasks", "the-paper-s-claims")
    ]
    assert "models scored" not in opening

    pairs = pd.read_csv(tmp_path / "fidelity.csv").query("metric == 'pred' and statistic == 'r2'")
    medians = pairs.groupby("task")["value"].median()[TASKS].tolist()
    line = opening.split('<td class="text">F_pred')[1].split("</tr>")[0]
    shown = [float(one) for one in re.findall(r'">([\d.]+) <span', line)]
    assert shown == pytest.approx(medians, abs=0.005)
    assert all(f"{one:.2f}" in (tmp_path / "tasks.tex").read_text() for one in medians)

    anchors = re.findall(r' id="([^"]+)"', page)
    assert len(anchors) == len(set(anchors))
    headings = re.findall(r'class="(?:part|section)" id="([^"]+)"', page)
    assert re.findall(r'href="#([^"]+)"', contents) == headings
    assert 'href="winogrande_explore.html"' in (tmp_path / "explore.html").read_text()

    write(tmp_path, TASKS[:1])
    left = {path.name for path in tmp_path.iterdir()}
    assert not [name for name in left if re.search("winogrande|verdict|top|evidence", name)]
