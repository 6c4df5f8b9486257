"""Perturbation-response fidelity: do models agree under a prompt, and in how it moves them?"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jaxfid.paper.analyses.base import pairs_of
from jaxfid.paper.analyses.groups import groups_of
from jaxfid.paper.system_prompts.columns import why_null, with_bounded
from jaxfid.paper.system_prompts.conditions import BASELINE, Conditions
from jaxfid.paper.system_prompts.prompts import best_of
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.agreement import agree
from jaxfid.stats.bootstrap import Correction, interval, mean_over
from jaxfid.study.fidelity import Pair
from jaxfid.study.old import Reading


class Response:
    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self._measured: dict[Reading, pd.DataFrame] = {}

    def pairs(self) -> pd.DataFrame:
        """A line for each condition, pair and metric."""
        return with_bounded(self._lines).drop(columns=["draws", "group"])

    def groups(self) -> pd.DataFrame:
        """The mean over a group's pairs and a set's conditions."""
        return with_bounded(self._means)

    def _cases(self, pair: Pair) -> Iterator[tuple[str, str, tuple[str, str]]]:
        """Each set, each condition in it, and the prompt that it gives either model."""
        donors = self.conditions.donors
        yield BASELINE, BASELINE, (BASELINE, BASELINE)
        for name in self.conditions.prompts.shared:
            yield "candidates", name, (name, name)
        if set(pair) <= set(donors):
            yield "own best", "own best", (best_of(pair[0]), best_of(pair[1]))
        for name in map(best_of, donors):
            yield "shared best", name, (name, name)

    def _lines(self, reading: Reading) -> pd.DataFrame:
        if reading not in self._measured:
            self._measured[reading] = self._measure(reading)
        return self._measured[reading]

    def _measure(self, reading: Reading) -> pd.DataFrame:
        study, lines, sides = self.conditions.baseline, [], []
        infos = {name: scores.info for name, scores in study.models.items()}
        for metric, series in ((PRED, self.conditions.level), (ATTR, self.conditions.shift)):
            for pair in pairs_of(study.models):
                # These figures are symmetric, so a pair counts once, in either order's groups.
                groups = list(dict.fromkeys(groups_of(pair, infos) + groups_of(pair[::-1], infos)))
                for kind, name, (first, second) in self._cases(pair):
                    if (metric, name) != (ATTR, BASELINE):
                        lines.append(
                            {
                                "set": kind,
                                "condition": name,
                                "surrogate": pair[0],
                                "target": pair[1],
                            }
                            | {"metric": metric.name, "group": groups}
                        )
                        sides.append(
                            (series(first, pair[0], reading), series(second, pair[1], reading))
                        )
        found = agree(sides, study.cluster, study.weights)
        value, (low, high) = found.value(found.headline), found.interval(found.headline)
        return pd.DataFrame(lines).assign(
            statistic=found.headline,
            value=value,
            lo=low,
            hi=high,
            r=found.value("r"),
            n=found.n,
            coverage=found.n / len(study.prompts),
            note=list(map(why_null, value, found.n)),
            draws=list(found.draws["r2"] if found.rv_unbiased is None else found.rv_unbiased),
        )

    def _means(self, reading: Reading) -> pd.DataFrame:
        keys = ["group", "set", "metric"]
        grouped = self._lines(reading).explode("group").groupby(keys, sort=False)
        return pd.DataFrame(
            [dict(zip(keys, key, strict=True)) | _mean(own) for key, own in grouped]
        )


def _mean(lines: pd.DataFrame) -> dict[str, Any]:
    defined = lines.dropna(subset="value")
    low, high = defined["lo"].min(), defined["hi"].max()
    if len(defined) > 1 and np.isfinite(high):
        draws = mean_over(np.stack(list(defined["draws"])))
        # RV's draws have no bias left to correct.
        correction = Correction.CENTRED if lines["statistic"].iloc[0] == "r2" else None
        low, high = interval(draws, correction=correction, limits=(0, 1))
        value = defined["value"].mean()
        low, high = np.minimum(low, value) if defined["lo"].any() else 0.0, np.maximum(high, value)
    used = defined if len(defined) else lines
    return {
        "statistic": lines["statistic"].iloc[0],
        "value": defined["value"].mean(),
        "lo": low,
        "hi": high,
        "r": defined["r"].mean(),
        "figures": len(defined),
        "undefined": len(lines) - len(defined),
        "n": used["n"].min(),
        "coverage": used["coverage"].min(),
        "note": None if len(defined) else lines["note"].iloc[0],
    }
