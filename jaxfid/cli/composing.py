"""What Hydra gets to see of the settings, and how its complaints are worded.

- Text stays text. Hydra's grammar refuses punctuation, and YAML reads `[yes, no]` as booleans.
- Hydra prints and saves its settings in many places. So a value that may be secret waits in the
  environment, which a launcher's workers inherit, and Hydra holds only `__hidden_N__`.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep
from hydra.errors import HydraException
from omegaconf import Container, DictConfig, OmegaConf

from jaxfid.config.presets import TEXT_LISTS, SettingsLoader
from jaxfid.config.settings import RUN_COMMANDS, Settings
from jaxfid.config.validation import Key, each_value, public
from jaxfid.core.errors import JaxfidError, listed, unknown, with_public_urls
from jaxfid.store.atomic import storable

_VARIABLE = "JAXFID_HIDDEN"
_REFERENCE = re.compile(r"\$\{[\w.:]+\}|\?\?\?")
_library_load = OmegaConf.load


@contextmanager
def composing() -> Iterator[None]:
    """Hydra reads every file through `OmegaConf.load`, and has no hook for a reader of our own."""
    inherited = os.environ.get(_VARIABLE, "{}")
    OmegaConf.load, os.environ[_VARIABLE] = _load, inherited  # type: ignore
    try:
        yield
    finally:
        OmegaConf.load, os.environ[_VARIABLE] = _library_load, inherited  # type: ignore


def _load(file: Any) -> Any:
    if isinstance(file, str | Path):  # Hydra passes an open file.
        return _library_load(file)
    return OmegaConf.create(each_value(yaml.load(file, SettingsLoader) or {}, (), _withheld_value))


def withheld(argument: str) -> str:
    """An argument of the command line, without what may be secret."""
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:  # A flag, or a mistake that Hydra will report.
        return argument
    start = argument.partition("=")[0] + "="
    if isinstance(override.value(), ChoiceSweep):
        choices = [start + choice for choice in override.sweep_string_iterator()]
        safe = list(map(withheld, choices))
        return argument if safe == choices else start + ",".join(s[len(start) :] for s in safe)
    if override.is_sweep_override():
        return argument
    value = each_value(override.value(), tuple(override.key_or_group.split(".")), _withheld_value)
    return argument if value == override.value() else start + _written(value)


def _withheld_value(value: Any, key: Key) -> Any:
    if key[-3:-1] == ("sweeper", "params"):  # The two halves of an argument.
        return withheld(f"{key[-1]}={value}").partition("=")[2]
    if public(value, key) == value or _REFERENCE.fullmatch(str(value)):
        return value
    kept = json.loads(os.environ[_VARIABLE])
    name = next((name for name in kept if kept[name] == value), f"__hidden_{len(kept)}__")
    os.environ[_VARIABLE] = json.dumps(kept | {name: value})
    return name


def _revealed(section: DictConfig, root: DictConfig | None = None) -> dict[str, Any]:
    """Resolved only now, since a hidden value may refer to others, and others to it."""
    kept = json.loads(os.environ.get(_VARIABLE, "{}"))
    values = each_value(OmegaConf.to_container(section), (), lambda name, _: kept.get(name, name))
    whole = OmegaConf.create(values, root)
    OmegaConf.copy_cache(section, whole)  # For ${now:...}.
    return cast(dict[str, Any], OmegaConf.to_container(whole, resolve=True))


def public_setting(argument: str) -> tuple[str, str]:
    """The key and the value of a job's argument, as anyone may see them."""
    override = OverridesParser.create().parse_override(argument)
    kept, key = json.loads(os.environ[_VARIABLE]), override.key_or_group
    value = each_value(override.value(), (), lambda name, _: kept.get(name, name))
    value = public(value, tuple(key.split(".")))
    return key, storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def out_or(default: str, *, _root_: Container) -> str:
    """The folder that Hydra makes before a job starts."""
    out = OmegaConf.select(_root_, "out", throw_on_resolution_failure=False)
    return str(Path(str(out)).expanduser()) if out else default


def job_values(config: DictConfig) -> dict[str, Any]:
    """A launcher's worker composes its config outside `main`, so that is done again here."""
    context = HydraConfig.get()
    variables = _revealed(cast(DictConfig, context.job.env_set), config)
    os.environ |= {name: str(value) for name, value in variables.items()}  # Hydra resets them.
    if OmegaConf.load is _load:
        return _revealed(config)
    overrides = [key for key in context.overrides.hydra if key.startswith("hydra.searchpath")]
    with composing():
        again = hydra.compose(context.job.config_name, [*overrides, *context.overrides.task])
        OmegaConf.copy_cache(config, again)
        return _revealed(again)


# The short form: jaxfid COMMAND [FILE] KEY=VALUE ...

#: Hydra's flags whose value is the next word.
_FLAGS_WITH_VALUE = re.compile(
    r"-(c|p|i|c[pnd])|--(cfg|package|info|config-(path|name|dir)|experimental-rerun)"
)


def long_form(arguments: Sequence[str]) -> list[str]:
    """With the command and the file as settings."""
    spelt, keys = [], ["command", "task.path"]
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_file = len(keys) == 1 and os.path.isfile(argument)  # noqa: PTH113
        is_setting = argument.startswith(("-", "+")) or "=" in argument
        is_deletion = re.fullmatch(r"~[\w.@]+(/[\w.@]+)*", argument)
        if _FLAGS_WITH_VALUE.fullmatch(before) or ((is_setting or is_deletion) and not is_file):
            spelt.append(argument)
        elif not keys:
            raise JaxfidError(
                "A command takes one file, and then settings as KEY=VALUE. Put a setting that has "
                "spaces in quotes: 'task.event=contains:90 days'."
            )
        elif (key := keys.pop(0)) == "command":
            # Not as `unknown` words it, since a stray word may be a secret.
            if argument not in RUN_COMMANDS:
                raise JaxfidError(
                    f"Write jaxfid COMMAND [FILE] KEY=VALUE ..., where COMMAND is one of "
                    f"{listed(RUN_COMMANDS)}. Put a setting that has spaces in quotes."
                )
            spelt.append(f"{key}={argument}")
        else:
            spelt.append(f"{key}={_literal(argument)}")
    # A check must not replace the command that it is a check of.
    commands = [argument for argument in spelt if argument.startswith("command=")]
    if commands[-1:] == ["command=check"]:
        return ["check=true" if argument == "command=check" else argument for argument in spelt]
    return spelt


# Text on the command line, typed as it reads

_FREE_TEXT = (
    *("task.template", "task.system", "task.prefill", "task.item_template"),
    *("task.item_separator", "task.delimiter", "task.event", "task.label_pattern"),
    "ablation.replacement",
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
        return f"{key}={_literal(value)}"
    if name in _LISTS and re.fullmatch(r"\[[^\[\]]*\]", value):
        items = _ITEM.findall(value[1:-1])
        return f"{key}=[{','.join(i if _is_quoted(i) else _quoted(i) for i in items)}]"
    if name in _NAMES and value and "${" not in value:
        return f"{key}={','.join(map(_quoted, value.split(',')))}"
    return argument


def _written(value: Any) -> str:
    """A value in Hydra's grammar."""
    if isinstance(value, dict):
        names = (re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", str(name)) for name in value)
        return "{" + ",".join(map("{}:{}".format, names, map(_written, value.values()))) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return _quoted(value) if isinstance(value, str) else "null" if value is None else str(value)


def _literal(text: str) -> str:
    """Neither swept over nor interpolated."""
    return _quoted(text).replace("${", "\\${")


def _is_quoted(text: str) -> bool:
    return bool(re.fullmatch(r"""(?s)("(\\.|[^"\\])*"|'(\\.|[^'\\])*')(,\s*["'].*["'])?""", text))


def _quoted(text: str) -> str:
    """In Hydra's grammar, backslashes are doubled only before a quotation mark."""
    escaped = re.sub(r'(\\*)("|\Z)', lambda m: m[1] + m[1] + m[2].replace('"', '\\"'), text)
    return f'"{escaped}"'


# Errors


def explained(error: BaseException) -> str:
    """A configuration error in a line or two."""
    text = str(error).strip()
    if match := re.match(r"Could not override '([\w.]+)'", text):
        keys = [*_keys(asdict(Settings())), "+experiment", "+pool"]
        return str(unknown("key", match[1], keys)).partition(" Choose from")[0]
    if match := re.search(
        r"Could not find '(\w+)/([^']*)'\s+Available options.*:\n((\t.*\n?)+)", text
    ):
        return str(unknown(match[1], match[2], match[3].split()))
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
