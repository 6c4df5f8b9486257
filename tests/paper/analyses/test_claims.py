"""The table across tasks, and the paper's claims, on runs that were built to agree or not."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_expit
from support.studies import invented, study_of

from jaxfid.config.presets import Presets
from jaxfid.core import SPELLINGS, ModelInfo
from jaxfid.paper.analyses import catalogue, checks
from jaxfid.paper.analyses.base import Finding
from jaxfid.paper.analyses.checks import CLAIMS, Evidence
from jaxfid.paper.analyses.claims import by_claim, by_task, opening_of
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

YES, NO, OPEN, UNTESTED = "borne out", "not borne out", "undecided", "not tested by this run"
OF_SCORES = [
    *("predictions_over_attributions", "family", "low_attributions", "size_over_direction"),
    *("attention_over_attributions", "inversion", "attention_methods", "final_norm"),
    "confidence",
]


def log_probs(values):
    table = np.full((len(values), 2, SPELLINGS), np.nan)
    table[..., 0] = log_expit(np.c_[values, -values])
    return {"log_probs": table.reshape(len(values), -1)}


def built(as_the_paper, prompts=400, name="boolq"):
    """Four models in two families. Each figure is as the paper finds it, or else the reverse."""
    random, study = np.random.default_rng(0), invented(models=1, prompts=prompts).study
    owner, sign = study.owner, np.where(study.prompts["answer"] == "true", 1, -1)
    sure, (effect, size, angle, look) = (
        random.uniform(size=prompts),
        random.normal(size=(4, len(owner))),
    )
    habits = random.normal(size=(2, prompts))

    def noisy(values, paper, reverse):
        return values + (paper if as_the_paper else reverse) * random.normal(size=len(values))

    def scores(number):
        if as_the_paper:
            log_odds = noisy(sign * (4 + 4 * sure) + 1.5 * habits[number // 2], 1, 0)
        else:  # They agree on how sure to be, and less on the answer.
            size_of = 1 + 9 * sure + 0.3 * random.normal(size=prompts)
            flips = np.where(habits[number % 2] > 0.5, -1, 1)
            log_odds = sign * size_of * flips * np.where(random.uniform(size=prompts) < 0.1, -1, 1)
        attribution = noisy(effect, 3 * (1 - sure[owner]), 0.8 * sure[owner])
        attention = noisy(look, 0.1, 0) if as_the_paper else noisy(effect, 0, 0.01)
        signals = {
            "delta_norm": noisy(size, 0.2, 2),
            "alignment": noisy(angle, 2, 0.2),
            "attention_mean": attention,
            "attention_max": noisy(attention, 0.2, 2),
            "attention_rollout": noisy(attention, 2, 0.2),
            "direct": noisy(0 * effect, 4, 1),
            "indirect": noisy(0 * effect, 1, 4),
        }
        edited = log_probs(log_odds[owner] - attribution)
        edited |= {key: values[:, None] for key, values in signals.items()}
        return ModelScores(
            ModelInfo("ab"[number // 2], number < 3), log_probs(log_odds), edited, owner
        )

    models = {f"model-{number}": scores(number) for number in range(4)}
    return Comparison(replace(study, models=models, task=replace(study.task, name=name)))


@pytest.fixture(scope="module")
def runs():
    return built(True), built(False, name="reverse")


@pytest.fixture(scope="module")
def opening(runs):
    return opening_of([(one, []) for one in runs])


def findings_of(tables):
    return [Finding(replace(catalogue()["cka"], name=k), v, {}) for k, v in tables.items()]


def median_r2(series):
    return np.median([np.corrcoef(x, y)[0, 1] ** 2 for x, y in combinations(series, 2)])


def test_the_table_across_tasks_has_the_median_of_each_kind_of_pair(runs, opening):
    table = opening.fidelity.set_index(["task", "group", "metric"]).sort_index()
    for run in runs:
        models, own = list(run.study.models.values()), table.loc[run.study.task.name]
        line = own.loc["all pairs", "attr"]
        assert line["value"] == pytest.approx(median_r2([one.attribution for one in models]))
        assert line["lo"] < line["value"] < line["hi"] and line["pairs"] == 6
        closed = [median_r2([one.log_odds, models[3].log_odds]) for one in models[:3]]
        assert own.loc[("open to closed", "pred"), "value"] == pytest.approx(np.median(closed))
    assert opening.metrics[:4] == ["pred", "attr", "mag", "align"]


def test_each_claim_can_be_borne_out_and_can_fail(runs, opening):
    lines = opening.claims_by_task.set_index(["task", "claim"])
    outcomes = lines["outcome"].unstack(level=0).loc[OF_SCORES]
    assert outcomes["boolq"].to_dict() == dict.fromkeys(OF_SCORES, YES)
    # Attention that equals the attributions also agrees better than they do.
    expected = dict.fromkeys(OF_SCORES, NO) | {"attention_over_attributions": YES}
    assert outcomes["reverse"].to_dict() == expected
    models = runs[0].study.models.values()
    lead = median_r2([m.log_odds for m in models]) - median_r2([m.attribution for m in models])
    assert lines.loc[("boolq", OF_SCORES[0]), "margin"] == pytest.approx(lead)

    overall = opening.claims.set_index("claim")
    assert overall.loc["family", "outcome"] == "mixed"
    assert overall.loc["family", "found"].endswith("Borne out on boolq. Not borne out on reverse")
    assert overall["outcome"].tolist()[len(OF_SCORES) + 1 :] == [UNTESTED] * 6
    assert overall.loc["depth", "found"] == "it needs depth among the analyses"
    assert len(overall) == len(CLAIMS)


@pytest.mark.parametrize(("knowing", "outcome"), [((3, 3), YES), ((0, 0), OPEN), ((1, -1), NO)])
def test_agreement_is_owed_to_the_answer_only_if_the_models_know_it(knowing, outcome):
    random, study = np.random.default_rng(0), invented(models=2, prompts=400, each=0).study
    sign, shared = np.where(study.prompts["answer"] == "true", 1, -1), random.normal(size=400)
    odds = [own * sign + 2 * shared + random.normal(size=400) for own in knowing]
    models = {
        name: replace(scores, original=log_probs(own))
        for (name, scores), own in zip(study.models.items(), odds, strict=True)
    }
    found = checks.within_answers(Evidence(Comparison(replace(study, models=models))))
    within = np.mean([median_r2([own[sign == side] for own in odds]) for side in (1, -1)])
    assert found.value == pytest.approx(median_r2(odds) - within)
    assert {True: YES, None: OPEN, False: NO}[found.holds] == outcome


def test_early_agreement_and_unchanged_answers_bear_nothing_out(runs):
    rising = pd.DataFrame({"metric": "attr", "depth": [0.5, 1], "value": [0.6, 0.7]})
    unchanged = {"measure": "change in accuracy", "whose_prompt": "another model's", "n": 400}
    tables = {
        "depth": rising.assign(lo=rising["value"] - 0.01, hi=rising["value"] + 0.01),
        "transfer_means": pd.DataFrame([unchanged]).assign(value=0.0, lo=0.0, hi=0.0),
    }
    evidence = Evidence(runs[0], findings_of(tables))
    assert (checks.depth(evidence).holds, checks.transfer(evidence).holds) == (False, None)


def test_few_prompts_decide_nothing_and_one_model_has_no_opening(opening):
    few = opening_of([(built(True, prompts=25, name="few"), [])])
    claims = few.claims
    assert set(claims["outcome"]) == {OPEN, UNTESTED}
    assert claims["found"].iloc[0].endswith("on only 25 prompts")
    lines = pd.concat([few.claims_by_task, opening.claims_by_task.query("task == 'boolq'")])
    first = by_claim(lines).iloc[0]
    assert (first["outcome"], first["found"][:8]) == (OPEN, "On boolq")
    assert opening_of([(invented(models=1), [])]) is None


@pytest.mark.parametrize("shape", [{"prompts": 1}, {"each": 0}, {"task": "race"}])
def test_any_run_has_an_outcome_or_a_reason_for_every_claim(shape):
    opening = opening_of([(invented(**{"prompts": 8} | shape), [])])
    assert opening.claims["found"].str.len().min() > 0
    assert not opening.claims["found"].str.contains(r"\bnan\b").any()


@pytest.mark.parametrize(("side", "outcome"), [(1, YES), (-1, NO), (0.01, OPEN)])
def test_claims_that_rest_on_a_costly_analysis(runs, side, outcome):
    def table(values, **columns):
        values = np.array(values)
        ends = {"value": values, "lo": values - 0.02, "hi": values + 0.02}
        return pd.DataFrame(ends | columns | {"n": 400})

    lead = 0.2 * side
    tables = {
        "depth": table([0.1, 0.3, 0.9, 0.6 + lead], metric="attr", depth=[0, 0.5, 0.8, 1]),
        "depth_gain": table([-lead, lead]),
        "condition_fidelity": table(
            [0.3 + lead, 0.3], group="all pairs", set="candidates", metric=["pred", "attr"]
        ),
        "transfer_means": table(
            [lead, 0.01 - lead], measure="change in accuracy", whose_prompt=["its own", "another"]
        ),
        "cka": table([0], metric="pred", r=0.9 * side, p_value=0.04 / abs(side) ** 0.5),
    }
    lines = by_task(runs[0], findings_of(tables)).set_index("claim")
    costly = ["depth", "depth_gain", "system_prompts", "transfer", "cka"]
    assert lines["outcome"][costly].to_dict() == dict.fromkeys(costly, outcome)


def test_the_released_scores_show_the_transposed_error_and_test_only_some_claims(published_dir):
    names = [f"published:qwen2.5-{size}-instruct" for size in ("0.5b", "7b", "14b")]
    values = {"models": names, "ablation": {"scope": "all"}, "bootstrap": {"resamples": 50}}
    comparison = Comparison(study_of(Presets().task("boolq"), **values))
    errors = catalogue()["nrmse"].run(comparison).table.query("metric == 'pred'")
    errors = errors.set_index(["surrogate", "target"])["value"]
    assert errors[names[0], names[2]] == pytest.approx(1, abs=0.05)
    assert errors[names[2], names[0]] == pytest.approx(15.2, abs=1)
    claims = opening_of([(comparison, [])]).claims.set_index("claim")
    assert claims.loc["within_answers", "outcome"] == YES
    # These runs' attributions are of the system prompt, and test nothing that the paper says.
    assert claims.loc["predictions_over_attributions", "outcome"] == UNTESTED
