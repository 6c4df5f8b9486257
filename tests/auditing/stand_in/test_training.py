"""The stand-in's figures, on scores with a known truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_expit
from sklearn.metrics import r2_score
from support.studies import invented, study_of

from jaxfid.auditing.stand_in.inputs import Reader, kind_tag
from jaxfid.auditing.stand_in.training import fit_stand_in
from jaxfid.auditing.top import segment_kinds
from jaxfid.auditing.verdict import judge
from jaxfid.config.presets import Presets
from jaxfid.config.settings import Settings, StandInSettings
from jaxfid.core import SPELLINGS, ModelInfo, Signal
from jaxfid.core.errors import JaxfidError
from jaxfid.report.estimates import StandIn
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

EACH = 4
ESTIMATES = ["predicted", "lo", "hi", "top"]


def scores(log_odds, attributions, kind="local", **signals):
    owner = np.repeat(np.arange(len(log_odds)), EACH)

    def log_probs(values):
        table = np.full((len(values), 2, SPELLINGS), np.nan)
        table[..., 0] = log_expit(np.c_[values, -values])
        return {"log_probs": table.reshape(len(values), -1)}

    edited = log_probs(log_odds[owner] - attributions.ravel())
    edited |= {name: values.reshape(-1, 1) for name, values in signals.items()}
    info = ModelInfo("family", kind == "local", details={"kind": kind})
    return ModelScores(info, log_probs(log_odds), edited, owner)


def world(prompts=200, noise=0.3, last=1):
    """The target's log-odds and attributions, and a candidate that sees them through noise."""
    random = np.random.default_rng(0)
    truth = random.standard_t(5, (prompts, EACH)) * [1, 1, 1, last]
    seen = truth + noise * random.normal(size=truth.shape)
    return truth.sum(1), truth, scores(seen.sum(1), seen)


def fitted(log_odds, truth, candidates, edit=lambda study: study, **settings):
    study = invented(models=1, prompts=len(truth), each=EACH).study
    models = {**candidates, "target": scores(log_odds, truth, "api")}
    comparison = Comparison(edit(replace(study, models=models)), "target")
    return StandIn.of(trained(comparison, **settings), comparison.study)


def trained(comparison, **settings):
    settings = Settings(stand_in=StandInSettings(**settings))
    return fit_stand_in(comparison, judge(comparison, comparison.target, settings), settings, {})


def codes(stand_in):
    return {sentence.code for sentence in stand_in._description if hasattr(sentence, "code")}


def line(stand_in, predictor="stand-in", calls=1):
    return stand_in.figures.set_index(["predictor", "calls"]).loc[predictor, calls]


def held(table, end=""):
    return table["actual"].between(table["lo" + end], table["hi" + end])


def true_tops(table):
    return table.loc[table["actual"].abs().groupby(table["row"]).idxmax()]


def test_the_figures_are_those_of_the_table():
    log_odds, truth, good = world(last=6)
    unrelated = scores(log_odds[::-1], truth[::-1])
    found = fitted(log_odds, truth, {"unrelated": unrelated, "good": good}, coverage=0.8)
    table = found.table
    np.testing.assert_allclose(table["actual"], truth.ravel(), atol=1e-9)
    for calls, end in {1: "", 0: "_no_call"}.items():
        own = line(found, calls=calls)
        assert own["r2"] == pytest.approx(r2_score(truth.ravel(), table["predicted" + end]))
        assert own["r2_lo"] < own["r2"] < own["r2_hi"]
        assert own["covered"] == pytest.approx(held(table, end).mean())
        whole = held(table, end).groupby(table["row"]).all().mean()
        assert own["covered_prompts"] == pytest.approx(whole) == pytest.approx(0.8, abs=0.07)
        assert line(found, "best single model", calls)["models"] == "good"
    assert line(found)["r2"] > 0.97 > line(found, "no model")["r2"]

    assert (table["dominant"] == (table["ordinal"] == EACH - 1)).all()
    others = table[~table["dominant"]]
    assert table.index[table["top"]].equals(
        pd.Index(others["predicted"].abs().groupby(others["row"]).idxmax())
    )
    assert line(found)["top1"] == true_tops(others)["top"].mean()
    assert found._trained.dominant == ("position", "last")
    assert not table.filter(like="trusted").any(axis=None)


def test_the_intervals_hold_on_the_top_segments_and_where_the_target_is_wrong():
    """The candidate misses by more on one segment of each prompt, and on the target's mistakes."""
    random = np.random.default_rng(0)
    seen, wrong = random.normal(size=(1000, EACH)), random.uniform(size=1000) < 0.2
    missed = 0.2 * random.normal(size=seen.shape) * np.where(wrong, 3, 1)[:, None]
    missed[np.arange(1000), random.integers(EACH, size=1000)] *= 4
    truth, log_odds = seen + missed, random.normal(size=1000)

    def answered(study):
        answers = np.array(study.task.labels)[((log_odds < 0) ^ wrong).astype(int)]
        return replace(study, answers=dict(enumerate(answers.tolist())))

    found = fitted(log_odds, truth, {"good": scores(log_odds, seen)}, answered)
    mistakes = found.table[wrong[found.table["row"]]]
    for calls, end in {1: "", 0: "_no_call"}.items():
        for table in (found.table, mistakes):
            assert held(table[table["top" + end]], end).mean() >= 0.9
            assert held(true_tops(table), end).mean() >= 0.89
        whole = held(mistakes, end).groupby(mistakes["row"]).all().mean()
        assert line(found, calls=calls)["covered_prompts_wrong"] == pytest.approx(whole)
        assert whole == pytest.approx(0.9, abs=0.03)
    assert line(found)["top1_wrong"] == true_tops(mistakes)["top"].mean() < line(found)["top1"]


def test_nothing_about_a_prompt_rests_on_its_own_true_values_or_on_its_repeats():
    log_odds, truth, good = world(prompts=100)

    def repeated(study):
        return replace(study, conversations=study.conversations | {1: study.conversations[0]})

    before = fitted(log_odds, truth, {"good": good}, repeated).table
    truth[:2], log_odds[1] = [[40, -30, 0, np.nan], [-9, 9, 50, 1]], 25
    after = fitted(log_odds, truth, {"good": good}, repeated).table
    without_a_call = [f"{name}_no_call" for name in ESTIMATES]
    for row, columns in {0: ESTIMATES + without_a_call, 1: without_a_call}.items():
        own = before["row"] == row
        pd.testing.assert_frame_equal(before.loc[own, columns], after.loc[own, columns])
    assert (before["hi"] != after["hi"]).mean() > 0.7


def test_a_candidate_that_knows_nothing_is_said_to():
    log_odds, truth, _ = world(prompts=60)
    found = fitted(log_odds, truth, {"unrelated": scores(log_odds[::-1], truth[::-1])})
    assert line(found, calls=0)["r2"] < 0.02
    assert "not_above_baseline" in codes(found)


def test_the_line_with_no_model_gets_what_place_and_the_call_alone_give():
    noise = np.random.default_rng(0).normal(size=(400, EACH))
    truth = 5 + noise + [2, 0, 0, 0]
    found = fitted(truth.sum(1), truth, {"unrelated": scores(noise.sum(1)[::-1], noise[::-1])})
    # Of a variance of 1.75, the place has 0.75, and the prompt's sum a quarter of the rest.
    assert line(found, "no model", 0)["r2"] == pytest.approx(0.75 / 1.75, abs=0.04)
    assert line(found, "no model", 1)["r2"] == pytest.approx(1 / 1.75, abs=0.04)


def test_a_new_signal_enters_by_itself_and_a_closed_candidate_only_by_name():
    log_odds, truth, _ = world(prompts=40)
    blind = scores(log_odds[::-1], truth[::-1], hunch=-3 * truth)
    candidates = {"blind": blind, "closed": scores(log_odds, truth, "api")}

    def with_signal(study):
        return replace(study, signals=(*study.signals, Signal("hunch", "segment", metric="hunch")))

    found = fitted(log_odds, truth, candidates, with_signal)
    assert line(found)["models"] == "blind"
    assert line(found, calls=0)["r2"] > 0.99
    assert found._trained.left_out == ["closed"] and "closed_left_out" in codes(found)
    named = fitted(log_odds, truth, candidates, models=["closed"])
    assert line(named)["models"] == "closed"


def test_what_is_missing_is_null_or_falls_back_on_no_call():
    log_odds, truth, _ = world(prompts=60)
    seen = truth.copy()
    seen[2, 1], truth[3, 0], log_odds[4:9] = np.nan, np.nan, np.nan
    found = fitted(log_odds, truth, {"copy": scores(np.zeros(60), seen)})
    table = found.table.set_index(["row", "ordinal"])
    assert table.loc[(2, 1), ["predicted", "lo", "hi", "calls"]].isna().all()
    assert table.loc[(3, 0), "predicted"] == pytest.approx(seen[3, 0], abs=0.02)
    assert (table.loc[4:8, "calls"] == 0).all()
    assert table.loc[4:8, "predicted"].equals(table.loc[4:8, "predicted_no_call"])
    assert line(found)["n"] == 55 * EACH - 2
    assert found._trained.learnt_share == (55 * EACH - 2) / (60 * EACH)
    assert "low_coverage" in codes(found)


def test_it_declines_with_a_reason(monkeypatch):
    log_odds, truth, good = world(prompts=30)
    few = fitted(log_odds[:29], truth[:29], {"copy": scores(log_odds[:29], truth[:29])})
    assert few.reason.code == "few_prompts" and "29" in few.reason
    assert few.table.empty and not few.files()
    with pytest.raises(JaxfidError, match="30 distinct"):
        few.save("never.json")
    assert fitted(log_odds, 0 * truth, {"good": good}).reason.code == "constant"
    study = invented(models=1, prompts=30, each=EACH).study
    study = replace(study, models={"good": good, "target": scores(log_odds, truth, "api")})
    verdict = judge(comparison := Comparison(study, "target"), "target", Settings())
    monkeypatch.setattr(ModelScores, "sampled", property(lambda one: not one.info.open_weights))
    assert fit_stand_in(comparison, verdict, Settings(), {}).code == "sampled"


def test_gpt_4o_on_the_released_boolq_scores(published_dir, tmp_path):
    llamas = ["llama3.1-8b", "llama3.1-70b", "llama3.3-70b", "llama4-maverick-17b-128e"]
    models = [*(f"published:{name}-instruct" for name in llamas), target := "published:gpt-4o"]
    study = study_of(
        Presets().task("boolq"), models=models, store=str(tmp_path), bootstrap={"resamples": 20}
    )
    table = trained(Comparison(study, target)).estimates
    known = table.dropna(subset=["actual", "predicted"])
    assert r2_score(known["actual"], known["predicted"]) >= 0.79
    assert not table.filter(like="trusted").any(axis=None)
    wrong = known["row"].isin(study.prompts["row"][study.correctness(target) == 0])
    for end in ("", "_no_call"):
        for part in (known, known[wrong]):
            assert held(part[part["top" + end]], end).mean() >= 0.9
            assert held(true_tops(part), end).mean() >= 0.9


def test_each_kind_of_segment_is_found_again_by_a_tag_that_holds_no_text():
    study = invented(models=1, prompts=20, each=EACH).study
    place = study.segments["ordinal"]
    segments = study.segments.assign(
        role=np.where(place == 0, "system", "user"),
        field=place.map({0: "docs", 1: "docs", 2: "question"}).astype("string"),
        text=study.segments["text"].mask(place == 3, " A secret. "),
    )
    study = replace(study, segments=segments)
    kinds, reader = segment_kinds(study), Reader(study, {})
    assert {kind.group for kind in kinds} == {"field", "role", "recurring text", "position"}
    for kind, members in kinds.items():
        assert reader.tagged(kind_tag(kind)).tolist() == members.tolist()
        assert "secret" not in kind_tag(kind)
