"""Experts, recurrent layers, sinks and soft caps against transformers, which shares nothing."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from support.families import CASES, save_case
from support.parity import QUESTION, SYSTEM, assert_matches, scorer_of, variant_sets
from support.reference import STORY, Reference

from jaxfid.config.settings import EngineSettings
from jaxfid.core import Job, Prompt, Readout
from jaxfid.engine.engine import Engine
from jaxfid.engine.generation import greedy
from jaxfid.engine.placement import compiled
from jaxfid.engine.tree import Branch, Geometry, pack

pytestmark = pytest.mark.slow

RECURRENT = "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def models(tmp_path_factory, small_tokenizer):
    """Each case's scorer and reference, made when first asked for."""
    made = {}

    def model(case):
        if case not in made:
            root = tmp_path_factory.mktemp(case)
            folder = save_case(root / "model", case, small_tokenizer)
            # These cannot be cut into quarters, so each program is compiled for one size.
            engine = EngineSettings(224 if case == RECURRENT else 448)
            made[case] = scorer_of(folder, root, engine=engine), Reference(folder)
        return made[case]

    return model


@pytest.mark.parametrize("case", CASES)
def test_every_ablation_of_a_long_prompt(models, case):
    assert 300 < assert_matches(*models(case), 7 * STORY + QUESTION, most_edits=100) <= 448


TRUNK = [20 + n * n % 7 for n in range(300)]


@settings(max_examples=15)
@given(sequences=variant_sets(longest=220))
# Forks on each side of the edge of a cell and of a chunk, while the path's room grows and shrinks.
@example([TRUNK, *([*TRUNK[:at], 9, 8] for at in (257, 256, 255, 224, 130, 128, 127, 64, 2, 0))])
def test_the_tree_equals_the_unshared_computation(models, sequences):
    """With experts and recurrent layers."""
    scorer, expected = models(RECURRENT)
    found = scorer.engine()(sequences)
    for index, ids in enumerate(sequences):
        logits, residuals, attention = expected.forward(ids)
        np.testing.assert_allclose(found.logits[index], logits, atol=1e-4, rtol=0)
        np.testing.assert_allclose(found.residuals[index], residuals, atol=1e-4, rtol=0)
        rows = found.attention[index, ..., : len(ids)]
        np.testing.assert_allclose(rows, attention[:, :, -1], atol=1e-4, rtol=0)


def test_recurrent_layers_share_prefixes_and_remember_them(models):
    engine = models(RECURRENT)[0].engine()
    before = engine.work.tokens
    engine([TRUNK, [*TRUNK[:200], 9], [*TRUNK[:70], 9]])
    assert engine.work.tokens - before == len(TRUNK) + 2
    # Guards these tests against a state that decays before it is ever handed on.
    first, second = engine([TRUNK[:140], [9] * 60 + TRUNK[60:140]]).residuals[:, 1]
    assert np.abs(first - second).max() > 1e-2


def test_a_broken_token_spoils_just_the_states_after_it(models):
    scorer = models(RECURRENT)[0]
    sound, trunk = scorer.engine(), TRUNK[:200]
    sequences = [
        trunk,
        *([*trunk[:at], 7, *trunk[at:][:n]] for at in (5, 63, 150) for n in (0, 3, 100)),
        *(trunk[:at] + trunk[at + 9 :] for at in (4, 5, 63, 150)),
    ]
    decoder = jax.tree.map(lambda weight: weight, sound.decoder)
    decoder.ends.embedding[...] = decoder.ends.embedding[...].at[7].set(jnp.inf)
    broken = Engine(decoder, scorer.mesh, "float32", sound.geometry)(sequences)
    holds_it = np.array([7 in sequence for sequence in sequences])
    for found, expected in zip(broken, sound(sequences), strict=True):
        assert np.isnan(found[holds_it]).all()
        np.testing.assert_allclose(found[~holds_it], expected[~holds_it], atol=1e-5)


def test_an_accelerators_fixed_loops_give_the_same_and_have_a_gradient(models, monkeypatch):
    import torch

    scorer, expected = models(RECURRENT)
    geometry = Geometry(128, 128, 4, 4)
    sequences = [TRUNK[:80], [*TRUNK[:70], 9, 8], [*TRUNK[:3], *[9] * 30]]
    (chunk,) = pack([Branch(np.array(one, np.int32)) for one in sequences], geometry)

    # Only an outermost program takes options, and here they run inside a gradient.
    monkeypatch.setattr("jaxfid.engine.placement._options", lambda *_: None)
    compiled.cache_clear()

    def logits(embedding):
        decoder = jax.tree.map(lambda weight: weight, scorer.engine().decoder)
        decoder.ends.embedding.set_value(embedding)
        engine = Engine(decoder, scorer.mesh, "float32", geometry)
        engine.placement = replace(engine.placement, platform="gpu")
        trace = engine.layers(chunk, [None] * len(engine.blocks), lambda _: None, every_layer=False)
        final = trace.last.final[np.array(chunk.read_slots)]
        return decoder.ends.logits(decoder.ends.norm(final))[:, 5].sum()

    found, gradient = jax.value_and_grad(logits)(scorer.engine().decoder.ends.embedding[...])
    table = expected.model.get_input_embeddings().weight.clone().requires_grad_()
    total = sum(
        expected.model(inputs_embeds=table[one][None]).logits[0, -1, 5] for one in sequences
    )
    assert float(found) == pytest.approx(total.item(), abs=1e-4)
    np.testing.assert_allclose(gradient, torch.autograd.grad(total, table)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("case", ["qwen3_5", "gpt_oss", "gemma2", "gemma4"])
def test_each_greedy_token_is_the_likeliest_in_transformers(models, case):
    import torch

    scorer, expected = models(case)
    random = np.random.default_rng(0)
    prompts = [random.integers(20, 2000, length) for length in (1, 2, 64, 65, 110)]
    for prompt, reply in zip(prompts, greedy(scorer.engine(), prompts, [6] * 5, []), strict=True):
        logits = expected.model(torch.tensor([[*prompt, *reply[:-1]]])).logits[0, -6:]
        assert reply == logits.argmax(-1).tolist()


def test_dla_gives_what_is_left_of_each_sublayer_where_layers_rescale(models):
    import torch

    scorer, expected = models("gemma4_text")
    readout = Readout(("true", "false"), rule="one_token", extras=frozenset({"layers"}))
    (score,) = scorer.score([Job(Prompt(SYSTEM, QUESTION))], readout)
    layers, added = expected.model.model.layers, []
    hooks = [
        norm.register_forward_hook(lambda _, __, output: added.append(output[0, -1].numpy()))
        for layer in layers
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm)
    ]
    hooks.append(expected.norm.register_forward_pre_hook(lambda _, x: added.append(x[0][0, -1])))
    expected.model(torch.tensor([expected.ids(expected.text(SYSTEM, QUESTION))]))
    for hook in hooks:
        hook.remove()
    v = np.subtract(*(expected.unembedding[expected.ids(label)[0]] for label in readout.labels))
    along = v * expected.norm.weight.numpy() / added.pop().square().mean().sqrt().item()
    first, second = (layer.layer_scalar.item() for layer in layers)
    terms = np.array(added) @ along * np.repeat([first * second, second], 2)
    np.testing.assert_allclose(score.values["dla_attention"], terms[::2], atol=1e-4)
    np.testing.assert_allclose(score.values["dla_mlp"], terms[1::2], atol=1e-4)


@pytest.mark.parametrize(
    ("case", "words"),
    [("qwen3_5", "attention layers (1 of 3)"), ("gemma2", "before the cap"), ("gpt_oss", "sink")],
)
def test_the_limits_of_a_signal_are_noted(models, case, words):
    (note,) = models(case)[0].describe(Readout()).notes
    assert words in note
