"""Any causal language model that transformers can run: slower than the engine, and as exact.

What is here needs neither transformers nor torch.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

#: transformers can fetch kernels from the hub. They are code, so the user has to allow them.
HUB_KERNELS = "USE_HUB_KERNELS"


class LoadedModel(Protocol):
    """A model of transformers, or of PEFT."""

    config: Any

    def state_dict(self) -> Any: ...


def is_loaded_model(model: object) -> bool:
    return any(kind.__name__ in ("PreTrainedModel", "PeftModel") for kind in type(model).__mro__)


def hub_kernels_allowed() -> bool:
    return os.environ.get(HUB_KERNELS, "").upper() in ("1", "ON", "TRUE", "Y", "YES")


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Unless the user has set the variable."""
    if HUB_KERNELS in os.environ:
        yield
        return
    os.environ[HUB_KERNELS] = "NO"
    try:
        yield
    finally:
        del os.environ[HUB_KERNELS]
