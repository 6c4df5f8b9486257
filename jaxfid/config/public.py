"""What may be written of the settings: what is known to be safe, and nothing else."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from jaxfid.config.api import ApiSettings, is_variable
from jaxfid.config.model import ModelSettings
from jaxfid.core.errors import HIDDEN, URL, public_url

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
        return {name: each_value(one, (*key, str(name)), change) for name, one in content.items()}
    if isinstance(content, list | tuple):
        return [each_value(one, key, change) for one in content]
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
            options = (one.replace("_", "").lower() for one in rest)
            return value if any(map(_PLAIN_OPTIONS.fullmatch, options)) else HIDDEN
        if name == "env_set":
            return HIDDEN
        if name in _SECTIONS and rest and rest[0] not in (f.name for f in fields(_SECTIONS[name])):
            return HIDDEN
    return public_url(value) if URL.fullmatch(str(value)) else value
