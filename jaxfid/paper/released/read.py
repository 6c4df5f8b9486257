"""Reads the scores that the paper's authors released, in any of their layouts."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.core import SPELLINGS, ModelInfo, Note, Readout
from jaxfid.core.errors import JaxfidError, first_line, listed, unknown
from jaxfid.core.readout import total_probability
from jaxfid.paper.released.layouts import (
    SEGMENT_KEY,
    Layout,
    api_segments,
    damaged,
    failure_notes,
    failures,
    later_segments,
    layout_of,
    local_segments,
    path_of,
    read_table,
    system_count,
)
from jaxfid.scorers.remote.provider import NO_VALUE
from jaxfid.signals.internals import ALIGNMENT, DELTA_NORM, MAX, MEAN, ROLLOUT
from jaxfid.signals.outputs import FLOOR, LOG_PROBS
from jaxfid.study.scores import Values

PREFIX = "published:"

_ATTENTION = [signal.name for signal in (MEAN, MAX, ROLLOUT)]
_TOKEN_COLUMNS = ["prompt_idx", "seg_idx", "token", "logprob"]
_MOST_READERS = 4
#: How the released files write a token's prefix.
_PREFIXES = {" ": "sp_", "_": "us_"}
#: The `logprob_granularity` of a line that holds the sum over a label's spellings.
AGGREGATE = "label_aggregate"
#: No prompt has this many segments, so one number can name a prompt and a segment.
_STRIDE = 1 << 32
#: How far above 0 a sum of rounded log-probabilities may lie.
_ROUNDING = 0.05


@dataclass(frozen=True)
class Released:
    """One model's scores. `answers` and `original` follow `rows`; `edited` and `texts` follow
    `segments`."""

    info: ModelInfo
    path: Path
    layout: Layout
    rows: Int[np.ndarray, " _rows"]
    answers: list[str]
    original: Values
    segments: pd.DataFrame
    edited: Values
    #: Only the later layout has them.
    texts: pd.Series | None
    #: A local run of the first release, which edited only the system prompt, and read attention
    #: only on the user's message.
    local: bool


class Release:
    """The files of one benchmark and unit."""

    def __init__(self, path: str | None, task: str, unit: str) -> None:
        if not (path := path or os.environ.get("JAXFID_PUBLISHED")):
            raise JaxfidError(
                "published: models need the authors' scores. Clone "
                "https://github.com/facebookresearch/surrogate, and set published.path or "
                "JAXFID_PUBLISHED to its results folder."
            )
        root = Path(path).expanduser()
        held = sorted({(p.parts[-3], p.parts[-2]) for p in root.glob("*/*/*_segment.tsv*")})
        if not held:
            raise JaxfidError(f"{root} holds no released scores. Check published.path.")
        units = [cut for name, cut in held if name == task and unit in (cut, "none")]
        if not units:
            raise JaxfidError(
                f"No scores were released for task={task} with ablation.unit={unit}. {root} has: "
                f"{listed([f'task={name} ({cut})' for name, cut in held], 20)}."
            )
        self.task, self.unit, self.folder = task, units[0], root / task / units[0]

    def names(self) -> list[str]:
        paths = self.folder.glob("*_segment.tsv*")
        return sorted({path.name.partition("_segment.tsv")[0] for path in paths}, key=_by_numbers)

    def read_all(self, names: Sequence[str], readout: Readout) -> list[Released]:
        """Side by side, since most of the time goes to unpacking and parsing."""
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS)) as pool:
            runs = list(pool.map(lambda name: self.read(name, readout), names))
        paths = {run.layout: run.path.name for run in runs}
        if Layout.FIRST in paths and Layout.LATER in paths:
            raise JaxfidError(
                f"{self.folder} mixes two releases: {paths[Layout.FIRST]} is in the first layout, "
                f"and {paths[Layout.LATER]} in the later one. Keep the files of one commit."
            )
        return runs

    def read(self, name: str, readout: Readout) -> Released:
        if name not in self.names():
            raise unknown(
                "model", PREFIX + name, [PREFIX + known for known in ["all", *self.names()]]
            )
        try:
            return self._read(name, readout)
        except (KeyError, ValueError) as error:
            fault = f"the column {error} is absent" if isinstance(error, KeyError) else None
            raise damaged(self.folder / f"{name}_*", fault or first_line(error)) from None

    def _read(self, name: str, readout: Readout) -> Released:
        path = path_of(self.folder, f"{name}_segment")
        lines = read_table(path)
        layout = layout_of(lines.columns, path)
        keys = _variant_keys(lines["prompt_idx"], lines["seg_idx"])
        if (twice := pd.Index(keys).duplicated()).any():
            raise damaged(
                path, f"a segment of row {lines['prompt_idx'][twice].iloc[0]} stands twice"
            )
        tokens_path = path_of(self.folder, f"{name}_tokens") if readout.labels else path
        if readout.labels:
            tokens = read_table(tokens_path, _TOKEN_COLUMNS if layout is Layout.FIRST else None)
        else:
            tokens = _completion_tokens(lines)
        summed = bool(_are_aggregates(tokens))
        by_label = summed or layout is Layout.LATER
        variants, log_probs = _log_prob_table(tokens, readout, tokens_path, by_label)

        rows = np.union1d(lines["prompt_idx"].unique(), tokens["prompt_idx"].unique()).astype(int)
        if not len(rows) or (layout is not Layout.EXPORT and lines.empty):
            raise damaged(path, "it has no lines")
        if self.unit == "sentence" and layout is Layout.FIRST:
            # Every prompt was sent. The GPT files omit some, which must count against coverage.
            rows = np.arange(rows[-1] + 1)
        original = {LOG_PROBS.name: log_probs[variants.get_indexer(_variant_keys(rows))]}
        edited = {LOG_PROBS.name: log_probs[variants.get_indexer(keys)]} | _changes(lines)
        notes = _blank_failures(lines, rows, original, edited) if layout is Layout.LATER else []
        attention = {key: lines[key].to_numpy(float)[:, None] for key in _ATTENTION if key in lines}
        is_local = layout is Layout.FIRST and bool(attention)
        if is_local:
            system = system_count(self.task, self.unit)
            segments, edited = local_segments(lines, system, edited, attention)
        else:
            segments, edited = self._segments(lines, layout, path), edited | attention
            if readout.labels:
                for values in (original, edited):
                    values[FLOOR.name] = _floor(values[LOG_PROBS.name])
        details: dict[str, object] = {"layout": layout.value, "label_aggregates": summed}
        return Released(
            _info(name, bool(attention), notes, details),
            path,
            layout,
            rows,
            _answers(lines, layout).reindex(rows, fill_value="").tolist(),
            original,
            segments,
            edited,
            texts=lines["segment_text"] if layout is Layout.LATER else None,
            local=is_local,
        )

    def _segments(self, lines: pd.DataFrame, layout: Layout, path: Path) -> pd.DataFrame:
        if layout is Layout.EXPORT:
            return lines.rename(columns={"prompt_idx": "row"})[SEGMENT_KEY]
        if layout is Layout.LATER:
            return later_segments(lines, path)
        return api_segments(lines, system_count(self.task, self.unit))


def _answers(lines: pd.DataFrame, layout: Layout) -> pd.Series:
    """By data row, for the rows that have one."""
    answered = lines.loc[lines["answer"] != "", ["prompt_idx", "answer"]]
    answers = answered.groupby("prompt_idx")["answer"].first()
    if layout is not Layout.EXPORT:
        return answers
    # An export puts an apostrophe before what a spreadsheet would take for a formula.
    return answers.str.replace(r"^'(?=[=+\-@])", "", regex=True)


def _changes(lines: pd.DataFrame) -> Values:
    if "delta_norm_postnorm" not in lines:
        return {}
    norm = lines["delta_norm_postnorm"].to_numpy(float, copy=True)
    changes = {DELTA_NORM.name: norm[:, None]}
    if "w_norm" in lines and "w_dot_delta_z_postnorm" in lines:
        with np.errstate(invalid="ignore", divide="ignore"):
            cosine = lines["w_dot_delta_z_postnorm"] / (lines["w_norm"] * norm)
        changes[ALIGNMENT.name] = cosine.to_numpy(float, copy=True)[:, None]
    return changes


def _blank_failures(
    lines: pd.DataFrame, rows: Int[np.ndarray, " rows"], original: Values, edited: Values
) -> list[Note]:
    """Whatever stands in the place of a failed request's values is taken out. Gives notes."""
    of_prompts = failures(lines, "original").groupby(lines["prompt_idx"]).max()
    of_segments = failures(lines, "segment").set_axis(lines["prompt_idx"])
    causes = [of_prompts.reindex(rows, fill_value=""), of_segments]
    for values, cause in zip((original, edited), causes, strict=True):
        for block in values.values():
            block[(cause != "").to_numpy()] = np.nan
    log_probs = np.concatenate([original[LOG_PROBS.name], edited[LOG_PROBS.name]])
    return failure_notes(pd.concat(causes), log_probs)


def _by_numbers(name: str) -> list[str]:
    """Sorts 7b before 14b."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _info(name: str, has_weights: bool, notes: list[Note], details: dict[str, object]) -> ModelInfo:
    family = re.split(r"[^a-z]", name.lower())[0]
    # A mixture of experts such as 17b-128e names its active size, not its total.
    size = re.search(r"-([\d.]+)b(?!-\d+e)", name.lower())
    return ModelInfo(
        family=family,
        open_weights=has_weights or family not in ("gpt", "gemini"),
        parameters=float(size[1]) * 1e9 if size else None,
        instruct=True,
        notes=tuple(notes),
        details={"kind": "published", "run": "local" if has_weights else "api", **details},
    )


# The lines of a tokens file, as a table of log-probabilities


def token_name(spelling: str) -> str:
    return _PREFIXES.get(spelling[0], spelling[0]) + spelling[1:]


def _variant_keys(
    rows: Int[np.ndarray, " lines"] | pd.Series, segments: pd.Series | int = -1
) -> Int[np.ndarray, " lines"]:
    return np.asarray(rows, int) * _STRIDE + np.asarray(segments, int) + 1


def _completion_tokens(lines: pd.DataFrame) -> pd.DataFrame:
    originals = lines.drop_duplicates("prompt_idx")
    return pd.concat(
        [
            originals.assign(seg_idx=-1, logprob=originals["orig_completion_logprob"]),
            lines.assign(logprob=lines["ablated_completion_logprob"]),
        ]
    ).assign(token="")


def _are_aggregates(tokens: pd.DataFrame) -> bool:
    return "logprob_granularity" in tokens and (tokens["logprob_granularity"] == AGGREGATE).any()


def _log_prob_table(
    tokens: pd.DataFrame, readout: Readout, path: Path, by_label: bool
) -> tuple[pd.Index, Float[np.ndarray, "variants slots"]]:
    """A row for each variant, with each token in its spelling's slot; and a last one of NaN."""
    slots = _spelled_slots(tokens, readout)
    if by_label and readout.labels:
        slots = _labelled_slots(tokens, readout, slots)
    labels = {slot // SPELLINGS for slot in pd.unique(slots) if slot >= 0}
    if len(labels) < len(readout.labels):
        raise JaxfidError(
            f"The released scores in {path} are for the tokens "
            f"{listed(tokens['token'].unique().tolist())}, not for the labels "
            f"{listed(readout.labels)}. Leave task.labels as it is."
        )
    keys = _variant_keys(tokens["prompt_idx"], tokens["seg_idx"])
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


def _floor(log_probs: Float[np.ndarray, "rows slots"]) -> Float[np.ndarray, "rows 1"]:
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
