"""Chooses the attention for a device. A kernel is used only once it has been checked there."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

import jax
import jax.numpy as jnp
import numpy as np

from jaxfid.core import digest
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.engine.attention import attention_backend
from jaxfid.engine.attention.mask import Attended, tree_mask
from jaxfid.engine.placement import Placement, compiled
from jaxfid.engine.tree import Branch, Geometry, Layout, capacity_for, pack
from jaxfid.models.architecture import Attention, DecoderConfig
from jaxfid.models.parts.attention import Projections
from jaxfid.runtime import devices
from jaxfid.store.atomic import read_json, write_json

#: Of outputs near 1, and of log-sums. bfloat16 rounds each weight to 8 bits, but not their sum.
TOLERANCE = {"float32": (1e-4, 1e-4), "bfloat16": (3e-2, 1e-3)}
_ROUNDS = 5
_HAVE_KERNELS = {("gpu", "bfloat16"), ("tpu", "bfloat16"), ("tpu", "float32")}

#: Of one device's queries.
Shape = tuple[int, int, int, int]


@dataclass(frozen=True)
class Choice:
    """`difference` is the kernel's largest from `blocks`, and `seconds` are for one layer."""

    name: str
    reason: str = "portable"
    seconds: dict[str, float] = field(default_factory=dict)
    difference: float | None = None


def choose(
    setting: str, config: DecoderConfig, geometry: Geometry, longest: int, on: Placement
) -> Choice:
    """Follows `engine.attention`. With `auto`, the faster of `blocks` and the device's kernel."""
    if setting in ("plain", "blocks"):
        return Choice(setting, "engine.attention names it")
    if setting == "auto" and (on.platform, on.dtype) not in _HAVE_KERNELS:
        return Choice("blocks")
    on = replace(on, attention="kernel")
    tokens, capacity = geometry.chunk // on.mesh.shape["data"], capacity_for(longest)
    layers = [(_shape(kind, tokens, on), kind.cap) for kind in config.attentions]
    trials = {layer: _recorded_trial(*layer, capacity, on) for layer in dict.fromkeys(layers)}
    trial = _together([trials[layer] for layer in layers])
    verdicts = np.array(["kernel" in trial.seconds, trial.name == "kernel"])
    sound, faster = devices.unanimous(verdicts)
    if setting == "auto":
        return replace(trial, name="kernel" if faster else "blocks")
    if not sound:
        raise JaxfidError(f"engine.attention=kernel cannot be used: {trial.reason}. Use auto.")
    return replace(trial, name="kernel", reason="engine.attention names it")


def _shape(kind: Attention, tokens: int, on: Placement) -> Shape:
    ways = on.mesh.shape["model"] if on.head_axis(kind.kv_heads) else 1
    return kind.kv_heads // ways, tokens, kind.group, kind.head_size


def _together(trials: Sequence[Choice]) -> Choice:
    """One back end serves all layers, so the kernel must be sound for each."""
    failed = next((trial for trial in trials if not trial.seconds), None)
    if failed or all(trial == trials[0] for trial in trials):
        return failed or trials[0]
    seconds = {name: fmean(trial.seconds[name] for trial in trials) for name in trials[0].seconds}
    difference = max(trial.difference or 0.0 for trial in trials)
    return Choice(min(seconds, key=seconds.__getitem__), "it is the faster", seconds, difference)


def _recorded_trial(shape: Shape, cap: float | None, capacity: int, on: Placement) -> Choice:
    """Of the kernel that `on` names."""
    try:
        path = _record_path(shape, cap, capacity, on)
        with _alone(path):
            recorded = read_json(path)
            return Choice(**recorded) if recorded else _new_record(path, shape, cap, capacity, on)
    except Exception as error:
        return Choice("blocks", f"the kernel failed here ({first_line(error)})")


def _record_path(shape: Shape, cap: float | None, capacity: int, on: Placement) -> Path:
    device = jax.local_devices()[0]
    software = [jax.__version__, device.client.platform_version]
    source = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = digest([device.device_kind, *software, source, shape, cap, capacity, on.arithmetic])
    return devices.cache_folder() / "attention" / f"{key}.json"


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Jobs that start together wait for one trial, and do not take it for one that crashed."""
    with ExitStack() as held:
        # `make accelerator` runs without filelock, and a cache may be read-only or have no locks.
        with suppress(ImportError, OSError, NotImplementedError):
            from filelock import FileLock

            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock")))
        yield


def _new_record(
    path: Path, shape: Shape, cap: float | None, capacity: int, on: Placement
) -> Choice:
    # A kernel can take the whole process down. The next run then finds this, and goes on.
    _record(
        path, Choice("blocks", f"the kernel's trial did not finish; delete {path} to repeat it")
    )
    try:
        trial = _trial(shape, cap, capacity, on)
    except BaseException:
        with suppress(OSError):
            path.unlink()  # Such a failure may pass, so it is not recorded.
        raise
    _record(path, trial)
    return trial


def _record(path: Path, choice: Choice) -> None:
    with suppress(JaxfidError):  # Without a cache, the next run measures again.
        write_json(path, asdict(choice))


def _trial(shape: Shape, cap: float | None, capacity: int, on: Placement) -> Choice:
    """Both back ends on one device, over a tree of deletions, with and without a window."""
    layout = _deletions(shape[1], capacity)
    random = np.random.default_rng(0)
    pooled = (shape[0], len(layout.positions), shape[3])
    queries = random.standard_normal(shape, np.float32) * 2 / math.sqrt(shape[3])
    parts = (queries, *random.standard_normal((2, *pooled), np.float32))
    projections = Projections(*(jnp.asarray(part, on.dtype) for part in parts))
    seconds, outputs = {}, {}
    for name in ("blocks", on.attention):
        placement = replace(on, attention=name)
        backend = attention_backend(placement)
        plan = compiled(backend.plan, placement, capacity=len(layout.carry))
        attend = compiled(backend.attend, placement, cap=cap)
        masks = [tree_mask(layout, window) for window in (None, 77)]
        runs = [partial(attend, projections, mask, plan(mask)) for mask in masks]
        outputs[name] = [np.stack(parts) for parts in zip(*(run() for run in runs), strict=True)]
        seconds[name] = min(_seconds(runs[0]) for _ in range(_ROUNDS))
    pairs = zip(outputs["blocks"], outputs[on.attention], strict=True)
    differences = np.array([np.abs(first - second).max() for first, second in pairs])
    difference = float(differences.max())
    if not (differences <= TOLERANCE[on.dtype]).all():
        return Choice("blocks", f"the kernel differs from the portable path by {difference:.2g}")
    return Choice(min(seconds, key=seconds.__getitem__), "it is the faster", seconds, difference)


def _deletions(tokens: int, capacity: int) -> Layout:
    """A chunk from the middle of one prompt's deletions, so that it has a carried path."""
    trunk = np.arange(capacity, dtype=np.int32)
    starts = np.random.default_rng(0).integers(capacity - 1, size=3 * tokens)
    branches = (Branch(np.delete(trunk, at)) for at in starts)
    chunks = pack(branches, Geometry(tokens, tokens, tokens, 1))
    return next(chunk for chunk in islice(chunks, 1, None) if chunk.probes).layout


def _seconds(run: Callable[[], Attended]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - started
