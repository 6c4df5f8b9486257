"""Each back end against attention that is worked out in NumPy, one token at a time."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from threading import Event

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jaxfid.bench.synthetic import write_shape
from jaxfid.config.settings import MeshSettings
from jaxfid.core.errors import JaxfidError
from jaxfid.engine.attention import attention_backend, blocks, choice, cudnn, pallas
from jaxfid.engine.attention.mask import tree_mask
from jaxfid.engine.placement import Placement, compiled
from jaxfid.engine.tree import Branch, Geometry, depth_first, pack
from jaxfid.models.family import read_config, with_attention
from jaxfid.models.parts.attention import Projections
from jaxfid.runtime.devices import make_mesh

KV_HEADS, GROUP, HEAD_SIZE = 2, 3, 12
GEOMETRY = Geometry(256, 256, 256, 1)


def on(platform, name="blocks", dtype="float32"):
    return Placement(make_mesh(MeshSettings(1, 1)), dtype, platform, name)


def random_layout(seed):
    """The second chunk of a random tree, which has a carried path, or else a first with padding."""
    random = np.random.default_rng(seed)
    sequences = [random.integers(9, size=random.integers(1, 250))]
    for _ in range(random.integers(12)):
        parent = sequences[random.integers(len(sequences))]
        kept = parent[: random.integers(len(parent) + 1)]
        sequences.append(np.append(kept, random.integers(9, size=random.integers(1, 150)))[:256])
    return list(pack(map(Branch, sequences), GEOMETRY))[:2][-1].layout


def token_by_token(parts, layout, window, cap):
    queries, keys, values = (np.asarray(part, float) for part in parts)
    mixed, log_sums = [], []
    for token in range(256):
        seen = np.flatnonzero((layout.since <= token) & (token < layout.until))
        seen = seen[np.argsort(layout.positions[seen])][-(window or len(seen)) :]
        scores = queries[:, token] @ keys[:, seen].swapaxes(1, 2)
        scores = cap * np.tanh(scores / cap) if cap else scores
        mixed.append(softmax(scores, -1) @ values[:, seen])
        log_sums.append(logsumexp(scores, -1))
    return np.stack(mixed, 1), np.stack(log_sums, 1)


@cache
def attention_by(placement, cap, capacity=256):
    backend = attention_backend(placement)
    return jax.jit(
        lambda parts, mask: backend.attend(
            parts, mask, backend.plan(mask, capacity, placement), placement, cap
        )
    )


@pytest.fixture
def without_cudnn(monkeypatch):
    """JAX's own attention in float32 takes its place."""

    def attention(*arrays, mask, q_seqlen, kv_seqlen, mask_type, return_residual):
        mixed, log_sums = jax.nn.dot_product_attention(
            *(array.astype(jnp.float32) for array in arrays),
            mask=mask,
            scale=1.0,
            query_seq_lengths=q_seqlen,
            key_value_seq_lengths=kv_seqlen,
            return_residual=return_residual,
        )
        return mixed, log_sums.swapaxes(1, 2)

    monkeypatch.setattr(cudnn, "dot_product_attention", attention)


@pytest.mark.usefixtures("without_cudnn")
@pytest.mark.parametrize(("window", "cap"), [(None, None), (19, 3.0)])
@pytest.mark.parametrize(
    ("platform", "name", "dtype"),
    [
        ("cpu", "plain", "float32"),
        ("cpu", "blocks", "float32"),
        ("gpu", "blocks", "float32"),
        ("cpu", "kernel", "float32"),
        ("cpu", "kernel", "bfloat16"),
        ("cpu", "blocks", "bfloat16"),
        ("gpu", "kernel", "bfloat16"),
    ],
)
def test_a_back_end_equals_each_tokens_own_softmax(platform, name, dtype, window, cap):
    if (platform, name) == ("gpu", "kernel"):
        cap = None
    for seed in range(6):
        layout, random = random_layout(seed), np.random.default_rng(seed)
        queries = jnp.asarray(random.normal(size=(KV_HEADS, 256, GROUP, HEAD_SIZE)), dtype)
        keys, values = jnp.asarray(random.normal(size=(2, KV_HEADS, 512, HEAD_SIZE)), dtype)
        parts = Projections(queries, keys, values)
        found = attention_by(on(platform, name, dtype), cap)(parts, tree_mask(layout, window))
        expected = token_by_token(parts, layout, window, cap)
        for one, wanted, most in zip(found, expected, choice.TOLERANCE[dtype], strict=True):
            np.testing.assert_allclose(one, wanted, atol=most, rtol=0)


@pytest.mark.parametrize(
    ("window", "dtype"), [(None, "float32"), (300, "float32"), (None, "bfloat16")]
)
def test_blocks_that_a_whole_tile_sees_go_without_a_mask(window, dtype):
    random, trunk = np.random.default_rng(0), np.arange(700, dtype=np.int32)
    forks = [np.append(trunk[:at], [-1] * 90).astype(np.int32) for at in (130, 384, 511, 650)]
    queries = jnp.asarray(random.normal(size=(KV_HEADS, 256, GROUP, HEAD_SIZE)), dtype)
    unmasked = 0
    for chunk in pack(depth_first(trunk, map(Branch, [trunk, *forks])), GEOMETRY):
        mask, shape = tree_mask(chunk.layout, window), (2, KV_HEADS, 256 + chunk.capacity)
        parts = Projections(queries, *jnp.asarray(random.normal(size=(*shape, HEAD_SIZE)), dtype))
        found = attention_by(on("cpu", dtype=dtype), None, 1024)(parts, mask)
        expected = token_by_token(parts, chunk.layout, window, None)
        for one, wanted, most in zip(found, expected, choice.TOLERANCE[dtype], strict=True):
            np.testing.assert_allclose(one, wanted, atol=most, rtol=0)
        unmasked += blocks.plan(mask, 1024, on("cpu")).clear.sum()
    assert unmasked >= 3


def test_the_quick_exponential_is_as_exact_as_float32():
    exp = jax.jit(blocks._quick_exp)
    x = -np.geomspace(1e-9, 87, 200_000).astype(np.float32)
    errors = np.asarray(exp(x), float) / np.exp(x.astype(float)) - 1
    # Rounding `x` itself to float32 has this effect too.
    assert (abs(errors) < 3e-7 + 2**-23 * abs(x)).all()
    ends = exp(np.array([0, -89, -1e30, -np.inf, np.nan], np.float32))
    np.testing.assert_array_equal(np.asarray(ends, float), [1, 0, 0, 0, np.nan])


@pytest.mark.parametrize(("group", "head_size"), [(1, 2), (7, 128), (64, 10), (5, 80)])
def test_blocks_take_any_heads_and_one_devices_share_of_the_tokens(group, head_size):
    layout, random = random_layout(group), np.random.default_rng(group)
    queries = random.standard_normal((1, 256, group, head_size), np.float32) / head_size**0.5
    keys, values = random.standard_normal((2, 1, 512, head_size), np.float32)
    keys[:, ::3] *= 40  # Scores so far apart that most weights are too small for float32.
    share, mask = slice(96, 192), tree_mask(layout, None)
    mask = mask._replace(tokens=jax.tree.map(lambda part: part[share], mask.tokens))
    parts = Projections(*map(jnp.asarray, (queries[:, share], keys, values)))
    found = attention_by(on("cpu"), None)(parts, mask)
    expected = token_by_token((queries, keys, values), layout, None, None)
    for one, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, wanted[:, share], atol=1e-4, rtol=0)


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_broken_query_spoils_itself_alone(broken, cap):
    random, mask = np.random.default_rng(0), tree_mask(random_layout(0), None)
    queries = jnp.asarray(random.normal(size=(KV_HEADS, 256, GROUP, HEAD_SIZE)), jnp.float32)
    keys, values = jnp.asarray(random.normal(size=(2, KV_HEADS, 512, HEAD_SIZE)), jnp.float32)
    parts = Projections(queries.at[1, 40, 2, 0].set(broken), keys, values)
    found = attention_by(on("cpu"), cap)(parts, mask)
    assert np.argwhere(~np.isfinite(found.log_sums)).tolist() == [[1, 40, 2]]
    assert np.argwhere(~np.isfinite(found.mixed).all(-1)).tolist() == [[1, 40, 2]]


@pytest.mark.parametrize("window", [None, 40])
def test_the_work_follows_the_depth_and_the_window(window):
    trunk = np.arange(500, dtype=np.int32)
    forks = [Branch(np.append(trunk[:at], [-1] * 40).astype(np.int32)) for at in range(9, 460, 30)]
    layout = next(
        pack(depth_first(trunk, [Branch(trunk), *forks]), Geometry(1024, 32, 64, 1))
    ).layout
    mask, depths = tree_mask(layout, window), np.minimum(layout.positions[:1024] + 1, window or 512)
    visible = np.asarray(mask.visible)
    listed = jax.jit(partial(blocks.plan, capacity=512, placement=on("cpu")))(mask)
    for tile, slots in enumerate(np.asarray(listed.slots).reshape(16, -1)):
        seen, own = set(np.flatnonzero(visible[64 * tile :][:64].any(0))), set(slots[slots >= 0])
        # Where a tile holds a fork, the keys between its two windows are listed too.
        assert seen <= own if window else seen == own
    assert listed.steps.mean() * 64 < depths.mean() + 3 * 64
    walked = jax.jit(partial(pallas.plan, capacity=512, placement=on("tpu")))(mask)
    needed = visible.reshape(8, 128, -1, 128).any((1, 3))
    for order, count, own in zip(*map(np.asarray, walked), needed, strict=True):
        assert order[:count].tolist() == np.flatnonzero(own).tolist()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("window", "cap"), [(None, None), (19, 3.0)])
def test_the_gradient_of_blocks_is_that_of_plain_attention(platform, window, cap):
    random, mask = np.random.default_rng(1), tree_mask(random_layout(1), window)
    queries, slope = random.standard_normal((2, KV_HEADS, 256, GROUP, HEAD_SIZE), np.float32)
    keys, values = random.standard_normal((2, KV_HEADS, 512, HEAD_SIZE), np.float32)
    sinks = jnp.asarray(random.standard_normal((KV_HEADS, 1, GROUP), np.float32))

    def by_blocks(parts, seen):
        plan = blocks.plan(mask, 256, on(platform))
        attended = blocks.differentiable(parts, seen, mask, plan, on(platform), cap)
        return (attended.with_sinks(sinks).mixed * slope).sum()

    def plainly(parts, seen):
        scores = jnp.einsum("htge,hse->htgs", parts.queries, parts.keys)
        weights = jnp.exp(cap * jnp.tanh(scores / cap) if cap else scores)
        weights *= mask.visible[:, None] * seen
        weights /= (weights.sum(-1) + jnp.exp(sinks))[..., None]
        return (jnp.einsum("htgs,hse->htge", weights, parts.values) * slope).sum()

    inputs = Projections(*map(jnp.asarray, (queries, keys, values))), jnp.ones(512)
    found, expected = (jax.jit(jax.grad(one, (0, 1)))(*inputs) for one in (by_blocks, plainly))
    for one, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.abs(wanted).max() > 1
        np.testing.assert_allclose(one, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "bfloat16"), ("gpu", "float32")])
def test_no_trial_is_made_where_there_is_no_kernel(choose, monkeypatch, platform, dtype):
    monkeypatch.setattr(choice, "_recorded_trial", lambda *_: pytest.fail("a trial was made"))
    chosen = choice.choose("auto", choose.config, GEOMETRY, 200, on(platform, dtype=dtype))
    assert chosen.name == "blocks"


@pytest.mark.parametrize("missing", [False, True])
def test_a_kernel_that_cannot_be_loaded_or_run_leaves_the_portable_path(
    choose, monkeypatch, missing
):
    if missing:
        monkeypatch.setitem(sys.modules, "jaxfid.engine.attention.cudnn", None)
    chosen = choice.choose("auto", choose.config, GEOMETRY, 200, on("gpu", dtype="bfloat16"))
    assert (chosen.name, "failed here" in chosen.reason) == ("blocks", True)


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Chooses as on a TPU, with the kernel interpreted and these times for it and for `blocks`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_shape("smollm2-135m", tmp_path)
    config = with_attention(read_config(tmp_path), heads=2, kv_heads=1, head_size=16)
    real = pallas.attend

    def run(setting, seconds=(2, 1), fault=lambda output: output):
        def attend(projections, mask, plan, placement, cap):
            return jax.tree.map(fault, real(projections, mask, plan, on("cpu", "kernel"), cap))

        times = iter(np.repeat(seconds, 5).tolist())
        compiled.cache_clear()
        monkeypatch.setattr(pallas, "attend", attend)
        monkeypatch.setattr(choice, "_seconds", lambda run: next(times))
        return choice.choose(setting, config, Geometry(128, 128, 16, 16), 200, on("tpu"))

    run.config = config
    return run


@pytest.mark.parametrize(("seconds", "name"), [((2, 1), "kernel"), ((1, 2), "blocks")])
def test_the_faster_is_kept_and_recorded(choose, seconds, name):
    first = choose("auto", seconds)
    assert (first.name, tuple(first.seconds.values())) == (name, seconds)
    assert 0 < first.difference < 1e-5
    assert choose("auto", seconds=()) == first
    assert [choose(one, seconds=()).name for one in ("kernel", "plain")] == ["kernel", "plain"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda output: output.at[0, 5].add(1e-3), "differs from the portable path by 0.001"),
        (lambda output: output.at[0, 5].set(jnp.nan), "differs from the portable path by nan"),
        (lambda output: 1 / 0, "failed here"),
    ],
)
def test_a_faulty_kernel_is_never_used(choose, fault, reason):
    chosen = choose("auto", fault=fault)
    assert (chosen.name, reason in chosen.reason) == ("blocks", True)
    with pytest.raises(JaxfidError, match=reason):
        choose("kernel", fault=fault)


def test_a_trial_that_ends_the_process_is_not_repeated(choose, tmp_path, monkeypatch):
    left = []

    def die(*_):
        left.extend((path, path.read_bytes()) for path in tmp_path.rglob("attention/*.json"))
        raise KeyboardInterrupt

    monkeypatch.setattr(choice, "_trial", die)
    with pytest.raises(KeyboardInterrupt):
        choose("auto")
    ((path, content),) = left
    assert not path.exists()
    path.write_bytes(content)  # As after a crash, which cleans nothing up.
    assert "did not finish" in choose("auto").reason


def test_jobs_that_start_together_share_one_trial(choose, monkeypatch):
    started, trials = Event(), []

    def trial(*_):
        trials.append(choice.Choice("kernel", "it is the faster", {"blocks": 2, "kernel": 1}, 0.0))
        started.set()
        Event().wait(0.2)
        return trials[-1]

    monkeypatch.setattr(choice, "_trial", trial)
    job = partial(choice.choose, "auto", choose.config, GEOMETRY, 200, on("tpu"))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(job)
        assert started.wait(60)
        assert [job()] == [first.result()] == trials
