"""Attention over the token tree. Each back end is a module that follows `Backend`."""

from importlib import import_module
from typing import Any, Protocol, cast

from jaxfid.engine.attention.mask import Attended, Mask
from jaxfid.engine.placement import Placement
from jaxfid.models.parts.attention import Projections


class Backend(Protocol):
    """Both functions see one device's queries, and the keys and values of every slot."""

    def plan(self, mask: Mask, capacity: int, placement: Placement) -> Any:
        """Arrays that serve all of a chunk's layers. No path is longer than `capacity`."""

    def attend(
        self,
        projections: Projections,
        mask: Mask,
        plan: Any,
        placement: Placement,
        cap: float | None = None,
    ) -> Attended:
        """Keys and values are finite. `cap` is the soft cap of the scores."""


def attention_backend(placement: Placement) -> Backend:
    name = placement.attention
    if name == "kernel":
        name = "cudnn" if placement.platform == "gpu" else "pallas"
    # One that cannot be imported must not stop the others.
    return cast(Backend, import_module(f"{__name__}.{name}"))
