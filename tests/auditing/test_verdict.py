"""The recommendation, the bar on labels, and the gate for CI."""

import numpy as np
import pytest
from support.made_up import level, logits, model, rows
from support.simulated import codes, typed

from jaxfid import JaxfidError
from jaxfid.auditing.verdict import Gate
from jaxfid.config.settings import AuditSettings
from jaxfid.core.errors import NotQualified


def test_a_harsher_judge_fails_the_bar_on_labels(audit):
    def shifted(name, by):
        return model(name, change=lambda values, text: values + np.array([by, 0]))

    judges = [shifted("harsh", -4), shifted("fair", 0), shifted("close", 0.8)]
    gated = {"audit.same_label_bar": 0.85, "audit.require": ["prediction"]}
    result = audit(judges, rows(180), unit="none", settings=gated)
    table = level(result, "prediction").sort_index()
    assert table["value"].tolist() == pytest.approx([1] * 3)
    assert table["outcome"].tolist() == ["undecided", "qualifies", "fails"]
    assert table.loc["harsh", "held_back"] == "same label" and "same_label" in codes(result)
    assert result.passed and result.recommendation.model == "fair"

    result = audit(judges[:1], unit="none", settings=gated)
    assert result.passed is False and result.recommendation.model is None
    assert result.recommendation.caution.code == "same_label"


def test_by_default_a_harsher_judge_explains_the_target_but_gives_no_answers(audit):
    harsh = model("harsh", change=lambda values, text: values + np.array([-4, 0]))
    result = audit([harsh], rows(180))
    answers, edits = (level(result, name).loc["harsh"] for name in ("prediction", "attribution"))
    assert answers["outcome"] != "qualifies" and answers["held_back"] == "same label"
    assert edits["outcome"] == "qualifies"
    assert "but not for its answers" in result.recommendation.headline


def test_a_no_comes_with_a_next_step(audit):
    result = audit([model("poor", 0)], unit="none")
    assert result.verdict["outcome"].tolist() == ["fails", "not measured", "not measured"]
    assert result.recommendation.next_step.startswith("Try a larger candidate; or ask target")
    result = audit([model("good", 0.95)])
    assert level(result, "attribution").loc["good", "more_prompts"] == 120
    assert result.recommendation.next_step.startswith("Add 120 rows")


def test_a_clear_no_on_explaining_leads_while_prediction_is_open(audit):
    def whole_prompts_alone(values, text):
        return values if text.count(".") == 3 else 20 * logits(text, "other")

    result = audit([model("half", change=whole_prompts_alone)], rows(60))
    outcomes = [
        level(result, name).loc["half", "outcome"] for name in ("prediction", "attribution")
    ]
    assert outcomes == ["undecided", "fails"]
    assert result.recommendation.headline.startswith("No candidate explains target.")
    assert "For attribution, half fails" in result.recommendation.caution


def test_the_figures_that_decide_lead(audit):
    result = audit([model("good", 0.9)], rows(180))
    edits, answers = (level(result, name).loc["good"] for name in ("attribution", "prediction"))
    shares = (f"{share:.0%}" for share in (edits["top1"], answers["same_label"], 1))
    figures = result._results.audit.figures
    fidelities = (f"{edits[column]:.2f}" for column in ("value", "beyond_floor"))
    assert [figure.value for figure in figures] == [*fidelities, *shares]
    assert result.summary.split("\n\n")[1].splitlines() == list(map(str, figures))
    assert result.recommendation.next_step is None


def test_a_served_model_that_has_changed_closes_the_gate(audit):
    result = audit([model("a"), model("b")], rows(180, 1), unit="none")
    required = [typed(result).levels["prediction"]]
    passed = [Gate(required, names, "target").passed for names in (["a"], ["a", "b"], ["target"])]
    assert passed == [True, False, False]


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
