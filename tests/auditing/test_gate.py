"""An audit in CI: the gate, the bar on labels, and the comparison with an earlier audit."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.made_up import level, logits, model, rows

from jaxfid import FunctionScorer, JaxfidError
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
    assert "harsh fails by its labels" in result.summary
    assert result.passed and result.recommendation.model == "fair"

    result = audit(judges[:1], unit="none", settings=gated)
    assert result.passed is False and result.recommendation.model is None
    assert "by its labels" in result.recommendation.caution


def test_with_no_bar_on_labels_a_harsher_judge_is_not_preferred_or_overpraised(audit):
    harsh = model("harsh", change=lambda values, text: values + np.array([-9, 0]))
    assert audit([harsh, model("fair", 0.9)], unit="none").recommendation.model == "fair"
    assert "how it leans, but not which label it gives." in audit([harsh]).recommendation.headline


def test_what_was_not_measured_is_not_said_to_fail(audit):
    headline = audit([model("poor", 0)], unit="none").recommendation.headline
    assert headline == "No candidate is a faithful surrogate for target in what was measured."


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
    assert run.code == 3 and "not met for attribution (it was not measured)" in run.text
    assert run.json("verdict.json")["gate"]["passed"] is False


@pytest.mark.parametrize(("seeds", "status"), [("3,0", 3), ("3,1", 1), ("0,0", 0)])
def test_in_a_sweep_a_closed_gate_is_no_error_and_hides_none(cli, monkeypatch, seeds, status):
    def execute(config):
        if error := {1: JaxfidError("It broke."), 3: NotQualified()}.get(config.audit.seed):
            raise error

    monkeypatch.setattr("jaxfid.cli.entry._execute", execute)
    run = cli("-m", f"audit.seed={seeds}", fails=bool(status))
    assert run.code == status and ("Error executing job" in run.text) == (status == 1)


def test_pairing_shows_a_change_that_the_two_intervals_hide(audit, tmp_path):
    def slipping(name, size):
        return model(name, change=lambda values, text: values + size * logits(text, "slip"))

    data = pd.DataFrame(rows(70))
    before = audit([slipping("a", 0.6), slipping("same", 0.3)], data[:60], out=tmp_path / "old")
    # Other rows too, in another order, and one candidate in place of another.
    earlier = {"audit.earlier": tmp_path / "old"}
    now = audit([slipping("b", 0.66), slipping("same", 0.3)], data[:9:-1], settings=earlier)
    table = now.change.query("figure == 'fidelity'").set_index(["level", "candidate"])
    assert set(table["prompts"]) == {50}
    line = table.loc["attribution", "b"]
    for result, name, column in ((before, "a", "earlier"), (now, "b", "now")):
        segments = result.segments[result.segments["text"].str.contains(r"Item [1-5]\d ")]
        values = segments.pivot(index="text", columns="model", values="attribution")
        assert line[column] == pytest.approx(values.corr().loc[name, "target"] ** 2)
    assert (line["earlier_candidate"], line["change"]) == ("a", "worse")
    assert level(now, "attribution").loc["b", "hi"] > level(before, "attribution").loc["a", "value"]
    assert set(now.change.query("candidate == 'same'")["change"]) == {"unclear"}
    assert "For b, in place of a, the attribution fidelity fell" in now.summary

    (tmp_path / "old" / "evidence.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(JaxfidError, match="Rebuild that audit"):
        audit([model("a")], settings=earlier)
    with pytest.raises(JaxfidError, match="must be the output folder of an audit"):
        audit([model("a")], settings={"audit.earlier": tmp_path})


def test_an_earlier_audit_is_paired_by_task_and_by_what_tells_its_prompts_apart(audit, tmp_path):
    def reading(name, r2):
        inner = model(name, r2).function
        return FunctionScorer(name, lambda one: inner(SimpleNamespace(user=one.system)))

    def run(data, task, folder=None):
        """Every row asks the same, of a document in its system prompt."""
        settings = {"task.name": task, "audit.earlier": folder}
        chats = [[("system", row["text"]), ("user", "Is it so?")] for row in data]
        models = {"candidates": [reading("a", 0.6)], "target": reading("target", 1)}
        return audit(**models, data=chats, unit="none", settings=settings)

    data = rows(80, 1)
    for name, result in {"": run(data[40:], "first"), "second_": run(data[:40], "second")}.items():
        (tmp_path / f"{name}evidence.npz").write_bytes(result._results.verdict.record.to_bytes())

    shuffled = run(data[39:4:-1], "second", tmp_path).change.iloc[0]
    assert shuffled["prompts"] == 35
    assert shuffled[["difference", "lo", "hi"]].tolist() == pytest.approx([0] * 3, abs=1e-6)
    other = run([{"text": f"Other {n}."} for n in range(40)], "third", tmp_path)
    assert other.change["difference"].isna().all()
    assert "it is of the task first, and shares no text with third" in other.summary
