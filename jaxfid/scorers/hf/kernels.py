"""transformers can fetch kernels from the hub. They are code, so the user has to allow them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

HUB_KERNELS = "USE_HUB_KERNELS"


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
