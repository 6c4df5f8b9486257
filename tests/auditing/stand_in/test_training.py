"""The stand-in's figures, on scores with a known truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_expit
from scipy.stats import binomtest
from sklearn.metrics import r2_score
from support.studies import invented, study_of

from jaxfid.auditing.stand_in.inputs import Inputs, Reader, kind_tag
from jaxfid.auditing.stand_in.training import fit_stand_in
from jaxfid.auditing.stand_in.trust import calibrate_trust
from jaxfid.auditing.top import segment_kinds
from jaxfid.config.presets import Presets
from jaxfid.config.settings import Settings, StandInSettings
from jaxfid.core import SPELLINGS, ModelInfo, Signal
from jaxfid.core.errors import JaxfidError
from jaxfid.report.estimates import StandIn
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores

EACH = 4
ESTIMATES = ["predicted", "lo", "hi", "trusted", "top", "trusted_overall"]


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
    trained = fit_stand_in(comparison, Settings(stand_in=StandInSettings(**settings)), {})
    return StandIn.of(trained, comparison.study)


def codes(stand_in):
    return {sentence.code for sentence in stand_in.sentences if hasattr(sentence, "code")}


def line(stand_in, predictor="stand-in", calls=1):
    return stand_in.figures.set_index(["predictor", "calls"]).loc[predictor, calls]


def right_tops(table):
    sizes = table[["predicted", "actual"]].abs().groupby(table["row"]).idxmax()
    return sizes["predicted"] == sizes["actual"]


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
        inside = table["actual"].between(table["lo" + end], table["hi" + end]).mean()
        assert own["covered"] == pytest.approx(inside) == pytest.approx(0.8, abs=0.04)
        assert line(found, "best single model", calls)["models"] == "good"
    assert line(found)["r2"] > 0.97 > line(found, "no model")["r2"] > 0.5
    assert line(found, "no model", 0)["r2"] < 0.02

    assert (table["dominant"] == (table["ordinal"] == EACH - 1)).all()
    others = table[~table["dominant"]]
    assert table.index[table["top"]].equals(
        pd.Index(others["predicted"].abs().groupby(others["row"]).idxmax())
    )
    for mark, among in {"trusted": others, "trusted_overall": table}.items():
        right, own = right_tops(among[among[mark]]), line(found)
        assert own[f"{mark}_share"] == len(right) / len(truth) > 0.3
        assert own[f"{mark}_right"] == right.mean() > 0.85
        ends = binomtest(right.sum(), len(right)).proportion_ci(method="wilson")
        assert own[[f"{mark}_right_lo", f"{mark}_right_hi"]].tolist() == pytest.approx(list(ends))
    assert found._trained.held_out[1].dominant == {("position", "last")}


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
    assert before["trusted"].any()
    assert (before["hi"] != after["hi"]).mean() > 0.7


def test_a_candidate_that_knows_nothing_is_said_to():
    log_odds, truth, _ = world(prompts=60)
    found = fitted(log_odds, truth, {"unrelated": scores(log_odds[::-1], truth[::-1])})
    assert line(found, calls=0)["r2"] < 0.02
    assert not found.table[["trusted", "trusted_no_call"]].any(axis=None)
    assert "not_above_baseline" in codes(found)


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
    assert not table.loc[2, "trusted"].any()
    assert table.loc[(3, 0), "predicted"] == pytest.approx(seen[3, 0], abs=0.02)
    assert (table.loc[4:8, "calls"] == 0).all()
    assert table.loc[4:8, "predicted"].equals(table.loc[4:8, "predicted_no_call"])
    assert table.loc[4:8, "trusted_no_call"].any() and not table.loc[4:8, "trusted"].any()
    assert line(found)["trusted_share"] == table["trusted"].groupby("row").all().mean()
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
    monkeypatch.setattr(ModelScores, "sampled", property(lambda one: not one.info.open_weights))
    assert fitted(log_odds, truth, {"good": good}).reason.code == "sampled"


@pytest.mark.parametrize(("share_right", "least", "most"), [(0.8, 0, 0.04), (0.95, 0.95, 1)])
def test_luck_seldom_earns_trust(share_right, least, most):
    """Here confidence says nothing, so every threshold has the same true precision."""
    random, prompt, trials = np.random.default_rng(0), np.repeat(np.arange(300), 2), 60
    nothing = np.zeros((600, 1))
    inputs = Inputs(prompt, nothing, nothing, nothing[:, 0])
    passed = 0
    for _ in range(trials):
        predicted, right = (
            random.uniform(size=(300, 2)),
            random.uniform(size=(300, 1)) < share_right,
        )
        truth = np.where(right, predicted, predicted[:, ::-1]).ravel()
        found = calibrate_trust(inputs, predicted.ravel(), np.ones(600), truth, 0.85, prompt >= 0)
        passed += found.threshold is not None
    assert least <= passed / trials <= most


def test_gpt_4o_on_the_released_boolq_scores(published_dir, tmp_path):
    llamas = ["llama3.1-8b", "llama3.1-70b", "llama3.3-70b", "llama4-maverick-17b-128e"]
    models = [*(f"published:{name}-instruct" for name in llamas), target := "published:gpt-4o"]
    study = study_of(
        Presets().task("boolq"), models=models, store=str(tmp_path), bootstrap={"resamples": 20}
    )
    table = fit_stand_in(Comparison(study, target), Settings(), {}).estimates
    known = table.dropna(subset=["actual", "predicted"])
    assert r2_score(known["actual"], known["predicted"]) >= 0.79
    assert 0.88 <= known["actual"].between(known["lo"], known["hi"]).mean() <= 0.92
    passage = table[table["ordinal"] < table.groupby("row")["ordinal"].transform("max")]
    whole = passage.groupby("row")["actual"].transform(lambda one: one.notna().all())
    right = right_tops(passage[whole & passage["trusted"]])
    assert len(right) >= 0.3 * len(study.prompts)
    assert right.mean() >= 0.85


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
