"""Audits of a model that gives only text."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from support import sampled
from support.made_up import logits, rows
from support.readers import figure, results_of

from jaxfid import FunctionScorer, JaxfidError
from jaxfid.auditing.verdict import judge
from jaxfid.config.settings import BootstrapSettings, Settings
from jaxfid.core import ModelInfo
from jaxfid.report.folder import OutputFolder
from jaxfid.report.tables import audit_tables
from jaxfid.signals.outputs import SAMPLED_ATTR
from jaxfid.stats.sampled import Layout, Pairing, Rescaling, Scale
from jaxfid.study.attributions import Attributions
from jaxfid.study.fidelity import Comparison
from jaxfid.study.versions import provenance

LABELS = ["1", "2", "5"]
TASK = {"template": "{text}", "labels": LABELS}


def leanings(prompt, seed="target"):
    return 2 * logits(prompt.user, seed, 3)[: len(prompt.options or LABELS)]


def speaker(name="closed", refusing=0.0):
    random = np.random.default_rng(0)

    def replies(prompt):
        said = random.choice(prompt.options or LABELS, 8, p=softmax(leanings(prompt)))
        return ["Sorry." if random.random() < refusing else f"**{one}**" for one in said]

    return FunctionScorer(name, replies)


def model(name, seed="target"):
    """Less sure than the target, and shifted, neither of which may count against it."""

    def log_probs(prompt):
        own = leanings(prompt, seed) / 3
        own[0] += 1
        return dict(zip(prompt.options or LABELS, log_softmax(own), strict=True))

    return FunctionScorer(name, log_probs)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    models = [model("copy"), model("other", "other"), speaker(refusing=0.04)]
    out = OutputFolder(folder / "out")
    result = results_of(folder / "store", models, rows(80), TASK, out, target="closed")
    return result, folder / "out"


def test_a_copy_clears_the_bar_under_a_name_of_its_own(audit):
    lines = audit[0].audit_tables["verdict"].set_index(["level", "candidate"])
    for level, metric in (("prediction", "sampled_pred"), ("attribution", "sampled_attr")):
        copy, other = lines.loc[level, "copy"], lines.loc[level, "other"]
        assert (copy["metric"], copy["held_back"], copy["rank"]) == (metric, "few prompts", 1)
        assert copy["value"] > 0.95 and (other["outcome"], other["rank"]) == ("fails", 2)
    assert audit[0].audit.levels["attribution"].statistic == "sampled fidelity"
    assert [note.code for note in audit[0].audit.cautions] == ["sampled"]


def test_counts_never_stand_as_log_odds(audit):
    result, out = audit
    table = result.comparison.table.dropna(subset="value")
    own = (table["surrogate"] == "closed") | (table["target"] == "closed")
    assert set(table.loc[own, "metric"]) == {"sampled_pred", "sampled_attr"}
    assert set(table.loc[~own, "metric"]) == {"pred", "attr"}
    for file, column in (("prompts", "log_odds"), ("segments", "attribution")):
        lines = pd.read_parquet(out / f"{file}.parquet").query("model == 'closed'")
        assert lines[column].isna().all()
        assert (lines.filter(like="count_").sum(axis=1) + lines["unlabelled"] == 8).all()


def test_saturation_and_replies_with_no_label_are_counted(audit):
    result, out = audit
    tables = [pd.read_parquet(out / f"{name}.parquet") for name in ("prompts", "segments")]
    lines = pd.concat(tables).query("model == 'closed'")
    counts, found = lines.filter(like="count_"), pd.read_csv(out / "sampling.csv").iloc[0]
    enough = counts.sum(axis=1) >= found["depth"]
    assert found["saturated_variants"] == (enough & ((counts > 0).sum(axis=1) == 1)).sum()
    assert found["unusable_variants"] == (~enough).sum()
    assert found["unlabelled_replies"] == (unlabelled := lines["unlabelled"].sum()) > 0
    (note,) = result.study.notes
    assert (note.code, note.severity) == ("unlabelled_replies", "warning")
    assert f"{unlabelled} of its 2,560" in note and "'Sorry.'" in note


def test_single_prompts_are_shown_on_the_scale_of_the_figure(audit):
    study = audit[0].study
    shown, replies = Attributions.of(study, "closed"), study.models["closed"].counts
    assert (shown.unit, shown.replies, shown.objective.kind) == ("leaning", 8, "choice")
    sure = replies.counts[:80].max(1) == 8
    assert shown.values["closed"][sure] == pytest.approx(np.log(2 * replies.depth + 1))
    assert np.isnan(shown.study.models["closed"].log_odds).all()
    written = pd.read_parquet(audit[1] / "segments.parquet").query("model == 'closed'")
    np.testing.assert_array_equal(written["sampled_change"], shown.by_segment["closed"])
    assert pd.DataFrame(shown.by_segment).corr().loc["copy", "closed"] > 0.85
    with_log_probs = Attributions.of(study, "copy")
    assert (with_log_probs.unit, with_log_probs.replies) == ("log-odds", None)


@pytest.mark.parametrize(
    "task",
    [TASK | {"readout": readout} for readout in ("choice", "expected", "first_two")]
    + [{"template": "{text}", "options": "own"}],
    ids=["choice", "expected", "first_two", "options"],
)
def test_every_readout_of_labels_can_be_sampled(task, tmp_path):
    data = [row | {"own": ["a", "b", "c"][: 2 + row["size"] % 2]} for row in rows(50)]
    result = results_of(tmp_path, [model("copy"), model("other", "other"), speaker()], data, task)
    found = result.comparison.agreement(SAMPLED_ATTR, [("copy", "closed"), ("other", "closed")])
    assert found.value("r2") == pytest.approx([1, 0], abs=0.1)
    assert ("sampled_model", "info") in [(note.code, note.severity) for note in result.study.notes]


def test_the_number_of_options_makes_no_fidelity():
    random, options = np.random.default_rng(0), np.tile([2, 6], 300)
    offered = np.arange(6) < options[:, None]
    own, other = np.where(offered, random.normal(size=(2, 600, 6)), -np.inf)
    counts = random.multinomial(8, softmax(own, axis=1))
    layout = Layout(np.zeros(0, int), np.arange(600), options)
    for log_probs, expected in ((own, 1), (other, 0)):
        pairing = Pairing(layout, Scale(8), counts, Rescaling(log_probs, counts, offered))
        assert pairing.figure(True, np.ones((1, 600))).r[0] == pytest.approx(expected, abs=0.08)


def test_a_target_that_often_gives_no_label_is_told_to_mend_that_first(tmp_path):
    sampling = results_of(tmp_path, [speaker(refusing=0.5)], rows(5), TASK).comparison.sampling
    assert "give a label more often" in sampling.sentences("closed")[-1]


def test_a_function_of_hard_labels_is_called_for_each_sample(tmp_path):
    calls = []

    def hard(prompt):
        calls.append(prompt)
        return LABELS[leanings(prompt).argmax()]

    models = [model("copy"), FunctionScorer("hard", hard, samples=2)]
    result = results_of(tmp_path, models, rows(40), TASK)
    assert len(calls) == 2 * 160 and figure(result, "sampled_attr")["value"] > 0.95
    assert "never vary" in result.study.notes[0]
    once = results_of(tmp_path, [models[0], replace(models[1], samples=1)], rows(5), TASK)
    assert "draw two or more" in figure(once, "sampled_attr")["note"]


def test_noisy_replies_call_for_more_replies(tmp_path):
    random = np.random.default_rng(0)
    coin = FunctionScorer("coin", lambda _: random.choice(LABELS, 4).tolist())
    sampling = results_of(tmp_path, [coin], rows(40), TASK).comparison.sampling
    assert sampling.saturation("coin").noise_share > 0.85
    assert "more replies would help" in sampling.sentences("coin")[-1]


def test_what_text_cannot_give_is_refused(tmp_path):
    mixed = itertools.cycle([["1"], {"1": 0.0}])
    for scorer, task, settings, message in [
        (FunctionScorer("m", lambda _: next(mixed)), TASK, {}, "for every prompt, or for none"),
        (speaker(), {"template": "{text}", "response": "kind"}, {}, "gives only text"),
        (speaker(), TASK, {"ablation": {"method": "subsets"}}, "leave_one_out"),
    ]:
        with pytest.raises(JaxfidError, match=message):
            results_of(tmp_path, [scorer], rows(2), task, **settings)


def test_stored_replies_are_refused_for_subsets(tmp_path):
    """With one segment a prompt, subsets have the very variants of leave-one-out."""
    data = [{"text": f"Review {number}."} for number in range(3)]
    results_of(tmp_path, [speaker()], data, TASK)
    with pytest.raises(JaxfidError, match="subsets needs log-probabilities"):
        results_of(tmp_path, [speaker()], data, TASK, ablation={"method": "subsets"})


def test_the_dates_are_those_of_the_version_that_was_kept(audit):
    periods = [
        {"version": "m-1", "pinned": "", "scores": 3, "first": "2027-01-01", "last": "2027-01-02"},
        {"version": "m-2", "pinned": "", "scores": 9, "first": "2027-02-01", "last": "2027-02-03"},
    ]
    details = {"served_version": "m-2", "served_pins": "", "served_periods": periods}
    study = audit[0].study
    api = replace(study.models["closed"], info=ModelInfo("m", False, details=details))
    assert provenance(replace(study, models=study.models | {"closed": api})) == [
        "The figures of closed rest on replies from m-2 (9 scores, 2027-02-01 to 2027-02-03 UTC)."
    ]


@pytest.mark.slow
def test_on_the_released_probabilities_a_copy_qualifies_and_a_real_model_does_not_fail(
    published_dir,
):
    study = sampled.released(published_dir, "gpt-4o", "llama3.3-70b-instruct")
    scores, real = study.models.values()
    log_odds, random = sampled.log_odds_in(scores), np.random.default_rng(0)
    edits = scores.log_odds[scores.owner] - random.permutation(scores.attribution)
    models = {
        "target": sampled.giving_text(scores, 8),
        "copy": scores,
        "real": real,
        "shuffled": sampled.giving_log_odds(scores, random.permutation(log_odds)),
        "shuffled edits": sampled.giving_log_odds(scores, np.r_[scores.log_odds, edits]),
    }
    verdict = judge(
        Comparison(replace(study, models=models, bootstrap=BootstrapSettings(200)), "target"),
        "target",
        Settings(),
    )
    lines = audit_tables(verdict)["verdict"].query("level == 'attribution'").set_index("candidate")
    assert lines.loc["copy", "outcome"] == "qualifies"
    assert lines.loc["real", ["outcome", "held_back"]].tolist() == ["undecided", "silent prompts"]
    assert lines.loc["shuffled", "outcome"] == lines.loc["shuffled edits", "outcome"] == "fails"
    assert lines.loc["copy", "value"] >= 0.95


def test_near_copies_widen_the_interval_and_leave_the_figure(tmp_path):
    study = results_of(tmp_path, [model("copy"), speaker()], rows(30), TASK).study
    merged = replace(study)
    vars(merged)["cluster"] = np.arange(30) % 3
    apart, together = (
        Comparison(each).agreement(SAMPLED_ATTR, [("copy", "closed")]) for each in (study, merged)
    )
    assert together.prompts == 3
    assert together.unbounded[0, 0] == pytest.approx(apart.unbounded[0, 0], abs=1e-9)
