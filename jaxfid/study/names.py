"""What people and files call a study's models."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath

from jaxfid.config.model import PROVIDERS
from jaxfid.core import ModelInfo, digest


def short_names(names: Sequence[str], whole: Collection[str] = ()) -> dict[str, str]:
    """Names without their owner or provider, where that keeps them apart, except those `whole`."""
    short = {name: name if name in whole else _last_part(name) for name in names}
    taken = list(short.values())
    return {name: one if taken.count(one) == 1 else name for name, one in short.items()}


def _last_part(name: str) -> str:
    provider, _, rest = name.partition(":")
    return PurePath(rest if provider in PROVIDERS else name).name or name


def shown_names(infos: Mapping[str, ModelInfo]) -> dict[str, str]:
    """An id is shortened, and a name that the user gave stays whole."""
    given = [name for name, info in infos.items() if not _is_id(name, info)]
    return {name: escaped(short) for name, short in short_names(list(infos), given).items()}


def _is_id(name: str, info: ModelInfo) -> bool:
    facts = info.facts
    if facts.kind == "published":
        return name.startswith("published:")
    return name in (facts.id, facts.adapter, f"{facts.provider}:{facts.model}")


def escaped(text: str) -> str:
    """What would not show, or would move other text, is written as Python writes it."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def file_names(names: Sequence[str]) -> dict[str, str]:
    """Short names that are safe in a path."""
    safe = {name: re.sub(r"[^\w.-]+", "_", short) for name, short in short_names(names).items()}
    taken = list(safe.values())
    return {
        n: one if taken.count(one) == 1 else f"{one}_{digest(n)[:6]}" for n, one in safe.items()
    }
