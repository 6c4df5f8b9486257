"""`audit.earlier`: each figure against an earlier audit's, on the prompts that both have."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxfid.auditing.decision import signed_root
from jaxfid.auditing.part import VerdictPart
from jaxfid.auditing.record import Record, Values
from jaxfid.auditing.words import is_of_replies, joined
from jaxfid.core.digits import share
from jaxfid.core.errors import counted
from jaxfid.stats.agreement import agree, present
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.stats.shares import Estimate, gain_of, paired_difference
from jaxfid.study.study import Study

COLUMNS = [
    *("level", "figure", "candidate", "earlier_candidate", "earlier", "now"),
    *("difference", "lo", "hi", "prompts", "change", "reason"),
]
_FIGURES = {
    "fidelity": "{level} fidelity",
    "top1": "share of right top segments",
    "same_label": "share of the same labels",
}
_BY_INTERNALS = ("top1", "cross-level")
_MATCHED_BY = {
    "id": "their ids",
    "whole": "their text",
    "text": "their text",
    "row": "their row numbers",
}
#: Scores that are run again differ by rounding, which is no change.
_ROUNDING = 1e-4
_MOST_SENTENCES = 6


def change(earlier: Record, now: Record, study: Study, names: Mapping[str, str]) -> VerdictPart:
    """Both audits are resampled by the same prompts, so that the luck of the rows cancels."""
    key = _key(earlier.prompts, now.prompts)
    places = _places(earlier.prompts, now.prompts, key)
    partners = _partners(earlier, now)
    # Any two tasks have row numbers in common, and many have ids.
    other_task = earlier.task != now.task and not _shared_text(earlier.prompts, now.prompts)
    lines: list[dict[str, object]] = []
    for (level, name), values in now.values.items():
        line: dict[str, object] = {"level": level, "candidate": name}
        line["earlier_candidate"] = partners.get(name)
        before = earlier.values.get((level, partners.get(name, name)))
        if other_task:
            reason = f"it is of the task {earlier.task}, and shares no text with {now.task}"
            lines.append(line | {"figure": "fidelity", "reason": reason})
        elif before is None or before.metric != values.metric or before.x.ndim != values.x.ndim:
            reason = "the earlier audit has no such figure"
            lines.append(line | {"figure": "fidelity", "reason": reason})
        else:
            lines += [line | one for one in _figures(before, values, places, study)]
    table = pd.DataFrame(lines, columns=COLUMNS).astype({"prompts": "Int64"})
    return VerdictPart(table, list(_sentences(table, earlier, now, key, names)))


def _key(earlier: pd.DataFrame, now: pd.DataFrame) -> str:
    """A changed template changes every text, and then only the rows' numbers are left."""
    if _share_any(earlier, now, "id"):
        return "id"
    return _shared_text(earlier, now) or "row"


def _shared_text(earlier: pd.DataFrame, now: pd.DataFrame) -> str | None:
    """The column by whose text some prompts match. Rows may all ask the same, of documents in
    their system prompts, and then only the whole tells them apart."""
    telling = all(one["text"].nunique() == one["whole"].nunique() for one in (earlier, now))
    key = "text" if telling else "whole"
    return key if _share_any(earlier, now, key) else None


def _share_any(earlier: pd.DataFrame, now: pd.DataFrame, key: str) -> bool:
    return bool(earlier[key].dropna().isin(now[key].dropna()).any())


def _places(earlier: pd.DataFrame, now: pd.DataFrame, key: str) -> Int[np.ndarray, " earlier"]:
    """The index of each earlier prompt among today's, or -1. Repeats are matched in order."""

    def keys(prompts: pd.DataFrame) -> pd.MultiIndex:
        own = prompts[key].astype(str).fillna("")
        return pd.MultiIndex.from_arrays([own, own.groupby(own).cumcount()])

    return np.where(earlier[key].notna(), keys(now).get_indexer(keys(earlier)), -1)


def _partners(earlier: Record, now: Record) -> dict[str, str]:
    """Each candidate's earlier self. If just one came and one went, it took that one's place."""
    old, new = ({name for _, name in one.values} for one in (earlier, now))
    partners = {name: name for name in old & new}
    if len(old - new) == len(new - old) == 1:
        partners[(new - old).pop()] = (old - new).pop()
    return partners


def _figures(
    before: Values, now: Values, places: Int[np.ndarray, " earlier"], study: Study
) -> Iterator[dict[str, object]]:
    count, sides = len(study.answers), [(before, places[before.prompt]), (now, now.prompt)]
    usable = [present(one.x) & present(one.y) & (prompt >= 0) for one, prompt in sides]
    held = [np.isin(range(count), p[rows]) for (_, p), rows in zip(sides, usable, strict=True)]
    both, draws = held[0] & held[1], []
    for (one, prompt), rows in zip(sides, usable, strict=True):
        at = rows & both[prompt]
        root = signed_root(
            agree([(one.x[at], one.y[at])], study.cluster[prompt[at]], study.weights)
        )
        # With its sign, or a candidate that turned against the target would look no worse.
        draws.append((root * np.abs(root))[0])
    if is_of_replies(now.metric):
        yield {"figure": "fidelity", "reason": "sampled fidelity is not compared between audits"}
    else:
        prompts = len(np.unique(study.cluster[both]))
        yield _line("fidelity", draws[0][0], paired_difference(draws[1] - draws[0], prompts))
    for figure, marks in now.marks.items():
        old = np.full(count, np.nan)
        old[places[places >= 0]] = before.marks[figure][places >= 0]
        if (gain := gain_of(marks, old, study.cluster, study.weights)).prompts:
            yield _line(figure, old[np.isfinite(old + marks)].mean(), gain)


def _line(figure: str, earlier: float, gain: Estimate) -> dict[str, object]:
    line: dict[str, object] = {"figure": figure, "prompts": gain.prompts}
    if gain.prompts < FEWEST_PROMPTS:
        shared = counted(gain.prompts, "prompt")
        return line | {"reason": f"they share {shared}, and {FEWEST_PROMPTS} are needed"}
    if np.isnan(gain.value):
        return line | {"reason": "a signal is constant on the prompts that they share"}
    verdict = "better" if gain.lo > 0 else "worse" if gain.hi < 0 else "unclear"
    return line | {
        "earlier": earlier,
        "now": earlier + gain.value,
        "difference": gain.value,
        "lo": gain.lo,
        "hi": gain.hi,
        "change": verdict if abs(gain.value) > _ROUNDING else "unclear",
    }


def _sentences(
    table: pd.DataFrame, earlier: Record, now: Record, key: str, names: Mapping[str, str]
) -> Iterator[str]:
    compared = table.dropna(subset="change")
    if compared.empty:
        why = table["reason"].iloc[0] if len(table) else "this audit has no figure"
        yield f"Nothing could be compared with the earlier audit: {why}."
        return
    moved = compared[compared["change"] != "unclear"]
    other = f" of {earlier.target}" if earlier.target != now.target else ""
    counts = [
        f"{counted(n, 'figure')} got {word}" for word, n in moved["change"].value_counts().items()
    ]
    yield (
        f"Against the earlier audit{other}, on up to {compared['prompts'].max():,} prompts matched "
        f"by {_MATCHED_BY[key]}, {joined(counts) if counts else 'no figure clearly changed'}."
    )
    if now.prompts["text"].notna().any() and not _shared_text(earlier.prompts, now.prompts):
        yield (
            "No prompt reads as it did then. Unless these are the same rows in another wording, a "
            "difference may come from the rows themselves."
        )
    for line in moved.sort_values("difference").head(_MOST_SENTENCES).to_dict("records"):
        who, what = names[line["candidate"]], _FIGURES[line["figure"]].format(level=line["level"])
        if line["earlier_candidate"] != line["candidate"]:
            who += f", in place of {line['earlier_candidate']}"
        what += " by its internals" if (line["figure"], line["level"]) == _BY_INTERNALS else ""
        if line["figure"] == "fidelity":
            ends = f"{line['earlier']:.3f} to {line['now']:.3f}"
            gap = f"{line['lo']:+.3f} to {line['hi']:+.3f}"
        else:
            ends = f"{share(line['earlier'])} to {share(line['now'])}"
            gap = f"{100 * line['lo']:+.1f} to {100 * line['hi']:+.1f} points"
        moves = "rose" if line["change"] == "better" else "fell"
        yield f"For {who}, the {what} {moves} from {ends} (95% interval of the change: {gap})."
