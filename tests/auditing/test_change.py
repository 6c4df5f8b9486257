"""The comparison with an earlier audit."""

from types import SimpleNamespace

import pandas as pd
import pytest
from support.made_up import level, logits, model, rows
from support.simulated import codes, typed

from jaxfid import FunctionScorer, JaxfidError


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
    assert codes(now) & {"rose", "fell"} == {"fell"}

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
        (tmp_path / f"{name}evidence.npz").write_bytes(typed(result).record.to_bytes())

    shuffled = run(data[39:4:-1], "second", tmp_path).change.iloc[0]
    assert shuffled["prompts"] == 35
    assert shuffled[["difference", "lo", "hi"]].tolist() == pytest.approx([0] * 3, abs=1e-6)
    other = run([{"text": f"Other {n}."} for n in range(40)], "third", tmp_path)
    assert other.change["difference"].isna().all()
    assert [each.obstacle for each in typed(other).change.differences] == ["other task"]
    assert "not_compared" in codes(other)
