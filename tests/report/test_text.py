"""Model names in any script, in the page, the figures and the terminal."""

import re

import pandas as pd
import pytest
from matplotlib.font_manager import findfont, get_font
from support.made_up import LABELS, model, rows

import jaxfid
from jaxfid.core import ModelInfo
from jaxfid.paper.analyses.charts import Dots
from jaxfid.report.plots.drawing import draw
from jaxfid.report.terminal import print_table
from jaxfid.study.study import shown_names


def test_ids_are_shortened_and_given_names_are_not():
    details = {
        "Qwen/Qwen2.5-7B": {"kind": "local", "id": "Qwen/Qwen2.5-7B"},
        "runs/12:30-tuned": {"kind": "local", "id": "runs/12:30-tuned"},
        "openai:llama3:8b": {"kind": "api", "provider": "openai", "model": "llama3:8b"},
        "published:gpt-4o": {"kind": "published"},
        "before/after": {"kind": "local", "id": "org/model"},
        "openai: tuned": {"kind": "api", "provider": "openai", "model": "ft"},
        "v2:a/b\0": {"kind": "function"},
    }
    infos = {name: ModelInfo("", True, details=own) for name, own in details.items()}
    assert list(shown_names(infos).values()) == [
        *("Qwen2.5-7B", "12:30-tuned", "llama3:8b", "gpt-4o"),
        *("before/after", "openai: tuned", r"v2:a/b\x00"),
    ]


def test_a_figure_tells_names_apart_in_letters_that_its_font_has():
    names = ["模型甲", "模型假", "MoXingJia", "通义-7b", "מודל", "a\0b", "a\u202eb", "Ünï"]
    table = pd.DataFrame({"model": names, "answer": ["是", "否"] * 4, "value": 0.5})
    chart = Dots(category="model", series="answer", value_label="r²")
    figure = draw(table, chart, {name: name for name in names})
    labels = figure.axes[0].get_yticklabels()
    texts = [one.get_text() for one in [*labels, *figure.legends[0].get_texts()]]
    font = get_font(findfont("DejaVu Sans"))
    assert all(font.get_char_index(ord(character)) for character in "".join(texts))
    assert set(texts) >= {
        *("MoXingJia (2)", "MoXingJia (3)", "MoXingJia", "TongYi-7b", "Ünï", "Shi", "Fou"),
        *(r"a\x00b", r"a\u202eb"),
    }


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    out = tmp_path_factory.mktemp("names")
    data = [row["text"] + " Odd\0\u202e text." for row in rows(40)]
    candidates = [model("通义: a/b", 0.99999), model("מודל", 0.999), model("x\0\x1b[2J\u202e", 0.5)]
    settings = {"analyses": ["heatmaps"], "stand_in.enabled": False}
    options = {"labels": LABELS, "store": out / "store", "settings": settings}
    result = jaxfid.audit(candidates, data, target=model("هدف"), out=out, **options)
    return result, (out / "report.html").read_text()


def test_the_page_shows_names_whole_and_controls_as_escapes(audited):
    result, page = audited
    assert not re.search("[\0\x1b\u202e]", page + result.summary)
    assert r"x\x00\x1b[2J\u202e" in page and r"Odd\x00\u202e text" in page
    assert '<td class="text">通义: a/b\n' in page and "通义: a/b as TongYi: a/b" in page
    assert "<title>Is another model a faithful surrogate for هدف?</title>" in page
    assert page.count("מודל") == page.count("<bdi>מודל</bdi>") > 0


def test_near_copies_are_told_apart(audited):
    result, page = audited
    close, closer = sorted(result.verdict.query("level == 'prediction'")["value"].head(2))
    assert f"</svg>{close:.4f}" in page or f"</svg>{close:.5f}" in page
    said = re.search(r"fidelity of (\S+) \(95% interval (\S+) to (\S+)\)", result.summary)
    value, lo, hi = map(float, said.groups())
    assert lo < value < hi < 1
    assert 1 - value == pytest.approx(1 - closer, rel=0.05)


def test_the_terminal_gets_no_controls(capsys):
    print_table("a\x1b[2J", [{"model\0": "b\u202e\x07"}])
    assert re.findall(r"\\\w+", capsys.readouterr().out) == [r"\x1b", r"\x00", r"\u202e", r"\x07"]
