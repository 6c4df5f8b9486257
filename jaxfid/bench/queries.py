"""What a baseline is asked: token ids, which reach another process as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

#: The most tokens of a generated reply.
NEW_TOKENS = 64


@dataclass(frozen=True)
class Query:
    """One prompt's variants, the original first, and the tokens to read at their last positions."""

    sequences: list[np.ndarray]
    wanted: Int[np.ndarray, "reads tokens"]

    def forks(self) -> list[tuple[int, int]]:
        """Each sequence's index and how many tokens it can take from the one before.

        After the original, the latest fork goes first, so one cache only has to be cut shorter.
        """
        original, shared = self.sequences[0], {}
        for index, tokens in enumerate(self.sequences[1:], 1):
            most = min(len(original), len(tokens)) - len(self.wanted)
            differences = np.flatnonzero(original[:most] != tokens[:most])
            shared[index] = int(differences[0]) if differences.size else most
        return [(0, 0), *sorted(shared.items(), key=lambda fork: -fork[1])]


#: The log-probabilities of a query's wanted tokens.
Answer = Float[np.ndarray, "sequences reads tokens"]


class Baseline(NamedTuple):
    answer: Callable[[Sequence[Query]], list[np.ndarray]]
    #: Called before each turn, off the clock. With none, it warms up on a short query.
    prepare: Callable[[Sequence[Query]], object] | None = None
