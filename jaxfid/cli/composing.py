"""What Hydra gets to see of the settings.

- Labels stay text. YAML would read `[yes, no]` as booleans.
- Hydra prints and saves its settings in many places. So a value that may be secret waits in the
  environment, which a launcher's workers inherit, and Hydra holds only `__hidden_N__`.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import omegaconf
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep
from hydra.errors import HydraException
from omegaconf import Container, DictConfig, OmegaConf

from jaxfid.cli.overrides import written
from jaxfid.config.presets import TEXT_LISTS, keeping_labels_text
from jaxfid.config.public import Key, each_value, public

_VARIABLE = "JAXFID_HIDDEN"
_REFERENCE = re.compile(r"\$\{[\w.:]+\}|\?\?\?")


@contextmanager
def composing() -> Iterator[None]:
    """OmegaConf offers no hook for its YAML loader, so that is replaced for the while."""
    original, inherited = omegaconf._utils.get_yaml_loader, os.environ.get(_VARIABLE, "{}")

    def loader() -> type:
        base = keeping_labels_text(original())

        def get_single_data(self: Any) -> Any:
            return each_value(base.get_single_data(self), (), _withheld_value)

        return type("Loader", (base,), {"get_single_data": get_single_data})

    omegaconf._utils.get_yaml_loader, os.environ[_VARIABLE] = loader, inherited
    try:
        yield
    finally:
        omegaconf._utils.get_yaml_loader, os.environ[_VARIABLE] = original, inherited


def withheld(argument: str) -> str:
    """An argument of the command line, without what may be secret."""
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:  # A flag, or a mistake that Hydra will report.
        return argument
    start = argument.partition("=")[0] + "="
    if isinstance(override.value(), ChoiceSweep):
        choices = [start + one for one in override.sweep_string_iterator()]
        safe = list(map(withheld, choices))
        return argument if safe == choices else start + ",".join(s[len(start) :] for s in safe)
    if override.is_sweep_override():
        return argument
    value = each_value(override.value(), tuple(override.key_or_group.split(".")), _withheld_value)
    return argument if value == override.value() else start + written(value)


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
    values = each_value(OmegaConf.to_container(section), (), lambda one, _: kept.get(one, one))
    whole = OmegaConf.create(values, root)
    OmegaConf.copy_cache(section, whole)  # For ${now:...}.
    return cast(dict[str, Any], OmegaConf.to_container(whole, resolve=True))


def out_or(default: str, *, _root_: Container) -> str:
    """The folder that Hydra makes before a job starts."""
    out = OmegaConf.select(_root_, "out", throw_on_resolution_failure=False)
    return str(Path(str(out)).expanduser()) if out else default


def values_of(config: DictConfig) -> dict[str, Any]:
    """A launcher's worker composes its config outside `main`, so that may be done again here."""
    context = HydraConfig.get()
    variables = _revealed(cast(DictConfig, context.job.env_set), config)
    os.environ |= {name: str(value) for name, value in variables.items()}  # Hydra resets them.
    values = _revealed(config)
    if _labels_are_text(values.get("task")):
        return values
    overrides = [one for one in context.overrides.hydra if one.startswith("hydra.searchpath")]
    with composing():
        config = hydra.compose(context.job.config_name, [*overrides, *context.overrides.task])
        return _revealed(config)


def _labels_are_text(task: Any) -> bool:
    lists = [task.get(key) for key in TEXT_LISTS] if isinstance(task, dict) else []
    return all(isinstance(item, str) for one in lists if isinstance(one, list) for item in one)
