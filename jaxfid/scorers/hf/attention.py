"""Mean, max and rollout attention from a sequence's last token, gathered a piece at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfid.scorers.hf.network import as_array


class Gathered:
    """A layer with a sliding window gives only its latest keys, so all pieces align at the end."""

    def __init__(self) -> None:
        #: Where each piece ends, and each layer's weights from it, as a mean over the heads.
        self._pieces: list[tuple[int, list[np.ndarray]]] = []
        self._last: list[np.ndarray] = []

    def add(self, end: int, weights: Sequence[Any]) -> None:
        """`weights` are a `Pass`'s, whose tokens ended at the position `end`."""
        self._pieces.append((end, [as_array(layer.float().mean(0)) for layer in weights]))
        self._last = [as_array(layer[:, -1]).copy() for layer in weights]

    def last_rows(self) -> Float[np.ndarray, "layers heads length"]:
        """A layer with fewer heads than another has NaN for the rest."""
        length, heads = self._pieces[-1][0], max(map(len, self._last))
        rows = np.full((len(self._last), heads, length), np.nan, np.float32)
        for row, layer in zip(rows, self._last, strict=True):
            row[: len(layer)] = np.pad(layer, [(0, 0), (length - layer.shape[1], 0)])
        return rows

    def by_token(self) -> Float[np.ndarray, "3 length"]:
        """Rollout holds from the first piece on, since nothing flows back from before it."""
        rows = self.last_rows()
        flow = np.zeros(rows.shape[-1])
        flow[-1] = 1
        for layer in reversed(range(len(rows))):
            below = np.zeros_like(flow)
            for end, means in self._pieces:
                queries, keys = means[layer].shape
                # Half of a row stays put. With a sink the rest is less, so the row is renormalised.
                shares = flow[end - queries : end] / (1 + means[layer].sum(1))
                below[end - queries : end] += shares
                below[end - keys : end] += shares @ means[layer]
            flow = below
        mean, peak = np.nanmean(rows, 1).mean(0), np.nanmax(rows, (0, 1))
        return np.stack([mean, peak, flow]).astype(np.float32)
