import re
import shutil
import subprocess

import pandas as pd

from jaxfid.paper.analyses.charts import Dots, Heatmaps, Lines
from jaxfid.report.grids import Cell, Grid, make_grid, pivoted, to_latex

NAMES = {"org/b": "b", "org/a": "a"}
TABLE = pd.DataFrame(
    {
        "surrogate": ["org/a", "org/b", "org/a"],
        "target": ["org/b", "org/a", "org/b"],
        "panel": ["one", "one", "two"],
        "value": [0.25, 0.5, 0.75],
        "lo": [0.2, None, 0.7],
        "hi": [0.3, None, 0.8],
    }
)


def bodies(grids):
    tables = re.findall(r"\\midrule\n(.*?) \\\\\n\\bottomrule", to_latex(grids).decode(), re.S)
    return [[line.split(" & ") for line in table.split(" \\\\\n")] for table in tables]


def test_a_heatmap_becomes_a_matrix_for_each_panel_in_the_models_order():
    grids = pivoted(TABLE, Heatmaps(value_label="r²", panel="panel"), NAMES)
    assert grids[0].headings[1:] == ["b", "a"]
    assert bodies(grids) == [[["b", "--", "0.500"], ["a", "0.250", "--"]], [["a", "0.750"]]]


def test_dots_keep_their_intervals_and_curves_make_no_table():
    chart = Dots(value_label="r²", category="surrogate", series="panel")
    ((first, second),) = bodies(pivoted(TABLE, chart, NAMES))
    assert first == ["b", "0.500", "--"]
    assert re.findall(r"[\d.]+", " ".join(second)) == [
        *("0.250", "0.200", "0.300", "0.750", "0.700", "0.800")
    ]
    assert pivoted(TABLE, Lines(value_label="r²", x="lo", x_label="x"), NAMES) == []


def test_users_text_is_never_a_command():
    text = "[x] \\input{notes} 5% & $a_b^c$ #1 ~\n\n^^5cend"
    written = to_latex([Grid(text, [text, "n"], [[Cell(text), Cell("1")]])]).decode()
    ((line,),) = bodies([Grid("", ["a", "n"], [[Cell(text), Cell("1")]])])
    assert len(line) == 2 and not line[0].startswith("[")
    assert not re.search(r"(?<!\\)[%&$#_]|[~^\n]", line[0])
    assert "\\input" not in written and "^^" not in written


def test_any_text_compiles(tmp_path):
    (names,) = bodies([make_grid("", [{"name": name} for name in ("Café", "通义", "S_curve")])])
    assert names == [["Café"], [r"{\ifdefined\Umathcode 通义\else TongYi\fi}"], [r"S\_curve"]]
    every = "".join(map(chr, range(0x180))) + "модель αΔ שלום 🙂 e\u0301 ◣ −² \ud800 ％＼｛"
    lines = [{every: every, "*[n]": Cell("*1", "[0]\n[1]")}, {every: "[", "*[n]": "*"}]
    written = to_latex([make_grid(every, lines), make_grid("no lines", [])], every)
    assert b"{tabular}{}" not in written
    if shutil.which("pdflatex"):
        start = rb"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        (tmp_path / "paper.tex").write_bytes(start + written + rb"\end{document}")
        command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "paper"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
        assert not run.returncode, run.stdout[-1000:]
