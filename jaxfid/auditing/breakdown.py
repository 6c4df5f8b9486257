"""Where the candidates fail, by group of prompts."""

import numpy as np
import pandas as pd

from jaxfid.analyses.confidence import confidence_of, quantile_bins
from jaxfid.auditing.decision import decide
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study

CONFIDENCE = "the target's confidence"
THIRDS = ("lowest third", "middle third", "highest third")
UNKNOWN = "unknown"
_MOST_GROUPS = 12
_COLUMNS = [
    *("by", "group", "candidate", "metric", "outcome"),
    *("value", "lo", "hi", "r", "inverted", "n", "prompts", "in_group"),
]


def breakdown(comparison: Comparison, target: str, evidence: pd.DataFrame) -> pd.DataFrame:
    """Prediction and attribution fidelity by the target's confidence and by chosen columns.

    `evidence` gives the measured candidates, their order and the bars.
    """
    measured = evidence[evidence["metric"].isin([PRED.name, ATTR.name])].dropna(subset="value")
    lines = []
    for by, groups in _groupings(comparison.study, target):
        for metric_name, own in measured.groupby("metric", sort=False):
            metric = comparison.metrics[metric_name]
            pairs, bar = [(name, target) for name in own["candidate"]], own["bar"].iloc[0]
            swapped = (own["inverted"] & (own["statistic"] == "rv")).to_numpy()
            for group in groups.remove_unused_categories().categories:
                found = comparison.agreement(metric, pairs, prompts=groups == group)
                for at, one in enumerate(decide(found, bar, swapped)):
                    lines.append(
                        {
                            "by": by,
                            "group": group,
                            "candidate": pairs[at][0],
                            "metric": metric.name,
                            "outcome": one.outcome,
                            "value": found.value(found.headline)[at],
                            "lo": one.lo,
                            "hi": one.hi,
                            "r": found.value("r")[at],
                            "inverted": one.inverted,
                            "n": found.n[at],
                            "prompts": found.prompts[at],
                            "in_group": (groups == group).sum(),
                        }
                    )
    return pd.DataFrame(lines, columns=_COLUMNS)


def _groupings(study: Study, target: str) -> list[tuple[str, pd.Categorical]]:
    bins = quantile_bins(confidence_of(study.models[target], study.task.pairwise), 3)
    thirds = pd.Categorical(np.array([UNKNOWN, *THIRDS])[bins], [*THIRDS, UNKNOWN])
    columns = [(str(name), _grouped(column)) for name, column in study.groups.items()]
    return [(CONFIDENCE, thirds), *columns]


def _grouped(column: pd.Series) -> pd.Categorical:
    """Many numbers become quartiles, and rare texts one group of the rest."""
    texts = column.str.strip().replace("", "(empty)")
    numbers = pd.to_numeric(texts, errors="coerce")
    numeric = (np.isfinite(numbers) | (texts == "(empty)")).all()
    if texts.nunique() > _MOST_GROUPS and numeric:
        quartiles = numbers.groupby(quantile_bins(numbers.to_numpy(float), 4))
        spans = quartiles.transform(lambda own: f"{own.min():g} to {own.max():g}")
        texts = spans.where(numbers.notna(), "(empty)")
    elif texts.nunique() > _MOST_GROUPS:
        texts = texts.where(texts.isin(texts.value_counts().index[: _MOST_GROUPS - 1]), "(others)")
    order = texts[numbers.sort_values().index] if numeric else texts.sort_values()
    return pd.Categorical(texts, order.unique())
