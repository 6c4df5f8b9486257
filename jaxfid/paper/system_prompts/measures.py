"""What the experiment measures: fidelity under each prompt, prompt transfer, voice transplant."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.paper.analyses.base import Unavailable, need_answers, pairs_of
from jaxfid.paper.analyses.pairs import groups_of
from jaxfid.paper.system_prompts.conditions import BASELINE, Conditions, best_of
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.agreement import FEWEST_ROWS, Series, agree
from jaxfid.stats.bootstrap import Correction, Draws, interval, mean_over, weighted_mean
from jaxfid.study.fidelity import BOUNDED, Comparison, Pair
from jaxfid.study.scores import Imputation, ModelScores

#: A value for each prompt, from a model's scores before and after; NaN where either has none.
Contrast = Callable[[ModelScores, ModelScores], Float[np.ndarray, " prompts"]]
#: The control is a mean over this many shuffles, since one would be as noisy as r itself.
SHUFFLES = 20


# Perturbation-response fidelity: do models agree under a prompt, and in how it moves them?


class Response:
    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self._measured: dict[Imputation, pd.DataFrame] = {}

    def pairs(self) -> pd.DataFrame:
        """A line for each condition, pair and metric."""
        return _with_bounded(self._lines).drop(columns=["draws", "group"])

    def groups(self) -> pd.DataFrame:
        """The mean over a group's pairs and a set's conditions."""
        return _with_bounded(self._means)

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

    def _lines(self, imputation: Imputation) -> pd.DataFrame:
        if imputation not in self._measured:
            self._measured[imputation] = self._measure(imputation)
        return self._measured[imputation]

    def _measure(self, imputation: Imputation) -> pd.DataFrame:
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
                            (
                                series(first, pair[0], imputation),
                                series(second, pair[1], imputation),
                            )
                        )
        agreement = agree(sides, study.cluster, study.weights)
        value, (low, high) = (
            agreement.value(agreement.headline),
            agreement.interval(agreement.headline),
        )
        return pd.DataFrame(lines).assign(
            statistic=agreement.headline,
            value=value,
            lo=low,
            hi=high,
            r=agreement.value("r"),
            n=agreement.n,
            coverage=agreement.n / len(study.prompts),
            note=list(map(_why_null, value, agreement.n)),
            draws=list(
                agreement.draws["r2"] if agreement.rv_unbiased is None else agreement.rv_unbiased
            ),
        )

    def _means(self, imputation: Imputation) -> pd.DataFrame:
        keys = ["group", "set", "metric"]
        grouped = self._lines(imputation).explode("group").groupby(keys, sort=False)
        return pd.DataFrame(
            [dict(zip(keys, key, strict=True)) | _mean(lines) for key, lines in grouped]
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


# Prompt transfer: what a donor's best prompt does to a recipient's answers


def _need_donors(conditions: Conditions) -> list[str]:
    if not conditions.donors:
        raise Unavailable("it needs a model's best prompt, and there is none")
    return conditions.donors


def accuracy_change(conditions: Conditions) -> pd.DataFrame:
    return _cells(conditions, _gain(conditions)).drop(columns="draws")


def answers_kept(conditions: Conditions) -> pd.DataFrame:
    return _cells(conditions, _kept(conditions)).drop(columns="draws")


def transfer_means(conditions: Conditions) -> pd.DataFrame:
    """Each matrix's mean off its diagonal, and on it. All cells share the resamples."""
    contrasts, lines = {"share of answers kept": _kept(conditions)}, []
    with suppress(Unavailable):
        contrasts = {"change in accuracy": _gain(conditions)} | contrasts
    for measure, contrast in contrasts.items():
        cells = _cells(conditions, contrast).dropna(subset="value")
        diagonal = cells["donor"] == cells["recipient"]
        for whose, chosen in {
            "another model's": cells[~diagonal],
            "its own": cells[diagonal],
        }.items():
            if len(chosen):
                n = int(chosen["n"].min())
                lines.append(
                    {"measure": measure, "whose_prompt": whose}
                    | _estimate(mean_over(np.stack(list(chosen["draws"]))), n)
                    | {"cells": len(chosen), "n": n, "coverage": chosen["coverage"].min()}
                )
    if not lines:
        raise Unavailable("no model chose a label under both prompts")
    return pd.DataFrame(lines)


def _gain(conditions: Conditions) -> Contrast:
    study = conditions.baseline
    need_answers(Comparison(study))
    return lambda old, new: study.is_right(new.choice) - study.is_right(old.choice)


def _kept(conditions: Conditions) -> Contrast:
    if not conditions.baseline.task.labels:
        raise Unavailable("it needs a task with labels")
    return lambda old, new: np.where(
        np.isnan(old.choice + new.choice), np.nan, old.choice == new.choice
    )


def _cells(conditions: Conditions, contrast: Contrast) -> pd.DataFrame:
    study, lines = conditions.baseline, []
    for donor, recipient in product(_need_donors(conditions), study.models):
        steered = conditions.studies[best_of(donor)].models[recipient]
        values = contrast(study.models[recipient], steered)
        n = int(np.isfinite(values).sum())
        draws = weighted_mean(values, study.cluster, study.weights)
        lines.append(
            {"donor": donor, "recipient": recipient}
            | _estimate(draws, n)
            | {"n": n, "coverage": n / len(values), "draws": draws}
        )
    return pd.DataFrame(lines)


# Voice transplant


class Transplant:
    """Does a donor's best prompt move a recipient towards the donor?

    The gap to the donor and the shift both subtract the recipient's baseline, so a prompt that
    only shrinks the log-odds correlates them. The control keeps that and removes the donor: it
    shuffles the donor's baseline across prompts.
    """

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self._measured: dict[Imputation, pd.DataFrame] = {}

    def pairs(self) -> pd.DataFrame:
        """A line for each donor and each other model."""
        return _with_bounded(self._lines, "r").drop(columns=["draws", "control_draws"])

    def susceptibility(self) -> pd.DataFrame:
        """Each recipient's mean over its donors, the highest first."""
        table = _with_bounded(self._means, "r").sort_values("r", ascending=False, kind="stable")
        table.insert(0, "rank", table["r"].rank(ascending=False, method="min").astype("Int64"))
        return table

    def _lines(self, imputation: Imputation) -> pd.DataFrame:
        models = self.conditions.baseline.models
        pairs_of(models)
        if imputation not in self._measured:
            donors = _need_donors(self.conditions)
            lines = [self._line(d, r, imputation) for d in donors for r in models if d != r]
            self._measured[imputation] = pd.DataFrame(lines)
        return self._measured[imputation]

    def _line(self, donor: str, recipient: str, imputation: Imputation) -> dict[str, Any]:
        conditions, study = self.conditions, self.conditions.baseline
        voice, before = (
            conditions.level(BASELINE, name, imputation) for name in (donor, recipient)
        )
        shift = conditions.shift(best_of(donor), recipient, imputation)
        # Shuffling within the complete rows keeps the control on the same rows as r.
        rows = np.flatnonzero(np.isfinite(voice + shift).reshape(len(voice), -1).all(1))
        voice, before, shift = voice[rows], before[rows], shift[rows]
        generator = np.random.default_rng(study.bootstrap.seed)
        voices: list[Series] = [voice, *(generator.permutation(voice) for _ in range(SHUFFLES))]
        agreement = agree(
            [(other - before, shift) for other in voices], study.cluster[rows], study.weights
        )
        draws, control, n = agreement.draws["r"][0], mean_over(agreement.draws["r"][1:]), len(rows)
        return (
            {"donor": donor, "recipient": recipient}
            | _figures(draws, control, n)
            | {"coverage": n / len(study.prompts), "note": _why_null(draws[0], n)}
            | {"draws": draws, "control_draws": control}
        )

    def _means(self, imputation: Imputation) -> pd.DataFrame:
        lines = []
        for recipient, received in self._lines(imputation).groupby("recipient", sort=False):
            donors = received["r"].count()
            used = received.dropna(subset="r") if donors else received
            draws, control = (
                mean_over(np.stack(list(used[k]))) for k in ("draws", "control_draws")
            )
            lines.append(
                {"recipient": recipient}
                | _figures(draws, control, used["n"].min())
                | {"donors": donors, "coverage": used["coverage"].min()}
                | {"note": None if donors else received["note"].iloc[0]}
            )
        return pd.DataFrame(lines)


def _figures(draws: Draws, control: Draws, n: int) -> dict[str, Any]:
    return (
        _estimate(draws, n, "r")
        | {"n": n}
        | _estimate(control, n, "control", "control_")
        | _estimate(draws - control, n, "excess", "excess_")
    )


# Columns that the tables share


def _estimate(draws: Draws, n: Any, name: str = "value", prefix: str = "") -> dict[str, Any]:
    """A figure on `n` prompts, and its interval."""
    low, high = interval(draws, n)
    return {name: draws[..., 0][()], f"{prefix}lo": low, f"{prefix}hi": high}


def _why_null(value: float, n: int) -> str | None:
    if np.isfinite(value):
        return None
    if n < FEWEST_ROWS:
        return f"the models share {n} values, and {FEWEST_ROWS} are needed"
    return "a signal is constant, as is the shift under a prompt that equals the baseline"


def _with_bounded(
    table_of: Callable[[Imputation], pd.DataFrame], value: str = "value"
) -> pd.DataFrame:
    """Adds a second figure wherever setting unlisted labels to their bound gains rows."""
    table = table_of("listed")
    second = table_of("bounded") if (table["coverage"] < 1).any() else table
    gains = second["n"] > table["n"]
    second = second.rename(columns={value: "value"})
    table = table.assign(**{column: second[part].where(gains) for part, column in BOUNDED.items()})
    return table.astype({"bounded_n": "Int64"})
