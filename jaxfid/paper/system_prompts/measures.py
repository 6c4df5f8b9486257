"""What the experiment measures: fidelity under each prompt, prompt transfer, voice transplant.

Each analysis here is a function of the `Measures`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.paper.analyses.base import (
    Unavailable,
    analysis,
    need_answers,
    need_labels,
    need_two_models,
    pairs_of,
    require,
)
from jaxfid.paper.analyses.charts import Dots, Heatmaps
from jaxfid.paper.analyses.pairs import groups_of
from jaxfid.paper.analyses.pooling import fair_draws
from jaxfid.paper.system_prompts.conditions import BASELINE, Conditions, best_of
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.agreement import FEWEST_ROWS, Series, agree, present
from jaxfid.stats.bootstrap import Correction, Draws, interval, mean_over, weighted_mean
from jaxfid.study.fidelity import BOUNDED, Pair
from jaxfid.study.scores import Imputation, ModelScores

#: A value for each prompt, from a model's scores before and after; NaN where either has none.
Contrast = Callable[[ModelScores, ModelScores], Float[np.ndarray, " prompts"]]
#: The control is a mean over this many shuffles, since one would be as noisy as r itself.
SHUFFLES = 20
_MEASURES = {"r": "observed", "control": "donor shuffled", "excess": "difference"}
_matrix = partial(Heatmaps, row="donor", column="recipient")


class Measures:
    """The lines that several analyses share, each with its draws."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self.responses = cache(partial(_responses, conditions))
        self.transplants = cache(partial(_transplants, conditions))


# Perturbation-response fidelity: do models agree under a prompt, and in how it moves them?


@analysis(
    "Fidelity under other system prompts",
    (15, 1),
    "pred compares log-odds, and attr their shifts from the baseline. Each dot is a mean over "
    "a group's pairs and a set's prompts. Under 'own best' each model has its own prompt; "
    "under 'shared best' both have one model's.",
    Dots(panel="group", category="set", series="metric", value_label="mean r² (or RV)"),
)
def condition_fidelity(measures: Measures) -> pd.DataFrame:
    def means(imputation: Imputation) -> pd.DataFrame:
        keys = ["group", "set", "metric"]
        grouped = measures.responses(imputation).explode("group").groupby(keys, sort=False)
        return pd.DataFrame(
            dict(zip(keys, key, strict=True)) | _mean(part) for key, part in grouped
        )

    return _with_bounded(means)


@analysis(
    "Fidelity under each system prompt",
    (15, 1),
    "A dot for each pair of models, with its 95% interval.",
    Dots(category="label", series="metric", value_label="r² (or RV)"),
)
def condition_pairs(measures: Measures) -> pd.DataFrame:
    table = _with_bounded(measures.responses).drop(columns=["draws", "group"])
    labels = {
        best_of(name): best_of(short) for name, short in measures.conditions.baseline.names.items()
    }
    return table.assign(label=table["condition"].replace(labels))


def _cases(conditions: Conditions, pair: Pair) -> Iterator[tuple[str, str, tuple[str, str]]]:
    """Each set, each condition in it, and the prompt that it gives either model."""
    yield BASELINE, BASELINE, (BASELINE, BASELINE)
    for name in conditions.prompts.shared:
        yield "candidates", name, (name, name)
    if set(pair) <= set(conditions.donors):
        yield "own best", "own best", (best_of(pair[0]), best_of(pair[1]))
    for name in map(best_of, conditions.donors):
        yield "shared best", name, (name, name)


def _responses(conditions: Conditions, imputation: Imputation) -> pd.DataFrame:
    """A line for each metric, pair and condition."""
    study, lines, sides = conditions.baseline, [], []
    infos = {name: scores.info for name, scores in study.models.items()}
    readings = {PRED: conditions.level, ATTR: conditions.shift}
    for (metric, read), pair in product(readings.items(), pairs_of(study.models)):
        # These figures are symmetric, so a pair counts once, in either order's groups.
        groups = list(dict.fromkeys(groups_of(pair, infos) + groups_of(pair[::-1], infos)))
        for kind, name, (first, second) in _cases(conditions, pair):
            if (metric, name) != (ATTR, BASELINE):
                lines.append((kind, name, *pair, metric.name, groups))
                sides.append((read(first, pair[0], imputation), read(second, pair[1], imputation)))
    agreement = agree(sides, study.cluster, study.weights)
    columns = agreement.columns()
    keys = ["set", "condition", "surrogate", "target", "metric", "group"]
    return pd.DataFrame(lines, columns=keys).assign(
        statistic=agreement.headline,
        **{key: columns[key] for key in ("value", "lo", "hi")},
        r=agreement.value("r"),
        n=agreement.n,
        coverage=agreement.n / len(study.prompts),
        note=list(map(_why_null, columns["value"], agreement.n)),
        draws=list(fair_draws(agreement)),
    )


def _mean(lines: pd.DataFrame) -> dict[str, Any]:
    defined = lines.dropna(subset="value")
    low, high = defined["lo"].min(), defined["hi"].max()
    if len(defined) > 1 and np.isfinite(high):
        draws = _mean_draws(defined["draws"])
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


@analysis(
    "Prompt transfer: accuracy",
    (15, 2),
    "The recipient's accuracy under the donor's best prompt, minus that under the baseline.",
    _matrix(value_label="change in accuracy", limits=None, centre=0),
)
def transfer_accuracy(measures: Measures) -> pd.DataFrame:
    return _gains(measures.conditions).drop(columns="draws")


@analysis(
    "Prompt transfer: agreement",
    (15, 2),
    "How often the recipient keeps its baseline answer under the donor's best prompt.",
    _matrix(value_label="share of answers kept"),
)
def transfer_agreement(measures: Measures) -> pd.DataFrame:
    return _kept(measures.conditions).drop(columns="draws")


@analysis(
    "Prompt transfer: the means",
    (15, 2),
    "The mean of each matrix off its diagonal, where a model gets another's best prompt, and "
    "on it, where it gets its own.",
    Dots(panel="measure", category="whose_prompt", value_label="mean", limits=None),
)
def transfer_means(measures: Measures) -> pd.DataFrame:
    """All cells share the resamples."""
    matrices, lines = {"share of answers kept": _kept(measures.conditions)}, []
    with suppress(Unavailable):
        matrices = {"change in accuracy": _gains(measures.conditions)} | matrices
    for measure, matrix in matrices.items():
        whose = np.where(matrix["donor"] == matrix["recipient"], "its own", "another model's")
        for prompt, cells in matrix.assign(whose=whose).dropna(subset="value").groupby("whose"):
            n = cells["n"].min()
            lines.append(
                {"measure": measure, "whose_prompt": prompt}
                | _estimate(_mean_draws(cells["draws"]), n)
                | {"cells": len(cells), "n": n, "coverage": cells["coverage"].min()}
            )
    require(lines, "no model chose a label under both prompts")
    return pd.DataFrame(lines)


def _gains(conditions: Conditions) -> pd.DataFrame:
    need_answers(study := conditions.baseline)
    return _cells(
        conditions, lambda old, new: study.is_right(new.choice) - study.is_right(old.choice)
    )


def _kept(conditions: Conditions) -> pd.DataFrame:
    need_labels(conditions.baseline)
    # A missing choice is NaN, and stays so.
    return _cells(conditions, lambda old, new: 1 - np.sign(abs(old.choice - new.choice)))


def _cells(conditions: Conditions, contrast: Contrast) -> pd.DataFrame:
    study, lines = conditions.baseline, []
    for donor, recipient in _transfers(conditions):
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


def _transfers(conditions: Conditions) -> list[Pair]:
    require(conditions.donors, "it needs a model's best prompt, and there is none")
    return list(product(conditions.donors, conditions.baseline.models))


# Voice transplant: does a donor's best prompt move a recipient towards the donor?


@analysis(
    "Voice transplant",
    (15, 3),
    "The correlation of the recipient's shift under the donor's best prompt with its gap to "
    "the donor. A prompt that only shrinks log-odds scores high too: read it with the control.",
    _matrix(value="r", value_label="voice-transplant r", limits=(-1, 1), centre=0),
)
def voice_transplant(measures: Measures) -> pd.DataFrame:
    return _with_bounded(measures.transplants, "r").drop(columns=["draws", "control_draws"])


@analysis(
    "Voice transplant against its control",
    (15, 3),
    "A panel for each recipient, and a row for each donor. The control is the mean r over "
    f"{SHUFFLES} shuffles of the donor's baseline across prompts, so it owes nothing to what "
    "the donor says of a prompt.",
    Dots(panel="recipient", category="donor", series="measure", value_label="r"),
)
def voice_transplant_control(measures: Measures) -> pd.DataFrame:
    return _by_measure(voice_transplant.compute(measures))


@analysis(
    "Susceptibility",
    (15, 3),
    "Recipients ranked by their mean voice-transplant r over the other models as donors.",
    Dots(category="label", series="measure", value_label="mean voice-transplant r"),
)
def susceptibility(measures: Measures) -> pd.DataFrame:
    def means(imputation: Imputation) -> pd.DataFrame:
        lines = []
        for name, received in measures.transplants(imputation).groupby("recipient", sort=False):
            donors = received["r"].count()
            used = received.dropna(subset="r") if donors else received
            draws, control = _mean_draws(used["draws"]), _mean_draws(used["control_draws"])
            lines.append(
                {"recipient": name}
                | _with_control(draws, control, used["n"].min())
                | {"donors": donors, "coverage": used["coverage"].min()}
                | {"note": None if donors else received["note"].iloc[0]}
            )
        return pd.DataFrame(lines)

    table = _with_bounded(means, "r").sort_values("r", ascending=False, kind="stable")
    table.insert(0, "rank", table["r"].rank(ascending=False, method="min").astype("Int64"))
    names = table["recipient"].map(measures.conditions.baseline.names)
    ranked = table["rank"].astype(str) + ". " + names
    return _by_measure(table.assign(label=ranked.where(table["rank"].notna(), names)))


def _transplants(conditions: Conditions, imputation: Imputation) -> pd.DataFrame:
    """A line for each donor and each other model.

    The gap to the donor and the shift both subtract the recipient's baseline, so a prompt that
    only shrinks the log-odds correlates them. The control keeps that and removes the donor: it
    shuffles the donor's baseline across prompts.
    """
    study, lines = conditions.baseline, []
    need_two_models(study.models)
    for donor, recipient in ((d, r) for d, r in _transfers(conditions) if d != r):
        voice = conditions.level(BASELINE, donor, imputation)
        before = conditions.level(BASELINE, recipient, imputation)
        shift = conditions.shift(best_of(donor), recipient, imputation)
        # Shuffling within the complete rows keeps the control on the same rows as r.
        rows = present(voice + shift)
        voice, before, shift, n = voice[rows], before[rows], shift[rows], int(rows.sum())
        generator = np.random.default_rng(study.bootstrap.seed)
        voices: list[Series] = [voice, *(generator.permutation(voice) for _ in range(SHUFFLES))]
        sides = [(other - before, shift) for other in voices]
        r = agree(sides, study.cluster[rows], study.weights).draws["r"]
        draws, control = r[0], mean_over(r[1:])
        lines.append(
            {"donor": donor, "recipient": recipient}
            | _with_control(draws, control, n)
            | {"coverage": n / len(study.prompts), "note": _why_null(draws[0], n)}
            | {"draws": draws, "control_draws": control}
        )
    return pd.DataFrame(lines)


def _by_measure(table: pd.DataFrame) -> pd.DataFrame:
    """A line each for r, its control and their difference."""
    parts, figures = [], table.filter(regex="^(r|lo|hi|control.*|excess.*)$").columns
    for column, measure in _MEASURES.items():
        prefix = "" if column == "r" else f"{column}_"
        columns = {"value": table[column], "lo": table[f"{prefix}lo"], "hi": table[f"{prefix}hi"]}
        # The bounded figure belongs to r alone.
        rest = table.drop(columns=[*figures, *(table.filter(like="bounded") if prefix else [])])
        parts.append(rest.assign(measure=measure, **columns))
    return pd.concat(parts, ignore_index=True)


def _with_control(draws: Draws, control: Draws, n: int) -> dict[str, Any]:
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


def _mean_draws(column: pd.Series) -> Draws:
    return mean_over(np.stack(list(column)))


def _why_null(value: float, n: int) -> str | None:
    if np.isfinite(value):
        return None
    if n < FEWEST_ROWS:
        return f"the models share {n} values, and {FEWEST_ROWS} are needed"
    return "a signal is constant, as is the shift under a prompt that equals the baseline"


def _with_bounded(
    measure: Callable[[Imputation], pd.DataFrame], value: str = "value"
) -> pd.DataFrame:
    """Adds a second figure wherever setting unlisted labels to their bound gains rows."""
    table = measure("listed")
    second = measure("bounded") if (table["coverage"] < 1).any() else table
    gains = second["n"] > table["n"]
    second = second.rename(columns={value: "value"})
    table = table.assign(**{column: second[part].where(gains) for part, column in BOUNDED.items()})
    return table.astype({"bounded_n": "Int64"})
