"""The token tree against the unshared computation, for arbitrary sets of variants."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.parity import TOKENS, variant_sets
from support.reference import SMOL, Reference, save_tiny

from jaxfid.config.model import ModelSettings
from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings, Settings
from jaxfid.core.errors import JaxfidError
from jaxfid.data.plan import make_plan
from jaxfid.data.tasks import load_task, task_readout
from jaxfid.engine.engine import Engine
from jaxfid.engine.sizing import chunk_geometry
from jaxfid.engine.tree import Branch, Geometry, depth_first, pack
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.targets import reply_steps
from jaxfid.scorers.local.variants import Variants
from jaxfid.store.store import Store


@given(variant_sets(), st.sampled_from([(8, 4, 2), (16, 4, 16), (32, 8, 4), (4, 4, 1)]), st.data())
def test_every_token_sees_exactly_its_own_prefix(sequences, sizes, data):
    branches, expected = [], []
    for number, sequence in enumerate(sequences):
        replies = data.draw(st.lists(st.lists(TOKENS, min_size=1, max_size=4), min_size=1))
        steps = reply_steps([tuple(reply) for reply in replies])
        branches.append(Branch(np.array(sequence, np.int32), steps.replies, tag=number))
        starts = sorted({tuple(reply[:n]) for reply in replies for n in range(len(reply))})
        expected += [(number, step, [*sequence, *start]) for step, start in enumerate(starts)]
    carried, read, probed = [], [], []
    for chunk in pack(branches, Geometry(*sizes, batch=1)):
        layout, prefixes = chunk.layout, []
        pool = [*zip(layout.tokens, layout.positions, strict=False), *carried]
        for token in range(chunk.size):
            seen = np.flatnonzero((layout.since <= token) & (token < layout.until))
            visible = sorted((pool[slot] for slot in seen), key=lambda one: one[1])
            assert [position for _, position in visible] == [*range(layout.positions[token] + 1)]
            prefixes.append([token for token, _ in visible])
        for reads in chunk.reads:
            slots = chunk.read_slots[reads.row : reads.row + reads.size]
            read += [(reads.branch.tag, n, prefixes[s]) for n, s in enumerate(slots, reads.first)]
        probed += [[pool[slot][0] for slot in probe.path] for probe in chunk.probes]
        assert len(chunk.probes) <= sizes[2]
        carried = [pool[slot] for slot in layout.carry]
    assert read == expected
    assert probed == sequences


@given(variant_sets())
def test_no_shared_prefix_is_computed_twice(sequences):
    distinct = {(*s, 99) for s in sequences}
    branches = [Branch(np.array(s, np.int32)) for s in distinct]
    ordered = depth_first(np.array(sequences[0], np.int32), branches)
    used = sum(chunk.used for chunk in pack(ordered, Geometry(16, 4, 16, 1)))
    assert used == len({s[:length] for s in distinct for length in range(1, len(s) + 1)})


@pytest.fixture(scope="module", params=["mistral", "gpt2"])
def pair(request, tmp_path_factory, small_tokenizer):
    root = tmp_path_factory.mktemp("tree")
    fields = {"sliding_window": 23, "head_dim": 12} if request.param == "mistral" else {}
    folder = save_tiny(root / "model", request.param, tokenizer=small_tokenizer, **fields)
    scorer = LocalScorer(ModelSettings(folder), Settings(), Store(root / "store"))
    engine = Engine(scorer.load_decoder(), scorer.mesh, "float32", Geometry(128, 128, 4, 4))
    return engine, Reference(folder)


@settings(max_examples=25)
@given(variant_sets(longest=220))
def test_the_tree_equals_the_unshared_computation(pair, sequences):
    engine, expected = pair
    found = engine(sequences)
    for index, ids in enumerate(sequences):
        logits, residuals, attention = expected.forward(ids)
        np.testing.assert_allclose(found.logits[index], logits, atol=1e-4, rtol=0)
        np.testing.assert_allclose(found.residuals[index], residuals, atol=1e-4, rtol=0)
        rows = found.attention[index, ..., : len(ids)]
        np.testing.assert_allclose(rows, attention[:, :, -1], atol=1e-4, rtol=0)


def test_the_path_survives_a_change_of_capacity(pair):
    engine, expected = pair
    trunk = np.random.default_rng(0).integers(20, 2000, 700).tolist()
    sequences = [trunk, [*trunk[:300], 7], trunk[:20] + trunk[::-1][:550], [*trunk[:5], 9]]
    for logits, ids in zip(engine(sequences).logits, sequences, strict=True):
        np.testing.assert_allclose(logits, expected.forward(ids)[0], atol=1e-4, rtol=0)
    assert len({capacity for _, capacity in engine.work.shapes}) == 3


def test_long_prompts_take_larger_blocks(pair):
    engine, expected = pair
    engine = Engine(engine.decoder, engine.placement.mesh, "float32", Geometry(512, 512, 4, 4))
    trunk = np.random.default_rng(1).integers(20, 2000, 1020).tolist()
    sequences = [trunk, trunk[:900] + trunk[910:], trunk[:700] + trunk[720:]]
    for logits, ids in zip(engine(sequences).logits, sequences, strict=True):
        np.testing.assert_allclose(logits, expected.forward(ids)[0], atol=1e-4, rtol=0)
    assert max(capacity for _, capacity in engine.work.shapes) >= 1024


@pytest.mark.parametrize("sequences", [[], [[]], [[1] * 5000], [[10**6]], [[-1]]])
def test_impossible_sequences_are_refused(pair, sequences):
    with pytest.raises(JaxfidError, match="oken"):
        pair[0](sequences)


@pytest.mark.parametrize("unit", ["sentence", "word"])
def test_boolq_needs_little_padding_and_few_shapes(unit, data_dir, tmp_path):
    task = load_task(Presets().task("boolq", limit=1000))
    jobs = make_plan(task, AblationSettings(unit, sample=4000 if unit == "word" else None)).jobs
    scorer = LocalScorer(ModelSettings(SMOL), Settings(), Store(tmp_path))
    branches = Variants(scorer.encoder, task_readout(task.settings), scorer.config).branches(jobs)
    geometry = chunk_geometry(1024, "cpu", scorer.mesh)
    chunks = [(chunk.used, chunk.size, chunk.capacity) for chunk in pack(branches, geometry)]
    assert np.mean([used for used, *_ in chunks[:-1]]) > 0.999 * geometry.chunk
    assert len({tuple(shape) for _, *shape in chunks}) <= 5
