"""The readout direction of one prompt, as a vector."""

import numpy as np
from jaxtyping import Float

from jaxfid.core import Conversation, Job, Readout
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.local.base import WeightsScorer
from jaxfid.scorers.local.targets import Spelled, TargetsOf
from jaxfid.signals.outputs import LOG_PROBS


def direction_of(
    scorer: WeightsScorer, prompt: Conversation, readout: Readout
) -> Float[np.ndarray, " width"]:
    """The first label's unembedding rows minus the second's, each by its spelling's share."""
    targets = TargetsOf(scorer.encoder, readout)(prompt)
    if not targets.direction[0]:
        raise JaxfidError(
            f"{scorer.name} starts both labels with the same token, so they have no direction. "
            "Choose labels that differ from their start."
        )
    (score,) = scorer.score([Job(prompt)], readout)
    if score.status != "ok":
        raise JaxfidError(f"{scorer.name} cannot score this prompt: {score.note}.")
    table = np.asarray(score.values[LOG_PROBS.name])

    def log_prob(start: Spelled) -> float:
        """With the shares that it gave up to longer spellings."""
        slots = targets.slots.items()
        return float(
            np.logaddexp.reduce([table[at] for s, at in slots if s[: len(start)] == start])
        )

    def blended(spellings: list[Spelled]) -> Float[np.ndarray, " width"]:
        log_probs = np.array(list(map(log_prob, spellings)))
        rows = scorer.unembedding_rows(np.array([one[0] for one in spellings]))
        return np.asarray(np.exp(log_probs - np.logaddexp.reduce(log_probs)) @ rows)

    first, second = map(blended, targets.direction)
    return np.asarray(first - second, np.float32)
