"""The replies of a model that gave only text, counted by label."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.core.errors import listed
from jaxfid.stats.sampled import depth_of


@dataclass(frozen=True)
class Tally:
    """The first `prompts` variants are the unedited ones. A variant with no score has zeros."""

    counts: Int[np.ndarray, "variants labels"]
    unlabelled: Int[np.ndarray, " variants"]
    prompts: int

    @cached_property
    def labelled(self) -> Int[np.ndarray, " variants"]:
        return self.counts.sum(1)

    @cached_property
    def replies(self) -> Int[np.ndarray, " variants"]:
        return self.labelled + self.unlabelled

    @cached_property
    def depth(self) -> int:
        """The number of replies that its smoothed log-odds are taken at."""
        return depth_of(self.labelled)

    @property
    def usable(self) -> Bool[np.ndarray, " variants"]:
        return self.labelled >= self.depth

    @property
    def saturated(self) -> Bool[np.ndarray, " variants"]:
        """Those that gave one label every time."""
        return self.usable & (self.counts.max(1) == self.labelled)

    @property
    def choice(self) -> Float[np.ndarray, " prompts"]:
        """The index of each prompt's commonest label; NaN where two are level."""
        counts = self.counts[: self.prompts]
        level = (counts == counts.max(1, keepdims=True)).sum(1) > 1
        return np.where(level, np.nan, counts.argmax(1))

    def of_first_two(self) -> "Tally":
        others = self.counts[:, 2:].sum(1)
        return Tally(self.counts[:, :2], self.unlabelled + others, self.prompts)


def unlabelled_notes(
    tally: Tally, notes: Sequence[str | None], rows: Sequence[int | str]
) -> list[str]:
    """`notes` quote a reply of each variant, and `rows` name the variants' data rows."""
    if not len(own := np.flatnonzero(tally.unlabelled)):
        return []
    total, quoted = tally.unlabelled.sum(), pd.Series(np.asarray(notes)[own]).value_counts()
    return [
        f"{total:,} of its {tally.replies.sum():,} replies gave no label, in rows "
        f"{listed(sorted({rows[at] for at in own.tolist()}))}, such as "
        f"{'; '.join(quoted.index[:3])}. Ask for the label alone, name the field that holds it in "
        "task.reply_field, or raise api.reply_tokens if replies are cut short"
    ]
