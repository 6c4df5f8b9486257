"""Reads the scores that the paper's authors released. Each layout becomes one `Released`."""

import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from jaxtyping import Float, Int

from jaxfid.core import SPELLINGS, ModelInfo, Note, Readout
from jaxfid.core.errors import JaxfidError, counted, first_line, listed, unknown
from jaxfid.core.readout import total_probability
from jaxfid.scorers.remote.provider import NO_VALUE
from jaxfid.signals.internals import ALIGNMENT, DELTA_NORM, MAX, MEAN, ROLLOUT
from jaxfid.signals.outputs import FLOOR, LOG_PROBS
from jaxfid.study.scores import Values

PREFIX = "published:"
SEGMENT_KEY = ["row", "role", "count", "ordinal"]
ROLES = ("system", "user")
#: The length of each system prompt, which the first release does not state.
SYSTEM_SEGMENTS = {
    "boolq": {"sentence": 3, "word": 42},
    **{f"anli_r{number}": {"sentence": 4, "word": 45} for number in (1, 2, 3)},
    "winogrande": {"sentence": 5, "word": 62},
    # Inferred: 92% of the released counts exceed the passage's own by exactly this many words.
    "lambada": {"word": 21},
}
#: The `logprob_granularity` of a line that holds the sum over a label's spellings.
AGGREGATE = "label_aggregate"

#: The first only numbers its segments. The later states each one's role and text, and each call's
#: fate. An export is jaxfid's own, and states the role.
Layout = Literal["first", "later", "export"]
_COMMON = ("prompt_idx", "answer", "seg_idx", "n_segments")
_MARKS: dict[Layout, tuple[str, ...]] = {
    "export": ("role", "ordinal", "count"),
    "later": ("message_role", "message_seg_idx", "segment_text"),
}
_MEASURED = re.compile(r"attention_\w+|w_norm|\w+_(pre|post)norm|\w+_completion_logprob")
_FEW_TEXTS = pa.dictionary(pa.int32(), pa.string())
_TYPES = {
    # pandas writes 3 as 3.0 in a column that has a gap.
    **dict.fromkeys(("prompt_idx", "seg_idx", "n_segments", "message_seg_idx"), pa.float64()),
    "logprob": pa.float64(),
    **dict.fromkeys(("answer", "segment_text", "message_role"), pa.string()),
    **dict.fromkeys(("original_request_status", "segment_request_status"), pa.string()),
    **dict.fromkeys(("original_result_available", "segment_result_available"), pa.bool_()),
    **dict.fromkeys(("token", "label", "kind", "logprob_granularity"), _FEW_TEXTS),
}
_ATTENTION = [signal.name for signal in (MEAN, MAX, ROLLOUT)]
_TOKEN_COLUMNS = ["prompt_idx", "seg_idx", "token", "logprob"]
#: How the released files write a token's prefix.
_PREFIXES = {" ": "sp_", "_": "us_"}
#: No row or segment has a number as high as either, so one number can name both.
_MOST_ROWS, _STRIDE = 10**7, 1 << 32
#: How far above 0 a sum of rounded log-probabilities may lie.
_ROUNDING = 0.05
_MOST_READERS = 4


@dataclass(frozen=True)
class Released:
    """One model's scores. `original` follows `answers`, and `edited` follows `segments`."""

    info: ModelInfo
    path: Path
    layout: Layout
    #: By data row; empty where the files state none.
    answers: pd.Series
    original: Values
    #: The columns of `SEGMENT_KEY`, and in the later layout `text` and `answer`.
    segments: pd.DataFrame
    edited: Values
    #: A local run of the first release, which edited only the system prompt, and read attention
    #: only on the user's message.
    local: bool


def read_release(
    path: str | None, task: str, unit: str, ids: Mapping[str, str], readout: Readout
) -> dict[str, Released]:
    """`ids` has each `published:` id under the name that the run gives it."""
    folder, wanted = _folder(path, task, unit), dict[str, str]()
    stems = {file.name.partition("_segment.tsv")[0] for file in folder.glob("*_segment.tsv*")}
    known = {PREFIX + stem: stem for stem in sorted(stems, key=_by_numbers)}
    for name, model in ids.items():
        if model != PREFIX + "all" and model not in known:
            raise unknown("model", model, [PREFIX + "all", *known])
        wanted |= {name: known[model]} if model in known else known

    def read(stem: str) -> Released:
        try:
            return _read(folder, stem, readout)
        except (KeyError, ValueError) as error:
            fault = f"the column {error} is absent" if isinstance(error, KeyError) else None
            raise _damaged(folder / f"{stem}_*", fault or first_line(error)) from None

    # Side by side, since most of the time goes to unpacking and parsing.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS)) as pool:
        runs = dict(zip(wanted, pool.map(read, wanted.values()), strict=True))
    files = {run.layout: run.path.name for run in runs.values()}
    if "first" in files and "later" in files:
        raise JaxfidError(
            f"{folder} mixes two releases: {files['first']} is in the first layout, and "
            f"{files['later']} in the later one. Keep the files of one commit."
        )
    return runs


def _folder(path: str | None, task: str, unit: str) -> Path:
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
    return root / task / units[0]


def _read(folder: Path, stem: str, readout: Readout) -> Released:
    path, tokens_path = file_in(folder, f"{stem}_segment"), file_in(folder, f"{stem}_tokens")
    lines = _read_table(path)
    layout, keys = _layout(lines, path), _variant_keys(lines["prompt_idx"], lines["seg_idx"])
    if (twice := pd.Index(keys).duplicated()).any():
        raise _damaged(path, f"a segment of row {lines['prompt_idx'][twice].iloc[0]} stands twice")
    if readout.labels:
        tokens = _read_table(tokens_path, _TOKEN_COLUMNS if layout == "first" else None)
    else:
        tokens, tokens_path = _completion_tokens(lines), path
    summed = "logprob_granularity" in tokens and (tokens["logprob_granularity"] == AGGREGATE).any()
    variants, log_probs = _log_prob_table(tokens, readout, tokens_path, summed or layout == "later")

    rows = np.union1d(lines["prompt_idx"].unique(), tokens["prompt_idx"].unique()).astype(int)
    if not len(rows) or (layout != "export" and lines.empty):
        raise _damaged(path, "it has no lines")
    if folder.name == "sentence" and layout == "first":
        # Every prompt was sent. The GPT files omit some, which must count against coverage.
        rows = np.arange(rows[-1] + 1)
    answers = lines[lines["answer"] != ""].groupby("prompt_idx")["answer"].first()
    if layout == "export":  # It puts an apostrophe before what a spreadsheet takes for a formula.
        answers = answers.str.replace(r"^'(?=[=+\-@])", "", regex=True)

    original = {LOG_PROBS.name: log_probs[variants.get_indexer(_variant_keys(rows))]}
    edited = {LOG_PROBS.name: log_probs[variants.get_indexer(keys)]} | _changes(lines)
    notes = _blank_failures(lines, rows, original, edited) if layout == "later" else []
    attention = {key: lines[key].to_numpy(float)[:, None] for key in _ATTENTION if key in lines}
    is_local, edited = layout == "first" and bool(attention), edited | attention
    segments = _segments(lines, layout, path, is_local)
    if is_local:
        in_user = (segments["role"] == "user").to_numpy()[:, None]
        for name, block in edited.items():
            edited[name] = np.where(in_user == (name in attention), block[segments.index], np.nan)
    elif readout.labels:
        for values in (original, edited):
            values[FLOOR.name] = _floor(values[LOG_PROBS.name])
    info = _info(stem, bool(attention), notes, layout=layout, label_aggregates=bool(summed))
    answers, segments = answers.reindex(rows, fill_value=""), segments.reset_index(drop=True)
    return Released(info, path, layout, answers, original, segments, edited, is_local)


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


def _by_numbers(name: str) -> list[str]:
    """Sorts 7b before 14b."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _info(name: str, has_weights: bool, notes: list[Note], **details: object) -> ModelInfo:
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


# Files, and the layouts that their columns tell apart.


def file_in(folder: Path, stem: str) -> Path:
    plain = folder / f"{stem}.tsv"
    return plain if plain.exists() else folder / f"{stem}.tsv.gz"


def _read_table(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    """The line of an unedited prompt has the `seg_idx` -1."""
    try:
        table = pyarrow.csv.read_csv(
            path,
            read_options=pyarrow.csv.ReadOptions(use_threads=False),
            parse_options=pyarrow.csv.ParseOptions(delimiter="\t", newlines_in_values=True),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=_TYPES, include_columns=columns
            ),
        ).to_pandas()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise _damaged(path, first_line(error)) from None
    if table.columns.has_duplicates:
        raise _damaged(path, "a column stands twice")
    for column, least in (("prompt_idx", 0), ("seg_idx", -1)):
        if column in table:
            values = table[column].fillna(-1).to_numpy()
            if not ((values >= least) & (values < _MOST_ROWS) & (values == values.round())).all():
                raise _damaged(path, f"a line's {column} is not a count")
            table[column] = values.astype(int)
    return table


def _damaged(path: Path, fault: str) -> JaxfidError:
    return JaxfidError(f"Cannot read {path}: {fault}. Fetch the release again.")


def _layout(lines: pd.DataFrame, path: Path) -> Layout:
    """The first layout has no column of its own, so any that is new to it rules it out."""
    if not (lacking := [name for name in _COMMON if name not in lines]):
        for layout, marks in _MARKS.items():
            if all(name in lines for name in marks):
                return layout
        if all(name in _COMMON or _MEASURED.fullmatch(name) for name in lines.columns):
            return "first"
        lacking = [name for name in _MARKS["later"] if name not in lines]
    raise JaxfidError(
        f"{path} is in a layout that jaxfid does not know: it has the columns "
        f"{listed([name[:40] for name in lines.columns], 12)}, and lacks {listed(lacking)}. Fetch "
        "the release again, at a commit that docs/paper.md names."
    )


def segments_with_text(path: Path) -> dict[Path, pd.DataFrame]:
    """Nothing for a file that is absent, or of a layout that has no text."""
    if path.exists() and _layout(lines := _read_table(path), path) == "later":
        return {path: _later_segments(lines, path)}
    return {}


def _segments(lines: pd.DataFrame, layout: Layout, path: Path, is_local: bool) -> pd.DataFrame:
    """Indexed by line.

    In the first release (commit 43184f8), an API model's `seg_idx` counts the system prompt's
    segments and then the user's. A local model's line holds two segments: one of the user's for
    attention, and one of the system prompt's for everything else.
    """
    if layout == "later":
        return _later_segments(lines, path)
    if layout == "export":
        return lines.rename(columns={"prompt_idx": "row"})[SEGMENT_KEY]
    task, unit = path.parts[-3:-1]
    if not (system := SYSTEM_SEGMENTS.get(task, {}).get(unit)):
        raise JaxfidError(
            f"The length of the authors' {task} system prompt in {unit}s is not "
            "known, so its segments cannot be told from the user's. Use another task or unit."
        )
    index, total = lines["seg_idx"], lines["n_segments"]
    keys, before = lines[["prompt_idx"]].set_axis(["row"], axis=1), 0 if is_local else system
    of_system = keys.assign(role="system", count=system, ordinal=index)[index < system]
    of_user = keys.assign(role="user", count=total - before, ordinal=index - before)
    of_user = of_user[index < total if is_local else index >= system]
    return pd.concat([of_system, of_user]).astype({"count": int}).sort_index(kind="stable")


def _later_segments(lines: pd.DataFrame, path: Path) -> pd.DataFrame:
    rows, role, ordinal = lines["prompt_idx"], lines["message_role"], lines["message_seg_idx"]
    if strange := sorted(set(role.unique()) - set(ROLES)):
        raise _damaged(path, f"the message_role {strange[0][:40]!r} is neither system nor user")
    in_user, before = role == "user", lines["seg_idx"] - ordinal
    system = before.where(in_user).groupby(rows).transform("max")
    # Words are a sample, so a row may have no line of the user's. Its system prompt is the others'.
    usual = system.mode().iloc[0] if in_user.any() else ordinal.max() + 1
    system = system.fillna(usual)
    count = (lines["n_segments"] - system).where(in_user, system)
    sound = (before == system.where(in_user, 0)) & (ordinal >= 0) & (ordinal < count)
    if not sound.all():
        raise _damaged(
            path,
            f"in row {rows[~sound].iloc[0]}, seg_idx, message_seg_idx and n_segments do not count "
            "one system prompt and then one message of the user's",
        )
    keys = {"row": rows, "role": role, "count": count.astype(int), "ordinal": ordinal.astype(int)}
    return pd.DataFrame(keys).assign(text=lines["segment_text"], answer=lines["answer"])


def _failures(lines: pd.DataFrame, of: str) -> pd.Series:
    """Why each line's "original" or "segment" has no result; empty where it has one."""
    causes = pd.Series("", lines.index)
    if (available := lines.get(f"{of}_result_available")) is not None:
        causes = causes.mask(available.eq(False), "no result")
    if (status := lines.get(f"{of}_request_status")) is not None:
        status = status.str.strip().str.lower()
        # The status has the last word: a reply that hid a label did not fail.
        causes = causes.mask(status != "", status.replace("ok", ""))
    return causes


def _blank_failures(
    lines: pd.DataFrame, rows: Int[np.ndarray, " rows"], original: Values, edited: Values
) -> list[Note]:
    """Takes out whatever stands for a failed request. The notes tell those from hidden labels."""
    by_prompt = _failures(lines, "original").groupby(lines["prompt_idx"]).max()
    by_segment = _failures(lines, "segment").set_axis(lines["prompt_idx"])
    parts, notes, hidden = [by_prompt.reindex(rows, fill_value=""), by_segment], [], 0
    for values, causes in zip((original, edited), parts, strict=True):
        failed = (causes != "").to_numpy()
        for block in values.values():
            block[failed] = np.nan
        log_probs = values[LOG_PROBS.name].reshape(len(failed), -1, SPELLINGS)
        hidden += int(np.isnan(log_probs[~failed]).all(2).any(1).sum())
    failures = pd.concat([causes[causes != ""] for causes in parts])
    for cause, variants in failures.groupby(failures):
        count, where = counted(len(variants), "variant"), listed(sorted(set(variants.index)))
        notes.append(Note("unanswered", f"no score for {count} ({cause!s:.40}), in rows {where}"))
    if hidden:
        text = f"the reply to {counted(hidden, 'variant')} did not list every label"
        notes.append(Note("unlisted_label", text))
    return notes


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
    # A line that stood twice would be summed.
    if by_label and (twice := tokens.filter(["label", "token"]).assign(at=rows).duplicated()).any():
        raise _damaged(path, f"a score of row {tokens['prompt_idx'][twice].iloc[0]} stands twice")
    values = tokens["logprob"].to_numpy(float)
    if (impossible := values > _ROUNDING).any():
        row = tokens["prompt_idx"][impossible].iloc[0]
        raise _damaged(path, f"a log-probability of row {row} is above 0")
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
