"""A variant's score, from replies that are text alone."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxfid.core import Conversation, Event, ModelInfo, Note, Readout, Score, ToolCall, Variant
from jaxfid.core.errors import JaxfidError
from jaxfid.core.scorer import Served
from jaxfid.scorers.reply_labels import label_in, without_reasoning
from jaxfid.signals.outputs import LABEL_COUNTS, UNLABELLED

#: Raised when a correction changes how replies are read. Counts of another method are not reused.
METHOD = 2
EVENTS = frozenset({"contains", "matches", "calls"})
#: For replies that have no label.
ADVICE = (
    "Ask in the prompt for one of the labels alone, or say where it stands: "
    r"""'task.label_pattern="Result: (\w+)"' for a text, "^(\w+)" for its first word, or """
    "task.reply_field for JSON."
)

_SHOWN = 160
_ESCAPES = r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])++'
#: How open models write a call, where no server has parsed it.
_WRITTEN_CALL = (
    r"""(?:\A|<tool_call>|\[TOOL_CALLS\])[\s\[]*\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arg|param)"""
    r"|<function=([\w.-]+)>"
)


class Reply(NamedTuple):
    """What a model said, without any reasoning that its service gives apart."""

    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    #: It was stopped by the limit on tokens.
    cut_short: bool = False
    #: Why it was withheld, if it was.
    refusal: str = ""


def require_countable(name: str, readout: Readout) -> None:
    if not readout.labels:
        raise JaxfidError(
            f"{name} gives only text, which says nothing of how likely a given response or word "
            "is. Set task.labels or task.options, or choose a model that gives log-probabilities."
        )


def counted_score(
    prompt: Conversation,
    edit: Variant,
    replies: Sequence[Reply],
    readout: Readout,
    served: Served | None = None,
) -> Score:
    """Its note shows the first reply that has no label."""
    labels, note = prompt.options or readout.labels, None
    counts = np.zeros(len(readout.labels))
    for reply in replies:
        if readout.event:
            place = {True: 0, False: 1, None: None}[does(reply, readout.event)]
        else:
            place = label_in(reply.text, labels, readout, reply.tool_calls, reply.cut_short)
        if place is None:
            note = note or _shown(reply)
        else:
            counts[place] += 1
    values = {LABEL_COUNTS.name: counts, UNLABELLED.name: np.array([len(replies) - counts.sum()])}
    return Score(prompt, edit, values, note=note, served=served)


def tally(score: Score) -> Int[np.ndarray, " answers"]:
    """Each label's replies, and lastly those with none."""
    return np.append(score.values[LABEL_COUNTS.name], score.values[UNLABELLED.name]).astype(int)


def does(reply: Reply, event: Event) -> bool | None:
    """None if the reply was cut short before it showed. Its reasoning does not count."""
    text = without_reasoning(reply.text).strip()
    arguments = [call.arguments for call in reply.tool_calls]
    parts = [text, *arguments, *map(_unescaped, arguments)]
    if event.kind == "calls":
        written = ("".join(groups) for groups in re.findall(_WRITTEN_CALL, text))
        shown = event.argument in (*(call.name for call in reply.tool_calls), *written)
    elif event.kind == "contains":
        shown = any(event.argument in part for part in parts)
    else:
        # What "$", "\b" and "(?!" find at a cut might not hold of the whole reply.
        sure = (
            not reply.cut_short or (match.end() < len(part) and "(?!" not in event.argument)
            for part in parts
            for match in re.finditer(event.argument, part)
        )
        shown = any(sure)
    return None if reply.cut_short and not shown else shown


def _unescaped(arguments: str) -> str:
    """JSON hides quotes and line breaks, and any letter that a server chooses to."""
    return re.sub(_ESCAPES, lambda run: json.loads(f'"{run[0]}"'), arguments)


def stale_notes(info: ModelInfo) -> list[Note]:
    """Of a model whose stored scores are counts."""
    if info.facts.reader == METHOD:
        return []
    text = (
        "an earlier version read the labels of its replies, and could misread one that argues; "
        "command=run reads them anew"
    )
    return [Note("earlier_method", text)]


def _shown(reply: Reply) -> str:
    """A long reply by its two ends, where a verdict stands."""
    calls = (f"{call.name}({call.arguments})" for call in reply.tool_calls)
    said = " ".join([reply.text, *calls]).strip()
    if len(said) > _SHOWN:
        said = f"{said[: _SHOWN // 2]} … {said[-_SHOWN // 2 :]}"
    return repr(said) + (", cut short by the limit on tokens" if reply.cut_short else "")
