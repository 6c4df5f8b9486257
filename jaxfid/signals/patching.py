"""Activation patching at the readout position."""

from jaxfid.core import Signal

#: At each depth, from the embedding on: how much of the readout comes back to a variant that is
#: given the original's residual there.
PATCHING = Signal(
    "patching",
    "variant",
    "engine",
    measure=lambda tracer, job: [[], *tracer(job.prompt).restored(job.edits)],
)

SIGNALS = [PATCHING]
