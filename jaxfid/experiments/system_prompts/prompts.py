"""The system prompts of an experiment, and the YAML file that holds them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from jaxfid.config.presets import read_yaml
from jaxfid.config.settings import ModelSettings
from jaxfid.data.files.cells import check_text
from jaxfid.errors import JaxfidError, listed, unknown
from jaxfid.records import Scorer
from jaxfid.store.atomic import write_bytes
from jaxfid.study.names import short_names

_FORM = "`candidates: [text, ...]` and `best: {model: text}`"


def best_of(model: str) -> str:
    """The name of the condition in which every model gets this model's best prompt."""
    return f"best of {model}"


@dataclass(frozen=True)
class SystemPrompts:
    """`best` is keyed by the name of the model that a prompt was optimised for."""

    candidates: list[str]
    best: dict[str, str]
    notes: tuple[str, ...] = ()

    @property
    def shared(self) -> dict[str, str]:
        return {f"candidate {number}": text for number, text in enumerate(self.candidates, 1)}

    @property
    def conditions(self) -> dict[str, str]:
        """The text of each condition but the baseline."""
        return self.shared | {best_of(model): text for model, text in self.best.items()}


def read_prompts(path: Path, models: Sequence[ModelSettings | Scorer]) -> SystemPrompts:
    # This loader has no numbers, booleans or nulls, so a prompt such as `yes` stays text.
    content = read_yaml(path, yaml.BaseLoader)
    for key in content.keys() - {"candidates", "best"}:
        raise unknown(f"key in {path}", key, ["candidates", "best"])
    candidates, best = content.get("candidates") or [], content.get("best") or {}
    if not (isinstance(candidates, list) and isinstance(best, dict) and (candidates or best)):
        raise JaxfidError(f"{path} must hold one or more prompts, as {_FORM}.")
    for name, text in SystemPrompts(candidates, best).conditions.items():
        if not isinstance(text, str) or not text.strip():
            raise JaxfidError(
                f"In {path}, {name} is empty or is not text. Put a prompt in quotes if it holds "
                "a colon or starts with a bracket."
            )
        check_text(text, f"{name} in {path}")

    keys = _keys_of(models, best)
    spare = [key for key in best if key not in keys.values()]
    lacking = [model.name for model in models if model.name not in keys]
    if spare and lacking:
        raise unknown(f"model under `best` in {path}", spare[0], lacking)
    notes = []
    if spare:
        notes.append(f"Not in this run, so their best prompts are unused: {listed(spare)}.")
    if lacking:
        notes.append(f"No best prompt is given for {listed(lacking)}, so they are not donors.")
    if repeated := len(candidates) - len(set(candidates)):
        notes.append(f"{repeated} of the candidates repeat an earlier one, and count again.")
    return SystemPrompts(candidates, {name: best[key] for name, key in keys.items()}, tuple(notes))


def _keys_of(models: Sequence[ModelSettings | Scorer], best: dict[str, str]) -> dict[str, str]:
    """The key that stands for each model: its name, its id or its short name."""
    short, keys = short_names([model.name for model in models]), {}
    for model in models:
        aliases = (model.name, getattr(model, "id", model.name), short[model.name])
        if key := next((alias for alias in aliases if alias in best), None):
            keys[model.name] = key
    return keys


def write_prompts(path: Path, prompts: SystemPrompts) -> None:
    content = {"candidates": prompts.candidates, "best": prompts.best}
    text = yaml.dump(content, None, _Dumper, allow_unicode=True, sort_keys=False, width=sys.maxsize)
    write_bytes(path, text.encode())


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Several lines as a block; but only double quotes keep every control character."""
        if not value.isprintable():
            style = "|" if value.replace("\n", "").isprintable() else '"'
        return super().represent_scalar(tag, value, style)
