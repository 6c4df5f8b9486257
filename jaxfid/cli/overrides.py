"""Lets text on the command line be typed as it reads, and words what goes wrong there."""

import re
from dataclasses import asdict
from typing import Any

from jaxfid.config.presets import TEXT_LISTS
from jaxfid.config.public import public
from jaxfid.config.settings import Settings
from jaxfid.core.errors import unknown, with_public_urls

_FREE_TEXT = (
    *("task.template", "task.system", "task.prefill", "task.item_template"),
    *("task.item_separator", "task.delimiter", "ablation.replacement"),
)
#: Values that may hold any character, but that a sweep may still list with commas.
_NAMES = (
    *("task.path", "task.answer", "task.sheet", "task.id", "task.messages", "task.options"),
    *("task.response", "task.reasoning", "task.response_model", "task.reasoning_model"),
    *("store", "out", "target", "published.path", "api.base_url"),
)
_LISTS = (*(f"task.{name}" for name in TEXT_LISTS), "task.options", "audit.by", "ablation.fields")
_ITEM = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]+?)\s*(?:,|$)""")


def as_typed(argument: str) -> str:
    """Quotes what Hydra's grammar would refuse, or would turn into a boolean or a number."""
    key, equals, value = argument.partition("=")
    name = key.lstrip("+")
    if not equals or value == "null" or _is_quoted(value):
        return argument
    if name in _FREE_TEXT:
        return f"{key}={_quoted(value).replace('${', chr(92) + '${')}"
    if name in _LISTS and re.fullmatch(r"\[[^\[\]]*\]", value):
        items = _ITEM.findall(value[1:-1])
        return f"{key}=[{','.join(i if _is_quoted(i) else _quoted(i) for i in items)}]"
    if name in _NAMES and value and "${" not in value:
        return f"{key}={','.join(map(_quoted, value.split(',')))}"
    return argument


def written(value: Any) -> str:
    """A value in Hydra's grammar."""
    if isinstance(value, dict):
        names = (re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", str(name)) for name in value)
        return "{" + ",".join(map("{}:{}".format, names, map(written, value.values()))) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    return _quoted(value) if isinstance(value, str) else "null" if value is None else str(value)


def _is_quoted(text: str) -> bool:
    return bool(re.fullmatch(r"""(?s)("(\\.|[^"\\])*"|'(\\.|[^'\\])*')(,\s*["'].*["'])?""", text))


def _quoted(text: str) -> str:
    """In Hydra's grammar, backslashes are doubled only before a quotation mark."""
    escaped = re.sub(r'(\\*)("|\Z)', lambda m: m[1] + m[1] + m[2].replace('"', '\\"'), text)
    return f'"{escaped}"'


def explained(error: BaseException) -> str:
    """A configuration error in a line or two."""
    text = str(error).strip()
    if found := re.match(r"Could not override '([\w.]+)'", text):
        keys = [*_keys(asdict(Settings())), "+experiment", "+pool"]
        return str(unknown("key", found[1], keys)).partition(" Choose from")[0]
    if found := re.search(
        r"Could not find '(\w+)/([^']*)'\s+Available options.*:\n((\t.*\n?)+)", text
    ):
        return str(unknown(found[1], found[2], found[3].split()))
    if override := getattr(error, "override", None):
        key, _, value = override.partition("=")
        # Without a colon, the value holds no settings of its own.
        if value and (":" in value or public(value, tuple(key.lstrip("+~").split("."))) != value):
            override = f"{key}=..."
        return (
            f"Cannot read {override!r}. Write KEY=VALUE, and put text with spaces or "
            "punctuation in quotes inside the shell's: 'key=\"a, b\"'."
        )
    text = re.split(r"\n\s*(Config search path|full_key)", text)[0]
    cause = f" {error.__cause__}" if error.__cause__ and len(text) < 60 else ""
    return " ".join(with_public_urls(text + cause).split())[:600]


def _keys(values: dict[str, Any], prefix: str = "") -> list[str]:
    return [
        key
        for name, value in values.items()
        for key in (
            _keys(value, f"{name}.") if value and isinstance(value, dict) else [prefix + name]
        )
    ]
