"""Which settings go beyond the paper's own kind of task, for the parts that know no other."""

from jaxfid.config.settings import AblationSettings, TaskSettings

_OF_CONVERSATIONS = (
    *("messages", "turns", "prefill", "options", "reply_field"),
    *("response", "response_model", "reasoning", "reasoning_model"),
)


def beyond_one_prompt(task: TaskSettings) -> list[str]:
    """The keys that make a task more than a system message, a user message and fixed labels."""
    return [f"task.{key}" for key in _OF_CONVERSATIONS if getattr(task, key)]


def beyond_the_release(task: TaskSettings, ablation: AblationSettings) -> list[str]:
    """The keys whose scores the authors' layout cannot hold."""
    used = {
        f"task.readout={task.readout}": task.readout in ("choice", "expected"),
        f"ablation.unit={ablation.unit}": ablation.unit not in ("sentence", "word", "none"),
        f"ablation.scope={ablation.scope}": ablation.scope not in ("user", "system", "all"),
        "ablation.fields": bool(ablation.fields),
        "ablation.method=subsets": ablation.method == "subsets",
    }
    return [*beyond_one_prompt(task), *(key for key, is_used in used.items() if is_used)]
