"""An audit in CI: the gate, the bar on labels, and the comparison with an earlier audit."""

import numpy as np
import pandas as pd
import pytest
from support.made_up import level, logits, model, rows

from jaxfid import JaxfidError
from jaxfid.config.audit import AuditSettings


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
