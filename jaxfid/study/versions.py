"""Keeps a study to one snapshot of each served model, and names the others.

A score cache is of one period. In it, a snapshot is a version with the parameters that were pinned.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxfid.core import ModelInfo, Note
from jaxfid.core.errors import counted, listed
from jaxfid.core.scorer import Served
from jaxfid.store.parts import Parts, Records
from jaxfid.study.study import Study

_SNAPSHOT = ["version", "pinned"]


@dataclass(frozen=True)
class Selection:
    """`left_out` marks the scores of other versions. `details` are for the manifest."""

    left_out: Bool[np.ndarray, " keys"]
    notes: list[Note]
    details: dict[str, Any]


def choose(
    cache: Parts,
    records: Records,
    keys: Sequence[str],
    owners: Int[np.ndarray, " keys"],
    asked: str | None,
) -> bool:
    """Sets the cache's version: the one asked for, or else the one with the most usable scores.
    Returns whether `records`, those of `keys`, must then be read again.

    `owners` gives the place of each key's unedited prompt. A choice stands, so that studies of
    one cache, such as those under several system prompts, can be compared.
    """
    if cache.preferred is not None or (scores := _served(records)).empty:
        return False
    snapshots = _ranked(scores, owners)
    named = [snapshot for snapshot in snapshots if snapshot.version == asked]
    cache.preferred = (named or snapshots)[0]
    if asked and not named:  # Its scores may lie under newer ones.
        cache.preferred = replace(snapshots[0], version=asked)
        if asked not in cache.read(keys).served["version"]:
            cache.preferred = snapshots[0]
    return [cache.preferred] != snapshots or bool((records.status != "ok").any())


def select(
    records: Records, kept: Served | None, rows: Sequence[int | str], asked: str | None
) -> Selection:
    """`rows` names each record's data row."""
    scores, left_out = _served(records), np.zeros(len(rows), bool)
    if kept is None or scores.empty:
        return Selection(left_out, [], {})
    is_kept = (scores["version"] == kept.version) & (scores["pinned"] == kept.pinned)
    left_out[scores.index[~is_kept]] = True
    mixed_pins = bool((scores["pinned"] != kept.pinned).any())
    name, spans, notes = _name(kept, mixed_pins), _spans(scores), []
    if left_out.any():
        text = (
            f"its replies came from {_described(spans, mixed_pins)}. The figures rest on {name} "
            f"alone, which leaves out {counted(int(left_out.sum()), 'score')}, in rows "
            f"{listed(sorted(set(np.asarray(rows)[left_out].tolist())))}. api.version=NAME chooses "
            "another version, and api.update_version=true asks again for all but the newest"
        )
        notes.append(Note("mixed_versions", text))
    if asked and asked != kept.version:
        text = f"no score is of api.version={asked}, so the figures rest on {name}"
        notes.append(Note("version_absent", text))
    backends = scores["backend"][is_kept & (scores["backend"] != "")].value_counts()
    if len(backends) > 1:
        shares = [f"{backend} ({counted(count, 'score')})" for backend, count in backends.items()]
        text = (
            f"{name} answered under the system fingerprints {listed(shares)}. They are pooled, "
            "since a service spreads one model over several; api.repeat=true measures the noise"
        )
        notes.append(Note("pooled_fingerprints", text))
    if "top_k" in kept.pinned and "fp_ollama" in backends:
        text = (
            "Ollama ignores top_k, min_p and repetition_penalty in a request, so the replies were "
            "drawn at its own. Set top_k 0, min_p 0 and repeat_penalty 1 in the Modelfile"
        )
        notes.append(Note("unpinned", text))
    details = {
        "served_as": sorted(set(scores["version"]) - {""}),
        "system_fingerprints": sorted(set(scores["backend"]) - {""}),
        "served_version": kept.version or None,
        "served_pins": kept.pinned,
        "served_periods": spans,
    }
    return Selection(left_out, notes, details)


def with_last_check(info: ModelInfo, keys: Sequence[str], rows: Sequence[int | str]) -> ModelInfo:
    """With a note of what `api.refresh=N` found, and the rows that changed label by their names."""
    if not (check := info.facts.last_check) or check["changed"] is None:
        return info
    labels = check.get("relabelled", {})
    changes = [
        {"row": row, "then": labels[key][0], "now": labels[key][1]}
        for key, row in zip(keys, rows, strict=True)
        if key in labels
    ]
    text = f"{counted(check['prompts'], 'prompt')} asked again on {check['date'][:10]}: "
    if labels:
        chance = round(check["by_chance"], 1)
        named = listed(["row {row} from {then} to {now}".format(**row) for row in changes], 20)
        text += f"{len(labels):,} changed label, against {chance:g} by chance"
        text += f" ({named}); " if named else "; "
    text += check["evidence"]
    note = Note("no_drift", f"no change beyond its noise shows in {text}", "info")
    if check["changed"]:
        advice = "The figures rest on the stored replies; api.refresh=true asks for all again"
        note = Note("drift", f"it has changed, by {text}. {advice}")
    details = {**info.details, "last_check": {**check, "relabelled": changes}}
    return replace(info, notes=(*info.notes, note), details=details)


def mixture(records: Records) -> str | None:
    """Each version with its count and dates, if there are several."""
    scores = _served(records)
    spans = _spans(scores)
    return _described(spans, scores["pinned"].nunique() > 1) if len(spans) > 1 else None


def _served(records: Records) -> pd.DataFrame:
    """A line for each score that names its snapshot, indexed by its place."""
    return pd.DataFrame(records.served)[records.status == "ok"].dropna()


def _ranked(scores: pd.DataFrame, owners: Int[np.ndarray, " keys"]) -> list[Served]:
    """An edit's score is of use only beside an original of its snapshot. Ties: the newest."""
    originals = scores.reindex(owners[scores.index]).set_axis(scores.index)
    usable = (scores[_SNAPSHOT] == originals[_SNAPSHOT]).all(axis=1)
    totals = scores.assign(usable=usable).groupby(_SNAPSHOT).agg({"usable": "sum", "date": "max"})
    return [Served(*snapshot) for snapshot in totals.sort_values(["usable", "date"]).index[::-1]]


def _spans(scores: pd.DataFrame) -> list[dict[str, Any]]:
    """Each version with its number of scores, and their first and last dates."""
    spans = []
    for (version, pinned), group in scores.groupby(_SNAPSHOT):
        dates = sorted(date[:16].replace("T", " ") for date in group["date"] if date) or [None]
        span = {"version": version, "pinned": pinned, "scores": len(group)}
        spans.append(span | {"first": dates[0], "last": dates[-1]})
    return sorted(spans, key=lambda span: span["first"] or "")


def _described(spans: Sequence[Mapping[str, Any]], with_pins: bool) -> str:
    texts = []
    for span in spans:
        dates = " to ".join(dict.fromkeys(filter(None, (span["first"], span["last"]))))
        name = _name(Served(span["version"], span["pinned"]), with_pins)
        when = f"{dates} UTC" if dates else "undated"
        texts.append(f"{name} ({counted(span['scores'], 'score')}, {when})")
    return " and ".join(texts)


def _name(snapshot: Served, with_pins: bool) -> str:
    name = snapshot.version or "an unnamed version"
    return f"{name} with {snapshot.pinned or 'nothing'} pinned" if with_pins else name


def provenance(study: Study) -> list[Note]:
    """For each API model: when the replies behind its figures were given, and by which version."""
    notes = []
    for name, shown in study.names.items():
        facts = study.models[name].info.facts
        kept = [facts.served_version or "", facts.served_pins]
        spans = [span for span in facts.served_periods if [span[key] for key in _SNAPSHOT] == kept]
        if described := _described(spans, with_pins=False):
            text = f"The figures of {shown} rest on replies from {described}."
            notes.append(Note("provenance", text, "info"))
    return notes
