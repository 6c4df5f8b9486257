"""The authors' later layout, which states each segment's role and text, and each call's fate."""

from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.core import SPELLINGS
from jaxfid.core.errors import counted, listed
from jaxfid.paper.released.layouts import ROLES, damaged


def segments_of(lines: pd.DataFrame, path: Path) -> pd.DataFrame:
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


def notes_on(causes: pd.Series, log_probs: Float[np.ndarray, "variants slots"]) -> list[str]:
    """Failed requests, apart from those that hid a label. `causes` is indexed by data row."""
    failed = causes[causes != ""]
    notes = [
        f"no score for {counted(len(own), 'variant')} ({cause!s:.40}), in rows "
        f"{listed(sorted(set(own.index)))}"
        for cause, own in failed.groupby(failed)
    ]
    unlisted = np.isnan(log_probs).reshape(len(log_probs), -1, SPELLINGS).all(2).any(1)
    if hidden := int((unlisted & (causes == "").to_numpy()).sum()):
        notes.append(f"the reply to {counted(hidden, 'variant')} did not list every label")
    return notes
