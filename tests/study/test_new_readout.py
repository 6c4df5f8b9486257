"""A new readout is one class: its setting, tables, fidelity and pages all follow."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import entropy
from support.made_up import logits, rows
from support.readers import Reader, results_of

from jaxfid import FunctionScorer, JaxfidError, Readout
from jaxfid.config.presets import CONF
from jaxfid.core.objective import OBJECTIVES, Labels, traced_quantity
from jaxfid.report.folder import OutputFolder

DOCS = (CONF.parent / "docs" / "python.md").read_text()
(CLASS,) = re.findall(r"^```python\n(import numpy.*?\(Objective\).*?)^```", DOCS, re.M | re.S)
ROWS = rows(12)
TASK = {"template": "{text}", "labels": ["a", "b", "c"], "readout": "entropy"}


@pytest.fixture
def added():
    exec(CLASS, {})
    yield
    del OBJECTIVES["entropy"]


def model(name):
    return Reader(name, lambda prompt: log_softmax(logits(prompt.user, name, 3)) - 0.2)


def truth(name, text):
    return entropy(softmax(logits(text, name, 3)))


def test_one_class_reaches_the_report(added, tmp_path):
    out = tmp_path / "out"
    results_of(tmp_path, [model("x"), model("y")], ROWS, TASK, OutputFolder(out), target="y")
    segments = pd.read_parquet(out / "segments.parquet")
    expected = [
        truth(line.model, text := ROWS[line.row]["text"])
        - truth(line.model, text[: line.start] + text[line.end :])
        for line in segments.itertuples()
    ]
    np.testing.assert_allclose(segments["attribution"], expected, atol=1e-6)
    fidelity = pd.read_csv(out / "fidelity.csv").query("metric == 'attr' and statistic == 'r2'")
    r = np.corrcoef(np.reshape(expected, (2, -1)))[0, 1]
    assert fidelity["value"].tolist() == pytest.approx([r**2] * 2, abs=1e-5)
    for page in ("report.html", "explore.html"):
        assert "the entropy" in (out / page).read_text()


def test_it_is_refused_for_a_model_that_gives_only_text(added, tmp_path):
    speaker = FunctionScorer("closed", lambda prompt: ["a", "b"])
    with pytest.raises(JaxfidError, match="entropy needs log-probabilities"):
        results_of(tmp_path, [speaker], ROWS, TASK)


def test_an_unknown_readout_is_refused(tmp_path):
    with pytest.raises(JaxfidError, match=r"task\.readout"):
        results_of(tmp_path, [model("x")], ROWS, TASK)


def test_gradients_follow_the_class_that_gives_the_value(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "doubled", None)

    class Doubled(Labels):
        name = "doubled"

        def value(self, totals, owners):
            return 2 * super().value(totals, owners)

    quantity = traced_quantity(Readout(("a", "b"), quantity=Doubled.quantity))
    assert quantity(np.array([[-1.0, -4.0]])) == [6]
