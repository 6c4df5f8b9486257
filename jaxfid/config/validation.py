"""Plain values checked against the settings' classes, and what of them may be shown."""

import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields, is_dataclass, make_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_type_hints

from jaxfid.config.api import ApiSettings, is_variable
from jaxfid.config.model import ModelSettings
from jaxfid.core.errors import HIDDEN, URL, JaxfidError, first_line, public_url, unknown

Section = TypeVar("Section")
_type_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def validated(schema: type[Section], values: Mapping[str, Any], prefix: str = "") -> Section:
    """`values` as a `schema`. Unknown keys and wrong types are errors; text stays as it is."""
    hints = _type_hints(schema)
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
    # Imported here, since `make accelerator` runs without it.
    from omegaconf import MISSING, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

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


# Only what is known to be safe may be shown or written

#: The names that lead to a value.
Key = tuple[str, ...]

#: Options of `api.extra` that only shape a reply, in lower case and without underscores.
_PLAIN_OPTIONS = re.compile(
    r"temperature|top[pk]|minp|seed|n|candidatecount|(top|prompt)?logprobs|max\w*tokens|\w+penalty"
    r"|logitbias|stop(sequences)?|reasoning(effort)?|thinking(config)?|verbosity|servicetier"
    r"|response(format|mimetype|(json)?schema)|outputconfig|jsonschema|grammar|guided\w+"
    r"|structuredoutputs|chattemplatekwargs|toolchoice|safetysettings|order|quantizations"
)
#: Sections that take any key until a model is made from them.
_SECTIONS = {"api": ApiSettings, "models": ModelSettings, "reflector": ModelSettings}


def public(settings: Any, key: Key = ()) -> Any:
    """`settings`, or the part of them that stands under `key`, as anyone may see them."""
    return each_value(settings, key, _public_value)


def each_value(content: Any, key: Key, change: Callable[[Any, Key], Any]) -> Any:
    if isinstance(content, Mapping):
        return {name: each_value(content[name], (*key, str(name)), change) for name in content}
    if isinstance(content, list | tuple):
        return [each_value(item, key, change) for item in content]
    return change(content, key)


def _public_value(value: Any, key: Key) -> Any:
    if value is None or isinstance(value, bool | float):
        return value
    names = [name for name in key if not name.isdigit()]  # As in models.0.api.
    for at, name in enumerate(names):
        rest = names[at + 1 :]
        if name == "tools":  # A schema may use any name.
            return value
        if name == "base_url":
            return public_url(str(value))
        if name == "key_env":
            return value if is_variable(str(value)) else HIDDEN
        if name == "extra":
            options = (option.replace("_", "").lower() for option in rest)
            return value if any(map(_PLAIN_OPTIONS.fullmatch, options)) else HIDDEN
        if name == "env_set":
            return HIDDEN
        if name in _SECTIONS and rest and rest[0] not in (f.name for f in fields(_SECTIONS[name])):
            return HIDDEN
    return public_url(value) if URL.fullmatch(str(value)) else value
