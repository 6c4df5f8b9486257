"""Fidelity against training step, for models that are checkpoints of a run."""

import pandas as pd

from jaxfid.paper.analyses.base import Analysis, Models, Unavailable, figures_of
from jaxfid.paper.analyses.charts import Lines
from jaxfid.signals.outputs import PRED
from jaxfid.signals.residual import ALIGN, MAG
from jaxfid.study.fidelity import Comparison


def training(comparison: Comparison, models: Models) -> pd.DataFrame:
    places = {name: scores.info.details for name, scores in models.items()}
    checkpoints = pd.DataFrame(
        [(name, own["series"], own["step"]) for name, own in places.items() if "step" in own],
        columns=["surrogate", "series", "step"],
    )
    if not checkpoints["series"].duplicated().any():
        raise Unavailable("it needs two checkpoints of one run; give `revisions`, or each a `step`")
    figures = figures_of(comparison, [PRED, comparison.attribution, MAG, ALIGN])
    figures = figures[figures["target"].isin(_targets(comparison, models, checkpoints))]
    table = checkpoints.sort_values(["series", "step"]).merge(figures, on="surrogate")
    return table[table.groupby(["target", "metric"])["value"].transform("count") > 0]


def _targets(comparison: Comparison, models: Models, checkpoints: pd.DataFrame) -> list[str]:
    if comparison.target:
        return [comparison.target]
    others = [name for name in models if name not in set(checkpoints["surrogate"])]
    return others or list(checkpoints.sort_values("step").groupby("series")["surrogate"].last())


ANALYSES = [
    Analysis(
        "training",
        "Fidelity by training step",
        (10, 9),
        "Each checkpoint as a surrogate for the target. With no target, for each model that is no "
        "checkpoint, or else for each run's last checkpoint.",
        training,
        Lines(
            panel=("target", "metric"),
            x="step",
            x_label="training step",
            series="series",
            value_label="r² (or RV)",
            shared_y=True,
        ),
    )
]
