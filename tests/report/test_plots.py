"""Figures are fit to print: their size, their text, and what they claim."""

import io
import re
from dataclasses import replace
from functools import cache
from itertools import combinations, permutations
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.font_manager import fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from PIL import Image
from scipy import stats
from support.sampled import giving_log_odds, log_odds_in
from support.studies import METRIC, invented

from jaxfid.paper.analyses import catalogue
from jaxfid.paper.analyses.charts import Dots, Heatmaps, Histograms, Lines, Scatter, metric_name
from jaxfid.report.grids import pivoted
from jaxfid.report.plots import drawing, marks
from jaxfid.report.plots.drawing import draw, render, render_all
from jaxfid.report.plots.layout import font_family
from jaxfid.study.fidelity import Comparison

comparison_of = cache(invented)
MODELS = {name: name for name in "abc"}


def drawn(name, models):
    comparison = comparison_of(models=models)
    finding = catalogue()[name].run(comparison)
    names = {name: name for name in comparison.study.models}
    return draw(finding.table, finding.analysis.chart, names, finding.coverage), finding


def texts_on(figure):
    """Those that are really drawn, with their boxes. matplotlib keeps others in reserve."""
    renderer, found, usual = FigureCanvasAgg(figure).get_renderer(), {}, Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text():
            found[text] = Text.get_window_extent(text, renderer)
        usual(text, renderer)

    figure.get_layout_engine().execute(figure)
    figure.set_layout_engine(None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", record)
        figure.draw(renderer)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "models"),
    [
        *((name, 3) for name in ("scatter", "baselines", "histograms", "dla", "cka", "scaling")),
        *(("heatmaps", 2), ("cross", 2), ("heatmaps", 12), ("lens_kl", 12), ("accuracy", 12)),
    ],
)
def test_text_is_legible_apart_and_on_the_page(name, models):
    figure, finding = drawn(name, models)
    assert figure.get_figwidth() in (3.25, 6.75)
    boxes = texts_on(figure)
    for text, box in boxes.items():
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
        assert text.get_fontsize() >= 6
        assert not re.search(r"attn_|cross_|(?<!\{)\b(pred|attr)\b", text.get_text())
    # The box around slanted text is mostly empty.
    straight = [text for text in boxes if text.get_rotation() % 90 == 0]
    low, high = np.array([boxes[text].get_points() for text in straight]).swapaxes(0, 1)
    touching = ((low[:, None] <= high) & (high[:, None] >= low)).all(-1)
    assert not [(straight[a], straight[b]) for a, b in np.argwhere(np.triu(touching, 1))]
    uses_api = models > 2 and f"model-{models - 1}-of-a-long-name" not in finding.left_out
    assert any("80%" in text.get_text() for text in boxes) == uses_api


@pytest.mark.parametrize("name", ["depth", "cka"])
def test_a_plot_states_its_task_models_and_size(name):
    figure, finding = drawn(name, 3)
    study, note = comparison_of(models=3).study, " ".join(figure.get_supxlabel().split())
    assert f"Task: {study.task.name}, {len(study.prompts)} prompts." in note
    assert all(model in note for model in study.models if model not in finding.left_out)


def test_the_pages_heatmap_keeps_its_grey_cells():
    finding = catalogue()["heatmaps"].run(comparison_of(models=3))
    names = {name: name for name in comparison_of(models=3).study.models}
    files = render(finding.table, finding.analysis.chart, names, finding.coverage)
    images = (np.asarray(Image.open(io.BytesIO(files[k])).convert("L")) for k in ("png", "page"))
    whole, small = (np.mean(abs(image - 228.0) < 6) for image in images)
    assert whole > 0.01 and small == pytest.approx(whole, rel=0.25)


def squares(upper):
    """`pred` is symmetric, and `attr` is as given."""
    lines = []
    for (one, other), value, more in zip(
        combinations("abc", 2), (0.1, 0.2, 0.3), upper, strict=True
    ):
        lines += [("pred", one, other, value), ("pred", other, one, value)]
        lines += [("attr", one, other, more), ("attr", other, one, 2 * value + 0.3)]
    table = pd.DataFrame(lines, columns=["metric", "surrogate", "target", "value"])
    return table, Heatmaps(panel="metric", value_label="r²", halves=(("pred", "attr"),))


def cells(axes):
    return {one.get_position(): one.get_text() for one in axes.texts}


def test_two_symmetric_metrics_share_a_square_and_others_do_not():
    square, _ = draw(*squares([0.5, 0.7, 0.9]), MODELS).axes
    assert cells(square) == {
        **{(0, 1): ".10", (0, 2): ".20", (1, 2): ".30"},
        **{(1, 0): ".50", (2, 0): ".70", (2, 1): ".90"},
    }
    assert re.search("◣.*pred.*◥.*attr", square.get_title(), re.S)
    _, attr, _ = draw(*squares([0.5, 0.7, 0.6]), MODELS).axes
    assert (cells(attr)[2, 1], cells(attr)[1, 2]) == (".60", ".90")


def test_the_files_are_for_print_whatever_the_users_own_style(monkeypatch):
    monkeypatch.setitem(drawing._STYLE, "pdf.compression", 0)
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight", "pdf.fonttype": 3}):
        files = render(*squares([0.5, 0.7, 0.9]), MODELS)
    image = Image.open(io.BytesIO(files["png"]))
    assert image.width == 975 and image.info["dpi"][0] == pytest.approx(300, abs=0.01)
    assert b"/MediaBox [ 0 0 234 " in files["pdf"]
    assert b"/FontFile2" in files["pdf"] and b"/Type3" not in files["pdf"]
    # Each piece of text, the cells' numbers too, begins a text object of the PDF.
    assert len(re.findall(rb"\bBT\b", files["pdf"])) >= len(
        texts_on(draw(*squares([0.5, 0.7, 0.9]), MODELS))
    )
    assert Image.open(io.BytesIO(files["page"])).convert("RGB").getpixel((0, 0)) == (255,) * 3
    assert len(files["page"]) < len(files["png"]) / 2


def test_the_lighter_font_has_every_glyph_and_is_made_once(monkeypatch, tmp_path):
    monkeypatch.setattr(matplotlib, "get_cachedir", lambda: tmp_path)
    monkeypatch.setattr(fontManager, "ttflist", [])
    for _ in range(2):
        font_family.__wrapped__()
    (made,) = tmp_path.iterdir()
    usual = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    assert FT2Font(str(made)).get_charmap() == FT2Font(str(usual)).get_charmap()


def test_a_curve_breaks_where_it_has_no_figure():
    table = pd.DataFrame({"x": [1, 2, 3, 1, 3], "value": [0.1, None, 0.3, 0.2, 0.4]})
    chart = Lines(x="x", x_label="x", value_label="r²", series="model")
    broken, whole = draw(table.assign(model=[*"aaabb"]), chart, MODELS).axes[0].lines
    np.testing.assert_equal(broken.get_ydata(), [0.1, np.nan, 0.3])
    np.testing.assert_equal(whole.get_ydata(), [0.2, 0.4])


def test_a_scatter_states_the_r2_of_all_points_and_not_of_those_drawn(monkeypatch):
    monkeypatch.setattr("jaxfid.paper.analyses.pairs._MOST_POINTS", 10)
    comparison, (figure, _) = comparison_of(models=2), drawn("scatter", 2)
    for axes, metric in zip(figure.axes, ("pred", "attr"), strict=True):
        sides = (comparison.series(name, METRIC[metric]) for name in comparison.study.models)
        assert axes.texts[0].get_text() == f"r² = {stats.pearsonr(*sides).statistic ** 2:.2f}"
        assert len(axes.lines[0].get_xdata()) == 10


def test_contours_enclose_the_shares_that_the_note_names():
    x, y = np.random.default_rng(0).normal(size=(2, 1500))
    table = pd.DataFrame({"x": x, "value": x + y})
    figure = draw(table, Scatter(x="x", x_label="x", value_label="y"), {})
    (contours,) = figure.axes[0].collections
    shares = [path.contains_points(table.to_numpy()).mean() for path in contours.get_paths()]
    assert shares == pytest.approx([0.9, 0.5], abs=0.03)
    assert "50% and 90%" in figure.get_supxlabel()


def test_a_histograms_bars_are_divided_among_the_answers():
    table = pd.DataFrame({"x": [1, 3] * 2, "answer": [*"aabb"], "value": [1, 2, 4, 0]})
    chart = Histograms(x="x", x_label="x", series="answer", value_label="prompts")
    _, top = (patch.get_data() for patch in draw(table, chart, {}).axes[0].patches)
    assert [list(part) for part in top] == [[5, 2], [0, 2, 4], [1, 2]]


def test_users_text_is_neither_a_formula_nor_a_code_name():
    names = ["$5 or $6", r"$\nonsense$", "pred", "x" * 150]
    table = pd.DataFrame({"label": names, "model": "a$^$", "metric": "attr", "value": 0.5})
    chart = Dots(panel=("model", "metric"), category="label", value_label="r²")
    figure = draw(table, chart, {})
    assert all(figure.bbox.contains(*box.min) for box in texts_on(figure).values())
    shown = [one.get_text() for one in figure.axes[0].get_yticklabels()]
    assert [one.replace(r"\$", "$").replace("\n", "") for one in shown] == names


def test_every_metric_has_a_printed_name():
    names = {code: metric_name(code) for code in METRIC}
    assert len(set(names.values())) == len(names)
    assert not any(re.search("(?<![FS])_", name) for name in names.values())
    assert metric_name("attr (system only)") == "F_attr (system only)"
    assert names["cross_attn_mean_abs"] == "mean attention → |attribution|"


@pytest.mark.slow
def test_several_processes_draw_what_one_does(monkeypatch):
    monkeypatch.setattr(drawing, "_FOR_A_WORKER", 1)
    comparison = comparison_of(models=2)
    findings = [catalogue()[name].run(comparison) for name in ("accuracy", "scaling")]
    jobs = [(one.table, one.analysis.chart, comparison.study.names) for one in findings]
    alone = [render(*job)["png"] for job in jobs]
    assert [files["png"] for files in render_all(jobs)] == alone


def test_a_label_mentions_rv_only_where_a_task_has_it():
    chart = catalogue()["cka"].chart
    assert "RV" in chart.x_label and chart.without_rv().x_label == "F_pred or F_attr (r²)"
    assert catalogue()["heatmaps"].chart.without_rv().value_label == "r²"


def test_panels_that_each_lack_one_category_stand_in_one_grid():
    table = pd.DataFrame(permutations("abc", 2), columns=["recipient", "donor"]).assign(value=0.5)
    figure = draw(table, Dots(panel="recipient", category="donor", value_label="r"), MODELS)
    assert [list(axes.lines[0].get_ydata()) for axes in figure.axes] == [[1, 2], [0, 2], [0, 1]]
    assert [len(axes.get_yticklabels()) for axes in figure.axes] == [3, 0, 0]


def test_panels_of_two_kinds_share_no_shelf():
    lines = [(kind, str(model), x) for kind in "pq" for model in range(5) for x in (0, 1)]
    table = pd.DataFrame(lines, columns=["kind", "model", "x"]).assign(value=0.5)
    chart = Lines(panel=("kind", "model"), x="x", x_label="x", value_label="y")
    shelves = [axes.get_subplotspec().rowspan.start for axes in draw(table, chart, {}).axes]
    assert shelves == [0, 0, 0, 1, 1, 2, 2, 2, 3, 3]


def test_an_inverted_model_is_shown_as_inverted():
    study = invented(models=2).study
    first = next(iter(study.models.values()))
    opposite = giving_log_odds(first, -log_odds_in(first))
    comparison = Comparison(replace(study, models={"model": first, "opposite": opposite}))
    finding = catalogue()["heatmaps"].run(comparison)
    table, chart = finding.table.query("metric in ('pred', 'attr')"), finding.analysis.chart
    assert table["value"].tolist() == pytest.approx([1] * 4)
    assert marks.cell_texts(table, chart) == ["−1.00"] * 4
    assert pivoted(table, chart, comparison.study.names)[0].lines[0][2].text == "-1.000"
