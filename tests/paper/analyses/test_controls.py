"""What a chosen label or a response's length explains is taken out on the rows that two share."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from support.made_up import logits, normal, rows
from support.readers import Reader, results_of

from jaxfid.paper.analyses import chosen
from jaxfid.study.fidelity import Comparison

LABELS = [*"abc"]


def labels_of(prompt):
    return log_softmax(logits(prompt.user, "judge", 3))


def with_gaps(prompt):
    return labels_of(prompt) + (np.nan if normal("gap", prompt.user) > 0.8 else 0)


def table_of(study, name):
    (analysis,) = chosen([name])
    return analysis.run(Comparison(study)).table


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A model, and a copy that lacks some rows. The copy also stands for its second call."""
    data = [row | {"truth": LABELS[at % 3]} for at, row in enumerate(rows(60))]
    task = {"template": "{text}", "labels": LABELS, "readout": "choice", "answer": "truth"}
    models = [Reader("whole", labels_of), Reader("gappy", with_gaps)]
    study = results_of(tmp_path_factory.mktemp("store"), models, data, task).study
    whole, gappy = study.models.values()
    assert np.isnan(gappy.log_odds).any()
    twice = replace(
        whole,
        original=whole.original | {"repeat_log_probs": gappy.original["log_probs"]},
        edited=whole.edited | {"repeat_log_probs": gappy.edited["log_probs"]},
    )
    return replace(study, models={"whole": twice, "gappy": gappy})


@pytest.mark.parametrize("name", ["scatter", "confidence", "self_agreement", "within_answers"])
def test_equal_choices_agree_whichever_rows_one_side_lacks(copies, name):
    values = table_of(copies, name)["r2" if name == "scatter" else "value"].dropna()
    assert len(values) > 1
    np.testing.assert_allclose(values, 1, atol=1e-9)


def test_the_surface_floor_ignores_the_rows_that_the_surrogate_lacks(tmp_path):
    data = [row | {"reply": "so " * (1 + at % 7) + "on"} for at, row in enumerate(rows(40))]
    models = [Reader(one, word=lambda *said, one=one: -3 + normal(one, *said) / 2) for one in "ab"]
    study = results_of(tmp_path, models, data, {"template": "{text}", "response": "reply"}).study
    a, b = study.models.values()
    gaps = np.where(study.owner % 3 == 0, np.nan, 0)[:, None]
    a = replace(a, edited=a.edited | {"attention_mean": a.attribution[:, None] + gaps})
    gappy = replace(b, edited=b.edited | {"log_probs": b.edited["log_probs"] + gaps})
    whole, cut = (
        table_of(replace(study, models={"a": a, "b": target}), "baselines")
        .query("target == 'b'")
        .reset_index(drop=True)
        for target in (b, gappy)
    )
    assert whole["value"].gt(0).sum() > 2
    pd.testing.assert_frame_equal(whole, cut)


def test_one_candidates_gaps_take_no_rows_from_another_in_an_audit(tmp_path):
    def near(name):
        return Reader(name, lambda one: log_softmax(labels_of(one) + logits(one.user, name, 3) / 4))

    task = {"template": "{text}", "labels": LABELS, "readout": "choice"}
    models = [Reader("gappy", with_gaps), near("b"), near("c"), Reader("t", labels_of)]
    result = results_of(tmp_path, models, rows(50), task, target="t")
    lines = result.audit_tables["verdict"].query("level == 'attribution'").set_index("candidate")
    assert lines.index[0] == "gappy" and lines["n"]["gappy"] < lines["n"]["b"]
    top = result.audit_tables["top"].query("level == 'attribution' and without.isna()")
    np.testing.assert_allclose(top["fidelity"], lines["value"][top["candidate"]])
    # Each is ranked against "gappy", and that against another, on its cases.
    assert set(lines["shared_n"]) == {lines["n"]["gappy"]}
