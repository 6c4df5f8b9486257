"""Attribution fidelity within each field of the prompt."""

import numpy as np
import pandas as pd

from jaxfid.core import Metric
from jaxfid.signals.sampled import SAMPLED_ATTR
from jaxfid.study.fidelity import Comparison, Pair
from jaxfid.study.study import Study

FIXED_TEXT = "(fixed text)"
COLUMNS = [
    *("task", "surrogate", "target", "field", "metric", "statistic"),
    *("value", "lo", "hi", "r", "n", "prompts", "coverage", "note"),
]


def field_groups(study: Study) -> pd.Categorical | None:
    """Each segment's field, with its role where a field has several. None if all are alike."""
    if not study.conversations:
        return None
    fields, roles = study.segments["field"].fillna(FIXED_TEXT), study.segments["role"]
    several = roles.groupby(fields).transform("nunique") > 1
    names = fields.where(~several, fields + ", " + roles)
    # Released segments that jaxfid did not cut have no turn, and no known field.
    names = names.where(study.segments["turn"].notna())
    return pd.Categorical(names, names.dropna().unique()) if names.nunique() > 1 else None


def by_field(comparison: Comparison) -> pd.DataFrame:
    """The lines of fields.csv: one for each ordered pair and field."""
    groups = field_groups(comparison.study)
    if groups is None or not comparison.pairs:
        return pd.DataFrame(columns=COLUMNS)
    sampled = comparison.pairs_for(SAMPLED_ATTR)
    others = [pair for pair in comparison.pairs if pair not in sampled]
    parts = [(comparison.attribution, others), (SAMPLED_ATTR, sampled)]
    tables = [_lines(comparison, metric, pairs, groups) for metric, pairs in parts if pairs]
    return pd.concat(tables, ignore_index=True)


def _lines(
    comparison: Comparison, metric: Metric, pairs: list[Pair], groups: pd.Categorical
) -> pd.DataFrame:
    groups, tables = groups[comparison.segment_of(metric)], []
    for field in groups.categories:
        rows = np.asarray(groups == field)
        found = comparison.agreement(metric, pairs, rows=rows)
        possible = pd.Series([comparison.possible(metric, pair)[rows].sum() for pair in pairs])
        table = pd.DataFrame(pairs, columns=["surrogate", "target"]).assign(
            field=field,
            statistic=found.headline,
            **found.columns(),
            r=found.value("r"),
            prompts=found.prompts,
            coverage=found.n / possible,
        )
        table["note"] = [
            None if np.isfinite(value) else comparison.why_not(metric, pair, n)
            for value, pair, n in zip(table["value"], pairs, found.n, strict=True)
        ]
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    return table.assign(task=comparison.study.task.name, metric=metric.name)[COLUMNS]
