"""Fits one scale, and a shift for each label, from one model's log-odds to another's counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfid.stats.bootstrap import Weights

#: The scale, and then the shifts.
Parameters = Float[np.ndarray, " parameters"]

#: Keeps the fit finite where the log-odds foretell every reply, or a label is never given.
_RIDGE = 1e-3
_MOST_STEPS, _SETTLED = 100, 1e-9


@dataclass(frozen=True)
class Rescaling:
    """By maximum likelihood. A variant with NaN for a label that it `offered` is left out."""

    log_probs: Float[np.ndarray, "variants labels"]
    counts: Int[np.ndarray, "variants labels"]
    offered: Bool[np.ndarray, "variants labels"]

    @cached_property
    def fitted(self) -> Parameters:
        """By Newton's method, with each step halved until it gains."""
        now = np.zeros(1 + self.counts.shape[1])
        for _ in range(_MOST_STEPS):
            gradient = self._gradients(now).sum(0) - _RIDGE * now
            step, loss = np.linalg.solve(self._curvature(now), gradient), self._loss(now)
            while gradient @ step > _SETTLED and self._loss(now + step) > loss:
                step /= 2
            now = now + step
            if gradient @ step <= _SETTLED:
                break
        return now

    def shares(self, parameters: Parameters) -> Float[np.ndarray, "variants labels"]:
        return np.where(self._known[:, None], np.exp(self._log_shares(parameters)), np.nan)

    def moves(
        self, cluster: Int[np.ndarray, " variants"], weights: Weights
    ) -> Float[np.ndarray, "draws parameters"]:
        """How far each resample would move the fit, to first order."""
        sums = [
            np.bincount(cluster, one, weights.shape[1]) for one in self._gradients(self.fitted).T
        ]
        pulls = np.array(sums) @ weights.T
        return np.linalg.solve(self._curvature(self.fitted), pulls - pulls[:, :1]).T

    @cached_property
    def _known(self) -> Bool[np.ndarray, " variants"]:
        return (np.isfinite(self.log_probs) | ~self.offered).all(1)

    @cached_property
    def _leanings(self) -> Float[np.ndarray, "variants labels"]:
        """Centred and of unit size, so that the ridge means the same for every model."""
        used = self.offered & self._known[:, None]
        values = np.where(used, self.log_probs, 0)
        centred = np.where(used, values - values.mean(1, keepdims=True, where=self.offered), 0)
        return np.asfortranarray(centred / (np.sqrt(np.square(centred).mean()) or 1))

    @cached_property
    def _barred(self) -> Float[np.ndarray, "variants labels"]:
        """Like the others, it is kept by column: NumPy is slow at reducing a short last axis."""
        return np.asfortranarray(np.where(self.offered, 0, -np.inf))

    @cached_property
    def _seen(self) -> Int[np.ndarray, "variants labels"]:
        return np.asfortranarray(np.where(self._known[:, None], self.counts, 0))

    def _log_shares(self, parameters: Parameters) -> Float[np.ndarray, "variants labels"]:
        logits = parameters[0] * self._leanings + parameters[1:] + self._barred
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def _loss(self, parameters: Parameters) -> float:
        likelihood = np.sum(self._seen * np.where(self.offered, self._log_shares(parameters), 0))
        return float(_RIDGE / 2 * parameters @ parameters - likelihood)

    def _gradients(self, parameters: Parameters) -> Float[np.ndarray, "variants parameters"]:
        """Of each variant's log-likelihood."""
        surplus = self._seen - self._seen.sum(1)[:, None] * np.exp(self._log_shares(parameters))
        return np.column_stack([(surplus * self._leanings).sum(1), surplus])

    def _curvature(self, parameters: Parameters) -> Float[np.ndarray, "parameters parameters"]:
        shares = np.exp(self._log_shares(parameters))
        foretold = self._seen.sum(1)[:, None] * shares
        apart = self._leanings - (shares * self._leanings).sum(1, keepdims=True)
        mixed = (foretold * apart).sum(0, keepdims=True)
        shifts = np.diag(foretold.sum(0)) - foretold.T @ shares
        whole = np.block([[(foretold * apart**2).sum(), mixed], [mixed.T, shifts]])
        return whole + _RIDGE * np.eye(len(whole))
