"""Every model under every system prompt, on the same rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from jaxfid.core.errors import JaxfidError
from jaxfid.data.plan import Plan, make_plan
from jaxfid.data.tasks import Task
from jaxfid.paper.system_prompts.prompts import SystemPrompts
from jaxfid.signals.outputs import PRED
from jaxfid.stats.agreement import Series
from jaxfid.study.fidelity import Comparison
from jaxfid.study.old import Reading
from jaxfid.study.study import Study

BASELINE = "baseline"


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

    def level(self, condition: str, model: str, reading: Reading) -> Series:
        """The log-odds; a vector for each prompt where the task compares all pairs of labels."""
        return Comparison(self.studies[condition]).series(model, PRED, reading)

    def shift(self, condition: str, model: str, reading: Reading) -> Series:
        return self.level(condition, model, reading) - self.level(BASELINE, model, reading)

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
        found = studies[name].skipped
        skipped = {row: f"{why} (under {name})" for row, why in found.items()} | skipped
    studies = {
        name: study if study.skipped == skipped else study_of(name, skipped)
        for name, study in studies.items()
    }
    studies = {name: _read_as(studies[BASELINE], study) for name, study in studies.items()}
    known = studies[BASELINE].notes
    notes = [
        f"Under {name}, {note}"
        for name, study in studies.items()
        for note in study.notes
        if note not in known
    ]
    studies[BASELINE] = replace(studies[BASELINE], notes=[*known, *prompts.notes, *notes])
    return Conditions(prompts, studies)


def _read_as(baseline: Study, study: Study) -> Study:
    """A shift must be of one label, even where a prompt changes which is the likeliest."""
    models = {
        name: replace(scores, contrast=baseline.models[name].contrast)
        for name, scores in study.models.items()
    }
    return replace(study, models=models)
