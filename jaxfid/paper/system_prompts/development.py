"""The rows that an optimisation may see. No test row is among them."""

from dataclasses import dataclass, replace

import numpy as np

from jaxfid.config.presets import Presets
from jaxfid.config.settings import SystemPromptSettings, TaskSettings
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.files import in_data_folder, preset_named
from jaxfid.data.tasks import Task, load_task
from jaxfid.study.planning import beyond_one_prompt


@dataclass(frozen=True)
class Example:
    user: str
    answer: str
    reason: str


@dataclass(frozen=True)
class Development:
    """Minibatches come from `training`; `validation` ranks the prompts."""

    training: list[Example]
    validation: list[Example]
    notes: list[str]


def load_development(task: TaskSettings, settings: SystemPromptSettings) -> Development:
    if keys := beyond_one_prompt(task):
        raise JaxfidError(
            f"A system prompt is optimised for one user message and fixed labels, which rules out "
            f"{listed(keys)}. Give prompts with system_prompts.path."
        )
    if not (task.system and task.answer and task.readout != "last_word"):
        raise JaxfidError(
            "Optimising a system prompt needs task.system to start from, and task.labels and "
            "task.answer to score by. Set them, or give prompts with system_prompts.path."
        )
    rows = _rows(task, settings)
    reasons = rows.column(settings.feedback).to_dict() if settings.feedback else {}
    # The whole test split is held out, whatever task.limit takes of it.
    tested = {prompt.user for prompt in load_task(replace(task, limit=None)).prompts.values()}
    examples: dict[str, Example] = {}
    left_out: dict[str, list[int]] = {}
    for row, why in rows.skipped.items():
        left_out.setdefault(why, []).append(row)
    for row, prompt in rows.prompts.items():
        if prompt.user in tested:
            left_out.setdefault("also in the test split", []).append(row)
        elif prompt.user in examples:
            left_out.setdefault("repeats an earlier row", []).append(row)
        elif (answer := rows.answers[row]) is None:
            left_out.setdefault("no answer", []).append(row)
        else:
            examples[prompt.user] = Example(prompt.user, answer, reasons.get(row, "").strip())
    notes = [f"Development rows left out ({why}): {listed(own)}." for why, own in left_out.items()]

    # The limit takes a sample, since a file's first rows may all have one answer, as ANLI's do.
    every = list(examples.values())
    order = np.random.default_rng(settings.seed).permutation(len(every))
    usable = [every[index] for index in order[: settings.dev_limit]]
    held = min(settings.validation, len(usable) // 2)
    if not held or len(usable) - held < settings.minibatch:
        raise JaxfidError(
            f"{len(usable):,} development rows of {rows.table.source} are usable, which is too few "
            f"for validation and minibatches of {settings.minibatch}. Give more rows "
            "(system_prompts.dev_path, dev_limit), or lower system_prompts.minibatch. "
            + " ".join(notes)
        )
    notes.append(
        f"Optimised on {rows.table.source}: {len(usable) - held:,} rows for minibatches and "
        f"{held:,} for validation."
    )
    return Development(usable[held:], usable[:held], notes)


def _rows(task: TaskSettings, settings: SystemPromptSettings) -> Task:
    split = settings.dev_split or task.split.replace("test", "dev")
    if not settings.dev_path and (not task.dataset or split == task.split):
        raise JaxfidError(
            f"The task {task.name!r} has no development split apart from its test rows. Set "
            "system_prompts.dev_path to a file, or system_prompts.dev_split to a split on the hub."
        )
    name = f"{task.name}_{settings.dev_split or 'dev'}"
    path = settings.dev_path or _local_copy(task, name, settings)
    own = replace(task, name=name, path=path, split=split, sheet=None, limit=None)
    try:
        return load_task(own, columns=[settings.feedback] if settings.feedback else [])
    except JaxfidError as error:
        raise JaxfidError(
            f"Cannot read the development rows. {error} For these rows the settings are "
            "system_prompts.dev_path, dev_split and feedback (a column, or null)."
        ) from None


def _local_copy(task: TaskSettings, name: str, settings: SystemPromptSettings) -> str | None:
    """`<task>_dev.jsonl` belongs to the preset's own split, `<task>_<split>.jsonl` to its data."""
    own = preset_named(task.name, Presets()) or task
    same_data = (own.dataset, own.subset) == (task.dataset, task.subset)
    return (
        in_data_folder(name)
        if same_data and (settings.dev_split or own.split == task.split)
        else None
    )
