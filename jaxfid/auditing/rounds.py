"""Adds prompts round by round, until the verdict is settled."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from jaxfid.auditing.stopping import Round, Stopping, open_outcomes, rounds_for
from jaxfid.config.settings import Settings
from jaxfid.core.errors import counted, listed
from jaxfid.runtime import devices
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study

log = logging.getLogger(__name__)


class Halted(Exception):
    """A round could not be finished. The message completes "Not settled: ..."."""


def until_settled(
    order: Sequence[int], study_of: Callable[[Sequence[int]], Study | None], settings: Settings
) -> tuple[Study | None, Stopping | None]:
    """The last round that was finished. A part of one would hold whichever rows came back first.

    `study_of` scores the given rows, and gives None on a host that only helps the leader.
    """
    study, halted, target = None, None, str(settings.target)
    looks: list[tuple[Round, int]] = []
    for number, one in enumerate(rounds_for(len(order)), 1):
        try:
            larger = study_of(order[: one.prompts])
        except Halted as reason:
            halted = str(reason)
            break
        done = True
        if study and larger and (lost := [n for n in study.models if n not in larger.models]):
            halted = f"{listed([study.names[name] for name in lost])} stopped in round {number}"
        elif (study := larger) and is_audit(study, target):
            left = open_outcomes(Comparison(study, target), target, settings, one.stretch)
            looks.append((one, left))
            state = f"{counted(left, 'outcome')} still open" if left else "settled"
            log.info(f"Round {number}, {one.prompts:,} of {len(order):,} prompts: {state}.")
            done = not left
        if devices.leaders(np.array([done]))[0]:
            break
    if not looks:
        return study, None
    audit = settings.audit
    return study, Stopping(looks, len(order), audit.seed, halted=halted, required=audit.require)


def is_audit(study: Study, target: str) -> bool:
    """A model that failed is left out of the study, and may take the verdict with it."""
    return target in study.models and len(study.models) > 1
