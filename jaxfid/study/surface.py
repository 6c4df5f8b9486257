"""What a text's length and position alone predict, with no model at all."""

import numpy as np
from jaxtyping import Float

from jaxfid.metrics.agreement import Series
from jaxfid.records import Metric
from jaxfid.study.study import Study

#: With fewer rows for each coefficient, a fit mostly explains noise.
_ROWS_PER_COEFFICIENT = 4


def surface_features(study: Study, metric: Metric) -> dict[str, Float[np.ndarray, " rows"]]:
    """Those that are known: released scores come without text, and so without lengths."""
    if metric.per_prompt:
        lengths = {row: one.length for row, one in study.conversations.items()}
        features = {"length": study.prompts["row"].map(lengths)}
    else:
        segments = study.segments
        features = {
            "length": segments["end"] - segments["start"],
            "position": segments["ordinal"] / (segments["count"] - 1).clip(lower=1),
        }
        if segments["role"].nunique() > 1:
            features["role"] = segments["role"] != "system"
    arrays = {name: one.to_numpy(float, na_value=np.nan) for name, one in features.items()}
    return {name: values for name, values in arrays.items() if np.isfinite(values).any()}


def surface_fit(features: dict[str, Float[np.ndarray, " rows"]], target: Series) -> Series:
    """The least-squares fit of `target` to the features."""
    design = np.column_stack([np.ones(len(target)), *features.values()])
    rows = np.isfinite(np.column_stack([design, target])).all(1)
    if not features or rows.sum() < _ROWS_PER_COEFFICIENT * design.shape[1]:
        return np.full_like(target, np.nan)
    return design @ np.linalg.lstsq(design[rows], target[rows])[0]
