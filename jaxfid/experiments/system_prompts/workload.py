"""What the experiment will score, as far as that is known before it runs."""

from pathlib import Path

from jaxfid.config.settings import ModelSettings
from jaxfid.data.plan import Plan
from jaxfid.errors import JaxfidError
from jaxfid.experiments.system_prompts.conditions import jobs_of, plans_of
from jaxfid.experiments.system_prompts.development import load_development
from jaxfid.experiments.system_prompts.prompts import SystemPrompts, read_prompts
from jaxfid.experiments.system_prompts.search import reflector_of, source_of
from jaxfid.records import Job
from jaxfid.scorers import provider_of
from jaxfid.workspace import Workspace


def baseline_plan(workspace: Workspace) -> Plan:
    task, *others = workspace.tasks()
    if others:
        raise JaxfidError("System prompts are written for one task. Set task, and leave tasks out.")
    for model in workspace.models:
        if isinstance(model, ModelSettings) and provider_of(model) == "published":
            raise JaxfidError(
                f"{model.name} holds released scores, which cannot be given another system "
                "prompt. Remove it from models."
            )
    workspace.check_target({})
    plan = workspace.plan(task)
    assert plan is not None
    return plan


def given_prompts(workspace: Workspace) -> SystemPrompts | None:
    path = workspace.settings.system_prompts.path
    return read_prompts(Path(path).expanduser(), workspace.models) if path else None


def foreseen(workspace: Workspace) -> tuple[list[Job], str]:
    """The jobs that can be quoted, and a statement of what they cover."""
    plan, settings = baseline_plan(workspace), workspace.settings.system_prompts
    if prompts := given_prompts(workspace):
        covered = f"The figures cover the baseline and {len(prompts.conditions)} system prompts."
        return jobs_of(plans_of(plan, prompts)), " ".join([covered, *prompts.notes])
    source_of(workspace)
    reflector, models = reflector_of(workspace).name, len(workspace.models)
    held = len(load_development(plan.task.settings, settings).validation)
    searching = held + settings.steps * (2 * settings.minibatch + held)
    testing = len(plan.jobs) * (min(settings.candidates, settings.steps) + models)
    return plan.jobs, (
        "The figures cover the baseline ONLY, since the other prompts are not written yet. Each "
        f"model also scores up to {searching:,} development prompts and {testing:,} test prompts, "
        f"in all up to {1 + (searching + testing) / len(plan.jobs):,.0f} times the baseline's "
        f"{len(plan.jobs):,}, and mostly under longer system prompts. The reflector {reflector} "
        f"gets up to {settings.steps * models:,} calls of up to {settings.reflector_max_tokens:,} "
        "output tokens. Every API call counts against budget.max_calls and budget.max_usd."
    )
