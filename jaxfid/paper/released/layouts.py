"""The layouts of the released files, which their columns tell apart, and each one's segments."""

import re
from collections.abc import Collection
from enum import Enum
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from jaxtyping import Float

from jaxfid.core import SPELLINGS, Note
from jaxfid.core.errors import JaxfidError, counted, first_line, listed
from jaxfid.study.scores import Values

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


class Layout(Enum):
    #: Segments are only numbered, and the number means three things.
    FIRST = "first"
    #: Each segment states its role and its text.
    LATER = "later"
    #: jaxfid's own, which states the role.
    EXPORT = "export"


_COMMON = ("prompt_idx", "answer", "seg_idx", "n_segments")
_OWN = {
    Layout.EXPORT: ("role", "ordinal", "count"),
    Layout.LATER: ("message_role", "message_seg_idx", "segment_text"),
}
_MEASURED = re.compile(r"attention_\w+|w_norm|\w+_(pre|post)norm|\w+_completion_logprob")

_MOST_ROWS = 10**7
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


def layout_of(columns: Collection[str], path: Path) -> Layout:
    """The first layout has no column of its own, so any that is new to it rules it out."""
    strange = [name for name in columns if name not in _COMMON and not _MEASURED.fullmatch(name)]
    if not (lacking := [name for name in _COMMON if name not in columns]):
        for layout, marks in _OWN.items():
            if all(name in columns for name in marks):
                return layout
        if not strange:
            return Layout.FIRST
        lacking = [name for name in _OWN[Layout.LATER] if name not in columns]
    raise JaxfidError(
        f"{path} is in a layout that jaxfid does not know: it has the columns "
        f"{listed([name[:40] for name in columns], 12)}, and lacks {listed(lacking)}. Fetch the "
        "release again, at a commit that docs/paper.md names."
    )


def path_of(folder: Path, stem: str) -> Path:
    plain = folder / f"{stem}.tsv"
    return plain if plain.exists() else folder / f"{stem}.tsv.gz"


def read_table(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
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
        raise damaged(path, first_line(error)) from None
    if table.columns.has_duplicates:
        raise damaged(path, "a column stands twice")
    for column, least in (("prompt_idx", 0), ("seg_idx", -1)):
        if column in table:
            values = table[column].fillna(-1).to_numpy()
            if not ((values >= least) & (values < _MOST_ROWS) & (values == values.round())).all():
                raise damaged(path, f"a line's {column} is not a count")
            table[column] = values.astype(int)
    return table


def damaged(path: Path, fault: str) -> JaxfidError:
    return JaxfidError(f"Cannot read {path}: {fault}. Fetch the release again.")


# In the first release (commit 43184f8), `seg_idx` counts the system prompt's segments and then the
# user's in the files of API models. In those of local models it counts the user's for attention,
# and the system prompt's for everything else.


def system_count(task: str, unit: str) -> int:
    if unit not in SYSTEM_SEGMENTS.get(task, {}):
        raise JaxfidError(
            f"The length of the authors' {task} system prompt in {unit}s is not "
            "known, so its segments cannot be told from the user's. Use another task or unit."
        )
    return SYSTEM_SEGMENTS[task][unit]


def api_segments(lines: pd.DataFrame, system: int) -> pd.DataFrame:
    index = lines["seg_idx"].to_numpy()
    return pd.DataFrame(
        {
            "row": lines["prompt_idx"],
            "role": pd.Index(ROLES).take((index >= system).astype(int)),
            "count": np.where(index < system, system, lines["n_segments"] - system).astype(int),
            "ordinal": np.where(index < system, index, index - system),
        }
    )


def local_segments(
    lines: pd.DataFrame, count: int, ablated: Values, attention: Values
) -> tuple[pd.DataFrame, Values]:
    """Each line holds two segments: one of the system prompt's `count`, and one of the user's."""
    keys = pd.DataFrame({"row": lines["prompt_idx"], "ordinal": lines["seg_idx"]})
    system = np.flatnonzero(lines["seg_idx"] < count)
    user = np.flatnonzero(lines["seg_idx"] < lines["n_segments"])
    parts = [
        keys.iloc[system].assign(role="system", count=count),
        keys.iloc[user].assign(role="user", count=lines["n_segments"].iloc[user].astype(int)),
    ]
    values = {}
    for name, block in (ablated | attention).items():
        values[name] = np.full((len(system) + len(user), block.shape[1]), np.nan)
        if name in ablated:
            values[name][: len(system)] = block[system]
        else:
            values[name][len(system) :] = block[user]
    return pd.concat([part[SEGMENT_KEY] for part in parts], ignore_index=True), values


# The later layout states each segment's role and text, and each call's fate.


def later_segments(lines: pd.DataFrame, path: Path) -> pd.DataFrame:
    """With the columns of `SEGMENT_KEY`."""
    rows, role, ordinal = lines["prompt_idx"], lines["message_role"], lines["message_seg_idx"]
    if strange := sorted(set(role.unique()) - set(ROLES)):
        raise damaged(path, f"the message_role {strange[0][:40]!r} is neither system nor user")
    in_user, before = role == "user", lines["seg_idx"] - ordinal
    system = before.where(in_user).groupby(rows).transform("max")
    # Words are a sample, so a row may have no line of the user's. Its system prompt is the others'.
    usual = system.mode().iloc[0] if in_user.any() else ordinal.max() + 1
    system = system.fillna(usual)
    count = (lines["n_segments"] - system).where(in_user, system)
    sound = (before == system.where(in_user, 0)) & (ordinal >= 0) & (ordinal < count)
    if not sound.all():
        raise damaged(
            path,
            f"in row {rows[~sound].iloc[0]}, seg_idx, message_seg_idx and n_segments do not count "
            "one system prompt and then one message of the user's",
        )
    return pd.DataFrame(
        {"row": rows, "role": role, "count": count.astype(int), "ordinal": ordinal.astype(int)}
    )


def failures(lines: pd.DataFrame, of: str) -> pd.Series:
    """Why each line's "original" or "segment" has no result; empty where it has one."""
    causes = pd.Series("", lines.index)
    if (available := lines.get(f"{of}_result_available")) is not None:
        causes = causes.mask(available.eq(False), "no result")
    if (status := lines.get(f"{of}_request_status")) is not None:
        status = status.str.strip().str.lower()
        # The status has the last word: a reply that hid a label did not fail.
        causes = causes.mask(status != "", status.replace("ok", ""))
    return causes


def failure_notes(causes: pd.Series, log_probs: Float[np.ndarray, "variants slots"]) -> list[Note]:
    """Failed requests, apart from those that hid a label. `causes` is indexed by data row."""
    failed = causes[causes != ""]
    notes = []
    for cause, variants in failed.groupby(failed):
        count, rows = counted(len(variants), "variant"), listed(sorted(set(variants.index)))
        notes.append(Note("unanswered", f"no score for {count} ({cause!s:.40}), in rows {rows}"))
    unlisted = np.isnan(log_probs).reshape(len(log_probs), -1, SPELLINGS).all(2).any(1)
    if hidden := int((unlisted & (causes == "").to_numpy()).sum()):
        text = f"the reply to {counted(hidden, 'variant')} did not list every label"
        notes.append(Note("unlisted_label", text))
    return notes
