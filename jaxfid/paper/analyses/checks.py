"""The paper's main claims, each over the check by which a run bears it out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import pandas as pd

from jaxfid.core import Metric
from jaxfid.core.digits import written
from jaxfid.core.errors import counted
from jaxfid.paper.analyses import answers
from jaxfid.paper.analyses.base import (
    Finding,
    Unavailable,
    need_lone_deletions,
    need_segments,
    need_two_models,
    pairs_of,
    require,
)
from jaxfid.paper.analyses.internals import between, indirect_shares
from jaxfid.paper.analyses.pooling import (
    Pairs,
    Pooled,
    among,
    ample,
    defined,
    from_draws,
    pooled_median,
)
from jaxfid.signals.internals import ALIGN, DIRECT, MAG, MAX, MEAN, ROLLOUT
from jaxfid.signals.outputs import ATTR, ATTRIBUTION, PRED
from jaxfid.stats.bootstrap import mean_over, weighted_mean
from jaxfid.study.fidelity import Comparison, quantile_bins

_SURELY = ", by its whole 95% interval"
_ABOVE = "{} is above {}, by the whole 95% interval of the difference"

ATTENTION = Metric(MEAN, MEAN)
#: The paper gives no bar for "low", so this is an audit's default one.
LOW = 0.5
#: A gain in accuracy below this is no help.
NO_HELP = 0.01
#: Agreement has not yet appeared while it is below this share of its final value.
EARLY = 0.5
_CROSS, _CROSS_BY_SIZE = Metric(MEAN, ATTRIBUTION), Metric(MEAN, ATTRIBUTION, signed=False)
_NAMES = {metric: f"F_{metric.name}" for metric in (PRED, ATTR, MAG, ALIGN)}
_NAMES |= {ATTENTION: "F_attn", _CROSS: "F_cross"}
_SYSTEM_PROMPTS = "it needs +experiment=system_prompts"
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Margin:
    """How far the figures lie on the claim's side, and what was `found`, in words."""

    found: str
    value: float
    lo: float
    hi: float
    prompts: int
    #: Whether a test other than the interval shows the value's sign.
    is_significant: bool = False

    @property
    def holds(self) -> bool | None:
        """None where it is open. Rounding, as between exact copies, is no lead."""
        if self.is_significant:
            return bool(self.value > 0)
        return bool(self.lo > 1e-9) if self.lo > 1e-9 or self.hi <= 1e-9 else None


class Evidence:
    """What one task gives the claims. A check that it cannot support raises `Unavailable`."""

    def __init__(self, comparison: Comparison, findings: Sequence[Finding] = ()) -> None:
        self.comparison, self.agreement = comparison, comparison.of_all_pairs
        self._findings = {finding.analysis.name: finding for finding in findings}

    def table(self, analysis: str, how: str | None = None) -> pd.DataFrame:
        """Of an analysis that is too costly to run unasked. `how` says how to ask for it."""
        if (finding := self._findings.get(analysis)) is None:
            raise Unavailable(how or f"it needs {analysis} among the analyses")
        if finding.table is None:
            raise Unavailable(finding.reason)
        return finding.table


Check = Callable[[Evidence], Margin]
#: Each claim's name, section, statement, paper and rule, with its check.
CLAIMS: list[tuple[tuple[str, ...], Check]] = []


def _claim(section: str, statement: str, paper: str, rule: str) -> Callable[[Check], Check]:
    """`paper` is the paper's own figure, which is for BoolQ unless it says otherwise."""

    def declare(check: Check) -> Check:
        CLAIMS.append(((check.__name__, section, statement, paper, f"{rule}."), check))
        return check

    return declare


@_claim(
    "5.2, 6",
    "Models agree more on their predictions than on their attributions.",
    "F_pred 0.71; F_attr 0.46 by sentence and 0.18 by word; the reverse on RACE",
    _ABOVE.format("The median F_pred", "the median F_attr of the same pairs"),
)
def predictions_over_attributions(evidence: Evidence) -> Margin:
    return _above(PRED, ATTR, evidence)


@_claim(
    "5.1",
    "Predictions agree more within a family than across families.",
    "0.68 to 0.91 for the closest pairs within a family; at most 0.68 across",
    _ABOVE.format("The median F_pred within a family", "that across families"),
)
def family(evidence: Evidence) -> Margin:
    chosen, related = _pairs_with(evidence, PRED), _related(evidence)
    within, across = chosen & related, chosen & ~related
    require(within.any() and across.any(), "it needs two models of one family, and one of another")
    medians = (pooled_median(evidence.agreement(PRED), pairs) for pairs in (within, across))
    return _lead("F_pred {} within; {} across", *medians)


@_claim(
    "5.2",
    "Attributions agree poorly even within a family.",
    "median F_attr 0.43",
    f"The median F_attr within a family is below {LOW}{_SURELY}",
)
def low_attributions(evidence: Evidence) -> Margin:
    if not (chosen := _pairs_with(evidence, ATTR) & _related(evidence)).any():
        raise Unavailable("it needs the attributions of two models of one family")
    median = pooled_median(evidence.agreement(ATTR), chosen)
    return _below(LOW, f"F_attr {written(median.value)} ({_count(chosen)})", median)


@_claim(
    "5.2",
    "Attributions agree less by word than by sentence.",
    "F_attr 0.18 against 0.46",
    "F_attr under ablation.unit=word is below that under sentence",
)
def words(evidence: Evidence) -> Margin:
    raise Unavailable("a run has one ablation.unit; compare tasks.csv of a run with each")


@_claim(
    "5.3, 14",
    "Models agree on how far an edit moves the residual, more than on its direction.",
    "F_mag 0.81; F_align 0.17",
    _ABOVE.format("The median F_mag", "the median F_align of the same pairs"),
)
def size_over_direction(evidence: Evidence) -> Margin:
    return _above(MAG, ALIGN, evidence)


@_claim(
    "5.3, 14",
    "Models agree more on attention than on attributions.",
    "F_attn 0.96; F_attr 0.33",
    _ABOVE.format("The median F_attn of mean attention", "the median F_attr of the same pairs"),
)
def attention_over_attributions(evidence: Evidence) -> Margin:
    return _above(ATTENTION, ATTR, evidence)


@_claim(
    "6",
    "A model's attention says less of another's attributions than its own attributions do.",
    "F_attr 0.46; attention is called uncorrelated with attributions",
    _ABOVE.format("The median F_attr", "the median F_cross of mean attention, with its sign"),
)
def inversion(evidence: Evidence) -> Margin:
    """Attention has no sign, so the figure by size is the fairer one, and is given too."""
    margin, sizes = _above(ATTR, _CROSS, evidence), evidence.agreement(_CROSS_BY_SIZE)
    chosen = _pairs_with(evidence, ATTR, _CROSS) & defined(sizes)
    if not chosen.any():
        return margin
    by_size = written(pooled_median(sizes, chosen).value)
    return replace(margin, found=f"{margin.found}; F_cross by size alone is {by_size}")


@_claim(
    "5.3",
    "Ways of summing attention are not interchangeable: rollout stands apart.",
    "mean and max 0.47 to 0.97; rollout with either 0.05 to 0.22",
    _ABOVE.format("Over models, the median r² of mean and max", "that of mean and rollout"),
)
def attention_methods(evidence: Evidence) -> Margin:
    comparison = evidence.comparison
    need_lone_deletions(comparison)
    both = [between(comparison, comparison.study.models, MEAN, way) for way in (MAX, ROLLOUT)]
    if not (chosen := defined(both[0]) & defined(both[1])).any():
        raise Unavailable("it needs a model's attention, summed in all three ways")
    medians = (pooled_median(agreement, chosen) for agreement in both)
    return _lead("mean and max {}; mean and rollout {}", *medians)


@_claim(
    "5.3",
    "The final norm's rescaling is the lesser part of an attribution.",
    "15% to 23%",
    f"The mean indirect share, over models and segments, is below one half{_SURELY}",
)
def final_norm(evidence: Evidence) -> Margin:
    comparison = evidence.comparison
    need_lone_deletions(comparison)
    study, cluster = comparison.study, comparison.cluster(ATTR)
    by_model = [indirect_shares(scores) for scores in study.models.values() if scores.has(DIRECT)]
    by_model = [shares for shares in by_model if np.isfinite(shares).any()]
    require(by_model, "it needs a model that ran here, read along its readout direction")
    draws = mean_over(np.array([weighted_mean(s, cluster, study.weights) for s in by_model]))
    share = from_draws(draws, min(len(set(cluster[np.isfinite(s)])) for s in by_model))
    return _below(0.5, f"{share.value:.0%}", share)


@_claim(
    "11.3",
    "Agreement on attributions appears only in the later layers.",
    "at most 0.08 to 55% of the depth; 0.40 at the readout",
    f"Through the first half of the depth, F_attr is below {EARLY:.0%} of that at the "
    "readout, by the whole 95% interval of each",
)
def depth(evidence: Evidence) -> Margin:
    curve = evidence.table("depth").query("metric == 'attr'")
    early, last = curve.query("depth <= 0.5").dropna(subset="value"), _at_readout(curve)
    require(len(early), "the earlier layers have no figure")
    highest = early[["value", "lo", "hi"]].max()
    at_most, at_the_end = written(highest["value"]), written(last["value"])
    found = f"at most {at_most} in the first half; {at_the_end} at the end"
    return _apart(found, EARLY * last[["value", "lo", "hi"]], highest, _prompts(evidence))


@_claim(
    "11.3",
    "Models agree more along the readout direction than along random ones.",
    "a gain of 0.29 at the readout",
    f"The gain at the readout is above 0{_SURELY}",
)
def depth_gain(evidence: Evidence) -> Margin:
    last = _at_readout(evidence.table("depth_gain"))
    found = f"a gain of {last['value']:z.2f}"
    return Margin(found, last["value"], last["lo"], last["hi"], _prompts(evidence))


@_claim(
    "12",
    "Attributions agree more where the models are confident.",
    "F_attr 0.61 in the top quintile; 0.27 in the lowest",
    _ABOVE.format("The median F_attr in the top quintile of confidence", "that in the lowest"),
)
def confidence(evidence: Evidence) -> Margin:
    comparison, chosen = evidence.comparison, _pairs_with(evidence, ATTR)
    pairs = [pair for pair, wanted in zip(comparison.pairs, chosen, strict=True) if wanted]
    names = dict.fromkeys(name for pair in pairs for name in pair)
    sureness = answers.mean_confidence(comparison.study, names)
    bins = quantile_bins(sureness, answers.BINS)[comparison.prompt_of(ATTR)]
    both = [comparison.agreement(ATTR, pairs, rows=bins == number) for number in (answers.BINS, 1)]
    if not (chosen := defined(both[0]) & defined(both[1])).any():
        raise Unavailable("the quintiles of confidence hold too few values")
    medians = (pooled_median(agreement, ample(chosen, both)) for agreement in both)
    return _lead("F_attr {} in the top quintile; {} in the lowest", *medians)


@_claim(
    "15.1",
    "Under other system prompts, models agree more on predictions than on how those shift.",
    "F_pred 0.48; F_attr 0.09, on ANLI R3",
    "Under the candidates, the 95% interval of the mean F_pred lies above that of F_attr",
)
def system_prompts(evidence: Evidence) -> Margin:
    table = evidence.table("condition_fidelity", _SYSTEM_PROMPTS).dropna(subset="value")
    lines = table.query("group == 'all pairs' and set == 'candidates'").set_index("metric")
    if not {PRED.name, ATTR.name} <= set(lines.index):
        raise Unavailable("it needs candidate prompts that shift the models")
    pred, attr = lines.loc[PRED.name], lines.loc[ATTR.name]
    found = f"F_pred {written(pred['value'])}; F_attr {written(attr['value'])}"
    return _apart(found, pred, attr, min(lines["n"].min(), _prompts(evidence)))


@_claim(
    "15.2",
    "A prompt that was optimised for one model does not help the others.",
    "a change in accuracy of -1.4 points, on ANLI R3",
    f"The mean change in accuracy is below +{100 * NO_HELP:g} point{_SURELY}",
)
def transfer(evidence: Evidence) -> Margin:
    table = evidence.table("transfer_means", _SYSTEM_PROMPTS).dropna(subset="value")
    lines = table.query("measure == 'change in accuracy' and whose_prompt != 'its own'")
    require(len(lines), "it needs the true answers, and another model's best prompt")
    value, low, high, n = lines[["value", "lo", "hi", "n"]].iloc[0]
    found = f"a change of {100 * value:+z.1f} points"
    if low == high:  # No answer changed, as when the best prompt is the baseline.
        low = high = np.nan
    return Margin(
        found, NO_HELP - value, NO_HELP - high, NO_HELP - low, min(int(n), _prompts(evidence))
    )


@_claim(
    "17",
    "The fidelity of log-odds follows the similarity of whole residuals.",
    "a correlation over 10 pairs, shown without a number",
    "Over pairs, CKA rises with F_pred and with F_attr, each at p < 0.05 in Mantel's test",
)
def cka(evidence: Evidence) -> Margin:
    lines = evidence.table("cka").groupby("metric", sort=False)[["r", "p_value"]].first().dropna()
    require(len(lines), "it needs the residuals of three models, and four or more to decide")
    found = "; ".join(
        f"r {line['r']:z.2f} with F_{metric} (p = {line['p_value']:.2g})"
        for metric, line in lines.iterrows()
    )
    sure = (lines["p_value"] < _SIGNIFICANCE).all() and np.sign(lines["r"]).nunique() == 1
    return Margin(found, lines["r"].min(), np.nan, np.nan, _prompts(evidence), sure)


@_claim(
    "revision",
    "Some of the agreement on predictions comes only from knowing the answer.",
    "F_pred falls from about 0.7 to 0.2 where both are right",
    _ABOVE.format("The median F_pred", "its mean within the true answers"),
)
def within_answers(evidence: Evidence) -> Margin:
    """Keeping only what both get right cuts the range, and lowers r² even for models that know
    nothing of the answer. So that figure is given, and decides nothing."""
    strata = answers.stratify(evidence.comparison, pairs_of(evidence.comparison.study.models))
    chosen, found = answers.common_pairs(strata), "F_pred {} in all; {} within the answers"
    if not (within := _over_answers(strata, answers.ALL, chosen)):
        raise Unavailable("too few prompts have the same true answer")
    if right := _over_answers(strata, answers.BOTH_RIGHT, chosen):
        found += f"; {written(right.value)} where both are also right"
    whole = pooled_median(strata[answers.ALL, answers.ANY_ANSWER], chosen)
    return _lead(f"{found} ({_count(chosen)})", whole, within)


# What the checks share.


def _above(first: Metric, second: Metric, evidence: Evidence) -> Margin:
    chosen = _pairs_with(evidence, first, second)
    upper, lower = evidence.agreement(first), evidence.agreement(second)
    require(
        upper.headline == lower.headline, "it would set RV against r², and the two do not compare"
    )
    found = f"{_NAMES[first]} {{}}; {_NAMES[second]} {{}} ({_count(chosen)})"
    return _lead(found, pooled_median(upper, chosen), pooled_median(lower, chosen))


def _over_answers(strata: answers.Strata, prompts: str, chosen: Pairs) -> Pooled | None:
    """The mean over the true answers, of the median over pairs."""
    parts = [
        pooled_median(stratum, chosen)
        for (kind, answer), stratum in strata.items()
        if kind == prompts and answer != answers.ANY_ANSWER and (chosen & defined(stratum)).any()
    ]
    if not parts:
        return None
    draws, value = np.mean([part.draws for part in parts], 0), fmean(part.value for part in parts)
    return from_draws(draws, min(part.prompts for part in parts), value)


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
    chosen = among(comparison, able if of_segments else comparison.pairs, widest)
    for metric in metrics:
        chosen &= defined(evidence.agreement(metric))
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


def _prompts(evidence: Evidence) -> int:
    """The distinct prompts that have segments, or all if none has."""
    study = evidence.comparison.study
    return len(set(study.cluster[study.owner] if len(study.owner) else study.cluster))


def _at_readout(curve: pd.DataFrame) -> pd.Series:
    require(np.isfinite(curve["value"].iloc[-1]), "the last layer has no figure")
    return curve.iloc[-1]


def _lead(found: str, upper: Pooled, lower: Pooled) -> Margin:
    """`found` has braces for the two. Chance raises two medians of r² unequally, so the interval
    of their difference is moved, and not widened."""
    prompts = min(upper.prompts, lower.prompts)
    lead = from_draws(upper.draws - lower.draws, prompts, upper.value - lower.value)
    found = found.format(written(upper.value), written(lower.value))
    return Margin(found, lead.value, lead.lo, lead.hi, prompts)


def _below(bar: float, found: str, figure: Pooled) -> Margin:
    return Margin(found, bar - figure.value, bar - figure.hi, bar - figure.lo, figure.prompts)


def _apart(found: str, upper: pd.Series, lower: pd.Series, prompts: int) -> Margin:
    """For figures whose resamples are not kept. It is stricter than a paired difference."""
    ends = upper["lo"] - lower["hi"], upper["hi"] - lower["lo"]
    return Margin(found, upper["value"] - lower["value"], *ends, int(prompts))


def _count(chosen: Pairs) -> str:
    return counted(int(chosen.sum()), "pair")
