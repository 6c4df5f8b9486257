"""Each back end against attention that is worked out in NumPy, one token at a time."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from threading import Event

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jaxfid.cli.bench.synthetic import write_shape
from jaxfid.config.runtime import MeshSettings
from jaxfid.devices import make_mesh
from jaxfid.engine.attention import backend_of, blocks, choice, cpu_kernel, kernel
from jaxfid.engine.attention.sight import sight_of
from jaxfid.engine.placement import Placement
from jaxfid.engine.tree import Branch, Geometry, depth_first, pack
from jaxfid.errors import JaxfidError
from jaxfid.models.config import read_config
from jaxfid.models.family import with_attention
from jaxfid.models.parts.attention import Projections

KV_HEADS, GROUP, HEAD_SIZE = 2, 3, 12
GEOMETRY = Geometry(256, 256, 256, 1)

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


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
        seen = seen[np.argsort(layout.positions[seen])][-(window or 256) :]
        scores = queries[:, token] @ keys[:, seen].swapaxes(1, 2)
        scores = cap * np.tanh(scores / cap) if cap else scores
        mixed.append(softmax(scores, -1) @ values[:, seen])
        log_sums.append(logsumexp(scores, -1))
    return np.stack(mixed, 1), np.stack(log_sums, 1)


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
        pytest.param("cpu", "cpu_kernel", "float32", marks=needs_compiler),
        pytest.param("cpu", "cpu_kernel", "bfloat16", marks=needs_compiler),
    ],
)
def test_a_back_end_equals_each_tokens_own_softmax(platform, name, dtype, window, cap):
    for seed in range(6):
        layout, random = random_layout(seed), np.random.default_rng(seed)
        queries = jnp.asarray(random.normal(size=(KV_HEADS, 256, GROUP, HEAD_SIZE)), dtype)
        keys, values = jnp.asarray(random.normal(size=(2, KV_HEADS, 512, HEAD_SIZE)), dtype)
        parts = Projections(queries, keys, values)
        found = attention_by(on(platform, name, dtype), cap)(parts, sight_of(layout, window))
        for one, wanted in zip(found, token_by_token(parts, layout, window, cap), strict=True):
            np.testing.assert_allclose(one, wanted, atol=choice.TOLERANCE[dtype], rtol=0)


@needs_compiler
@pytest.mark.parametrize(("group", "head_size"), [(1, 2), (7, 128), (64, 10), (5, 80)])
def test_the_cpu_kernel_takes_any_heads_and_one_devices_share_of_the_tokens(group, head_size):
    layout, random = random_layout(group), np.random.default_rng(group)
    queries = random.standard_normal((1, 256, group, head_size), np.float32) / head_size**0.5
    keys, values = random.standard_normal((2, 1, 512, head_size), np.float32)
    keys[:, ::3] *= 40  # Scores so far apart that most weights are too small for float32.
    share, sight = slice(100, 171), sight_of(layout, None)
    sight = sight._replace(tokens=jax.tree.map(lambda part: part[share], sight.tokens))
    parts = Projections(*map(jnp.asarray, (queries[:, share], keys, values)))
    found = attention_by(on("cpu", "cpu_kernel"), None)(parts, sight)
    expected = token_by_token((queries, keys, values), layout, None, None)
    for one, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, wanted[:, share], atol=choice.TOLERANCE["float32"], rtol=0)


@needs_compiler
@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_in_the_cpu_kernel_a_broken_query_spoils_itself_alone(broken, cap):
    random, sight = np.random.default_rng(0), sight_of(random_layout(0), None)
    queries = jnp.asarray(random.normal(size=(KV_HEADS, 256, GROUP, HEAD_SIZE)), jnp.float32)
    keys, values = jnp.asarray(random.normal(size=(2, KV_HEADS, 512, HEAD_SIZE)), jnp.float32)
    parts = Projections(queries.at[1, 40, 2, 0].set(broken), keys, values)
    found = attention_by(on("cpu", "cpu_kernel"), cap)(parts, sight)
    assert np.argwhere(~np.isfinite(found.log_sums)).tolist() == [[1, 40, 2]]
    assert np.argwhere(~np.isfinite(found.mixed).all(-1)).tolist() == [[1, 40, 2]]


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


def test_jobs_that_start_together_share_one_trial(choose, monkeypatch):
    started, trials = Event(), []

    def trial(*_):
        trials.append(choice.Choice("kernel", "it is the faster", {"blocks": 2, "kernel": 1}, 0.0))
        started.set()
        Event().wait(0.2)
        return trials[-1]

    monkeypatch.setattr(choice, "_trial", trial)
    job = partial(choice.choose, "auto", choose.config, GEOMETRY, 200, on("gpu"))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(job)
        assert started.wait(60)
        assert [job()] == [first.result()] == trials


@needs_compiler
def test_a_cpu_tries_its_own_kernel_once_for_every_chunk_and_depth(choose, monkeypatch):
    times = iter(np.repeat([2, 1], 5).tolist())
    monkeypatch.setattr(choice, "_seconds", lambda run: next(times))
    chosen = choice.choose("auto", choose.config, GEOMETRY, 200, on("cpu"))
    assert (chosen.name, chosen.seconds) == ("cpu_kernel", {"blocks": 2, "cpu_kernel": 1})
    assert 0 < chosen.difference < 1e-5
    assert choice.choose("auto", choose.config, Geometry(64, 32, 8, 8), 900, on("cpu")) == chosen
    with pytest.raises(JaxfidError, match="on a CPU only"):
        choice.choose("cpu_kernel", choose.config, GEOMETRY, 200, on("gpu"))


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "install GCC or Clang"), ("false", "not build")]
)
def test_without_a_compiler_a_cpu_takes_the_portable_path(choose, monkeypatch, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(cpu_kernel, "version", cpu_kernel.version.__wrapped__)
    chosen = choice.choose("auto", choose.config, GEOMETRY, 200, on("cpu"))
    assert (chosen.name, reason in chosen.reason) == ("blocks", True)
    with pytest.raises(JaxfidError, match=reason):
        choice.choose("cpu_kernel", choose.config, GEOMETRY, 200, on("cpu"))


_TRIAL = """
from jaxfid.engine.attention import choice
from jaxfid.engine.placement import Placement
on = Placement(None, "float32", "cpu", "cpu_kernel")
print(choice._trial((1, 64, 3, 10), 3.0, 256, on).difference)
"""


@pytest.mark.slow
@needs_compiler
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="narrows the vectors of x86")
@pytest.mark.parametrize("without", ["avx512f", "avx"])
def test_the_cpu_kernel_is_built_for_narrower_vectors_and_with_no_cache(without):
    settings = os.environ | {"CXX": f"c++ -mno-{without}", "XDG_CACHE_HOME": os.devnull}
    command = [sys.executable, "-c", _TRIAL]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0 < float(done.stdout) < 1e-5
