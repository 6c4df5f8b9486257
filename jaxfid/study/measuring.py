"""Adds the signals that have a `measure` to the variants that have a score and lack them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

import numpy as np

from jaxfid.core import Job, Readout, Score, Scorer, Signal, capabilities_of
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.core.tracing import Quantity
from jaxfid.runtime import devices
from jaxfid.signals import traced_among
from jaxfid.signals.patching import PATCHING
from jaxfid.store.store import Shelf
from jaxfid.study.old import Contrast
from jaxfid.study.progress import progress_bar
from jaxfid.study.reply_start import as_given


def require_traceable(signals: Sequence[Signal], jobs: Sequence[Job], readout: Readout) -> None:
    """A gradient or a patch is of the very readout that the run reports, or it is refused."""
    names = [one.name for one in traced_among(signals)]
    if not names:
        return
    if readout.quantity == "choice":
        raise JaxfidError(
            f"{listed(names)} cannot follow task.readout=choice, whose label is known only once "
            "all models are scored. Use two fixed labels, or take that out of signals."
        )
    if readout.by_token and PATCHING in signals:
        raise JaxfidError(
            "patching needs one readout position, and a response is read at every token. "
            "Take it out of signals."
        )
    if any(isinstance(edit, tuple) for job in jobs for edit in job.edits):
        raise JaxfidError(
            f"{listed(names)} needs each segment deleted alone, which ablation.method=subsets "
            "does not do. Use leave_one_out, or take that out of signals."
        )


def measure(
    signals: Sequence[Signal],
    scorer: Scorer,
    shelf: Shelf,
    jobs: Sequence[Job],
    readout: Readout,
    agreed: Callable[[np.ndarray], np.ndarray],
) -> None:
    """A prompt at a time, so that its signals can share a pass. All hosts go by `agreed` flags."""
    able = capabilities_of(scorer)
    signals = [
        one
        for one in signals
        if one.measure and (able.tracer if one.needs == "engine" else able.internals)
    ]
    if not signals:
        return
    keys = [job.prompt.key(edit) for job in jobs for edit in job.variants]
    parts = {one: shelf.parts_of(one, readout) for one in signals}
    flags = [shelf.read(keys).status == "ok", *(own.read(keys).found for own in parts.values())]
    usable, *stored = (set(compress(keys, own)) for own in agreed(np.stack(flags)))
    wanted = {one: usable - own for one, own in zip(signals, stored, strict=True)}
    work = [
        left for job in jobs if job.prompt.key() in usable and (left := dict(_left(job, wanted)))
    ]
    if not work:
        return
    traced = able.tracer and any(one.needs == "engine" for one in signals)
    tracer = able.tracer(readout, _quantity_of(readout)) if able.tracer and traced else None
    with ExitStack() as stack:
        add = {one: stack.enter_context(own.writer(())) for one, own in parts.items()}
        bar = progress_bar(scorer.name, f"signals of {counted(len(work), 'prompt')}", len(work))
        stack.enter_context(bar)
        for left in work:
            for signal, job in left.items():
                model: Any = tracer if signal.needs == "engine" else able.internals
                scores = _scores(signal, model, job, *as_given(scorer, [job], readout))
                for score in scores if devices.is_leader() else ():
                    add[signal](score)
            bar.update()


def _left(whole: Job, wanted: dict[Signal, set[str]]) -> Iterator[tuple[Signal, Job]]:
    prompt = whole.prompt
    for signal, keys in wanted.items():
        job = Job(prompt, tuple(edit for edit in whole.edits if prompt.key(edit) in keys))
        if not keys.isdisjoint(map(prompt.key, signal.variants_in(job))):
            yield signal, job


def _scores(signal: Signal, model: Any, job: Job, given: Job) -> list[Score]:
    assert signal.measure is not None
    variants, values = signal.variants_in(job), list(signal.measure(model, given))
    if len(values) != len(variants):
        raise JaxfidError(
            f"The signal {signal.name} must give {len(variants)} values for this prompt, "
            f"and gave {len(values)}."
        )
    pairs = zip(variants, values, strict=True)
    return [Score(job.prompt, variant, {signal.name: value}) for variant, value in pairs]


def _quantity_of(readout: Readout) -> Quantity:
    expected = readout.quantity == "expected"
    contrast = Contrast(worth=np.array(list(map(float, readout.labels))) if expected else None)
    return lambda totals: contrast.value(totals, np.zeros(len(totals), int))
