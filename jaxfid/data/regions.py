"""The stretches of a prompt that an ablation may edit, before they are cut into segments."""

from collections.abc import Iterator, Sequence

from jaxfid.config.task import AblationSettings
from jaxfid.core import Conversation, Segment
from jaxfid.core.errors import JaxfidError, listed, unknown
from jaxfid.core.message import SYSTEM_ROLES
from jaxfid.data.files.cells import normalised
from jaxfid.data.tasks import Task
from jaxfid.data.templates import Field

_LACKING = {
    "system": "a system prompt: set task.system",
    "assistant": "the assistant's turns: set task.turns, task.prefill or task.reasoning",
    "tool": "conversations with tool results: set task.messages",
}


def in_scope(role: str, scope: str) -> bool:
    if scope == "system":
        return role in SYSTEM_ROLES
    return scope.removeprefix("last_") in (role, "all")


def turns_in(prompt: Conversation, scope: str) -> list[int]:
    """Indices into `prompt.turns`."""
    turns = [turn for turn, message in enumerate(prompt.turns) if in_scope(message.role, scope)]
    return turns[-1:] if scope == "last_user" else turns


def regions_of(task: Task, row: int, ablation: AblationSettings) -> Iterator[Segment]:
    """In the order of the text. No segment runs out of its region."""
    prompt, chosen = task.prompts[row], [normalised(name) for name in ablation.fields]
    for turn in turns_in(prompt, ablation.scope):
        length, fields = len(prompt.turns[turn].text), task.fields.get(row, {}).get(turn, ())
        if turn == len(prompt.messages) and task.settings.has_reasoning:
            length = prompt.reasoning_end  # What follows only cues the label.
        if chosen or ablation.unit in ("field", "item"):
            for part in _parts(fields, chosen, ablation.unit, task.settings.messages):
                if ablation.unit != "turn" or (part.start, part.end) == (0, length):
                    yield Segment(turn, part.start, min(part.end, length), part.name)
        else:
            yield Segment(turn, 0, length)


def check_regions(task: Task, ablation: AblationSettings) -> None:
    """Refuses settings that leave nothing to edit in any row, or that name an absent field."""
    scope, unit = ablation.scope, ablation.unit
    awaited = ["reasoning"] if "reasoning" in task.to_write else []
    may_come = bool(awaited) and in_scope("assistant", scope)
    has_turns = any(
        prompt.turns[turn].text
        for prompt in task.prompts.values()
        for turn in turns_in(prompt, scope)
    )
    if scope in _LACKING and not (has_turns or may_come):
        raise JaxfidError(f"ablation.scope={scope} needs {_LACKING[scope]}.")
    if unit == "none" or not (ablation.fields or unit in ("field", "item")):
        return
    roles = _roles_by_field(task) | {name: {"assistant"} for name in awaited}
    for name in ablation.fields:
        own = [one for one in roles if _is_chosen(one, [normalised(name)])]
        if not own:
            raise JaxfidError(f"ablation.fields: {unknown('field', name, roles)}")
        where = sorted(set().union(*(roles[one] for one in own)))
        if not any(in_scope(role, scope) for role in where):
            raise JaxfidError(
                f"ablation.fields names {name}, which lies outside ablation.scope={scope}, in the "
                f"{listed(where)} turns. Set ablation.scope=all."
            )
    if not (may_come or any(any(regions_of(task, row, ablation)) for row in task.prompts)):
        among = f" of ablation.fields=[{','.join(ablation.fields)}]" if ablation.fields else ""
        raise JaxfidError(
            f"No whole {unit}{among} lies in ablation.scope={scope}. A field is what one "
            "{column} filled in, an item is one element of a list, and a turn is a message: set "
            "ablation.unit or ablation.scope to match."
        )


def _parts(
    fields: Sequence[Field], chosen: Sequence[str], unit: str, log: str | None
) -> Iterator[Field]:
    for field in fields:
        if unit == "field" and field.name == log:
            continue
        if not chosen or _is_chosen(field.name, chosen):
            if unit == "item" or (field.inner and unit not in ("field", "turn")):
                yield from field.inner
            else:
                yield field
        elif unit != "item":
            yield from (one for one in _item_fields(field) if _is_chosen(one.name, chosen))


def _item_fields(field: Field) -> list[Field]:
    """What the items' own template filled in, under such names as `docs.text`."""
    parts = (part for item in field.inner for part in item.inner)
    return [part._replace(name=f"{field.name}.{part.name}") for part in parts]


def _is_chosen(name: str, chosen: Sequence[str]) -> bool:
    """`options` stands for `{options.0}` too."""
    name = normalised(name)
    return any(name == one or name.startswith(f"{one}.") for one in chosen)


def _roles_by_field(task: Task) -> dict[str, set[str]]:
    roles: dict[str, set[str]] = {}
    for row, prompt in task.prompts.items():
        for turn, message in enumerate(prompt.turns):
            for field in task.fields.get(row, {}).get(turn, ()):
                for one in (field, *_item_fields(field)):
                    roles.setdefault(one.name, set()).add(message.role)
    return roles
