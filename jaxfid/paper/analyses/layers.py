"""Each model's trajectory through its layers."""

from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.paper.analyses.base import Analysis, Models, need_lone_deletions
from jaxfid.paper.analyses.charts import Lines
from jaxfid.paper.analyses.quantiles import summary_of
from jaxfid.signals.layers import DLA_ATTENTION, DLA_MLP, LAYER_DELTA_NORM, LENS, LENS_KL
from jaxfid.signals.residual import DIRECTION_NORM
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study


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
    table = summary_of(values, cluster, study.weights, "mean" if sublayers else "median")
    layers = np.arange(values.shape[1]) + (1 if sublayers else 0)
    return pd.DataFrame(labels | {"layer": layers, "depth": layers / layers[-1]}).join(table)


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


def lens_kl(comparison: Comparison, models: Models) -> pd.DataFrame:
    return pd.concat(
        _by_layer(comparison.study, s.by_prompt(LENS_KL), model=name) for name, s in models.items()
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


def _lines(value: str, label: str, series: str, panel: str | tuple[str, ...] = ()) -> Lines:
    return Lines(
        panel=panel,
        x="depth",
        x_label="relative depth",
        series=series,
        value=value,
        value_label=label,
        lead="all prompts",
    )


ANALYSES = [
    Analysis(
        "lens",
        "Logit lens",
        (11, 1, 1),
        "Each layer's residual, normalised and read along the readout direction: the median "
        "for each true answer. For a completion, it is the logit of the first token.",
        lens,
        _lines("median", "lens log-odds (nats)", "answer", "model"),
        needs=LENS,
    ),
    Analysis(
        "lens_kl",
        "Distance to the final layer",
        (11, 1, 2),
        "KL(final ‖ lens) over the whole vocabulary: the median.",
        lens_kl,
        _lines("median", "KL divergence (nats)", "model"),
        needs=LENS_KL,
    ),
    Analysis(
        "dla",
        "Direct logit attribution",
        (11, 1, 3),
        "What each attention and MLP sublayer adds to the log-odds, and to the attributions: the "
        "mean. With the embedding's term, they sum to the one-token log-odds.",
        dla,
        _lines("mean", "contribution (nats)", "sublayer", ("model", "quantity")),
        needs=DLA_MLP,
    ),
    Analysis(
        "layer_changes",
        "The effect of an ablation at each layer",
        (11, 2),
        "The size of the normalised residual's change, its reading along the readout direction, "
        "and the cosine between the two: the median.",
        layer_changes,
        _lines("median", "median over segments", "model", "quantity"),
        needs=LENS,
    ),
]
