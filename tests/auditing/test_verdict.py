"""The recommendation, the bar on labels, and the gate for CI."""

import numpy as np
import pytest
from support.made_up import level, model
from support.simulated import codes

from jaxfid import JaxfidError
from jaxfid.config.settings import AuditSettings
from jaxfid.core.errors import NotQualified


def test_a_harsher_judge_fails_the_bar_on_labels(audit):
    def shifted(name, by):
        return model(name, change=lambda values, text: values + np.array([by, 0]))

    judges = [shifted("harsh", -9), shifted("fair", 0), shifted("close", 0.6)]
    gated = {"audit.same_label_bar": 0.85, "audit.require": ["prediction"]}
    result = audit(judges, unit="none", settings=gated)
    table = level(result, "prediction").sort_index()
    assert table["value"].tolist() == pytest.approx([1] * 3)
    assert table["outcome"].tolist() == ["undecided", "qualifies", "fails"]
    assert table.loc["harsh", "held_back"] == "same label" and "held_by_labels" in codes(result)
    assert result.passed and result.recommendation.model == "fair"

    result = audit(judges[:1], unit="none", settings=gated)
    assert result.passed is False and result.recommendation.model is None
    assert result.recommendation.caution.code == "held_by_labels"


def test_with_no_bar_on_labels_a_harsher_judge_is_not_preferred_or_overpraised(audit):
    harsh = model("harsh", change=lambda values, text: values + np.array([-9, 0]))
    assert audit([harsh, model("fair", 0.9)], unit="none").recommendation.model == "fair"
    assert audit([harsh]).recommendation.caution.code == "other_labels"


def test_what_was_not_measured_is_not_said_to_fail(audit):
    result = audit([model("poor", 0)], unit="none")
    assert result.verdict["outcome"].tolist() == ["fails", "not measured", "not measured"]
    assert result.recommendation.caution.code == "unfaithful"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"require": ["atribution"]}, "Did you mean 'attribution'"),
        ({"until": "done"}, "Choose from: all, settled"),
        ({"same_label_bar": 80}, "a share between 0 and 1"),
        ({"same_label_bar": 0.8, "require": ["attribution"]}, "Add prediction to audit.require"),
    ],
)
def test_a_gate_that_could_not_work_is_refused(values, message):
    with pytest.raises(JaxfidError, match=message):
        AuditSettings(**values)


def test_the_exit_status_is_3_after_the_report_is_written(cli, published_dir):
    arguments = [
        *(
            "task=boolq",
            "task.limit=60",
            "analyses=[]",
            "stand_in.enabled=false",
            "target=published:gpt-4o",
        ),
        "models=[published:gpt-4o,published:qwen2.5-14b-instruct]",
    ]
    run = cli(*arguments, "audit.require=[prediction,attribution]", fails=True)
    assert run.code == 3
    written = run.json("verdict.json")
    assert written["levels"]["attribution"]["outcome"] == "not measured"
    assert written["gate"]["passed"] is False and written["gate"]["sentence"] in run.text


@pytest.mark.parametrize(("seeds", "status"), [("3,0", 3), ("3,1", 1), ("0,0", 0)])
def test_in_a_sweep_a_closed_gate_is_no_error_and_hides_none(cli, monkeypatch, seeds, status):
    def execute(config):
        if error := {1: JaxfidError("It broke."), 3: NotQualified()}.get(config.audit.seed):
            raise error

    monkeypatch.setattr("jaxfid.cli.entry._execute", execute)
    run = cli("-m", f"audit.seed={seeds}", fails=bool(status))
    assert run.code == status and ("Error executing job" in run.text) == (status == 1)
