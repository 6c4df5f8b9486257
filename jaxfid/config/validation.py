"""Plain values checked against the settings' classes, and what of them may be shown."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin

import numpy as np

from jaxfid.config.api import ApiSettings, is_variable
from jaxfid.config.model import ModelSettings
from jaxfid.core.errors import HIDDEN, URL, JaxfidError, public_url, unknown

Schema = TypeVar("Schema")

#: As an environment variable may give them.
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_NOUNS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_NOUNS |= {list: "a list", dict: "a mapping"}


def validated(schema: type[Schema], values: Mapping[str, Any], prefix: str = "") -> Schema:
    """`values` as a `schema`. Unknown keys and wrong types are errors; text stays as it is."""
    hints: dict[str, Any] = {entry.name: entry.type for entry in fields(cast(Any, schema))}
    checked: dict[str, Any] = {}
    for key, value in values.items():
        if key not in hints:
            raise unknown("key", f"{prefix}{key}", [prefix + name for name in hints])
        if is_dataclass(hints[key]):
            if not isinstance(value, Mapping):
                raise JaxfidError(f"{prefix}{key} is a section: set its keys.")
            checked[key] = validated(hints[key], value, f"{prefix}{key}.")
            continue
        try:
            checked[key] = _converted(value, hints[key])
        except TypeError as error:
            shown = public(value, (key,))
            raise JaxfidError(f"{prefix}{key} cannot be {shown!r:.200}: {error}.") from None
    return schema(**checked)


def _converted(value: Any, hint: Any) -> Any:
    """A number may be given as text, and text as a number or a path."""
    hint = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    kinds = get_args(hint) if isinstance(hint, UnionType) else (get_origin(hint) or hint,)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = value.item() if isinstance(value, np.generic) else value
    kind, is_single = kinds[0], isinstance(value, str | int | float)
    if kind in (list, Any) and isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_converted(item, Any if kind is Any else get_args(hint)[0]) for item in value]
    if kind in (dict, Any) and isinstance(value, Mapping):
        return {name: _converted(item, Any) for name, item in value.items()}
    if type(value) in kinds or (kind is Any and (is_single or value is None)):
        return value
    for plain in (int, float, bool, str):  # Where both may stand, "1" is a count and not true.
        if is_single and plain in kinds:
            with suppress(ValueError, KeyError):  # By way of text, so that 2.5 is no count.
                return _BOOLEANS[str(value).lower()] if plain is bool else plain(str(value))
    raise TypeError(f"it takes {_NOUNS.get(kind, 'only text, numbers, lists and mappings')}")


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
