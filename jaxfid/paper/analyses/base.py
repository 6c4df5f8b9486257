"""What an analysis is made of."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from types import ModuleType
from typing import Any, get_args

import pandas as pd

from jaxfid.core import Extra, Metric, Signal
from jaxfid.core.errors import counted
from jaxfid.paper.analyses.charts import Chart
from jaxfid.signals.outputs import ATTR, LOG_PROBS, PRED
from jaxfid.study.fidelity import NO_LONE_DELETIONS, Comparison, Pair
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study

Models = Mapping[str, ModelScores]

TOO_FEW_VALUES = "the models share too few values"


class Unavailable(Exception):
    """The study cannot support an analysis. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unavailable(reason)


@dataclass(frozen=True)
class Coverage:
    """What a figure rests on."""

    #: The share of each model's prompts, and then of its ablations, that have log-odds.
    shares: Mapping[str, tuple[float, ...]]
    #: The released runs that ablated only the system prompt.
    system_only: list[str]
    #: The task and its size, such as "boolq, 300 prompts".
    scope: str = ""
    #: Whether local models scored everything, so that the shares would say nothing.
    is_whole: bool = False


@dataclass(frozen=True)
class Finding:
    """An analysis's table, or else the `reason` that there is none."""

    analysis: "Analysis"
    table: pd.DataFrame | None
    left_out: dict[str, str]
    reason: str | None = None
    coverage: Coverage | None = None


@dataclass(frozen=True)
class Analysis:
    """`compute` gets the comparison, and the models that have the signal `needs`. `section` is
    the paper's, and orders the report."""

    name: str
    title: str
    section: tuple[int, ...]
    caption: str
    compute: Callable[..., pd.DataFrame]
    chart: Chart
    needs: Signal = LOG_PROBS
    #: A run that pays for this signal gets the analysis beside any others.
    comes_with: Signal | None = None

    @property
    def extra(self) -> Extra | None:
        """What a scoring pass must add for it."""
        return next((extra for extra in get_args(Extra) if extra == self.needs.needs), None)

    def run(self, comparison: Comparison) -> Finding:
        models = comparison.study.models
        able = {name: scores for name, scores in models.items() if scores.has(self.needs)}
        left_out = {
            name: models[name].why_without(self.needs) for name in models if name not in able
        }
        withheld = (scores.withheld.get(self.needs.name) for scores in models.values())
        try:
            require(able, next(filter(None, withheld), "no model can supply it"))
            table = self.compute(comparison, able)
            require(len(table) and table[self.chart.value].notna().any(), TOO_FEW_VALUES)
        except Unavailable as reason:
            return Finding(self, None, left_out, str(reason))
        chart = self.chart if comparison.study.objective.pairwise else self.chart.without_rv()
        shown, coverage = replace(self, chart=chart), _coverage(comparison, able)
        return Finding(shown, table.reset_index(drop=True), left_out, coverage=coverage)


def analysis(
    title: str, section: tuple[int, ...], caption: str, chart: Chart, **signals: Any
) -> Callable[[Callable[..., pd.DataFrame]], Analysis]:
    """Makes an analysis of a function, under its name."""
    return lambda compute: Analysis(
        compute.__name__, title, section, caption, compute, chart, **signals
    )


def declared_in(module: ModuleType) -> list[Analysis]:
    return [value for value in vars(module).values() if isinstance(value, Analysis)]


def _coverage(comparison: Comparison, models: Models) -> Coverage:
    study = comparison.study
    metrics = [PRED, ATTR] if len(study.segments) else [PRED]
    shares = {name: tuple(comparison.scored_share(name, m) for m in metrics) for name in models}
    local = all(scores.ran_here for scores in models.values())
    partial = [name for name, scores in models.items() if scores.system_only]
    return Coverage(
        shares,
        system_only=partial if ATTR in metrics else [],
        scope=f"{study.task.name}, {counted(len(study.prompts), 'prompt')}",
        is_whole=local and all(min(share) == 1 for share in shares.values()),
    )


def pairs_of(models: Collection[str]) -> list[Pair]:
    """Each pair once."""
    need_two_models(models)
    return list(combinations(models, 2))


def need_two_models(models: Collection[str]) -> None:
    require(len(models) > 1, "it needs two models that can supply it")


def need_segments(comparison: Comparison) -> None:
    require(len(comparison.study.segments), "it needs ablations, and there are none")


def need_lone_deletions(comparison: Comparison) -> None:
    need_segments(comparison)
    require(not comparison.study.fitted, NO_LONE_DELETIONS)


def inner_metrics(comparison: Comparison) -> tuple[Metric, ...]:
    """Those at whose rows a model's inside is known: segments need a deletion of their own."""
    return (PRED,) if comparison.study.fitted else (PRED, ATTR)


def need_labels(study: Study) -> None:
    require(study.task.labels, "it needs a task with labels")


def need_two_labels(study: Study) -> None:
    need_labels(study)
    reason = "it needs the log-odds of two fixed labels, and this readout has none"
    require(study.objective.two_labels, reason)


def need_answers(study: Study) -> pd.Series:
    need_labels(study)
    require(study.prompts["answer"].notna().any(), "it needs the true answers; set task.answer")
    return study.prompts["answer"].fillna("unknown")


def fidelity_lines(
    comparison: Comparison, metrics: Iterable[Metric], statistic: str = ""
) -> pd.DataFrame:
    """The fidelity table's lines for some metrics; by default r², or RV."""
    need_two_models(comparison.study.models)
    table = comparison.table.query("statistic == @statistic") if statistic else comparison.headline
    return table[table["metric"].isin([metric.name for metric in metrics])].drop(columns="task")


def metrics_by_level(comparison: Comparison, cross: bool) -> list[Metric]:
    return [metric for metric in comparison.metrics.values() if metric.cross == cross]
