"""A served model that changes is never pooled with its other versions."""

import json
import math
import warnings
from pathlib import Path

import numpy as np
import pytest
from support.api_rig import LABELS, answer, assert_true_scores, both_sdks, codes, jobs, rows
from support.api_servers import log_odds

import jaxfid

MARCH, JUNE = 1772323200, 1780272000


def changed(text):
    return -log_odds(text[::-1])


def version(name):
    """m-1 says `log_odds`, in March; any other version says `changed`, in June."""

    def respond(call):
        odds, created = (
            (log_odds(call.user), MARCH) if name == "m-1" else (changed(call.user), JUNE)
        )
        reply = call.listing([("yes", -np.logaddexp(0, -odds)), ("no", -np.logaddexp(0, odds))])
        if call.gemini:
            date = "2026-03-01T00:00:00Z" if created == MARCH else "2026-06-01T00:00:00.5Z"
            reply.body |= {"modelVersion": name, "createTime": date}
        else:
            reply.body |= {"model": name, "created": created}
        return reply

    return respond


@pytest.mark.slow
@both_sdks
def test_two_runs_on_one_store_then_choosing_then_updating(rig):
    texts = rows(5)
    rig.server.respond = version("m-1")
    assert rig.score(texts[:3]).notes == []
    rig.server.respond = version("m-2")
    found = rig.score(texts)
    assert_true_scores(found, texts, left_out={3, 4})
    (note,) = found.notes
    assert note.code == "mixed_versions"
    assert all(fact in note for fact in ("2026-03-01 00:00", "2026-06-01 00:00", "3, 4"))

    assert_true_scores(rig.score(texts, version="m-2"), texts, {0, 1, 2}, changed)
    assert codes(rig.score(texts, version="m-9").notes) == ["mixed_versions", "version_absent"]
    assert len(rig.calls) == 15

    for settings in ({"update_version": True}, {"update_version": True}, {}):
        found = rig.score(texts, **settings)
        assert_true_scores(found, texts, truth=changed)
        assert (found.notes, len(rig.calls)) == ([], 24)
    assert_true_scores(rig.score(texts, version="m-1"), texts, left_out={3, 4})


def test_an_exact_copy_scores_one_when_the_version_changes_within_a_row(rig, tmp_path, caplog):
    def copy(prompt):
        odds = log_odds(prompt.user)
        return {"yes": -np.logaddexp(0, -odds), "no": -np.logaddexp(0, odds)}

    rig.server.respond = lambda call: version("m-1" if call.number < 22 else "m-2")(call)
    models, options = [rig.id, jaxfid.FunctionScorer("copy", copy)], rig.options(concurrency=1)
    options["settings"]["analyses"] = []
    with pytest.warns(UserWarning, match=r"m-1 \(22 scores.* m-2 \(14 scores"):
        found = jaxfid.compare(models, rows(12), out=tmp_path / "out", **options)
    assert caplog.text.count("is answering as m-1 and as m-2") == 1
    figures = found.fidelity.query("statistic == 'r2' and metric in ['pred', 'attr']")
    assert len(figures) >= 4 and figures["value"].tolist() == pytest.approx([1] * len(figures))
    own = found.segments.query("model == 'openai:m'")
    assert own["attribution"].notna().tolist() == [True] * 14 + [False] * 10
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())["models"][rig.id]
    assert (manifest["served_as"], manifest["served_version"]) == (["m-1", "m-2"], "m-1")
    spans = [
        (span["version"], span["scores"], span["first"]) for span in manifest["served_periods"]
    ]
    assert spans == [("m-1", 22, "2026-03-01 00:00"), ("m-2", 14, "2026-06-01 00:00")]
    assert "m-2 (14 scores" in (tmp_path / "out" / "report.html").read_text()


def test_the_released_stores_replies_are_sorted_by_version_for_nothing(rig):
    texts = rows(3)
    rig.store_as_released(texts[:2], version("m-1"))
    rig.store_as_released(texts[2:], version("m-2"))
    found = rig.score(texts, unit="none")
    expected = [*map(log_odds, texts[:2]), math.nan]
    np.testing.assert_allclose(found.prompts["log_odds"], expected)
    assert codes(found.notes) == ["unpinned", "mixed_versions"]
    assert not rig.calls
    rig.server.respond = version("m-2")
    found = rig.score(texts, unit="none", update_version=True)
    np.testing.assert_allclose(found.prompts["log_odds"], list(map(changed, texts)))
    assert len(rig.calls) == 2


def test_system_prompts_are_compared_on_one_version(rig, cli):
    rig.server.respond = lambda call: version("m-1" if call.system == "Judge." else "m-2")(call)
    Path("rows.json").write_text(json.dumps([{"text": text} for text in rows(4)]))
    Path("given.yaml").write_text("candidates: [Be brief.]")
    run = cli(
        *("+experiment=system_prompts", "system_prompts.path=given.yaml", "task=custom"),
        *("task.path=rows.json", "task.template={text}", "task.labels=[yes,no]", "analyses=[]"),
        *("task.system=Judge.", "task.answer=null", "models=[openai:m]", f"api.base_url={rig.url}"),
        "bootstrap.resamples=20",
    )
    assert run.table("conditions.parquet")["shift"].isna().tolist() == [True] * 4
    assert "m-2 (4 scores" in run.text and "rest on m-1" in " ".join(run.text.split())


def test_fingerprints_are_named_and_pooled(rig):
    def respond(call):
        reply = answer(call)
        reply.body["system_fingerprint"] = "fp_b" if call.number % 3 else "fp_a"
        return reply

    rig.server.respond = respond
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = jaxfid.score(rig.id, rows(2), **rig.options())
    assert_true_scores(found, rows(2))
    assert codes(found.notes) == ["pooled_fingerprints"]
    assert any("fp_b (4 scores), fp_a (2 scores)" in str(one.message) for one in caught)


def test_a_repeat_from_another_version_is_not_noise(rig):
    rig.server.respond = lambda call: version(f"m-{1 + call.number}")(call)
    (score,) = rig.run(jobs(1), LABELS, repeat=True)
    assert score.served.version == "m-1"
    assert np.isnan(score.values["repeat_log_probs"]).all()
