"""Plain values checked against the settings' classes."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields, is_dataclass, make_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_type_hints

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jaxfid.config.public import public
from jaxfid.core.errors import JaxfidError, first_line, unknown

Section = TypeVar("Section")
_hints_of: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def validated(schema: type[Section], values: Mapping[str, Any], prefix: str = "") -> Section:
    """`values` as a `schema`. Unknown keys and wrong types are errors; text stays as it is."""
    hints = _hints_of(schema)
    known = [entry.name for entry in fields(cast(Any, schema))]
    checked: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known:
            raise unknown("key", f"{prefix}{key}", [prefix + name for name in known])
        if is_dataclass(hints[key]):
            if not isinstance(value, Mapping):
                raise JaxfidError(f"{prefix}{key} is a section: set its keys.")
            checked[key] = validated(hints[key], value, f"{prefix}{key}.")
        elif _is_plainly(hints[key], value):
            checked[key] = copy(value)
        else:
            checked[key] = _converted(hints[key], key, value, prefix)
    return schema(**checked)


def _is_plainly(hint: Any, value: Any) -> bool:
    """Most values need no conversion, and OmegaConf takes a millisecond for each."""
    kinds = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    if type(value) is list:
        return all(type(item) is str for item in value) and hint in (list[str], list[Any])
    if type(value) is dict:
        return not value and hint == dict[str, Any]
    return type(value) in kinds or (hint is Any and (value is None or type(value) is str))


def _converted(hint: Any, key: str, value: Any, prefix: str) -> Any:
    try:
        node = OmegaConf.structured(make_dataclass("Key", [(key, hint, MISSING)]))
        node[key] = _masked(value, "${", _MASK)
        converted = cast(dict[str, Any], OmegaConf.to_container(node))[key]
    except OmegaConfBaseException as error:
        shown = public(value, (key,))
        why = first_line(error) if shown == value else "it is of the wrong type"
        raise JaxfidError(f"{prefix}{key} cannot be {shown!r}: {why}.") from None
    return _masked(converted, _MASK, "${")


# OmegaConf would read "${" as the start of an interpolation.
_MASK = "\0{"


def _masked(value: Any, old: str, new: str) -> Any:
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, Mapping):
        return {key: _masked(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, old, new) for item in value]
    return value
