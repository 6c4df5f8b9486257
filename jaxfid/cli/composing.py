"""Keeps labels text while Hydra composes a config. YAML would read `[yes, no]` as booleans."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import hydra
import omegaconf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from jaxfid.config.presets import TEXT_LISTS, keeping_labels_text


@contextmanager
def labels_as_text() -> Iterator[None]:
    """OmegaConf offers no hook for its YAML loader, so that is replaced for the while."""
    original = omegaconf._utils.get_yaml_loader
    omegaconf._utils.get_yaml_loader = lambda: keeping_labels_text(original())
    try:
        yield
    finally:
        omegaconf._utils.get_yaml_loader = original


def values_of(config: DictConfig) -> dict[str, Any]:
    """A launcher's worker composes its config outside `main`, so that may be done again here."""
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    if _labels_are_text(values.get("task")):
        return values
    context = HydraConfig.get()
    overrides = [one for one in context.overrides.hydra if one.startswith("hydra.searchpath")]
    with labels_as_text():
        config = hydra.compose(context.job.config_name, [*overrides, *context.overrides.task])
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


def _labels_are_text(task: Any) -> bool:
    lists = [task.get(key) for key in TEXT_LISTS] if isinstance(task, dict) else []
    return all(isinstance(item, str) for one in lists if isinstance(one, list) for item in one)
