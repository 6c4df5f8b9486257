"""Leaves whose reads are all in, as scores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import Readout, Score
from jaxfid.scorers.likeliest import note_on
from jaxfid.scorers.local.variants import Leaf, Trunk
from jaxfid.signals import attention, labels, layers, outputs, response

#: The rows of `Trunk.attention`.
ATTENTION = (attention.MEAN.name, attention.MAX.name, attention.ROLLOUT.name)


def scores_of(trunk: Trunk, leaves: Sequence[Leaf], readout: Readout) -> Iterator[Score]:
    targets, prompt = trunk.targets, trunk.prompt
    by_token = np.array([leaf.log_probs for leaf in leaves])
    totals, bounds = targets.totals(by_token)
    sound = np.isfinite(totals).all(1).tolist()
    for row, log_probs in enumerate(targets.log_probs(totals, readout)):
        leaf = leaves[row]
        shared: dict[str, Any] = leaf.values | {outputs.LOG_PROBS.name: log_probs}
        if targets.token_ends is not None:
            shared[response.TOKEN_LOG_PROBS.name] = by_token[row]
            shared[response.TOKEN_ENDS.name] = targets.token_ends
        if leaf.is_original:
            # An edit's score holds the original's from the same pass.
            trunk.for_edits[outputs.ORIGINAL_LOG_PROBS.name] = log_probs
        for edit in leaf.edits:
            if not sound[row]:
                yield Score(prompt, edit, status="unanswered", note="its logits are not finite")
            elif edit is None:
                own = {labels.UNREAD_LOG_PROBS.name: bounds[row]} if bounds.size else {}
                yield Score(prompt, None, shared | own, note=leaf.note)
            else:
                values = shared | trunk.for_edits
                values.pop(layers.LENS_KL.name, None)
                if trunk.attention is not None and (tokens := trunk.segments.get(edit)):
                    values.update(zip(ATTENTION, trunk.attention[:, tokens].sum(1), strict=True))
                yield Score(prompt, edit, values)


def note_on_likeliest(
    tokens: Int[np.ndarray, " top"],
    log_probs: Float[np.ndarray, " top"],
    text_of: Callable[[int], str],
) -> str:
    return note_on(zip(map(text_of, tokens.tolist()), np.exp(log_probs).tolist(), strict=True))
