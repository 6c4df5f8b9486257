"""How the assistant's reply starts: with its reasoning, if any, and then the prefill."""

from jaxfid.config.task import TaskSettings
from jaxfid.core import Conversation

#: Straight after its reasoning a model would reason on, and not give a label.
_CUE = "Answer:"


def started(prompt: Conversation, task: TaskSettings) -> Conversation:
    return prompt.with_prefill(task.prefill) if task.prefill else prompt


def with_reasoning(prompt: Conversation, reasoning: str, task: TaskSettings) -> Conversation:
    """A blank line parts the reasoning from the prefill, unless that brings its own spacing."""
    default = "" if task.has_response else _CUE
    prefill, reasoning = default if task.prefill is None else task.prefill, reasoning.strip()
    if not reasoning:
        return prompt.with_prefill(prefill.lstrip())
    return prompt.with_prefill(prefill if prefill[:1].isspace() else f"\n\n{prefill}", reasoning)
