"""Gradients at a segment's tokens, which have the sign of an attribution; and patches."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfid.config.settings import IntegratedSettings
from jaxfid.core import Edit, Job, Signal
from jaxfid.core.internals import Integrated, Trace, Tracer

#: A gradient takes a forward pass, and a backward pass of the same size.
PASSES = 2


def _by_segment(
    name: str, value: Callable[[Trace, Edit], float], metric: bool = False, **more: Any
) -> Signal:
    def measure(tracer: Tracer, job: Job) -> list[float]:
        return [value(tracer(job.prompt), edit) for edit in job.edits if isinstance(edit, Edit)]

    return Signal(name, "segment", "engine", name if metric else None, measure=measure, **more)


def _summed(values: Float[np.ndarray, " length"], trace: Trace, edit: Edit) -> float:
    tokens = values[trace.tokens_of(edit)]
    return float(tokens.sum()) if tokens.size else np.nan


#: What deleting the segment costs, in forward passes of its prompt.
DELETION_PASSES = _by_segment("deletion_passes", lambda trace, edit: trace.passes_for([edit])[0])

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


def integrated(settings: IntegratedSettings) -> Signal:
    """It brings the change, gap and steps of its path, which all segments of a role share."""

    def path(trace: Trace, edit: Edit) -> Integrated:
        return trace.integrated(edit.role, settings.tolerance, settings.max_steps)

    on_path = partial(_by_segment, settings=asdict(settings))
    return on_path(
        "integrated_gradient",
        lambda trace, edit: _summed(path(trace, edit).parts, trace, edit),
        metric=True,
        title="integrated gradients",
        brings=(
            on_path("integrated_change", lambda trace, edit: path(trace, edit).change),
            on_path("integrated_gap", lambda trace, edit: path(trace, edit).gap),
            on_path("integrated_steps", lambda trace, edit: path(trace, edit).steps),
            DELETION_PASSES,
        ),
    )


INTEGRATED = integrated(IntegratedSettings())
CHANGE, GAP, STEPS, _ = INTEGRATED.brings

#: At each depth, from the embedding on: how much of the readout comes back to a variant that is
#: given the original's residual there.
PATCHING = Signal(
    "patching",
    "variant",
    "engine",
    measure=lambda tracer, job: [[], *tracer(job.prompt).restored(job.edits)],
)

SIGNALS = [GRADIENT, ATTENTION_GRADIENT, INTEGRATED, PATCHING]
