"""What one task's scores say of each claim. A check that cannot be made raises `Unavailable`."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxfid.core import Metric
from jaxfid.core.digits import written
from jaxfid.core.errors import counted
from jaxfid.paper.analyses.attention import between
from jaxfid.paper.analyses.base import (
    Unavailable,
    need_lone_deletions,
    need_segments,
    need_two_models,
    pairs_of,
)
from jaxfid.paper.analyses.confidence import BINS, mean_confidence, quantile_bins
from jaxfid.paper.analyses.evidence import Evidence
from jaxfid.paper.analyses.norm_parts import indirect_shares
from jaxfid.paper.analyses.pooling import PooledFigure, ample, figure_of, lead_over, median_of
from jaxfid.paper.analyses.within_answers import (
    ALL,
    ANY_ANSWER,
    BOTH_RIGHT,
    Strata,
    common_pairs,
    strata_of,
)
from jaxfid.signals.attention import MAX, MEAN, ROLLOUT
from jaxfid.signals.outputs import ATTR, ATTRIBUTION, PRED
from jaxfid.signals.residual import ALIGN, DIRECT, MAG
from jaxfid.stats.bootstrap import Agreement, mean_over, weighted_mean

Pairs = Bool[np.ndarray, " pairs"]

ATTENTION = Metric(MEAN, MEAN)
#: The paper gives no bar for "low", so this is an audit's default one.
LOW = 0.5
#: A gain in accuracy below this is no help.
NO_HELP = 0.01
#: Agreement has not yet appeared while it is below this share of its final value.
EARLY = 0.5

_CROSS, _CROSS_BY_SIZE = Metric(MEAN, ATTRIBUTION), Metric(MEAN, ATTRIBUTION, signed=False)
_NAMES = {
    PRED: "F_pred",
    ATTR: "F_attr",
    MAG: "F_mag",
    ALIGN: "F_align",
    ATTENTION: "F_attn",
    _CROSS: "F_cross",
}
_SYSTEM_PROMPTS = "it needs +experiment=system_prompts"
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Margin:
    """How far the figures lie on the claim's side. `holds` is None where they leave it open."""

    found: str
    value: float
    lo: float
    hi: float
    prompts: int
    holds: bool | None


def above(first: Metric, second: Metric, evidence: Evidence) -> Margin:
    chosen = _pairs_with(evidence, first, second)
    if evidence.agreement(first).headline != evidence.agreement(second).headline:
        raise Unavailable("it would set RV against r², and the two do not compare")
    one, other = (median_of(evidence.agreement(metric), chosen) for metric in (first, second))
    found = f"{_NAMES[first]} {written(one.value)}; {_NAMES[second]} {written(other.value)}"
    return _margin(f"{found} ({_count(chosen)})", lead_over(one, other))


def inversion(evidence: Evidence) -> Margin:
    """Attention has no sign, so the figure by size is the fairer one, and is given too."""
    margin, found = above(ATTR, _CROSS, evidence), evidence.agreement(_CROSS_BY_SIZE)
    chosen = _pairs_with(evidence, ATTR, _CROSS) & _defined(found)
    if not chosen.any():
        return margin
    by_size = written(median_of(found, chosen).value)
    return replace(margin, found=f"{margin.found}; F_cross by size alone is {by_size}")


def family(evidence: Evidence) -> Margin:
    chosen, related = _pairs_with(evidence, PRED), _related(evidence)
    if not ((chosen & related).any() and (chosen & ~related).any()):
        raise Unavailable("it needs two models of one family, and one of another")
    within, across = (median_of(evidence.agreement(PRED), chosen & k) for k in (related, ~related))
    found = f"F_pred {written(within.value)} within; {written(across.value)} across"
    return _margin(found, lead_over(within, across))


def low_attributions(evidence: Evidence) -> Margin:
    if not (chosen := _pairs_with(evidence, ATTR) & _related(evidence)).any():
        raise Unavailable("it needs the attributions of two models of one family")
    median = median_of(evidence.agreement(ATTR), chosen)
    found = f"F_attr {written(median.value)} ({_count(chosen)})"
    return _below(LOW, found, median.value, median.lo, median.hi, median.prompts)


def words(evidence: Evidence) -> Margin:
    raise Unavailable("a run has one ablation.unit; compare tasks.csv of a run with each")


def attention_methods(evidence: Evidence) -> Margin:
    comparison = evidence.comparison
    need_lone_deletions(comparison)
    both = [between(comparison, comparison.study.models, MEAN, one) for one in (MAX, ROLLOUT)]
    if not (chosen := _defined(both[0]) & _defined(both[1])).any():
        raise Unavailable("it needs a model's attention, summed in all three ways")
    near, far = (median_of(found, chosen) for found in both)
    found = f"mean and max {written(near.value)}; mean and rollout {written(far.value)}"
    return _margin(found, lead_over(near, far))


def final_norm(evidence: Evidence) -> Margin:
    comparison = evidence.comparison
    need_lone_deletions(comparison)
    cluster, models = comparison.cluster(ATTR), comparison.study.models.values()
    shares = [indirect_shares(scores) for scores in models if scores.has(DIRECT)]
    if not (shares := [one for one in shares if np.isfinite(one).any()]):
        raise Unavailable("it needs a model that ran here, read along its readout direction")
    draws = mean_over(
        np.array([weighted_mean(s, cluster, comparison.study.weights) for s in shares])
    )
    share = figure_of(draws, min(len(set(cluster[np.isfinite(one)])) for one in shares))
    return _below(0.5, f"{share.value:.0%}", share.value, share.lo, share.hi, share.prompts)


def depth(evidence: Evidence) -> Margin:
    curve = evidence.table("depth").query("metric == 'attr'")
    early, last = curve.query("depth <= 0.5").dropna(subset="value"), _at_readout(curve)
    if early.empty:
        raise Unavailable("the earlier layers have no figure")
    highest = early[["value", "lo", "hi"]].max()
    at_most, at_the_end = written(highest["value"]), written(last["value"])
    found = f"at most {at_most} in the first half; {at_the_end} at the end"
    return _apart(found, EARLY * last[["value", "lo", "hi"]], highest, _prompts(evidence))


def depth_gain(evidence: Evidence) -> Margin:
    last = _at_readout(evidence.table("depth_gain"))
    found = f"a gain of {last['value']:z.2f}"
    return _judged(found, last["value"], last["lo"], last["hi"], _prompts(evidence))


def confidence(evidence: Evidence) -> Margin:
    comparison, chosen = evidence.comparison, _pairs_with(evidence, ATTR)
    pairs = [pair for pair, wanted in zip(comparison.pairs, chosen, strict=True) if wanted]
    names = dict.fromkeys(name for pair in pairs for name in pair)
    bins = quantile_bins(mean_confidence(comparison.study, names), BINS)[comparison.prompt_of(ATTR)]
    both = [comparison.agreement(ATTR, pairs, rows=bins == number) for number in (BINS, 1)]
    if not (chosen := _defined(both[0]) & _defined(both[1])).any():
        raise Unavailable("the quintiles of confidence hold too few values")
    top, lowest = (median_of(found, ample(chosen, both)) for found in both)
    found = (
        f"F_attr {written(top.value)} in the top quintile; {written(lowest.value)} in the lowest"
    )
    return _margin(found, lead_over(top, lowest))


def system_prompts(evidence: Evidence) -> Margin:
    table = evidence.table("condition_fidelity", _SYSTEM_PROMPTS).dropna(subset="value")
    lines = table.query("group == 'all pairs' and set == 'candidates'").set_index("metric")
    if not {PRED.name, ATTR.name} <= set(lines.index):
        raise Unavailable("it needs candidate prompts that shift the models")
    pred, attr = lines.loc[PRED.name], lines.loc[ATTR.name]
    found = f"F_pred {written(pred['value'])}; F_attr {written(attr['value'])}"
    return _apart(found, pred, attr, min(lines["n"].min(), _prompts(evidence)))


def transfer(evidence: Evidence) -> Margin:
    table = evidence.table("transfer_means", _SYSTEM_PROMPTS).dropna(subset="value")
    lines = table.query("measure == 'change in accuracy' and whose_prompt != 'its own'")
    if lines.empty:
        raise Unavailable("it needs the true answers, and another model's best prompt")
    value, low, high, n = lines[["value", "lo", "hi", "n"]].iloc[0]
    found = f"a change of {100 * value:+z.1f} points"
    if low == high:  # No answer changed, as when the best prompt is the baseline.
        low = high = np.nan
    return _below(NO_HELP, found, value, low, high, min(n, _prompts(evidence)))


def cka(evidence: Evidence) -> Margin:
    lines = evidence.table("cka").groupby("metric", sort=False)[["r", "p_value"]].first().dropna()
    if lines.empty:
        raise Unavailable("it needs the residuals of three models, and four or more to decide")
    found = "; ".join(
        f"r {line['r']:z.2f} with F_{metric} (p = {line['p_value']:.2g})"
        for metric, line in lines.iterrows()
    )
    sure = (lines["p_value"] < _SIGNIFICANCE).all() and np.sign(lines["r"]).nunique() == 1
    holds = bool(lines["r"].iloc[0] > 0) if sure else None
    return Margin(found, lines["r"].min(), np.nan, np.nan, _prompts(evidence), holds)


def within_answers(evidence: Evidence) -> Margin:
    """Keeping only what both get right cuts the range, and lowers r² even for models that know
    nothing of the answer. So that figure is given, and decides nothing."""
    strata = strata_of(evidence.comparison, pairs_of(evidence.comparison.study.models))
    chosen = common_pairs(strata)
    if not (within := _over_answers(strata, ALL, chosen)):
        raise Unavailable("too few prompts have the same true answer")
    whole = median_of(strata[ALL, ANY_ANSWER], chosen)
    found = f"F_pred {written(whole.value)} in all; {written(within.value)} within the answers"
    if right := _over_answers(strata, BOTH_RIGHT, chosen):
        found += f"; {written(right.value)} where both are also right"
    return _margin(f"{found} ({_count(chosen)})", lead_over(whole, within))


def _over_answers(strata: Strata, prompts: str, chosen: Pairs) -> PooledFigure | None:
    """The mean over the true answers, of the median over pairs."""
    parts = [
        median_of(found, chosen)
        for (kind, answer), found in strata.items()
        if kind == prompts and answer != ANY_ANSWER and (chosen & _defined(found)).any()
    ]
    if not parts:
        return None
    return figure_of(
        np.mean([one.draws for one in parts], axis=0),
        min(one.prompts for one in parts),
        float(np.mean([one.value for one in parts])),
    )


def _pairs_with(evidence: Evidence, *metrics: Metric) -> Pairs:
    """Those that have every one of the figures, each pair once unless its order matters."""
    comparison = evidence.comparison
    models = comparison.study.models
    need_two_models(models)
    of_segments = not all(metric.per_prompt for metric in metrics)
    if of_segments:
        need_segments(comparison)
    # The claims are about the user's text, which some released runs never edited.
    able = [
        (s, t) for s, t in comparison.pairs if not (models[s].system_only or models[t].system_only)
    ]
    widest = max(metrics, key=lambda metric: metric.cross)
    chosen = evidence.among(able if of_segments else comparison.pairs, widest)
    for metric in metrics:
        chosen &= _defined(evidence.agreement(metric))
    if not chosen.any():
        reason = f"no pair of models has {' and '.join(_NAMES[metric] for metric in metrics)}"
        if of_segments and len(able) < len(comparison.pairs):
            reason += ", apart from released runs that edited only the system prompt"
        raise Unavailable(reason)
    return ample(chosen, [evidence.agreement(metric) for metric in metrics])


def _related(evidence: Evidence) -> Pairs:
    models = evidence.comparison.study.models
    pairs = evidence.comparison.pairs
    return np.array([models[s].info.family == models[t].info.family for s, t in pairs], bool)


def _defined(found: Agreement) -> Pairs:
    return np.isfinite(found.value(found.headline))


def _prompts(evidence: Evidence) -> int:
    """The distinct prompts that have segments, or all if none has."""
    study = evidence.comparison.study
    return len(set(study.cluster[study.owner] if len(study.owner) else study.cluster))


def _at_readout(curve: pd.DataFrame) -> pd.Series:
    if np.isnan((last := curve.iloc[-1])["value"]):
        raise Unavailable("the last layer has no figure")
    return last


def _margin(found: str, lead: PooledFigure) -> Margin:
    return _judged(found, lead.value, lead.lo, lead.hi, lead.prompts)


def _below(bar: float, found: str, value: float, low: float, high: float, prompts: int) -> Margin:
    return _judged(found, bar - value, bar - high, bar - low, prompts)


def _apart(found: str, upper: pd.Series, lower: pd.Series, prompts: int) -> Margin:
    """For figures whose resamples are not kept. It is stricter than a paired difference."""
    ends = upper["lo"] - lower["hi"], upper["hi"] - lower["lo"]
    return _judged(found, upper["value"] - lower["value"], *ends, prompts)


def _judged(found: str, value: float, low: float, high: float, prompts: int) -> Margin:
    # Two figures that differ only by rounding, as for an exact copy, show no lead.
    holds: bool | None = None
    if low > 1e-9:
        holds = True
    elif high <= 1e-9:
        holds = False
    return Margin(found, float(value), float(low), float(high), int(prompts), holds)


def _count(chosen: Pairs) -> str:
    return counted(int(chosen.sum()), "pair")
