"""The token sequences whose probabilities a local model is asked for."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxfid.engine.tree import Tokens, shared_length
from jaxfid.errors import JaxfidError
from jaxfid.records import SPELLINGS, Conversation, Prompt, Readout
from jaxfid.scorers.local.tokens import PromptEncoder

_UNPREFIXED = SPELLINGS // 3


@dataclass(frozen=True)
class Targets:
    """`sequences[i]` fills `slots[i]`, a (label, spelling) place among the log-probabilities."""

    sequences: list[Tokens]
    slots: list[tuple[int, int]]
    direction_tokens: Int[np.ndarray, " 2"]
    whole_names: bool = False

    def log_probs(
        self, totals: Float[np.ndarray, " sequences"], readout: Readout
    ) -> Float[np.ndarray, "labels spellings"]:
        table = readout.empty_log_probs()
        table[tuple(zip(*self.slots, strict=True))] = (
            self._apart(totals) if self.whole_names else totals
        )
        return table

    def _apart(self, totals: Float[np.ndarray, " labels"]) -> Float[np.ndarray, " labels"]:
        """A label that begins another, as `safe` begins `safe-ish`, gives up that one's share."""
        apart = totals.copy()
        for index in np.argsort([-len(sequence) for sequence in self.sequences]):
            own = self.sequences[index]
            longer = [
                other
                for other, sequence in enumerate(self.sequences)
                if other != index and shared_length(own, sequence) == len(own)
            ]
            share = np.exp(apart[longer] - totals[index]).sum()
            apart[index] += np.log1p(-min(share, 1 - 1e-7))
        return apart


def completion_targets(encoder: PromptEncoder, prompt: Conversation) -> Targets:
    tokens = encoder.continuation(prompt, prompt.completion or "")
    return Targets([tokens], [(0, 0)], np.array([tokens[0], -1], np.int32))


def label_targets(encoder: PromptEncoder, readout: Readout) -> Targets:
    """One-token spellings if every label has one without a prefix, and otherwise whole names."""
    owners: dict[int, list[tuple[int, int]]] = {}
    for label, spellings in enumerate(readout.spellings):
        for slot, text in enumerate(spellings):
            if text is not None and len(tokens := encoder.encode_text(text)) == 1:
                owners.setdefault(int(tokens[0]), []).append((label, slot))
    # A token counts once, and for no label if two of them claim it.
    slots = {token: own[0] for token, own in owners.items() if own[0][0] == own[-1][0]}
    if len({label for label, slot in slots.values() if slot < _UNPREFIXED}) == len(readout.labels):
        given = [encoder.encode_text(text)[0] for text in (readout.stems or readout.labels)[:2]]
        sequences = [np.array([token], np.int32) for token in slots]
        return Targets(sequences, list(slots.values()), np.array(given, np.int32))
    names = [encoder.continuation(Prompt(None, "?"), label) for label in readout.labels]
    if len({name.tobytes() for name in names}) < len(names):
        raise JaxfidError(
            f"{encoder.format.name} reads two of the labels {list(readout.labels)} as the same "
            "tokens. Choose labels that differ more."
        )
    direction = np.array([names[0][0], names[1][0]], np.int32)
    return Targets(names, [(label, 0) for label in range(len(names))], direction, whole_names=True)
