"""The fidelity metrics, for every ordered pair of a study's models, and within each field."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, permutations
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxfid.core import Metric
from jaxfid.runtime.host import side_by_side
from jaxfid.signals import compared_metrics
from jaxfid.signals.outputs import (
    ATTR,
    ATTRIBUTION,
    LOG_ODDS,
    PRED,
    SAMPLED_ATTR,
    SAMPLED_PRED,
    SENTENCE_LOG_PROBS,
    SOURCES,
    is_sampled,
)
from jaxfid.stats.agreement import FEWEST_ROWS, Series, agree, agree_by_name, present
from jaxfid.stats.bootstrap import Agreement
from jaxfid.study.baseline import (
    Baseline,
    Features,
    Rows,
    beyond_class,
    beyond_length,
    choice_classes,
    evidence,
    link_features,
    prompt_features,
    response_lengths,
    segment_features,
    sentence_lengths,
)
from jaxfid.study.sampling import Pair, Sampling
from jaxfid.study.scores import Imputation, ModelScores
from jaxfid.study.study import Study

#: Names a series: its model, its metric, and any rows that it was controlled on.
Side = tuple[str, Metric, bytes]
#: Of a table, by column: a value for each pair, or one for all.
Lines = dict[str, Any]
Derived = TypeVar("Derived")

COLUMNS = [
    *("task", "surrogate", "target", "metric", "statistic", "value", "lo", "hi", "n"),
    *("prompts", "coverage", "bounded", "bounded_lo", "bounded_hi", "bounded_n", "note"),
]
#: The column for each part of the statistic with unlisted labels at their bound.
BOUNDED = {"value": "bounded", "lo": "bounded_lo", "hi": "bounded_hi", "n": "bounded_n"}
FIELD_COLUMNS = [
    *("task", "surrogate", "target", "field", "metric", "statistic"),
    *("value", "lo", "hi", "r", "n", "prompts", "coverage", "note"),
]

FIXED_TEXT = "(fixed text)"
NO_LONE_DELETIONS = "it needs each segment deleted alone, which ablation.method=subsets does not do"

_FROM_LABELS = (LOG_ODDS, ATTRIBUTION, SOURCES.target)
_SAMPLED = {PRED: SAMPLED_PRED, ATTR: SAMPLED_ATTR}
#: With fewer pairs times rows than this, threads cost more than they save.
_WORTH_THREADS = 100_000


@dataclass(frozen=True)
class Comparison:
    """A study's models set against each other. `target` is the audited model, if any."""

    study: Study
    target: str | None = None
    _agreements: dict[Metric, Agreement] = field(default_factory=dict, init=False, repr=False)
    #: What follows from the prompts, by the function that derives it.
    _derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def pairs(self) -> list[Pair]:
        return list(permutations(self.study.models, 2))

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        first = {metric.name: metric for metric in (PRED, ATTR, self.attribution)}
        sampled = {m.name: m for m in _SAMPLED.values() if self.sampling.names}
        return first | sampled | compared_metrics(self.study.signals)

    @cached_property
    def sampling(self) -> Sampling:
        return Sampling(self.study)

    def fair(self, metric: Metric, target: str) -> Metric:
        """What takes a metric's place for a target that gave only text; else the metric."""
        return _SAMPLED.get(metric, metric) if self.study.models[target].sampled else metric

    def pairs_for(self, metric: Metric) -> list[Pair]:
        return self.sampling.among(self.pairs) if is_sampled(metric) else self.pairs

    @property
    def attribution(self) -> Metric:
        """The finest attributions that all models have: by sentence, where there is a response."""
        by_sentence = [scores.has(SENTENCE_LOG_PROBS) for scores in self.study.models.values()]
        return SOURCES if by_sentence and all(by_sentence) else ATTR

    def cluster(self, metric: Metric) -> Int[np.ndarray, " rows"]:
        return self.study.cluster[self.prompt_of(metric)]

    def prompt_of(self, metric: Metric) -> Int[np.ndarray, " rows"]:
        """The prompt that each of a metric's rows belongs to."""
        if metric.per_prompt:
            return np.arange(len(self.study.prompts))
        return self.study.owner[self.segment_of(metric)]

    def segment_of(self, metric: Metric) -> Int[np.ndarray, " rows"]:
        """Likewise the segment, for a metric that is not of whole prompts."""
        if metric == SOURCES:
            return self.study.links["segment"].to_numpy()
        return np.arange(len(self.study.segments))

    def series(self, name: str, metric: Metric, imputation: Imputation = "listed") -> Series:
        """One model's values as the metric's target, controlled on its own rows. To compare two,
        use `sides`."""
        return self._controlled(
            self._uncontrolled(self.study.models[name], metric, imputation), metric
        )

    def is_controlled(self, metric: Metric) -> bool:
        """A response's length, or the label that was chosen, drives the scores of every model, so
        what it explains is taken out of them."""
        control = self.study.objective.control
        # A surrogate's internals are not read on the chosen label.
        exempt = control == "chosen label" and metric.cross
        return control is not None and metric.target in _FROM_LABELS and not exempt

    def _controlled(self, values: Series, metric: Metric) -> Series:
        if not self.is_controlled(metric):
            return values
        if self.study.objective.control == "chosen label":
            return beyond_class(values, self._once(choice_classes)[self.prompt_of(metric)])
        if metric == SOURCES:
            return beyond_length(values, self._once(sentence_lengths))
        return beyond_length(values, self._once(response_lengths)[self.prompt_of(metric)])

    def _uncontrolled(
        self, scores: ModelScores, metric: Metric, imputation: Imputation = "listed"
    ) -> Series:
        if is_sampled(metric):  # Its values belong to a pair, and mislead without their noise.
            return np.full(len(self.prompt_of(metric)), np.nan)
        if metric == SOURCES:
            return self.study.by_link(scores)
        if metric.target not in _FROM_LABELS:
            values = scores.signal(metric.target)
        elif self.study.objective.pairwise and not (metric.cross and metric.signed):
            each = (scores.leanings if metric.per_prompt else scores.leaning_effects)(imputation)
            return each if metric.signed else np.linalg.norm(each, axis=1) * np.sqrt(each.shape[1])
        else:
            values = (scores.value if metric.per_prompt else scores.effect)(imputation)
        return values if metric.signed else np.abs(values)

    def sides(
        self, metric: Metric, pairs: Sequence[Pair], imputation: Imputation = "listed"
    ) -> list[tuple[Series, Series]]:
        series, names = self.named_sides(metric, pairs, imputation)
        return [(series[x], series[y]) for x, y in names]

    def named_sides(
        self, metric: Metric, pairs: Sequence[Pair], imputation: Imputation = "listed"
    ) -> tuple[dict[Side, Series], list[tuple[Side, Side]]]:
        """Each series once, and the names of each pair's two. Both are controlled on the rows that
        they share, or equal values would differ by the rows that one of them lacks."""
        wanted = {(s, metric.surrogate_side) for s, _ in pairs} | {(t, metric) for _, t in pairs}
        raw = {
            (name, side): self._uncontrolled(self.study.models[name], side, imputation)
            for name, side in wanted
        }
        series, names = dict[Side, Series](), []
        for surrogate, target in pairs:
            x, y, rows = (surrogate, metric.surrogate_side), (target, metric), b""
            if self.is_controlled(metric):
                shared = present(raw[x]) & present(raw[y])
                rows = shared.tobytes()
            for name, side in (x, y):
                if (name, side, rows) not in series:
                    values = np.where(shared, raw[name, side], np.nan) if rows else raw[name, side]
                    series[name, side, rows] = self._controlled(values, side)
            names.append(((*x, rows), (*y, rows)))
        return series, names

    def self_agreement(
        self, names: Sequence[str], metric: Metric, rows: Rows | slice = slice(None)
    ) -> Agreement:
        """Of each model's second call with its first."""
        sides = []
        for scores in (self.study.models[name] for name in names):
            x, y = (self._uncontrolled(call, metric) for call in (scores.second_call, scores))
            if self.is_controlled(metric):
                shared = np.where(present(x) & present(y), [x, y], np.nan)
                x, y = (self._controlled(side, metric) for side in shared)
            sides.append((x[rows], y[rows]))
        return agree(sides, self.cluster(metric)[rows], self.study.weights)

    def agreement(
        self,
        metric: Metric,
        pairs: Sequence[Pair],
        imputation: Imputation = "listed",
        rows: Rows | None = None,
        spearman: bool = False,
    ) -> Agreement:
        """On all of the metric's rows, or only on those chosen."""
        if is_sampled(metric):
            return self.sampling.agreement(metric, pairs, imputation, rows)
        (series, names), cluster = self.named_sides(metric, pairs, imputation), self.cluster(metric)
        if rows is not None:
            series, cluster = {key: side[rows] for key, side in series.items()}, cluster[rows]
        return agree_by_name(series, names, cluster, self.study.weights, spearman)

    def of_all_pairs(self, metric: Metric) -> Agreement:
        """For `pairs_for(metric)`. It is kept, so that medians over pairs need not resample."""
        if metric not in self._agreements:
            self._agreements[metric] = self.agreement(metric, self.pairs_for(metric), spearman=True)
        return self._agreements[metric]

    def coverage(
        self, metric: Metric, pairs: Sequence[Pair], n: ArrayLike, rows: Rows | slice = slice(None)
    ) -> Float[np.ndarray, " pairs"]:
        """The share of the rows that a pair could have had, which its statistic is based on."""
        possible = np.array([self.possible(metric, pair)[rows].sum() or np.nan for pair in pairs])
        return np.asarray(n / possible)

    def possible(self, metric: Metric, pair: Pair) -> Rows:
        """The rows for which both models could have given a value."""
        offered = self.study.offered
        both = offered(pair[0], metric.surrogate) & offered(pair[1], metric.target)
        return both[self.segment_of(metric)] if metric == SOURCES else both

    def seen(
        self, metric: Metric, pair: Pair, imputation: Imputation = "listed"
    ) -> tuple[Series, Series]:
        """As `sides`, but for a sampled metric too, whose values then have their noise in them."""
        if not is_sampled(metric):
            return self.sides(metric, [pair], imputation)[0]
        x, y = self.sampling.pairing(pair, imputation).sides(metric.per_prompt)
        return x.values, y.values

    def varying(self, metric: Metric, unshared: bool = False) -> Rows:
        """A metric's rows but for those of fixed text; if `unshared`, of any text that recurs."""
        if metric.per_prompt:
            return np.ones(len(self.study.prompts), bool)
        segments = self._once(evidence)
        return (segments.unshared if unshared else segments.varying)[self.segment_of(metric)]

    def baseline(self, metric: Metric) -> Baseline:
        """What a fit to the text alone reaches on a metric's rows."""
        return Baseline(self.features(metric), self.cluster(metric))

    def features(self, metric: Metric) -> Features:
        """What is known of a metric's rows with no model."""
        features = self._once(prompt_features if metric.per_prompt else segment_features)
        if metric != SOURCES:
            return features
        segments = self.segment_of(metric)
        return {name: x[segments] for name, x in features.items()} | self._once(link_features)

    def _once(self, derive: Callable[[Study], Derived]) -> Derived:
        if derive not in self._derived:
            self._derived[derive] = derive(self.study)
        return self._derived[derive]

    def pools(self, table: pd.DataFrame) -> pd.Series:
        """A name for each line of the table, shared by those that a median or a mean may pool.

        It is the metric's, with the roles where a pair could not reach all that others could.
        """
        keys = table[["surrogate", "target", "metric"]].itertuples(index=False)
        reached = [(name, self._roles(self.metrics[name], (s, t))) for s, t, name in keys]
        widest: dict[str, set[str]] = {}
        for name, roles in reached:
            widest.setdefault(name, set()).update(roles)
        names = [
            name if roles == widest[name] else f"{name} ({' and '.join(sorted(roles))} only)"
            for name, roles in reached
        ]
        return pd.Series(names, table.index, dtype=str)

    def _roles(self, metric: Metric, pair: Pair) -> set[str]:
        if metric.per_prompt:
            return set()
        codes, roles = self._once(_role_codes)
        shared = codes[self.segment_of(metric)[self.possible(metric, pair)]]
        return set(roles[np.flatnonzero(np.bincount(shared))])

    def scored_share(self, name: str, metric: Metric) -> float:
        """A model's own coverage."""
        n = present(self._uncontrolled(self.study.models[name], metric)).sum()
        return float(self.coverage(metric, [(name, name)], n)[0])

    @cached_property
    def table(self) -> pd.DataFrame:
        """The lines of fidelity.csv."""
        metrics = [m for m in self.metrics.values() if m.per_prompt or len(self.study.segments)]
        size = len(self.pairs) * (len(self.study.prompts) + len(self.study.segments))
        each = side_by_side if size >= _WORTH_THREADS else map
        parts = chain.from_iterable(each(self._statistics, metrics)) if self.pairs else ()
        return _stacked(list(parts), COLUMNS).astype({"bounded_n": "Int64"})

    @cached_property
    def headline(self) -> pd.DataFrame:
        """The r² lines, or RV for more than two labels."""
        return self.table[self.table["statistic"].isin(["r2", "rv"])]

    def once_per_pair(self, table: pd.DataFrame) -> pd.DataFrame:
        """Without the mirror images of symmetric statistics."""
        order = {name: index for index, name in enumerate(self.study.models)}
        forward = table["surrogate"].map(order) < table["target"].map(order)
        cross = [name for name, metric in self.metrics.items() if metric.cross]
        return table[forward | table["metric"].isin(cross)]

    def why_not(self, metric: Metric, pair: Pair, n: int) -> str:
        if is_sampled(metric):
            return self.sampling.why_not(metric, pair, n)
        for name, signal in zip(pair, (metric.surrogate, metric.target), strict=True):
            if self.study.models[name].sampled and signal in _FROM_LABELS:
                instead = f"; see {_SAMPLED[metric].name}" if metric in _SAMPLED else ""
                return f"{name} gives only text, and no log-odds{instead}"
        control = self.study.objective.control
        by_class = control == "chosen label" and metric in (PRED, ATTR)
        if n >= FEWEST_ROWS:
            return "a signal is constant" + (" for each chosen label" if by_class else "")
        if self.study.fitted and not {metric.surrogate, metric.target} <= {*_FROM_LABELS}:
            return NO_LONE_DELETIONS
        for name, signal in zip(pair, (metric.surrogate, metric.target), strict=True):
            scores = self.study.models[name]
            if signal not in _FROM_LABELS and not scores.has(signal):
                return scores.withheld.get(signal.name) or (
                    f"{name} gives no access to its {signal.name}"
                )
        scored = [np.isfinite(self.study.models[name].log_odds).any() for name in pair]
        if control == "length" and metric.per_prompt and all(scored):
            return "there are too few responses to control for their length"
        if by_class and not n and all(scored):
            return "there are too few values to control for the chosen label"
        return f"the models share {n} values, and {FEWEST_ROWS} are needed"

    def _statistics(self, metric: Metric) -> list[Lines]:
        pairs, listed = self.pairs_for(metric), self.of_all_pairs(metric)
        common = _common_columns(self, metric, pairs, listed)
        from_labels = metric.target in _FROM_LABELS or is_sampled(metric)
        short = np.flatnonzero((common["coverage"] < 1) & from_labels)
        bounded = self.agreement(metric, [pairs[at] for at in short], "bounded", spearman=True)
        gains, parts = bounded.n > listed.n[short], []
        for statistic in listed.draws:
            columns = listed.columns(statistic)
            filled = bounded.columns(statistic) if gains.any() else {}
            for part, column in BOUNDED.items():
                columns[column] = np.full(len(pairs), np.nan)
                if filled:
                    columns[column][short[gains]] = filled[part][gains]
            parts.append(common | columns | {"statistic": statistic})
        return parts


def _role_codes(study: Study) -> tuple[Int[np.ndarray, " segments"], pd.Index]:
    return study.segments["role"].factorize()


def _common_columns(
    comparison: Comparison,
    metric: Metric,
    pairs: Sequence[Pair],
    agreement: Agreement,
    rows: Rows | slice = slice(None),
) -> Lines:
    """Those that all of a metric's statistics share."""
    lacking = np.isnan(sum(map(agreement.value, agreement.draws), np.zeros(len(pairs))))
    notes = [
        comparison.why_not(metric, pair, n) if lacks else None
        for pair, n, lacks in zip(pairs, agreement.n, lacking, strict=True)
    ]
    return {
        "task": comparison.study.task.name,
        "surrogate": [surrogate for surrogate, _ in pairs],
        "target": [target for _, target in pairs],
        "metric": metric.name,
        "prompts": agreement.prompts,
        "coverage": comparison.coverage(metric, pairs, agreement.n, rows),
        "note": np.array(notes, object),
    }


def _stacked(parts: Sequence[Lines], columns: Sequence[str]) -> pd.DataFrame:
    if not parts:
        return pd.DataFrame(columns=columns)
    table = pd.DataFrame(
        {
            name: np.concatenate([np.broadcast_to(part[name], len(part["n"])) for part in parts])
            for name in columns
        }
    )
    return table.assign(note=table["note"].astype(object).where(table["value"].isna(), None))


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
    if groups is None:
        return pd.DataFrame(columns=FIELD_COLUMNS)
    sampled, parts = comparison.pairs_for(SAMPLED_ATTR), []
    others = [pair for pair in comparison.pairs if pair not in sampled]
    for metric, pairs in (comparison.attribution, others), (SAMPLED_ATTR, sampled):
        for name in groups.categories if pairs else ():
            rows = np.asarray(groups == name)[comparison.segment_of(metric)]
            agreement = comparison.agreement(metric, pairs, rows=rows)
            columns = {"field": name, "statistic": agreement.headline, "r": agreement.value("r")}
            common = _common_columns(comparison, metric, pairs, agreement, rows)
            parts.append(common | agreement.columns() | columns)
    return _stacked(parts, FIELD_COLUMNS)


def quantile_bins(values: Float[np.ndarray, " prompts"], bins: int) -> Int[np.ndarray, " prompts"]:
    """From 1 for the lowest to `bins`; 0 where there is no value."""
    known = np.isfinite(values)
    if not known.any():
        return np.zeros(len(values), int)
    edges = np.quantile(values[known], np.linspace(0, 1, bins + 1)[1:-1])
    return np.where(known, 1 + np.searchsorted(edges, values), 0)
