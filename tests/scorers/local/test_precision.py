"""`dtype=auto`, and the arithmetic that it chooses among."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from support.reference import save_tiny

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Edit, Job, Prompt, Readout, Score, log_odds_of
from jaxfid.engine import rates
from jaxfid.models.parts.basic import SPLIT, product, rounded
from jaxfid.models.sharding import weight_bytes
from jaxfid.runtime import devices
from jaxfid.scorers.local import precision
from jaxfid.scorers.local import scorer as local
from jaxfid.store.store import Store

READOUT = Readout(("yes", "no"))
WORDS = ["the", "soup", "was", "cold", "and", "we", "left", "early", "again"]


@pytest.fixture(autouse=True)
def gain(monkeypatch):
    """That of a CPU with instructions for bfloat16, unless a test sets another."""
    gain = [2.0]
    monkeypatch.setattr(rates, "bfloat16_gain", lambda: gain[0])
    return gain


def jobs_of(count, edits=6, seed=0):
    random = np.random.default_rng(seed)
    texts = (" ".join([f"{seed}x{n}", *random.choice(WORDS, 12)]) for n in range(count))
    cuts = tuple(Edit("user", 6 + 7 * at, 12 + 7 * at) for at in range(edits))
    return [Job(Prompt(None, text), cuts) for text in texts]


class Simulated:
    """Effects of size 1 on levels of size 100. bfloat16 adds `noise` to the signals named."""

    def __init__(self, **noise):
        self.noise, self.scored = noise, []

    def __call__(self, arithmetic, jobs):
        exact, rough = np.random.default_rng(0), np.random.default_rng(1)
        for job in jobs:
            level = 100 * exact.normal()
            for edit in job.variants:
                values = {name: level + exact.normal() for name in ("log_odds", "projection")}
                if arithmetic == "bfloat16":
                    values |= {k: values[k] + n * rough.normal() for k, n in self.noise.items()}
                values["log_probs"] = [[values.pop("log_odds")], [0.0]]
                self.scored.append(arithmetic)
                yield Score(job.prompt, edit, values)


@pytest.mark.parametrize(
    ("noise", "weakest", "passes"),
    [
        ({"log_odds": 0.03}, "log_", True),
        ({"log_odds": 0.2}, "log_", False),
        ({"log_odds": 0.03, "projection": 0.2}, "projection of edits", False),
    ],
)
def test_every_signals_effects_must_survive(noise, weakest, passes, tmp_path):
    jobs, sweep = jobs_of(1500), Simulated(**noise)
    trial = precision.trial_for(jobs, sweep, tmp_path)
    assert (trial.passed, weakest in trial.signal) == (passes, True)
    # An original's noise is in all of its edits, so the sample holds only 16 draws of it.
    assert 0.5 < (1 - trial.r2) / max(noise.values()) ** 2 < 2
    assert set(sweep.scored) == {"bfloat16", "float32"}
    assert len(sweep.scored) < 0.025 * sum(len(job.variants) for job in jobs)


def scores_with(effects):
    (job,) = jobs_of(1, len(effects))
    values = ({"log_probs": [[one], [0.0]]} for one in (0.0, *effects))
    return [Score(job.prompt, *pair) for pair in zip(job.variants, values, strict=True)]


def test_one_large_effect_hides_no_noise():
    exact, noise = np.random.default_rng(0).normal(size=(2, 50))
    exact[0] = 1000
    assert min(precision.agreement(scores_with(exact + noise), scores_with(exact)).values()) < 0.5


def test_edits_are_tried_however_few_prompts_have_any(tmp_path):
    jobs = [*jobs_of(20, edits=1), *jobs_of(6000, edits=0, seed=1)]
    trial = precision.trial_for(jobs, Simulated(log_odds=1), tmp_path)
    assert (trial.signal, trial.passed) == ("log_odds of edits", False)


@pytest.mark.parametrize(("name", "weakest"), [("lens", "lens"), ("log_probs", "label_")])
def test_no_layer_or_label_hides_behind_larger_ones(name, weakest):
    (job,), random = jobs_of(1, 50), np.random.default_rng(0)
    exact = random.normal(size=(51, 4, 1)) * np.c_[[100, 100, 0.1, 0.1]] - np.c_[[500, 500, 0, 0]]
    rough = exact + random.normal(size=exact.shape) * 0.1

    def scores(arrays):
        values = ({"log_probs": [[one[0, 0]], [0.0]], name: one} for one in arrays)
        return [Score(job.prompt, *pair) for pair in zip(job.variants, values, strict=True)]

    kept = precision.agreement(scores(rough), scores(exact))
    assert kept["log_odds of edits"] > 0.999
    assert min(r2 for signal, r2 in kept.items() if weakest in signal) < 0.5


def test_a_variant_that_only_bfloat16_breaks_fails_the_trial():
    exact = scores_with(np.arange(9.0))
    assert min(precision.agreement(exact, exact).values()) == 1
    broken = [*exact[:-1], replace(exact[-1], values={}, status="unanswered")]
    assert min(precision.agreement(broken, exact).values()) == 0


@pytest.mark.parametrize(("prompts", "faster"), [(0, 2.0), (300, 2.0), (1500, 1.0)])
def test_no_trial_is_made_that_cannot_pay(prompts, faster, gain, tmp_path):
    gain[0], sweep = faster, Simulated()
    assert precision.trial_for(jobs_of(prompts), sweep, tmp_path) is None
    assert not sweep.scored


@pytest.mark.parametrize("noise", [0.01, 0.5])
def test_what_is_left_of_a_run_keeps_its_trial_and_no_other_run_does(noise, tmp_path):
    jobs, records = jobs_of(1500), tmp_path
    trial, later = precision.trial_for(jobs, Simulated(log_odds=noise), records), Simulated()
    for left in (jobs[1:], [Job(jobs[7].prompt, jobs[7].edits[4:])]):
        assert precision.trial_for(left, later, records) == trial
    assert precision.trial_for([Job(jobs[7].prompt, (Edit("user", 0, 2),))], later, records) is None
    assert precision.trial_for([Job(jobs[7].prompt)], later, records) is None
    assert not later.scored


@pytest.mark.parametrize("rows", [4, 64])
@pytest.mark.parametrize("right_dtype", ["bfloat16", "float32"])
def test_split_products_and_their_gradients_keep_sixteen_bits(right_dtype, rows):
    random = np.random.default_rng(0)
    left, slope = random.standard_normal((2, rows, 64), np.float32)
    right = jnp.asarray(random.normal(size=(64, 64)), right_dtype)
    with jax.default_matmul_precision(SPLIT):
        found, pull = jax.vjp(lambda x: product("ij,jk->ik", x, right), left)
        (gradient,) = pull(slope)
    weights = np.asarray(right, float)
    for one, exact in ((found, left @ weights), (gradient, slope @ weights.T)):
        assert np.linalg.norm(one - exact) < 2**-16 * np.linalg.norm(exact)


def test_rounding_to_bfloat16_is_jaxs_own_to_the_bit():
    bits = np.random.default_rng(0).integers(1 << 32, size=9999, dtype=np.uint32)
    ties = bits & 0xFFFF0000 | 0x8000
    numbers = np.concatenate([bits, ties]).view(np.float32)
    numbers = np.append(numbers[~np.isnan(numbers)], np.float32([np.nan, np.inf, 3.4e38, -0.0]))
    found = np.asarray(jax.jit(rounded, static_argnums=1)(numbers, "bfloat16"))
    np.testing.assert_array_equal(found.view("u2"), numbers.astype(jnp.bfloat16).view("u2"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_tokenizer):
    """Stored in bfloat16, as most models are."""
    folder = tmp_path_factory.mktemp("narrow")
    save_tiny(folder, tokenizer=small_tokenizer, num_hidden_layers=2)
    tensors = load_file(path := folder / "model.safetensors")
    save_file({k: v.astype(jnp.bfloat16) for k, v in tensors.items()}, path, {"format": "pt"})
    return str(folder)


def scorer_of(folder, store, dtype):
    return local.LocalScorer(ModelSettings(folder), Settings(dtype=dtype), Store(store))


def values_of(scorer, jobs):
    scores = {(one.prompt, one.edit): one.values for one in scorer.score(jobs, READOUT)}
    ordered = (scores[job.prompt, edit] for job in jobs for edit in job.variants)
    return np.array([[*one["log_probs"][:, 0], one["delta_norm"]] for one in ordered])


@pytest.mark.parametrize(
    ("dtype", "faster", "arithmetic"), [("float32", 2, "float32"), ("auto", 12, "split")]
)
def test_weights_kept_as_stored_give_the_scores_and_gradients_of_float32(
    dtype, faster, arithmetic, folder, tmp_path, monkeypatch, gain
):
    def results(scorer):
        gradients = scorer.tracer(READOUT, log_odds_of)(jobs[0].prompt).first_order
        return values_of(scorer, jobs), *gradients

    jobs, wide, gain[0] = jobs_of(2), scorer_of(folder, tmp_path, "float32"), faster
    expected = results(wide)
    monkeypatch.setattr(local, "_MOST_FOR_WEIGHTS", 0)
    narrow = scorer_of(folder, tmp_path, dtype)
    for found, exact in zip(results(narrow), expected, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-4, rtol=0)
    assert (wide.memory().dtype, narrow.memory().dtype) == ("float32", "bfloat16")
    assert narrow.describe(READOUT).details["arithmetic"] == arithmetic


def test_weights_stored_in_float32_are_never_narrowed(tiny_models, tmp_path, monkeypatch, gain):
    gain[0] = 12
    monkeypatch.setattr(local, "_MOST_FOR_WEIGHTS", 0)
    dtypes = ("auto", "float32", "bfloat16")
    found = [scorer_of(tiny_models[0], tmp_path, one).memory().dtype for one in dtypes]
    assert found == ["float32", "float32", "bfloat16"]


def test_a_7b_model_fits_in_24_gb_in_float32(model_configs, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda _: 22 * 10**9)
    scorer = scorer_of(str(model_configs / "Qwen2.5-7B-Instruct"), tmp_path, "float32")
    memory = scorer.memory()
    assert memory.weights == weight_bytes(scorer.config, "bfloat16", scorer.mesh)
    assert memory.geometry.chunk >= 512


@pytest.mark.parametrize(("bar", "arithmetic"), [(precision.LEAST_R2, "bfloat16"), (1, "float32")])
def test_a_run_takes_bfloat16_where_it_is_harmless(bar, arithmetic, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_LARGEST_SHARE", 1)
    monkeypatch.setattr(precision, "LEAST_R2", bar)
    jobs, scorer = jobs_of(24), scorer_of(folder, tmp_path, "auto")
    found = values_of(scorer, jobs)
    details = scorer.describe(READOUT).details
    assert details["arithmetic"] == arithmetic, details["bfloat16_trial"]
    np.testing.assert_allclose(
        found, values_of(scorer_of(folder, tmp_path, arithmetic), jobs), 1e-6
    )

    monkeypatch.setattr(precision, "agreement", lambda *_: pytest.fail("a second trial"))
    resumed = scorer_of(folder, tmp_path, "auto")
    values_of(resumed, jobs[20:])
    assert resumed.describe(READOUT).details["arithmetic"] == arithmetic

    monkeypatch.setattr(precision, "_LARGEST_SHARE", 0)
    values_of(resumed, jobs_of(1, seed=1))
    stated = resumed.describe(READOUT).details["arithmetic"]
    assert (stated.startswith("float32"), "bfloat16" in stated) == (True, arithmetic == "bfloat16")


@pytest.mark.parametrize("provider", ["", "hf:"])
def test_the_command_line_finds_what_it_stored_under_auto(provider, cli, tiny_models):
    run = (f"models=[{provider}{tiny_models[0]}]", "task.limit=2", "analyses=[]", "dtype=auto")
    tables = [cli(*run, f"command={one}").out / "segments.parquet" for one in ("run", "compare")]
    pd.testing.assert_frame_equal(*map(pd.read_parquet, tables))
