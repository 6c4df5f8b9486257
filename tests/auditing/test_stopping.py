"""audit.until=settled. `pytest -s` prints the simulated rates."""

import os

import numpy as np
import pandas as pd
import pytest
from support.api_servers import KEY, ApiServer
from support.made_up import LABELS, level, logits, model, rows
from support.simulated import agreement, sample, typed, weights
from support.studies import study_of

import jaxfid
from jaxfid import JaxfidError
from jaxfid.auditing.decision import decide
from jaxfid.auditing.stopping import in_order, rounds_for
from jaxfid.config.presets import Presets
from jaxfid.library.arguments import run_for
from jaxfid.stats.agreement import agree

SETTLED = {"audit.until": "settled", "bootstrap.resamples": 200}
#: Multiplies the simulations' trials. The figures in the docs are with 10.
EFFORT = int(os.environ.get("JAXFID_TRIALS", "1"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("available", "labels"), [(130, None), (1000, None), (260, 3)][: 2 * EFFORT]
)
def test_all_looks_together_seldom_pass_a_candidate_on_the_bar(available, labels):
    generator, trials = np.random.default_rng(5), 400 * EFFORT
    shape = {"prompts": available, "segments": 3, "tails": True, "labels": labels}
    pairs = [sample(generator, 0.499, **shape)[0] for _ in range(trials)]
    looks = {"held": [], "plain": []}
    for size, stretch in rounds_for(available):
        found = agreement([(x[: 3 * size], y[: 3 * size]) for x, y in pairs], size)
        for name, own in (("held", stretch), ("plain", 1)):
            looks[name].append([one.outcome for one in decide(found, 0.5, stretch=own)])
    first = {
        name: pd.DataFrame(own).where(lambda table: table != "undecided").bfill().iloc[0]
        for name, own in looks.items()
    }
    passed, failed = ((first["held"] == end).mean() for end in ("qualifies", "fails"))
    careless = (first["plain"] == "qualifies").mean()
    print(f"\n{shape}: passed {passed:.1%}, failed {failed:.1%}; uncorrected {careless:.1%}")
    assert passed <= 0.05 and failed <= 0.05
    assert careless > passed


def test_the_released_verdict_settles_early_and_seldom_passes_on_the_bar(published_dir):
    names = ["published:llama3.3-70b-instruct", "published:gpt-4o"]
    study = study_of(Presets().task("boolq"), models=names)
    x, y = (study.models[name].attribution for name in names)
    starts = np.searchsorted(study.owner, np.arange(len(study.answers) + 1))

    def outcome(order, bar):
        counts = np.diff(starts)[order]
        cluster = np.arange(len(order)).repeat(counts)
        at = np.arange(len(cluster)) + (starts[order] - counts.cumsum() + counts)[cluster]
        for size, stretch in rounds_for(len(order)):
            seen = at[cluster < size]
            found = agree([(x[seen], y[seen])], cluster[: len(seen)], weights(size))
            if (result := decide(found, bar, stretch=stretch)[0].outcome) != "undecided":
                break
        return result, size

    orders = [in_order(range(len(study.answers)), {}, seed) for seed in range(20 * EFFORT)]
    results, sizes = zip(*(outcome(order, 0.5) for order in orders), strict=True)
    print(f"\nsettled on a median of {np.median(sizes):.0f}: {pd.Series(sizes).value_counts()}")
    assert set(results) == {"qualifies"} and np.median(sizes) <= 300

    # Drawn with replacement, the prompts' own fidelity is the truth, and the bar is set on it.
    truth, generator = pd.Series(x).corr(pd.Series(y)) ** 2, np.random.default_rng(0)
    draws = generator.integers(len(study.answers), size=(20 * EFFORT**2, len(study.answers)))
    passed = np.mean([outcome(order, truth)[0] == "qualifies" for order in draws])
    print(f"on the bar of {truth:.3f}, {passed:.1%} of {len(draws)} passed")
    assert passed <= 0.05


def test_it_scores_only_the_rounds_that_it_needs_and_resumes(audit):
    asked = []
    target = model("target", change=lambda values, text: asked.append(text) or values)
    candidates = [model("good", 0.97), model("poor", 0.01)]

    def run(count):
        asked.clear()
        return audit(candidates, rows(count), target=target, settings=SETTLED)

    first = run(400)
    scored = set(first.prompts["row"])
    assert len(scored) == 200 and max(scored) > 300 and len(asked) == 800 and not first.skipped
    assert level(first, "attribution")["outcome"].tolist() == ["qualifies", "fails"]
    assert (typed(first).stopping.available, typed(first).stopping.saving.variants) == (400, 800)

    # With more rows in the file, only those of them that are drawn are scored.
    added = set(run(440).prompts["row"]) - scored
    assert min(added) >= 400 and len(asked) == 4 * len(added)
    assert len(set(in_order(range(400), {}, seed=1)[:200]) & scored) < 125


def test_a_verdict_that_takes_all_prompts_equals_the_plain_audit(audit):
    candidates, target, data = [model("near", 0.5)], model("target"), rows(130, 2)
    settled, plain = (
        audit(candidates, data, target=target, settings=SETTLED | {"audit.until": until})
        for until in ("settled", "all")
    )
    pd.testing.assert_frame_equal(settled.verdict, plain.verdict)
    assert settled.stopping["prompts"].tolist() == [50, 100, 130]
    assert typed(settled).stopping.saving is None


@pytest.mark.filterwarnings("ignore")
def test_the_budget_leaves_the_last_whole_round_and_the_rest_is_resumed(tmp_path, monkeypatch):
    def respond(call):
        values = logits(call.user)
        return call.listing(list(zip(LABELS, values - np.logaddexp(*values), strict=True)))

    def run(stored_only=False, **keys):
        api = {"base_url": f"{server.url}/v1", "input_price": 1, "output_price": 1}
        keys |= SETTLED | {"target": "openai:far", "analyses": [], "api": api}
        options = {"labels": LABELS, "unit": "none", "store": tmp_path}
        run = run_for([near, "openai:far"], rows(300, 1), options, keys)
        return run.execute(None, stored_only)[0].verdict, run.workspace.failures

    near = model("near", change=lambda values, text: values + 0.52 * logits(text, "slip"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ApiServer(respond) as server:
        short, failures = run(**{"budget.max_calls": 70})
        assert len(server.calls) == 70 and "Raise budget.max_calls" in str(failures)
        assert (short.stopping.prompts, short.stopping.settled) == (50, False)
        (candidate,) = short.levels["prediction"].candidates
        assert candidate.lo > 0.5 and candidate.outcome == "undecided"

        assert run(stored_only=True)[0].stopping.halted.cause == "not stored"

        verdict, failures = run()
        assert verdict.stopping.settled and not failures
        assert len(server.calls) == verdict.stopping.prompts == 300 - verdict.stopping.saving.calls
        assert verdict.stopping.saving.usd > 0


def test_a_copy_of_a_target_that_gives_only_text_settles_and_has_no_top_segment(audit):
    generator = np.random.default_rng(0)
    target = jaxfid.FunctionScorer(
        "closed",
        lambda prompt: LABELS[int(generator.logistic() > -np.diff(logits(prompt.user))[0])],
    )
    result = audit([model("copy"), model("poor", 0.05)], rows(400), target=target, settings=SETTLED)
    table = level(result, "attribution")
    assert table["outcome"].tolist() == ["qualifies", "fails"] and table["rank"].tolist() == [1, 2]
    assert result.stopping["prompts"].max() == 200
    assert table["top1"].isna().all() and typed(result).leader.candidate.top.gap == "only text"


def test_it_does_not_wait_for_attributions_that_the_baseline_gives_whole(audit):
    result = audit([model("copy")], rows(400, 1), settings=SETTLED)
    assert result.verdict["outcome"][:2].tolist() == ["qualifies", "undecided"]
    assert result.stopping["prompts"].max() == 200


def test_what_is_not_measured_is_not_settled(audit):
    flat = model("flat", change=lambda values, text: np.zeros(2))
    assert audit([flat], rows(70, 1), unit="none", settings=SETTLED).stopping["open"].tolist() == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    "key", [{"audit.until": "settled"}, {"audit.require": ["attribution"]}, {"audit.earlier": "."}]
)
def test_what_needs_a_target_is_refused_without_one(key, tmp_path):
    with pytest.raises(JaxfidError, match=f"{next(iter(key))} needs an audit"):
        jaxfid.compare(
            [model("a"), model("b")], rows(3), labels=LABELS, store=tmp_path, settings=key
        )
