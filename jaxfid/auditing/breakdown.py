"""What lies behind the outcomes: groups of prompts, parts of the text, labels and single rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.auditing.decision import Decision, decide
from jaxfid.auditing.levels import Level
from jaxfid.auditing.top import Kind, Mask, TopSegments
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.stats.shares import Estimate, wilson_share
from jaxfid.study.attributions import Attributions
from jaxfid.study.fidelity import Comparison, field_groups, quantile_bins
from jaxfid.study.study import Study

#: The groups by the target's confidence.
THIRDS, UNKNOWN = ("lowest third", "middle third", "highest third"), "unknown"
_MOST_GROUPS = 12

Source = Literal["confidence", "column", "field"]


class Grouping(NamedTuple):
    """One level's fidelity in each group of prompts, or for fields in each group of segments."""

    level: Level
    source: Source
    #: The one of `audit.by`, where that is the source.
    column: str | None
    #: The prompts in each group.
    sizes: dict[str, int]
    #: By candidate, and then by group.
    decisions: dict[str, dict[str, Decision]]

    @property
    def measured(self) -> dict[str, dict[str, Decision]]:
        """Of the candidates that have a fidelity in some group."""
        return {
            name: by_group
            for name, by_group in self.decisions.items()
            if any(decision.measured for decision in by_group.values())
        }


class Driver(NamedTuple):
    """How much one kind of segment moves the target."""

    kind: Kind
    segments: int
    prompts: int
    #: Of the summed sizes of all attributions.
    share: float
    share_of_segments: float
    top_share: float
    mean_size: float
    mean_effect: float
    #: The leading candidate's `share`, on the segments that both have.
    candidate_share: float


class Accuracy(NamedTuple):
    """On the `n` prompts that have an answer and on which the model gave a label."""

    share: Estimate
    n: int


class Case(NamedTuple):
    """A row, and the models that are shown side by side on it."""

    row: int
    models: Sequence[str]


def groupings(
    comparison: Comparison, target: str, prediction: Level, attribution: Level
) -> list[Grouping]:
    """By the target's confidence, by chosen columns, and by field."""
    study, results = comparison.study, []

    def add(
        level: Level, source: Source, column: str | None, rows: pd.Categorical, sizes: pd.Series
    ) -> None:
        if not (candidates := level.measured):
            return
        pairs = [(candidate.name, target) for candidate in candidates]
        swapped = np.array([candidate.inverted for candidate in candidates])
        swapped &= level.statistic == "rv"
        decisions: dict[str, dict[str, Decision]] = {name: {} for name, _ in pairs}
        for group in sizes.index:
            kept = (rows == group) & (comparison.varying(level.metric) | (source == "field"))
            decided = decide(
                comparison.agreement(level.metric, pairs, rows=kept), level.bar, swapped
            )
            for name, decision in zip(decisions, decided, strict=True):
                decisions[name][group] = decision
        results.append(Grouping(level, source, column, dict(sizes), decisions))

    for source, column, groups in _groups_of_prompts(study, target):
        sizes = groups.remove_unused_categories().value_counts()
        for level in (prediction, attribution):
            add(level, source, column, groups[comparison.prompt_of(level.metric)], sizes)
    if (fields := field_groups(study)) is not None:
        sizes = pd.Series(study.owner).groupby(fields, observed=True).nunique()
        add(attribution, "field", None, fields[comparison.segment_of(attribution.metric)], sizes)
    return results


def _groups_of_prompts(
    study: Study, target: str
) -> Iterator[tuple[Source, str | None, pd.Categorical]]:
    if not study.models[target].sampled:  # Groups by its noisy counts would bias each fidelity.
        thirds = np.array([UNKNOWN, *THIRDS])[quantile_bins(study.confidence(target), 3)]
        yield "confidence", None, pd.Categorical(thirds, [*THIRDS, UNKNOWN])
    for name, column in study.groups.items():
        yield "column", str(name), _grouped(column)


def _grouped(column: pd.Series) -> pd.Categorical:
    """Many numbers become quartiles, and rare texts one group of the rest."""
    texts = column.str.strip().replace("", "(empty)")
    numbers = pd.to_numeric(texts, errors="coerce")
    numeric = (np.isfinite(numbers) | (texts == "(empty)")).all()
    if texts.nunique() > _MOST_GROUPS and numeric:
        quartiles = numbers.groupby(quantile_bins(numbers.to_numpy(float), 4))
        spans = quartiles.transform(lambda part: f"{part.min():g} to {part.max():g}")
        texts = spans.where(numbers.notna(), "(empty)")
    elif texts.nunique() > _MOST_GROUPS:
        texts = texts.where(texts.isin(texts.value_counts().index[: _MOST_GROUPS - 1]), "(others)")
    order = texts[numbers.sort_values().index] if numeric else texts.sort_values()
    return pd.Categorical(texts, order.unique())


def drivers(top: TopSegments, leader: str | None) -> list[Driver]:
    """Each kind that has some of the target's attributions, and not all."""
    study, effects = top.study, top.study.models[top.target].attribution
    known, sizes = np.isfinite(effects), np.abs(effects)
    if not sizes[known].any():
        return []
    others = np.abs(study.models[leader].attribution) if leader else np.full_like(sizes, np.nan)
    both = known & np.isfinite(others)

    def driver(kind: Kind, members: Mask) -> Driver:
        on_top = top.choices.held_by(top.kinds[kind][top.applies])
        return Driver(
            kind,
            segments=int(members.sum()),
            prompts=len(np.unique(study.cluster[study.owner[members]])),
            share=sizes[members].sum() / sizes[known].sum(),
            share_of_segments=members.sum() / known.sum(),
            top_share=wilson_share(on_top, study.cluster).value,
            mean_size=sizes[members].mean(),
            mean_effect=effects[members].mean(),
            candidate_share=_share(others, members, both),
        )

    return [
        driver(kind, members & known)
        for kind, members in top.kinds.items()
        if 0 < known[members].sum() < known.sum()
    ]


def _share(sizes: Float[np.ndarray, " segments"], part: Mask, among: Mask) -> float:
    """Unknown, and not all or nothing, unless there are values both in the part and outside it."""
    if not ((among & part).any() and (among & ~part).any() and sizes[among].any()):
        return np.nan
    return float(sizes[among & part].sum() / sizes[among].sum())


def confusions(study: Study, target: str) -> dict[str, Counter[tuple[str, str]]]:
    """For each candidate, the prompts by the target's label and its own, where both gave one."""
    labels, results = study.objective.labels, {}
    for name in study.models if labels else ():
        chosen = np.column_stack([study.models[model].choice for model in (target, name)])
        known = sorted(chosen[np.isfinite(chosen).all(1)].astype(int).tolist())
        if known and name != target:
            results[name] = Counter((labels[a], labels[b]) for a, b in known)
    return results


def accuracies(study: Study, models: Sequence[str]) -> dict[str, Accuracy]:
    """Empty if none can be marked."""
    if not study.objective.labels:
        return {}
    marks = pd.DataFrame({name: study.correctness(name) for name in models})
    if not marks.count().any():
        return {}
    return {
        name: Accuracy(
            wilson_share(marks[name].to_numpy(), study.cluster), int(marks[name].count())
        )
        for name in models
    }


def disagreements(comparison: Comparison, candidate: str, target: str, count: int) -> list[Case]:
    """The prompts on which the two differ most."""
    gaps = disagreement(comparison, Attributions.of(comparison.study, target), candidate)
    rows = comparison.study.prompts["row"].iloc[pd.Series(gaps).dropna().nlargest(count).index]
    return [Case(row, (target, candidate)) for row in rows.tolist()]


def disagreement(
    comparison: Comparison, shown: Attributions, candidate: str
) -> Float[np.ndarray, " prompts"]:
    """The RMS gap to the reference model's attributions, once each model's are on a unit scale;
    with none, that between their values."""
    metric, pair = comparison.attribution, (candidate, shown.reference)
    x, y = (
        shown.by_segment[name] if metric == ATTR else shown.study.sources(name) for name in pair
    )
    if not np.isfinite(x + y).any():
        metric, (x, y) = PRED, (shown.values[name] for name in pair)
    table = pd.DataFrame({"x": x, "y": y}, index=comparison.prompt_of(metric)).dropna()
    scaled = table / np.sqrt((table**2).mean())
    errors = np.sqrt(((scaled["x"] - scaled["y"]) ** 2).groupby(level=0).mean())
    return errors.reindex(range(len(comparison.study.answers))).to_numpy(float)
