"""What a fit with no model achieves, beside what the models do."""

from itertools import product

import pandas as pd

from jaxfid.core import Metric
from jaxfid.paper.analyses.base import Analysis, Models, need_lone_deletions
from jaxfid.paper.analyses.charts import Dots
from jaxfid.signals import added_among
from jaxfid.signals.attention import MAX, MEAN, ROLLOUT
from jaxfid.signals.outputs import ATTR, ATTRIBUTION
from jaxfid.signals.residual import DELTA_NORM
from jaxfid.stats.agreement import present
from jaxfid.study.fidelity import Comparison

#: Each is set against the surface fit to the same target values.
_METRICS = (
    *(Metric(signal, signal) for signal in (DELTA_NORM, MEAN, MAX, ROLLOUT)),
    Metric(MEAN, ATTRIBUTION),
    Metric(MEAN, ATTRIBUTION, signed=False),
)
#: Those that are shown by themselves too.
_ALONE = ("length", "position", "being last")
_BEST_FIT, _BEST_MODEL, _BEYOND = "best fit", "best other model", "that model beyond the fit"
_COLUMNS = ["metric", "target", "predictor", "value", "lo", "hi", "n", "surrogate", "features"]


def baselines(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    metrics = [*_METRICS, *_of_added_signals(comparison)]
    floor, best = comparison.baseline(ATTR), _best_models(comparison, metrics)
    surrogates = best.set_index(["metric", "target"])["surrogate"].to_dict()
    lines, trials = [], []
    for name, metric in product(models, metrics):
        labels = {"metric": metric.name, "target": name}
        surrogate = surrogates.get((metric.name, name))
        if surrogate:
            ((other, target),) = comparison.sides(metric, [(surrogate, name)])
        else:
            other = target = comparison.series(name, metric)
        # All of one target's dots rest on the same rows.
        if not (rows := present(target) & present(other)).any():
            continue
        fits = {feature: floor.fit(target, rows, [feature]) for feature in _ALONE}
        fits[_BEST_FIT] = floor.fit(target, rows)
        for predictor, fit in fits.items():
            if fit.features:
                lines.append(labels | {"predictor": predictor})
                trials.append(fit)
        if surrogate and (features := fits[_BEST_FIT].features):
            lines.append(labels | {"predictor": _BEYOND, "surrogate": surrogate})
            trials.append(floor.removed(features, other, target, rows))
    table = pd.DataFrame(lines).join(floor.table(trials, comparison.study.weights))
    table = pd.concat([table, best.assign(predictor=_BEST_MODEL)]).reindex(columns=_COLUMNS)
    order = [*(metric.name for metric in metrics), *_ALONE, _BEST_FIT, _BEST_MODEL, _BEYOND]
    return table.sort_values(["metric", "predictor"], key=lambda names: names.map(order.index))


def _of_added_signals(comparison: Comparison) -> list[Metric]:
    added = added_among(comparison.study.signals)
    return [metric for metric in comparison.metrics.values() if metric.surrogate in added]


def _best_models(comparison: Comparison, metrics: list[Metric]) -> pd.DataFrame:
    """The line of the fidelity table that is highest for each metric and target."""
    figures = comparison.headline.dropna(subset="value")
    figures = figures[figures["metric"].isin([metric.name for metric in metrics])]
    # One that covers only part of the prompt stands in only where there is no other.
    figures = figures.assign(whole=comparison.pools(figures) == figures["metric"])
    return figures.sort_values(["whole", "value"]).groupby(["metric", "target"]).tail(1)


ANALYSES = [
    Analysis(
        "baselines",
        "With no model at all",
        (5, 4),
        "What a linear fit from a segment's length, place and words predicts of each model's "
        "signal, on prompts that it was not fitted to. Beside it, the best that another model "
        "achieves on the same segments, and what is left of that once the fit's features are "
        "removed from both. Agreement near the best fit says little about the models.",
        baselines,
        Dots(panel="metric", category="target", series="predictor", value_label="r²"),
    )
]
