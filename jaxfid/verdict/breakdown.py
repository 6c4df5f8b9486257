"""Where the candidates fail: by group of prompts, and on the worst single prompts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxfid.analyses.confidence import confidence_of, quantile_bins
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study

_MOST_GROUPS = 12
_COLUMNS = ["by", "group", "candidate", "metric", "value", "lo", "hi", "r", "n", "prompts"]


@dataclass(frozen=True)
class Disagreement:
    """A prompt, by its index in the study, and the candidate's error there."""

    prompt: int
    candidate: str
    error: float


def breakdown(comparison: Comparison, target: str) -> pd.DataFrame:
    """Prediction and attribution fidelity by the target's confidence and by chosen columns."""
    study = comparison.study
    pairs = [pair for pair in comparison.pairs if pair[1] == target]
    bins = quantile_bins(confidence_of(study.models[target], study.task.pairwise), 3)
    names = pd.Categorical.from_codes(bins - 1, ["lowest third", "middle third", "highest third"])
    groupings = {"the target's confidence": pd.Series(names)}
    groupings |= {str(name): _grouped(column) for name, column in study.groups.items()}
    tables = []
    for by, groups in groupings.items():
        for group in groups.cat.remove_unused_categories().cat.categories:
            for metric in ("pred", "attr") if len(study.segments) else ("pred",):
                found = comparison.agreement(metric, pairs, prompts=(groups == group).to_numpy())
                figures = (found.value(found.headline), *found.interval(found.headline))
                columns = (by, str(group), [name for name, _ in pairs], metric, *figures)
                columns += (found.value("r"), found.n, found.prompts)  # type: ignore[assignment]
                tables.append(pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True))))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)


def _grouped(column: pd.Series) -> pd.Series:
    """Many numbers become quartiles, and rare texts one group of the rest."""
    texts = column.str.strip().replace("", "(empty)")
    if texts.nunique() > _MOST_GROUPS:
        numbers = pd.to_numeric(texts, errors="coerce")
        if (np.isfinite(numbers) | (texts == "(empty)")).all():
            quartiles = pd.qcut(numbers, 4, duplicates="drop").cat.add_categories("(empty)")
            return quartiles.fillna("(empty)")
        texts = texts.where(texts.isin(texts.value_counts().index[: _MOST_GROUPS - 1]), "(others)")
    return texts.astype("category")


def disagreements(study: Study, candidate: str, target: str, count: int) -> list[Disagreement]:
    """The prompts with the largest RMS gap, once each model's values are on a unit scale."""
    x, y = (study.models[name].attribution for name in (candidate, target))
    owner = study.owner
    if not np.isfinite(x + y).any():
        x, y = (study.models[name].log_odds for name in (candidate, target))
        owner = np.arange(len(x))
    table = pd.DataFrame({"x": x, "y": y}, index=owner).dropna()
    scaled = table / np.sqrt((table**2).mean())
    errors = np.sqrt(((scaled["x"] - scaled["y"]) ** 2).groupby(level=0).mean()).dropna()
    return [Disagreement(int(at), candidate, error) for at, error in errors.nlargest(count).items()]
