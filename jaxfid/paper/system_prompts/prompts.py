"""The system prompts of an experiment, and the YAML file that holds them."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from jaxfid.config.presets import read_yaml
from jaxfid.core.errors import JaxfidError, listed, unknown
from jaxfid.data.tables import check_text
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


def read_prompts(path: Path, ids: Mapping[str, str]) -> SystemPrompts:
    """`ids` has each model's id under its name."""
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

    keys = _keys_of(ids, best)
    spare = [key for key in best if key not in keys.values()]
    lacking = [name for name in ids if name not in keys]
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


def _keys_of(ids: Mapping[str, str], best: dict[str, str]) -> dict[str, str]:
    """The key that stands for each model: its name, its id or its short name."""
    keys = {}
    for name, short in short_names(list(ids)).items():
        if key := next((alias for alias in (name, ids[name], short) if alias in best), None):
            keys[name] = key
    return keys


def as_yaml(prompts: SystemPrompts) -> bytes:
    content = {"candidates": prompts.candidates, "best": prompts.best}
    text = yaml.dump(content, None, _Dumper, allow_unicode=True, sort_keys=False, width=sys.maxsize)
    return text.encode()


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Several lines as a block; but only double quotes keep every control character."""
        if not value.isprintable():
            style = "|" if value.replace("\n", "").isprintable() else '"'
        return super().represent_scalar(tag, value, style)
