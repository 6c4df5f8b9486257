import ast
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.api_servers import as_openai
from support.made_up import LABELS, logits, model, rows
from support.reference import SMOL, SMOL_360

import jaxfid
from jaxfid.scorers.local.scorer import LocalScorer

NOTEBOOK = Path(__file__).resolve().parents[2] / "docs" / "tour.ipynb"
TAG = "<script>alert(1)</script>"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_explain_sets_models_side_by_side():
    a, b, text = model("a"), model("b", 0), "It rained. We left."
    both = jaxfid.explain([a, b], text, labels=LABELS)
    assert both.models == [one.model for one in both] == ["a", "b"]
    assert both[1] is both["b"]
    assert both[1].log_odds == pytest.approx(np.subtract(*logits(text, "b")), abs=1e-5)
    alone = jaxfid.explain(b, text, labels=LABELS)
    pd.testing.assert_frame_equal(both[1].segments, alone.segments)
    assert both[1]._repr_html_() == alone._repr_html_()
    assert both._repr_html_().count(" title=") == len(both.segments) == 4


def test_every_view_keeps_text_inert():
    a, b = model("a" + TAG, 0.5), model("b" + TAG)
    data = [{"text": f"{row['text']} {TAG}"} for row in rows(5)]
    results = [
        jaxfid.explain([a, b], data[0], labels=LABELS),
        jaxfid.score(a, data, labels=LABELS),
        jaxfid.compare([a, b], data, labels=LABELS),
        jaxfid.audit([a], data, target=b, labels=LABELS),
        jaxfid.Estimates(pd.DataFrame(data), [TAG], {0: TAG}),
        jaxfid.StandIn(reason=TAG),
    ]
    for result in results:
        page = result._repr_html_()
        assert "&lt;script&gt;" in page and "<script" not in page and "mathjax_ignore" in page
    assert results[3].recommendation.headline[:15] in results[3]._repr_html_()
    assert pickle.loads(pickle.dumps(results[2]))._repr_html_() == results[2]._repr_html_()


def test_analyses_come_back_without_a_folder():
    models, data = [model("a", 0.5), model("b")], rows(6)
    usual = jaxfid.compare(models, data, labels=LABELS)
    assert list(usual.analyses) == ["heatmaps", "cross", "baselines"]
    line = "metric == 'attr' and statistic == 'r2'"
    found = usual.analyses["heatmaps"].table.query(line)["value"]
    assert found.tolist() == usual.fidelity.query(line)["value"].tolist()
    with pytest.raises(KeyError, match="Others need analyses="):
        usual.analyses["nrmse"]

    named = jaxfid.compare(models, data, labels=LABELS, settings={"analyses": ["nrmse", "cka"]})
    assert named.analyses["nrmse"].figure.axes
    assert named.analyses["cka"].table.empty
    assert named.analyses["cka"].reason in named.analyses["cka"]._repr_html_()
    scored = jaxfid.score(models[0], data, labels=LABELS, analyses=["nrmse"])
    assert "two models" in scored.analyses["nrmse"].reason


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_score_makes_no_analysis_unasked(monkeypatch):
    options = {"labels": LABELS, "settings": {"api.repeat": True}}
    with as_openai(monkeypatch):
        assert not jaxfid.score("openai:a", rows(3), **options).analyses
        assert jaxfid.compare(["openai:a"], rows(3), analyses=[], **options).analyses


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*the labels hold only")
def test_the_notebook_runs_and_loads_each_model_once(tmp_path, tiny_models, monkeypatch):
    (tmp_path / SMOL).parent.mkdir()
    for name, folder in zip((SMOL, SMOL_360), tiny_models, strict=True):
        (tmp_path / name).symlink_to(folder)
    loads, load = [], LocalScorer.load_decoder
    monkeypatch.setattr(LocalScorer, "load_decoder", lambda s: loads.append(s.name) or load(s))

    names, views = {}, []
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            assert cell["outputs"] == []
            *steps, last = ast.parse("".join(cell["source"])).body
            exec(compile(ast.Module(steps, []), NOTEBOOK, "exec"), names)
            if not isinstance(last, ast.Expr):
                exec(ast.unparse(last), names)
            elif (shown := eval(ast.unparse(last), names)) is not None:
                views.append(shown._repr_html_())
    assert all(views) and any("data:image/png" in view for view in views)
    assert loads == [SMOL, SMOL_360]
    assert names["compared"].segments["norm"].gt(0).all()

    # Named, a model has the same stored scores, and so is not loaded.
    named = jaxfid.explain(SMOL, names["review"], **names["task"])
    assert named.log_odds == names["both"][0].log_odds
    assert len(loads) == 2
