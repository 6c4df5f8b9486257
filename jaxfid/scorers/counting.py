"""A variant's score, from replies that are text alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfid.core import Conversation, Readout, Score, ToolCall, Variant
from jaxfid.core.errors import JaxfidError
from jaxfid.core.scorer import Served
from jaxfid.scorers.reply_labels import label_in
from jaxfid.signals.outputs import LABEL_COUNTS, UNLABELLED

#: Raised when a correction changes how labels are read. It is in the fingerprint of an API's
#: samples. Whoever first raises it must add it to `FunctionScorer`'s, which a test checks.
METHOD = 1
_SHOWN = 80


class Reply(NamedTuple):
    """What a model said, without any reasoning that its service gives apart."""

    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    #: It was stopped by the limit on tokens.
    cut_short: bool = False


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
    for text, calls, cut_short in replies:
        if (place := label_in(text, labels, readout.reply_field, calls, cut_short)) is not None:
            counts[place] += 1
        elif note is None:
            said = " ".join([text, *(f"{call.name}({call.arguments})" for call in calls)]).strip()
            note = repr(said[:_SHOWN]) + (", cut short by the limit on tokens" if cut_short else "")
    values = {LABEL_COUNTS.name: counts, UNLABELLED.name: np.array([len(replies) - counts.sum()])}
    return Score(prompt, edit, values, note=note, served=served)
