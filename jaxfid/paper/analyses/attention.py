"""Within one model: ways of summing attention, and attention and gradients against attributions."""

from itertools import combinations, product

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.core import Metric, Signal
from jaxfid.paper.analyses.base import Analysis, Models, Unavailable, need_lone_deletions
from jaxfid.paper.analyses.charts import Dots
from jaxfid.signals.attention import MAX, MEAN, ROLLOUT
from jaxfid.signals.gradients import DELETION_PASSES, INTEGRATED, PASSES, STEPS
from jaxfid.signals.outputs import ATTR, ATTRIBUTION
from jaxfid.stats.agreement import agree
from jaxfid.stats.bootstrap import Agreement
from jaxfid.study.fidelity import Comparison
from jaxfid.study.notes import integrated_paths
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study

_METHODS = {MEAN: "mean", MAX: "max", ROLLOUT: "rollout"}


def between(comparison: Comparison, models: Models, first: Signal, second: Signal) -> Agreement:
    """A figure for each model."""
    sides = [(scores.signal(first), scores.signal(second)) for scores in models.values()]
    return agree(sides, comparison.cluster(ATTR), comparison.study.weights)


def attention_methods(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    return pd.concat(
        _lines(
            between(comparison, models, first, second),
            models,
            methods=f"{_METHODS[first]} and {_METHODS[second]}",
        )
        for first, second in combinations(_METHODS, 2)
    )


def own_attention(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    if all(scores.system_only for scores in models.values()):
        raise Unavailable("these released runs measured attention and attributions on other text")
    study, tables = comparison.study, []
    signals = [one for one in study.signals if one.on == "segment" and one.metric]
    for signed, signal in product((True, False), signals):
        metric = Metric(signal, ATTRIBUTION, signed)
        found = comparison.agreement(metric, [(name, name) for name in models])
        against = "attribution" if signed else "|attribution|"
        table = _lines(found, models, signal=metric.same_level.name, against=against)
        if DELETION_PASSES in study.signals:
            table["passes"] = [_passes(study, scores, signal) for scores in models.values()]
            table["deletion_passes"] = [
                _for_a_prompt(study, scores.signal(DELETION_PASSES)) for scores in models.values()
            ]
        tables.append(table)
    return pd.concat(tables)


def _passes(study: Study, scores: ModelScores, signal: Signal) -> float:
    """What the signal costs for a prompt, in forward passes of it."""
    if not scores.has(signal):
        return np.nan
    if signal == INTEGRATED:
        steps, first = np.full(len(study.owner), np.nan), integrated_paths(scores, study.segments)
        steps[first] = scores.signal(STEPS)[first]
        return PASSES * _for_a_prompt(study, steps)
    if DELETION_PASSES in signal.brings:
        return PASSES
    return 1 if signal in _METHODS else np.nan


def _for_a_prompt(study: Study, values: Float[np.ndarray, " segments"]) -> float:
    return float(pd.Series(values).groupby(study.owner).sum(min_count=1).mean())


def _lines(found: Agreement, models: Models, **labels: str) -> pd.DataFrame:
    return pd.DataFrame({"model": list(models), **labels, **found.columns(), "r": found.value("r")})


ANALYSES = [
    Analysis(
        "attention_methods",
        "Ways of summing attention, against each other",
        (5, 3, 1),
        "Within each model, how well the mean, the maximum and the rollout of attention agree on "
        "the segments, with 95% intervals. Where they do not, a finding about attention holds "
        "only for its own method.",
        attention_methods,
        Dots(category="model", series="methods", value_label="r²"),
        needs=MEAN,
    ),
    Analysis(
        "own_attention",
        "A model's attention and gradients against its own attributions",
        (5, 3, 2),
        "How well a model's attention, and any gradient signals, predict its own attributions, "
        "signed and by their size alone, with 95% intervals. Read the cross-level fidelity "
        "between models beside this.",
        own_attention,
        Dots(panel="against", category="model", series="signal", value_label="r²"),
        needs=MEAN,
        # Every gradient signal brings it.
        comes_with=DELETION_PASSES,
    ),
]
