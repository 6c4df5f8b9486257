"""What people and files call a study's models."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from jaxfid.records import digest


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Names without their owner or provider, where that keeps them apart."""
    short = {name: PurePath(name.split(":", 1)[-1]).name or name for name in names}
    taken = list(short.values())
    return {name: one if taken.count(one) == 1 else name for name, one in short.items()}


def file_names(names: Sequence[str]) -> dict[str, str]:
    """Short names that are safe in a path."""
    safe = {name: re.sub(r"[^\w.-]+", "_", short) for name, short in short_names(names).items()}
    taken = list(safe.values())
    return {
        n: one if taken.count(one) == 1 else f"{one}_{digest(n)[:6]}" for n, one in safe.items()
    }
