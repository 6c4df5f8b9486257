"""Each back end against attention that is worked out in NumPy, one token at a time."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jaxfid.cli.bench.synthetic import write_shape
from jaxfid.config.runtime import MeshSettings
from jaxfid.devices import make_mesh
from jaxfid.engine.attention import backend_of, blocks, choice, kernel
from jaxfid.engine.attention.sight import sight_of
from jaxfid.engine.placement import Placement
from jaxfid.engine.tree import Branch, Geometry, depth_first, pack
from jaxfid.errors import JaxfidError
from jaxfid.models.config import read_config
from jaxfid.models.family import with_attention
from jaxfid.models.parts.attention import Projections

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


@cache
def attention_by(placement, cap):
    backend = backend_of(placement)
    return jax.jit(
        lambda parts, sight: backend.attend(
            parts, sight, backend.plan(sight, 256, placement), placement, cap
        )
    )


@pytest.mark.parametrize(("window", "cap"), [(None, None), (19, 3.0)])
@pytest.mark.parametrize(
    ("platform", "name", "dtype"),
    [
        ("cpu", "plain", "float32"),
        ("cpu", "blocks", "float32"),
        ("gpu", "blocks", "float32"),
        ("cpu", "kernel", "float32"),
        ("cpu", "kernel", "bfloat16"),
    ],
)
def test_a_back_end_equals_each_tokens_own_softmax(platform, name, dtype, window, cap):
    for seed in range(6):
        layout, random = random_layout(seed), np.random.default_rng(seed)
        queries = jnp.asarray(random.normal(size=(KV_HEADS, 256, GROUP, HEAD_SIZE)), dtype)
        keys, values = jnp.asarray(random.normal(size=(2, KV_HEADS, 512, HEAD_SIZE)), dtype)
        parts = Projections(queries, keys, values)
        found = attention_by(on(platform, name, dtype), cap)(parts, sight_of(layout, window))
        queries, keys, values = (np.asarray(part, float) for part in parts)
        expected = []
        for token in range(256):
            seen = np.flatnonzero((layout.since <= token) & (token < layout.until))
            seen = seen[np.argsort(layout.positions[seen])][-(window or 256) :]
            scores = queries[:, token] @ keys[:, seen].swapaxes(1, 2)
            scores = cap * np.tanh(scores / cap) if cap else scores
            expected.append((softmax(scores, -1) @ values[:, seen], logsumexp(scores, -1)))
        for one, wanted in zip(found, zip(*expected, strict=True), strict=True):
            np.testing.assert_allclose(
                one, np.stack(wanted, 1), atol=choice.TOLERANCE[dtype], rtol=0
            )


@pytest.mark.parametrize("window", [None, 40])
def test_the_work_follows_the_depth_and_the_window(window):
    trunk = np.arange(500, dtype=np.int32)
    forks = [Branch(np.append(trunk[:at], [-1] * 40).astype(np.int32)) for at in range(9, 460, 30)]
    layout = next(
        pack(depth_first(trunk, [Branch(trunk), *forks]), Geometry(1024, 32, 64, 1))
    ).layout
    sight, depths = sight_of(layout, window), np.minimum(layout.positions[:1024] + 1, window or 512)
    visible = np.asarray(sight.visible)
    listed = jax.jit(partial(blocks.plan, capacity=512, placement=on("cpu")))(sight)
    for tile, slots in zip(listed.tiles.ravel(), np.reshape(listed.slots, (32, -1)), strict=True):
        assert (
            slots[slots >= 0].tolist() == np.flatnonzero(visible[32 * tile :][:32].any(0)).tolist()
        )
    assert listed.steps.mean() * 64 < depths.mean() + 3 * 64
    walked = jax.jit(partial(kernel.plan, capacity=512, placement=on("gpu")))(sight)
    needed = visible.reshape(8, 128, -1, 64).any((1, 3))
    for order, count, own in zip(*map(np.asarray, walked), needed, strict=True):
        assert order[:count].tolist() == np.flatnonzero(own).tolist()


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Chooses as on a GPU, with the kernel interpreted and these times for it and for `blocks`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_shape("smollm2-135m", tmp_path)
    config = with_attention(read_config(tmp_path), heads=2, kv_heads=1, head_size=16)
    real = kernel.attend

    def run(setting, seconds=(2, 1), fault=lambda output: output):
        def attend(projections, sight, plan, placement, cap):
            return jax.tree.map(fault, real(projections, sight, plan, on("cpu", "kernel"), cap))

        times = iter(np.repeat(seconds, 5).tolist())
        monkeypatch.setattr(kernel, "attend", attend)
        monkeypatch.setattr(choice, "_seconds", lambda run: next(times))
        return choice.choose(setting, config, Geometry(128, 128, 16, 16), 200, on("gpu"))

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


def test_a_cpu_measures_nothing(choose):
    chosen = choice.choose("auto", choose.config, GEOMETRY, 200, on("cpu"))
    assert (chosen.name, chosen.seconds) == ("blocks", {})
