"""Log-odds against the true answers."""

from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.paper.analyses.base import Analysis, Models, Unavailable, need_answers, need_two_labels
from jaxfid.paper.analyses.charts import Dots, Histograms, Lines
from jaxfid.paper.analyses.quantiles import summary_of
from jaxfid.stats.shares import share_of
from jaxfid.study.fidelity import Comparison
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study

_BINS = 24
_OF_SCALING = ("model", "answer", "value", "q25", "q75", "n")


def correctness(study: Study, scores: ModelScores) -> Float[np.ndarray, " prompts"]:
    """1 or 0 for each prompt; NaN with no answer, or with no label listed."""
    index = {label: number for number, label in enumerate(study.task.labels)}
    truth = study.prompts["answer"].map(index).to_numpy(float, na_value=np.nan)
    return np.where(np.isnan(truth + scores.choice), np.nan, truth == scores.choice)


def accuracy(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_answers(comparison)
    study, lines = comparison.study, []
    for name, scores in models.items():
        marks = correctness(study, scores)
        found, n = share_of(marks, study.cluster), np.isfinite(marks).sum()
        lines.append((name, found.value, found.lo, found.hi, n, n / len(marks)))
    return pd.DataFrame(lines, columns=["model", "value", "lo", "hi", "n", "coverage"])


def _log_odds(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_labels(comparison)
    answers = need_answers(comparison)
    tables = (
        pd.DataFrame({"model": name, "answer": answers, "log_odds": scores.log_odds})
        for name, scores in models.items()
    )
    return pd.concat(tables).dropna()


def histograms(comparison: Comparison, models: Models) -> pd.DataFrame:
    tables = []
    for name, own in _log_odds(comparison, models).groupby("model", sort=False):
        edges = np.histogram_bin_edges(own["log_odds"], _BINS)
        for answer, values in own.groupby("answer")["log_odds"]:
            bins = {
                "log_odds": (edges[:-1] + edges[1:]) / 2,
                "value": np.histogram(values, edges)[0],
            }
            tables.append(pd.DataFrame({"model": name, "answer": answer} | bins))
    return pd.concat(tables) if tables else pd.DataFrame()


def scaling(comparison: Comparison, models: Models) -> pd.DataFrame:
    need_two_labels(comparison)
    sized = {name: scores for name, scores in models.items() if scores.info.parameters}
    if not sized:
        raise Unavailable("no model's size is known; set `parameters` in its preset")
    study, answers, lines = comparison.study, need_answers(comparison), []
    for name, answer in product(sized, sorted(set(answers))):
        rows = (answers == answer).to_numpy(bool) & np.isfinite(sized[name].log_odds)
        if rows.any():
            found = summary_of(sized[name].log_odds[rows, None], study.cluster[rows], study.weights)
            lines.append(found.assign(model=name, answer=answer))
    if not lines:
        raise Unavailable("no model of known size has log-odds")
    table = (
        pd.concat(lines).rename(columns={"median": "value"}).sort_values("answer", kind="stable")
    )
    infos = [sized[name].info for name in table["model"]]
    table = table.assign(
        family=[info.family for info in infos],
        tuning=["base" if info.instruct is False else "instruct" for info in infos],
        parameters=[info.parameters for info in infos],
    )
    return table[[*_OF_SCALING, "family", "tuning", "parameters", "lo", "hi"]]


ANALYSES = [
    Analysis(
        "scaling",
        "Log-odds by model size",
        (10, 2),
        "The median for each true answer, for base and instruct models. Models of "
        "unknown size are left out.",
        scaling,
        Lines(
            panel=("family", "tuning"),
            x="parameters",
            x_label="parameters",
            log_x=True,
            series="answer",
            value_label="log-odds (nats)",
            shared_y=True,
        ),
    ),
    Analysis(
        "histograms",
        "Log-odds by true answer",
        (10, 3),
        "A model that knows the task keeps the answers apart. The log-odds are of the first label "
        "against the second.",
        histograms,
        Histograms(
            panel="model",
            x="log_odds",
            x_label="log-odds (nats)",
            series="answer",
            value_label="prompts",
        ),
    ),
    Analysis(
        "accuracy",
        "Accuracy",
        (10, 3, 1),
        "How often the likeliest label is the true one, with Wilson's 95% interval. Behind an "
        "API, a prompt counts if any label is in the top K.",
        accuracy,
        Dots(category="model", value_label="accuracy"),
    ),
]
