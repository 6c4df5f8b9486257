"""The readout's gradient at a segment's tokens. Each has the sign of an attribution."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfid.records import Edit, Job, Signal
from jaxfid.records.tracing import Integrated, Trace, Tracer

#: A gradient takes a forward pass, and a backward pass of the same size.
PASSES = 2

_PATH = {"tolerance": 0.02, "most_steps": 65}


def _by_segment(
    name: str, value: Callable[[Trace, Edit], float], metric: bool = False, **more: Any
) -> Signal:
    def measure(tracer: Tracer, job: Job) -> list[float]:
        return [value(tracer(job.prompt), edit) for edit in job.edits if isinstance(edit, Edit)]

    return Signal(name, "segment", "engine", name if metric else None, measure=measure, **more)


def _summed(values: Float[np.ndarray, " length"], trace: Trace, edit: Edit) -> float:
    own = values[trace.tokens_of(edit)]
    return float(own.sum()) if own.size else np.nan


def _path(trace: Trace, edit: Edit) -> Integrated:
    return trace.integrated(edit.role, _PATH["tolerance"], int(_PATH["most_steps"]))


_on_path = partial(_by_segment, settings=_PATH)

#: What deleting the segment costs, in forward passes of its prompt.
DELETION_PASSES = _by_segment("deletion_passes", lambda trace, edit: trace.passes_for([edit])[0])
#: Of the path that a segment lies on, which all segments of its role share.
CHANGE = _on_path("integrated_change", lambda trace, edit: _path(trace, edit).change)
GAP = _on_path("integrated_gap", lambda trace, edit: _path(trace, edit).gap)
STEPS = _on_path("integrated_steps", lambda trace, edit: _path(trace, edit).steps)

GRADIENT = _by_segment(
    "gradient",
    lambda trace, edit: _summed(trace.first_order.embedding, trace, edit),
    metric=True,
    title="gradient × input",
    brings=(DELETION_PASSES,),
)
ATTENTION_GRADIENT = _by_segment(
    "attention_gradient",
    lambda trace, edit: _summed(trace.first_order.attention, trace, edit),
    metric=True,
    title="attention gradient",
    brings=(DELETION_PASSES,),
)
INTEGRATED = _on_path(
    "integrated_gradient",
    lambda trace, edit: _summed(_path(trace, edit).parts, trace, edit),
    metric=True,
    title="integrated gradients",
    brings=(CHANGE, GAP, STEPS, DELETION_PASSES),
)

SIGNALS = [GRADIENT, ATTENTION_GRADIENT, INTEGRATED]
