"""Where the candidates fail, by group of prompts and by field."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxfid.auditing.decision import decide
from jaxfid.paper.analyses.confidence import confidence_of, quantile_bins
from jaxfid.signals.outputs import PRED
from jaxfid.study.fidelity import Comparison, field_groups
from jaxfid.study.study import Study

CONFIDENCE = "the target's confidence"
FIELD = "field"
THIRDS = ("lowest third", "middle third", "highest third")
UNKNOWN = "unknown"
_MOST_GROUPS = 12
_COLUMNS = [
    *("by", "group", "candidate", "metric", "outcome"),
    *("value", "lo", "hi", "r", "inverted", "n", "prompts", "in_group"),
]


def breakdown(comparison: Comparison, target: str, evidence: pd.DataFrame) -> pd.DataFrame:
    """Prediction and attribution fidelity by the target's confidence, by chosen columns, and by
    field. `evidence` gives the measured candidates, their order and the bars.
    """
    study = comparison.study
    prediction, attribution = (comparison.fair(m, target) for m in (PRED, comparison.attribution))
    measured = evidence.dropna(subset="value")
    lines: list[dict[str, object]] = []
    for by, groups in _groupings(study, target):
        sizes = groups.remove_unused_categories().value_counts()
        for metric in (prediction, attribution):
            own = measured[measured["metric"] == metric.name]
            rows = groups[comparison.prompt_of(metric)]
            lines += _lines(comparison, target, own, by, rows, sizes)
    if (fields := field_groups(study)) is not None:
        own = measured[measured["metric"] == attribution.name]
        by = f"the prompt's {FIELD}" if FIELD in study.groups else FIELD
        sizes = pd.Series(study.owner).groupby(fields, observed=True).nunique()
        rows = fields[comparison.segment_of(attribution)]
        lines += _lines(comparison, target, own, by, rows, sizes)
    return pd.DataFrame(lines, columns=_COLUMNS)


def _lines(
    comparison: Comparison,
    target: str,
    own: pd.DataFrame,
    by: str,
    groups: pd.Categorical,
    sizes: pd.Series,
) -> Iterator[dict[str, object]]:
    """`own` is one metric's evidence, `groups` are those of its rows, and `sizes` count prompts."""
    if own.empty:
        return
    metric, bar = comparison.metrics[own["metric"].iloc[0]], own["bar"].iloc[0]
    pairs = [(name, target) for name in own["candidate"]]
    swapped = (own["inverted"] & (own["statistic"] == "rv")).to_numpy()
    for group, prompts in sizes.items():
        found = comparison.agreement(metric, pairs, rows=groups == group)
        for at, one in enumerate(decide(found, bar, swapped)):
            yield {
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
                "in_group": prompts,
            }


def _groupings(study: Study, target: str) -> list[tuple[str, pd.Categorical]]:
    columns = [(str(name), _grouped(column)) for name, column in study.groups.items()]
    if study.models[target].sampled:  # Groups by its noisy counts would bias each figure.
        return columns
    bins = quantile_bins(confidence_of(study, target), 3)
    thirds = pd.Categorical(np.array([UNKNOWN, *THIRDS])[bins], [*THIRDS, UNKNOWN])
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
