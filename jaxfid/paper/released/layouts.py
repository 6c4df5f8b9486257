"""The layouts of the released files, which their columns tell apart."""

import re
from collections.abc import Collection
from enum import Enum
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from jaxfid.core.errors import JaxfidError, first_line, listed

SEGMENT_KEY = ["row", "role", "count", "ordinal"]
ROLES = ("system", "user")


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
        for layout, own in _OWN.items():
            if all(name in columns for name in own):
                return layout
        if not strange:
            return Layout.FIRST
        lacking = [name for name in _OWN[Layout.LATER] if name not in columns]
    raise JaxfidError(
        f"{path} is in a layout that jaxfid does not know: it has the columns "
        f"{listed([name[:40] for name in columns], 12)}, and lacks {listed(lacking)}. Fetch the "
        "release again, at a commit that docs/released-scores.md names."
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
