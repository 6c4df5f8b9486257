"""What the engine sends to the device, and that batching across prompts changes no number."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.lowering import compiled_programs
from support.reference import Reference, save_tiny, token_attention

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import MeshSettings, Settings
from jaxfid.core import Edit, Job, Prompt, Readout, label_totals
from jaxfid.core.errors import JaxfidError
from jaxfid.engine import engine as engine_module
from jaxfid.engine import readout
from jaxfid.engine.attention.choice import Choice
from jaxfid.engine.engine import Engine
from jaxfid.engine.placement import Placement
from jaxfid.engine.sizing import chunk_geometry, working_bytes
from jaxfid.engine.tree import Geometry
from jaxfid.runtime import devices
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.scoring_pass import Reader
from jaxfid.store.store import Store

pytestmark = pytest.mark.slow

READOUT = Readout(("yes", "maybe-not"), extras=frozenset({"layers", "lens_kl", "residuals"}))
SMALL = Geometry(128, 128, 4, 4)
WORDS = ["the", "soup", "was", "cold", "and", "we", "left", "early", "again"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_tokenizer):
    return save_tiny(
        tmp_path_factory.mktemp("programs"),
        "mistral",
        tokenizer=small_tokenizer,
        sliding_window=70,
        head_dim=12,
    )


@pytest.fixture(scope="module")
def scorer(folder, tmp_path_factory):
    return LocalScorer(ModelSettings(folder), Settings(), Store(tmp_path_factory.mktemp("store")))


def jobs(count, longest=12):
    """Each prompt has its own first word, and edits of that and of the system prompt."""
    random = np.random.default_rng(0)
    texts = [
        " ".join([f"No{number}", *random.choice(WORDS, random.integers(2, longest))])
        for number in range(count)
    ]
    edits = (Edit("system", 0, 6), Edit("user", 0, 3))
    return [Job(Prompt("Judge it.", text), edits) for text in texts]


def engine_of(scorer, geometry=SMALL, attention="blocks", platform="cpu"):
    engine = Engine(scorer.engine().decoder, scorer.mesh, "float32", geometry, Choice(attention))
    engine.placement = replace(engine.placement, platform=platform)
    return engine


def values_of(scorer, engine, jobs, readout=READOUT):
    return {(s.prompt, s.edit): s.values for s in scorer.sweep(engine, jobs, readout)}


def assert_same(found, expected):
    for key, values in expected.items():
        assert found[key].keys() == values.keys()
        for name, value in values.items():
            np.testing.assert_allclose(found[key][name], value, atol=1e-4, rtol=1e-4, err_msg=name)


def test_many_prompts_together_score_as_each_does_alone(scorer):
    """There are more prompts than the table of originals has places, and replies span chunks."""
    many, engine = jobs(80), engine_of(scorer)
    together = values_of(scorer, engine, many)
    assert len(together) == 3 * len(many)
    for job in many[::8]:
        assert_same(together, values_of(scorer, engine, [job]))


def test_lanes_change_no_bit(scorer):
    """The paths change their capacity between chunks too."""
    many = jobs(6, longest=180)
    alone = values_of(scorer, engine_of(scorer), many)
    in_lanes = values_of(scorer, engine_of(scorer, replace(SMALL, lanes=3)), many)
    np.testing.assert_equal(in_lanes, alone)


def test_refused_prompts_take_no_place_among_the_originals(scorer, monkeypatch):
    engine = engine_of(scorer)
    first, last = jobs(2)
    last = Job(last.prompt.with_system("Weigh it."), last.edits)
    long = Job(Prompt("Judge them.", "no " * 2100), (Edit("user", 0, 3),))
    refused = [long] * (Reader(engine, frozenset(), 0).places - 1)
    tokenised, real = [], scorer.encoder.encode_many
    monkeypatch.setattr(
        scorer.encoder, "encode_many", lambda some: tokenised.extend(some) or real(some)
    )
    together = values_of(scorer, engine, [first, *refused, last])
    assert len(tokenised) == len(first.edits) + len(last.edits)
    for job in (first, last):
        assert_same(together, values_of(scorer, engine, [job]))


def test_an_accelerator_reads_bfloat16_weights_as_exactly_as_float32_would():
    random = np.random.default_rng(0)
    ends = SimpleNamespace(unembedding=jnp.asarray(random.normal(size=(50, 64)), jnp.bfloat16))
    ends.config = SimpleNamespace(logit_cap=None)
    rows = jnp.asarray(random.normal(size=(4, 64)), jnp.float32)
    placement = Placement(devices.make_mesh(MeshSettings(1, 1)), "bfloat16", "gpu")
    expected = np.asarray(ends.unembedding, float) @ np.asarray(rows, float).T
    np.testing.assert_allclose(readout._finite_logits(ends, rows, placement), expected, atol=1e-5)


def test_attention_to_the_segments_of_many_prompts_equals_transformers(scorer, folder):
    many, truth = jobs(6, longest=180), Reference(folder)
    found = values_of(scorer, engine_of(scorer), many)
    for job in many:
        ids = truth.ids(truth.text(job.prompt.system, job.prompt.user))
        by_token = token_attention(truth.forward(ids)[2])
        for edit, tokens in zip(job.edits, scorer.tokens_of(job.prompt, job.edits), strict=True):
            for name, weights in by_token.items():
                assert found[job.prompt, edit][name] == pytest.approx(weights[tokens].sum(), 1e-3)


@pytest.mark.parametrize(
    ("attention", "platform"), [("plain", "cpu"), ("kernel", "cpu"), ("blocks", "gpu")]
)
def test_each_back_end_and_a_gpus_fixed_loops_give_the_same(scorer, attention, platform):
    some = jobs(3, longest=120)
    found = values_of(scorer, engine_of(scorer, SMALL, attention, platform), some)
    assert_same(found, values_of(scorer, engine_of(scorer), some))


def test_a_chunk_takes_the_same_programs_however_many_prompts_it_holds(scorer, monkeypatch):
    sent, real = Counter(), engine_module.compiled
    monkeypatch.setattr(
        engine_module, "compiled", lambda f, *a, **k: sent.update([f.__name__]) or real(f, *a, **k)
    )
    counts = []
    for count in (1, 7):
        engine = engine_of(scorer, Geometry(1024, 1024, 32, 32))
        values_of(scorer, engine, jobs(count))
        assert engine.work.tokens + engine.work.padding == 1024
        counts.append(dict(sent))
        sent.clear()
    assert counts[0] == counts[1]
    assert engine.work.dispatches == sum(counts[1].values()) <= 3 * len(scorer.config.layers) + 9


@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_xla_knows_the_length_of_every_loop_on_a_gpu(scorer, platform):
    """Any other loop would make the device wait for the host. A CPU keeps those."""
    programs, _ = compiled_programs(scorer.config, SMALL, scorer.mesh, 100, platform)
    lines = [line for one in programs.values() for line in one.as_text().splitlines()]
    known = ["known_trip_count" in line for line in lines if " while(" in line]
    assert known
    assert all(known) == (platform == "gpu")


def test_long_replies_fill_their_chunks(scorer):
    response = " ".join(WORDS * 12)
    some = [Job(job.prompt.with_completion(response), job.edits) for job in jobs(4)]
    engine = engine_of(scorer)
    found = values_of(scorer, engine, some, Readout(by_token=True))
    assert engine.work.padding < SMALL.chunk < engine.work.tokens / 10
    for values in found.values():
        assert values["token_ends"][-1] == len(response)
        total = values["token_log_probs"].sum(dtype=float)
        assert label_totals(values["log_probs"]) == pytest.approx(total)


def test_a_broken_key_spoils_just_what_comes_after_it(scorer):
    random, sound = np.random.default_rng(0), engine_of(scorer)
    trunk = random.integers(20, 200, 200).tolist()
    sequences = [
        trunk,
        *([*trunk[:at], 7, *trunk[at:][:n]] for at in (5, 150) for n in (0, 3, 140)),
    ]
    sequences += [trunk[:at] + trunk[at + 9 :] for at in (4, 5, 150)]
    decoder = jax.tree.map(lambda weight: weight, sound.decoder)
    decoder.ends.embedding[...] = decoder.ends.embedding[...].at[7].set(jnp.inf)
    broken = Engine(decoder, scorer.mesh, "float32", SMALL)(sequences)
    holds_it = np.array([7 in sequence for sequence in sequences])
    for found, expected in zip(broken, sound(sequences), strict=True):
        assert np.isnan(found[holds_it]).all()
        np.testing.assert_allclose(found[~holds_it], expected[~holds_it], atol=1e-5)


def test_ablate_sizes_its_engine_for_the_prompt(folder, tmp_path, monkeypatch):
    scorer = LocalScorer(ModelSettings(folder), Settings(), Store(tmp_path))
    shape = (scorer.config, "float32", scorer.mesh)
    roomy = scorer.engine().geometry
    assert replace(roomy, lanes=1) == chunk_geometry(1024, "cpu", scorer.mesh)
    monkeypatch.setattr(
        devices, "free_bytes", lambda _: 2 * working_bytes(*shape, roomy, 512, "cpu")
    )
    monkeypatch.setattr(Engine, "run", lambda *_, **__: [])
    (tokens,) = scorer.ablate(Prompt(None, " ".join(WORDS * 80)), []).tokens
    assert scorer.longest == len(tokens) > 512
    assert scorer.engine().geometry.chunk < roomy.chunk
    monkeypatch.setattr(devices, "free_bytes", lambda _: 0)
    with pytest.raises(JaxfidError, match="needs about"):
        scorer.ablate(Prompt(None, " ".join(WORDS * 160)), [])
    assert scorer.longest == len(tokens)
