"""The probability that a reply's path left between labels, such as two that start alike."""

import numpy as np
from jaxtyping import Float

from jaxfid.study.contrast import Contrast, Owners, Totals

#: An expected value is missing if it would leave out this share of the labels' probability.
_MOST_LEFT_OUT = 0.01


def accounted_for(
    totals: Totals, unsettled: Float[np.ndarray, " rows"], contrast: Contrast, owners: Owners
) -> Totals:
    """For the readouts that would otherwise take a missing label for an impossible one.

    `unsettled` is NaN where it is not known. The rest of a choice needs only its sum, so it is
    given to any one of the missing labels.
    """
    missing = np.isnan(totals)
    if contrast.chosen is not None:
        missing &= np.arange(totals.shape[1]) != contrast.chosen[owners, None]
        first = missing & (missing.cumsum(1) == 1) & (unsettled > 0)[:, None]
        totals = np.where(first, np.log(np.maximum(unsettled, 1e-300))[:, None], totals)
        unknown = np.isnan(unsettled)
    elif contrast.worth is not None:
        unknown = ~(unsettled <= _MOST_LEFT_OUT * np.nansum(np.exp(totals), axis=1))
    else:
        return totals
    return np.where((unknown & missing.any(1))[:, None], np.nan, totals)
