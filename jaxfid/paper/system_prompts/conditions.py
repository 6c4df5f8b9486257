"""The system prompts of an experiment, their YAML file, and a study under each of them."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from jaxfid.config.presets import read_yaml
from jaxfid.core import Note
from jaxfid.core.errors import JaxfidError, listed, unknown
from jaxfid.core.notes import as_note
from jaxfid.data.plan import Plan, make_plan
from jaxfid.data.tables import check_text
from jaxfid.data.tasks import Task
from jaxfid.signals.outputs import PRED
from jaxfid.stats.agreement import Series
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import Imputation
from jaxfid.study.study import Study, short_names

BASELINE = "baseline"
_FORM = "`candidates: [text, ...]` and `best: {model: text}`"


def best_of(model: str) -> str:
    """The name of the condition in which every model gets this model's best prompt."""
    return f"best of {model}"


@dataclass(frozen=True)
class SystemPrompts:
    """`best` is keyed by the name of the model that a prompt was optimised for."""

    candidates: list[str]
    best: dict[str, str]
    notes: tuple[Note, ...] = ()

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
        text = f"Not in this run, so their best prompts are unused: {listed(spare)}."
        notes.append(Note("unused_best_prompts", text))
    if lacking:
        text = f"No best prompt is given for {listed(lacking)}, so they are not donors."
        notes.append(Note("no_best_prompt", text))
    if repeated := len(candidates) - len(set(candidates)):
        text = f"{repeated} of the candidates repeat an earlier one, and count again."
        notes.append(Note("repeated_candidates", text))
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


# Every model under every system prompt, on the same rows


@dataclass(frozen=True)
class Conditions:
    """A study for each condition, the baseline first."""

    prompts: SystemPrompts
    studies: dict[str, Study]

    @property
    def baseline(self) -> Study:
        return self.studies[BASELINE]

    @property
    def donors(self) -> list[str]:
        return [name for name in self.baseline.models if name in self.prompts.best]

    def level(self, condition: str, model: str, imputation: Imputation) -> Series:
        """The log-odds; a vector for each prompt where the task compares all pairs of labels."""
        return Comparison(self.studies[condition]).series(model, PRED, imputation)

    def shift(self, condition: str, model: str, imputation: Imputation) -> Series:
        return self.level(condition, model, imputation) - self.level(BASELINE, model, imputation)

    def table(self) -> pd.DataFrame:
        """The lines of conditions.parquet."""
        before, tables = self.baseline.prompt_table(), []
        for name, study in list(self.studies.items())[1:]:
            tables.append(table := study.prompt_table())
            table.insert(0, "condition", name)
            shift = table["log_odds"] - before["log_odds"]
            table.insert(list(table).index("id"), "shift", shift)
        return pd.concat(tables, ignore_index=True)


def plans_of(baseline: Plan, prompts: SystemPrompts) -> dict[str, Plan]:
    """Only the baseline is ablated."""
    _require_one_system_prompt(baseline.task)
    whole = replace(baseline.ablation, unit="none", scope="user", fields=[])
    return {BASELINE: baseline} | {
        name: make_plan(baseline.task.with_system(text), whole)
        for name, text in prompts.conditions.items()
    }


def _require_one_system_prompt(task: Task) -> None:
    """Where a row's system message holds its documents, a shift would measure their loss."""
    rows: dict[tuple[str, ...], int] = {}
    for row, prompt in task.prompts.items():
        rows.setdefault(tuple(message.text for message in prompt.instructions), row)
    if len(rows) > 1:
        first, second, *_ = map(task.row_name, rows.values())
        raise JaxfidError(
            f"Rows {first} and {second} open with different system messages, and another system "
            "prompt would drop what each of them holds. Move each row's own text into a later "
            "message, or set task.system to replace them in the baseline too."
        )


def assemble_conditions(
    prompts: SystemPrompts,
    plans: Mapping[str, Plan],
    assemble: Callable[[Plan], Study],
) -> Conditions:
    def study_of(name: str, skipped: dict[int, str]) -> Study:
        plan = replace(plans[name], task=replace(plans[name].task, skipped=skipped))
        try:
            return assemble(plan)
        except JaxfidError as error:
            raise JaxfidError(f"Under {name}: {error}") from None

    # A row that is too long under one prompt leaves them all, so that every figure is paired.
    skipped, studies = dict(plans[BASELINE].task.skipped), {}
    for name in plans:
        studies[name] = study_of(name, skipped)
        too_long = studies[name].skipped
        skipped = {row: f"{why} (under {name})" for row, why in too_long.items()} | skipped
    studies = {
        name: study if study.skipped == skipped else study_of(name, skipped)
        for name, study in studies.items()
    }
    # A shift must be of one label, even where a prompt changes which is the likeliest.
    studies = {name: study.read_by(studies[BASELINE].objective) for name, study in studies.items()}
    known = studies[BASELINE].notes
    notes = [
        Note(note.code, f"Under {name}, {note}", note.severity)
        for name, study in studies.items()
        for note in map(as_note, study.notes)
        if note not in known
    ]
    studies[BASELINE] = replace(studies[BASELINE], notes=[*known, *prompts.notes, *notes])
    return Conditions(prompts, studies)
