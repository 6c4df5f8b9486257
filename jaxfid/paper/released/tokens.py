"""The lines of a released tokens file as a table of log-probabilities."""

from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.core import SPELLINGS, Readout
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.core.readout import total_probability
from jaxfid.paper.released.layouts import damaged
from jaxfid.scorers.remote.wire import NO_VALUE

#: How the released files write a token's prefix.
_PREFIXES = {" ": "sp_", "_": "us_"}
#: The `logprob_granularity` of a line that holds the sum over a label's spellings.
AGGREGATE = "label_aggregate"
#: No prompt has this many segments, so one number can name a prompt and a segment.
_STRIDE = 1 << 32
#: How far above 0 a sum of rounded log-probabilities may lie.
_ROUNDING = 0.05


def token_name(spelling: str) -> str:
    return _PREFIXES.get(spelling[0], spelling[0]) + spelling[1:]


def variant_keys(
    rows: Int[np.ndarray, " lines"] | pd.Series, segments: pd.Series | int = -1
) -> Int[np.ndarray, " lines"]:
    return np.asarray(rows, int) * _STRIDE + np.asarray(segments, int) + 1


def completion_tokens(lines: pd.DataFrame) -> pd.DataFrame:
    originals = lines.drop_duplicates("prompt_idx")
    return pd.concat(
        [
            originals.assign(seg_idx=-1, logprob=originals["orig_completion_logprob"]),
            lines.assign(logprob=lines["ablated_completion_logprob"]),
        ]
    ).assign(token="")


def are_aggregates(tokens: pd.DataFrame) -> bool:
    return "logprob_granularity" in tokens and (tokens["logprob_granularity"] == AGGREGATE).any()


def log_probs_of(
    tokens: pd.DataFrame, readout: Readout, path: Path, by_label: bool
) -> tuple[pd.Index, Float[np.ndarray, "variants slots"]]:
    """A row for each variant, with each token in its spelling's slot; and a last one of NaN."""
    slots = _spelled_slots(tokens, readout)
    if by_label and readout.labels:
        slots = _labelled_slots(tokens, readout, slots)
    found = {slot // SPELLINGS for slot in pd.unique(slots) if slot >= 0}
    if len(found) < len(readout.labels):
        raise JaxfidError(
            f"The released scores in {path} are for the tokens "
            f"{listed(tokens['token'].unique().tolist())}, not for the labels "
            f"{listed(readout.labels)}. Leave task.labels as it is."
        )
    keys = variant_keys(tokens["prompt_idx"], tokens["seg_idx"])
    rows, variants = pd.factorize(keys, size_hint=len(keys) // SPELLINGS)
    if by_label:
        _check_once(rows, tokens, path)
    values = tokens["logprob"].to_numpy(float)
    if (impossible := values > _ROUNDING).any():
        row = tokens["prompt_idx"][impossible].iloc[0]
        raise damaged(path, f"a log-probability of row {row} is above 0")
    known = (slots >= 0) & (values > NO_VALUE)
    table = np.full((len(variants) + 1, readout.empty_log_probs().size), -np.inf)
    places = rows[known] * table.shape[1] + slots[known].astype(int)
    np.logaddexp.at(table.reshape(-1), places, values[known])
    np.putmask(table, np.isinf(table), np.nan)
    return pd.Index(variants), table


def floor_of(log_probs: Float[np.ndarray, "rows slots"]) -> Float[np.ndarray, "rows 1"]:
    """The K-th value was not released. The lowest listed, and the mass left, both bound it."""
    rest = np.log(np.maximum(1 - total_probability(log_probs), 1e-7))
    # NumPy is slow at reducing a short last axis.
    return np.minimum(reduce(np.fmin, log_probs.T), rest)[:, None]


def _spelled_slots(tokens: pd.DataFrame, readout: Readout) -> Float[np.ndarray, " lines"]:
    # An export names the labels that it scored whole, and not their stems.
    slot_of = {
        token_name(text): label * SPELLINGS + slot
        for named in (replace(readout, stems=()), readout)
        for label, spellings in enumerate(named.spellings)
        for slot, text in enumerate(spellings)
        if text
    } or {"": 0}
    slot_of = {label: index * SPELLINGS for index, label in enumerate(readout.labels)} | slot_of
    return tokens["token"].map(slot_of).to_numpy(float)


def _labelled_slots(
    tokens: pd.DataFrame, readout: Readout, spelled: Float[np.ndarray, " lines"]
) -> Float[np.ndarray, " lines"]:
    """Every line counts for the label that it names. A sum, or a spelling that is new to jaxfid,
    takes the label's last slot: in the first it would pass for one token's value."""
    index = {_plainly(label): number for number, label in enumerate(readout.labels)}
    named = {name: index.get(_plainly(name), np.nan) for name in tokens["label"].unique()}
    labels = tokens["label"].map(named).to_numpy(float)
    is_spelling = spelled // SPELLINGS == labels
    if "logprob_granularity" in tokens:
        is_spelling &= (tokens["logprob_granularity"] != AGGREGATE).to_numpy()
    return np.where(is_spelling, spelled, (labels + 1) * SPELLINGS - 1)


def _plainly(label: str) -> str:
    """The release calls WinoGrande's label 1 "option 1"."""
    return label.casefold().replace("_", " ").strip().removeprefix("option ")


def _check_once(rows: Int[np.ndarray, " lines"], tokens: pd.DataFrame, path: Path) -> None:
    """A line that stood twice would be summed."""
    twice = tokens.filter(["label", "token"]).assign(variant=rows).duplicated()
    if twice.any():
        raise damaged(path, f"a score of row {tokens['prompt_idx'][twice].iloc[0]} stands twice")
