"""Layer by layer: each model's trajectory, fidelity at each depth, and activation patching."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.paper.analyses.base import (
    TOO_FEW_VALUES,
    Models,
    analysis,
    need_lone_deletions,
    pairs_of,
    require,
)
from jaxfid.paper.analyses.charts import Lines
from jaxfid.paper.analyses.pooling import from_draws, summarise
from jaxfid.signals.gradients import PATCHING
from jaxfid.signals.internals import (
    DIRECTION_NORM,
    DLA_ATTENTION,
    DLA_MLP,
    LAYER_DELTA_NORM,
    LENS,
    LENS_KL,
    RANDOM_LENS,
)
from jaxfid.signals.outputs import ATTR
from jaxfid.stats.agreement import agree
from jaxfid.stats.bootstrap import Agreement, interval, weighted_mean
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study

GRID = np.linspace(0, 1, 64)
_RANDOM = "random direction"

_SHARE, _AGREEMENT = "share of the change that comes back", "r² between models"
#: Less than this share of a model's largest change is rounding, which must not be correlated.
_ROUNDING = 1e-4
_by_depth = partial(Lines, x="depth", x_label="relative depth", lead="all prompts")

# Each model's trajectory.


def _by_layer(
    study: Study,
    values: Float[np.ndarray, "rows layers"],
    prompts: Int[np.ndarray, " rows"] | None = None,
    *,
    sublayers: bool = False,
    **labels: str,
) -> pd.DataFrame:
    """The mean, median and quartiles at each layer. By default the rows are all prompts.

    Sublayers have no line for the embedding. Their terms add up, so the interval is the mean's.
    """
    cluster = study.cluster if prompts is None else study.cluster[prompts]
    table = summarise(values, cluster, study.weights, "mean" if sublayers else "median")
    layers = np.arange(values.shape[1]) + (1 if sublayers else 0)
    return pd.DataFrame(labels | {"layer": layers, "depth": layers / layers[-1]}).join(table)


@analysis(
    "Logit lens",
    (11, 1, 1),
    "Each layer's residual, normalised and read along the readout direction: the median "
    "for each true answer. For a completion, it is the logit of the first token.",
    _by_depth(panel="model", series="answer", value="median", value_label="lens log-odds (nats)"),
    needs=LENS,
)
def lens(comparison: Comparison, models: Models) -> pd.DataFrame:
    study = comparison.study
    answers = study.prompts["answer"] if study.task.labels else pd.Series(dtype=object)
    subsets = {"all prompts": np.ones(len(study.prompts), bool)}
    subsets |= {
        a: (answers == a).to_numpy(bool, na_value=False) for a in sorted(set(answers.dropna()))
    }
    return pd.concat(
        _by_layer(
            study, scores.by_prompt(LENS)[rows], np.flatnonzero(rows), model=name, answer=answer
        )
        for name, scores in models.items()
        for answer, rows in subsets.items()
    )


@analysis(
    "Distance to the final layer",
    (11, 1, 2),
    "KL(final ‖ lens) over the whole vocabulary: the median.",
    _by_depth(series="model", value="median", value_label="KL divergence (nats)"),
    needs=LENS_KL,
)
def lens_kl(comparison: Comparison, models: Models) -> pd.DataFrame:
    return pd.concat(
        _by_layer(comparison.study, s.by_prompt(LENS_KL), model=name) for name, s in models.items()
    )


@analysis(
    "Direct logit attribution",
    (11, 1, 3),
    "What each attention and MLP sublayer adds to the log-odds, and to the attributions: the "
    "mean. With the embedding's term, they sum to the one-token log-odds.",
    _by_depth(
        panel=("model", "quantity"),
        series="sublayer",
        value="mean",
        value_label="contribution (nats)",
    ),
    needs=DLA_MLP,
)
def dla(comparison: Comparison, models: Models) -> pd.DataFrame:
    study, tables = comparison.study, []
    for name, scores in models.items():
        for sublayer, signal in {"attention": DLA_ATTENTION, "mlp": DLA_MLP}.items():
            terms = partial(_by_layer, study, sublayers=True, model=name, sublayer=sublayer)
            tables.append(terms(scores.by_prompt(signal), quantity="prediction"))
            if len(scores.owner) and not study.fitted:
                tables.append(terms(scores.change(signal), study.owner, quantity="attribution"))
    return pd.concat(tables)


@analysis(
    "The effect of an ablation at each layer",
    (11, 2),
    "The size of the normalised residual's change, its reading along the readout direction, "
    "and the cosine between the two: the median.",
    _by_depth(panel="quantity", series="model", value="median", value_label="median over segments"),
    needs=LENS,
)
def layer_changes(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    study, tables = comparison.study, []
    for name, scores in models.items():
        norms, changes = scores.by_segment(LAYER_DELTA_NORM), scores.change(LENS)
        with np.errstate(invalid="ignore", divide="ignore"):
            cosines = changes / (norms * scores.by_segment(DIRECTION_NORM))
        quantities = {"delta norm": norms, "delta log-odds": changes, "cosine": cosines}
        tables += [
            _by_layer(study, v, study.owner, model=name, quantity=quantity)
            for quantity, v in quantities.items()
        ]
    return pd.concat(tables)


# Fidelity at each relative depth, with the random-direction control.


def at_depth(values: Float[np.ndarray, "*rows layers"], depth: float) -> Float[np.ndarray, "*rows"]:
    """Linear interpolation in layer / L."""
    place = depth * (values.shape[-1] - 1)
    below = min(int(place), values.shape[-1] - 2)
    lower, upper = values[..., below].astype(float), values[..., below + 1].astype(float)
    return lower + (upper - lower) * (place - below)


def _signals(scores: ModelScores) -> dict[str, Float[np.ndarray, "draws segments layers"]]:
    norms = scores.by_segment(LAYER_DELTA_NORM)
    random = scores.change(RANDOM_LENS).reshape(len(norms), -1, norms.shape[1]).swapaxes(0, 1)
    signals = {"mag": norms[None], "attr": scores.change(LENS)[None], _RANDOM: random}
    # Where the residual did not move, as in most embeddings, two readings differ by rounding alone.
    return {name: np.where(norms == 0, 0, values) for name, values in signals.items()}


def _curves(
    comparison: Comparison, models: Models, metrics: Sequence[str]
) -> Iterator[tuple[list[Agreement], Bool[np.ndarray, "pairs directions"]]]:
    """For each metric, its agreement at every depth, and the figures that any depth has."""
    need_lone_deletions(comparison)
    pairs, signals = pairs_of(models), {name: _signals(scores) for name, scores in models.items()}
    cluster, weights = comparison.cluster(ATTR), comparison.study.weights
    for metric in metrics:
        curve = []
        for point in GRID:
            values = {name: list(at_depth(x[metric], point)) for name, x in signals.items()}
            sides = [two for s, t in pairs for two in zip(values[s], values[t], strict=True)]
            curve.append(agree(sides, cluster, weights))
        defined = np.isfinite([agreement.value("r2") for agreement in curve]).any(0)
        yield curve, defined.reshape(len(pairs), -1)


@analysis(
    "Fidelity at depth",
    (11, 3),
    "F_mag and F_attr at 64 relative depths, averaged over the same pairs, with 95% "
    "intervals. A depth at which a pair has no figure is left out. The control reads each "
    "model along 5 random directions instead of its readout direction.",
    _by_depth(series="metric", value_label="mean r²"),
    needs=LENS,
)
def depth(comparison: Comparison, models: Models) -> pd.DataFrame:
    lines, metrics = [], ("mag", "attr", _RANDOM)
    for metric, (curve, defined) in zip(metrics, _curves(comparison, models, metrics), strict=True):
        # A depth at which one of these has no figure has no mean, so all means are alike.
        chosen = defined.ravel()
        for point, agreement in zip(GRID, curve, strict=True):
            mean, n = agreement.mean(chosen), min(agreement.n[chosen], default=0)
            used = defined.any(1).sum() if np.isfinite(mean["value"]) else 0
            lines.append({"metric": metric, "depth": point, **mean, "n": n, "pairs": used})
    return pd.DataFrame(lines)


@analysis(
    "The gain over random directions",
    (11, 3, 1),
    "F_attr at each depth, less the same figure along 5 random directions, with the 95% "
    "interval of that difference. It is the agreement that is about the readout, and not "
    "about the residual's change as a whole.",
    _by_depth(value_label="gain in mean r²"),
    needs=LENS,
)
def depth_gain(comparison: Comparison, models: Models) -> pd.DataFrame:
    (along, has_along), (random, has_random) = _curves(comparison, models, ("attr", _RANDOM))
    pairs, lines = has_along.all(1) & has_random.all(1), []
    require(pairs.any(), TOO_FEW_VALUES)
    for point, readout, control in zip(GRID, along, random, strict=True):
        attr = readout.draws["r2"][pairs].mean(0)
        chance = control.draws["r2"][pairs.repeat(has_random.shape[1])].mean(0)
        # As for one correlation, two prompts resample in too few ways.
        gain = from_draws(attr - chance, readout.prompts[pairs].min() - 1)
        line = {"depth": point, "value": gain.value, "lo": gain.lo, "hi": gain.hi}
        line |= {"attr": attr[0], "random": chance[0], "n": readout.n[pairs].min()}
        lines.append(line | {"pairs": pairs.sum() if np.isfinite(gain.value) else 0})
    return pd.DataFrame(lines)


# Activation patching: the depth at which an ablation's effect reaches the readout position.


@analysis(
    "Activation patching",
    (11, 4),
    "Each ablated prompt is given the original's residual at the readout position, at one "
    "depth. The share is the slope of what comes back on the whole change, so large changes "
    "count the most. r² is how well two models agree on what comes back for each segment, at "
    "the same relative depth. Both have 95% intervals.",
    _by_depth(panel="quantity", series="model", value_label="{quantity}"),
    needs=PATCHING,
    comes_with=PATCHING,
)
def patching(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_lone_deletions(comparison)
    restored = {name: scores.by_segment(PATCHING) for name, scores in models.items()}
    tables = [
        _restored_shares(comparison, restored[name], scores.attribution).assign(model=name)
        for name, scores in models.items()
    ]
    if len(models) > 1:
        tables.append(_restored_agreement(comparison, restored).assign(model="mean of the pairs"))
    return pd.concat(tables)[["quantity", "model", "layer", "depth", "value", "lo", "hi", "n"]]


def _restored_shares(
    comparison: Comparison,
    restored: Float[np.ndarray, "segments depths"],
    change: Float[np.ndarray, " segments"],
) -> pd.DataFrame:
    """The slope of one on the other. A mean of ratios would be ruled by changes near zero."""
    cluster, weights = comparison.cluster(ATTR), comparison.study.weights
    known = np.isfinite(restored).all(1) & np.isfinite(change)
    change = np.where(known, change, np.nan)
    products = np.array([weighted_mean(depth * change, cluster, weights) for depth in restored.T])
    with np.errstate(invalid="ignore", divide="ignore"):
        draws = products / weighted_mean(change**2, cluster, weights)
    low, high = interval(draws, len(np.unique(cluster[known])))
    layers = np.arange(len(draws))
    columns = {"value": draws[:, 0], "lo": low, "hi": high, "n": known.sum()}
    return pd.DataFrame(
        {"quantity": _SHARE, "layer": layers, "depth": layers / layers[-1]} | columns
    )


def _restored_agreement(
    comparison: Comparison, restored: dict[str, Float[np.ndarray, "segments _depths"]]
) -> pd.DataFrame:
    cleaned, lines = [], []
    for values in restored.values():
        sizes = np.nan_to_num(abs(values)).max(0)
        cleaned.append(np.where(np.isnan(values) | (sizes > _ROUNDING * sizes.max()), values, 0))
    for point in GRID:
        sides = list(combinations([at_depth(values, point) for values in cleaned], 2))
        agreement = agree(sides, comparison.cluster(ATTR), comparison.study.weights)
        mean = agreement.mean(np.ones(len(sides), bool))
        lines.append({"quantity": _AGREEMENT, "depth": point, **mean, "n": agreement.n.min()})
    return pd.DataFrame(lines)
