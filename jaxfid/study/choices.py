"""The chosen label: what it explains of every model's values, whatever the model reads."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import Conversation
from jaxfid.stats.agreement import FEWEST_ROWS

#: Options that this many rows share are labels in all but name.
_RECURRING = 5


def classes_of(
    prompts: Sequence[Conversation], chosen: Float[np.ndarray, " prompts"]
) -> Int[np.ndarray, " prompts"]:
    """Numbers the prompts so that a fixed leaning is worth the same to those of one number.

    A model can lean to a label; or to an option's place among so many, or to a recurring option.
    """
    sets = Counter(frozenset(prompt.options) for prompt in prompts)
    numbers: dict[object, int] = {}
    classes = []
    for prompt, place in zip(prompts, np.nan_to_num(chosen, nan=-1).astype(int), strict=True):
        own = frozenset(prompt.options)
        kind = (own, prompt.options[place]) if own and sets[own] >= _RECURRING else len(own)
        classes.append(numbers.setdefault((place, kind), len(numbers)))
    return np.array(classes, int)


def beyond_class(
    values: Float[np.ndarray, " rows"], classes: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """Each value less its class's mean. All NaN if that leaves too little to compare."""
    known, left = np.isfinite(values), np.full(len(values), np.nan)
    own, members = values[known], classes[known]
    sizes = np.bincount(members)
    if len(own) - np.count_nonzero(sizes) + 1 >= FEWEST_ROWS:
        rest = own - np.bincount(members, own)[members] / sizes[members]
        # Two models that follow the class alone must not agree by their rounding.
        left[known] = rest if rest @ rest > 1e-12 * (own @ own) else 0
    return left
