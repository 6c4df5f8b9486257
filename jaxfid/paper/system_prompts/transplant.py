"""Voice transplant: does a donor's best prompt move a recipient towards the donor?

The gap to the donor and the shift both subtract the recipient's baseline, so a prompt that
only shrinks the log-odds correlates them. The control keeps that and removes the donor: it
shuffles the donor's baseline across prompts.
"""

from typing import Any

import numpy as np
import pandas as pd

from jaxfid.paper.analyses.base import pairs_of
from jaxfid.paper.system_prompts.columns import estimate, why_null, with_bounded
from jaxfid.paper.system_prompts.conditions import BASELINE, Conditions
from jaxfid.paper.system_prompts.prompts import best_of
from jaxfid.paper.system_prompts.transfer import need_donors
from jaxfid.stats.agreement import Series, agree
from jaxfid.stats.bootstrap import Draws, mean_over
from jaxfid.study.old import Reading

#: The control is a mean over this many shuffles, since one would be as noisy as r itself.
SHUFFLES = 20


class Transplant:
    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self._measured: dict[Reading, pd.DataFrame] = {}

    def pairs(self) -> pd.DataFrame:
        """A line for each donor and each other model."""
        return with_bounded(self._lines, "r").drop(columns=["draws", "control_draws"])

    def susceptibility(self) -> pd.DataFrame:
        """Each recipient's mean over its donors, the highest first."""
        table = with_bounded(self._means, "r").sort_values("r", ascending=False, kind="stable")
        table.insert(0, "rank", table["r"].rank(ascending=False, method="min").astype("Int64"))
        return table

    def _lines(self, reading: Reading) -> pd.DataFrame:
        models = self.conditions.baseline.models
        pairs_of(models)
        if reading not in self._measured:
            donors = need_donors(self.conditions)
            lines = [self._line(d, r, reading) for d in donors for r in models if d != r]
            self._measured[reading] = pd.DataFrame(lines)
        return self._measured[reading]

    def _line(self, donor: str, recipient: str, reading: Reading) -> dict[str, Any]:
        conditions, study = self.conditions, self.conditions.baseline
        voice, own = (conditions.level(BASELINE, name, reading) for name in (donor, recipient))
        shift = conditions.shift(best_of(donor), recipient, reading)
        # Shuffling within the complete rows keeps the control on the same rows as r.
        rows = np.flatnonzero(np.isfinite(voice + shift).reshape(len(voice), -1).all(1))
        voice, own, shift = voice[rows], own[rows], shift[rows]
        generator = np.random.default_rng(study.bootstrap.seed)
        voices: list[Series] = [voice, *(generator.permutation(voice) for _ in range(SHUFFLES))]
        found = agree([(one - own, shift) for one in voices], study.cluster[rows], study.weights)
        draws, control, n = found.draws["r"][0], mean_over(found.draws["r"][1:]), len(rows)
        return (
            {"donor": donor, "recipient": recipient}
            | _figures(draws, control, n)
            | {"coverage": n / len(study.prompts), "note": why_null(draws[0], n)}
            | {"draws": draws, "control_draws": control}
        )

    def _means(self, reading: Reading) -> pd.DataFrame:
        lines = []
        for recipient, own in self._lines(reading).groupby("recipient", sort=False):
            donors = own["r"].count()
            used = own.dropna(subset="r") if donors else own
            draws, control = (
                mean_over(np.stack(list(used[k]))) for k in ("draws", "control_draws")
            )
            lines.append(
                {"recipient": recipient}
                | _figures(draws, control, used["n"].min())
                | {"donors": donors, "coverage": used["coverage"].min()}
                | {"note": None if donors else own["note"].iloc[0]}
            )
        return pd.DataFrame(lines)


def _figures(draws: Draws, control: Draws, n: int) -> dict[str, Any]:
    return (
        estimate(draws, n, "r")
        | {"n": n}
        | estimate(control, n, "control", "control_")
        | estimate(draws - control, n, "excess", "excess_")
    )
