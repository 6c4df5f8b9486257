"""What `command=check` shows of a task: its segments, and a conversation as it is sent."""

from jaxfid.core import Conversation
from jaxfid.core.errors import counted, listed
from jaxfid.data.plan import Plan, make_plan
from jaxfid.data.tasks import Task
from jaxfid.report.terminal import print_table

_SHOWN_SEGMENTS, _SHOWN_CHARACTERS = 20, 400
_SENTENCE, _SENTENCE_TOKENS = "This sentence stands in for one that a model has yet to write. ", 14


def print_plan(plan: Plan) -> None:
    task = plan.task
    sizes = f"{counted(len(task.prompts), 'prompt')}, {counted(len(plan.segments), 'segment')}"
    if plan.ablation.method == "subsets":
        sizes += f", deleted in {counted(len(plan.design.variants), 'subset')}"
    if "reasoning" in task.to_write:
        sizes += ", before any reasoning is written"
    print(f"{task.settings.name}: {sizes}")
    for note in task.notes:
        print(f"Note: {note}")
    if task.skipped:
        rows = [f"row {task.row_name(row)} ({why})" for row, why in task.skipped.items()]
        print("Skipped:", listed(rows))
    row = next(iter(task.prompts))
    _print_reply(plan, row)
    if len(plan.segments):
        _print_segments(plan, plan.segments["row"].iloc[0])


def print_messages(prompt: Conversation) -> None:
    for message in prompt.messages:
        calls = [f"→ {call.name}({call.arguments})" for call in message.tool_calls]
        print(f"[{message.role}]", *filter(None, [message.text, *calls]))
    if prompt.prefill:
        print(f"[assistant] {prompt.prefill}▮")


def with_stand_in(task: Task) -> Task:
    """With a text of the greatest length in place of the next one that is to be generated."""
    text = _SENTENCE * max(task.settings.max_tokens // _SENTENCE_TOKENS, 1)
    return task.with_written(dict.fromkeys(task.prompts, text.strip()))


def at_its_largest(plan: Plan) -> Plan:
    task = plan.task
    while task.unwritten:
        task = with_stand_in(task)
    return plan if task is plan.task else make_plan(task, plan.ablation)


def _print_reply(plan: Plan, row: int) -> None:
    task, name = plan.task, plan.task.row_name(row)
    prompt = task.prompts[row]
    if prompt.options:
        print(f"Options of row {name}: {listed(list(map(_shortened, prompt.options)))}")
    if prompt.completion and (spans := task.response_spans.get(row)):
        sentences = [_shortened(prompt.completion[start:end]) for start, end in spans]
        print(f"Sentences of the response of row {name}: {listed(sentences)}")


def _print_segments(plan: Plan, row: int) -> None:
    own = plan.segments[plan.segments["row"] == row]
    lines = [
        {
            "turn": one.turn,
            "role": one.role,
            "field": one.field,
            "span": f"{one.start}-{one.end}",
            "text": _shortened(one.text),
        }
        for one in own.head(_SHOWN_SEGMENTS).fillna({"field": ""}).itertuples()
    ]
    title = f"Segments of row {plan.task.row_name(row)} ({len(lines)} of {len(own)})"
    print_table(title, lines, texts=len(lines[0]))


def _shortened(text: str) -> str:
    rest = len(text) - _SHOWN_CHARACTERS
    return repr(text) if rest <= 0 else f"{text[:_SHOWN_CHARACTERS]!r} and {rest:,} more characters"
