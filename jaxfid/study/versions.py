"""Keeps a study to one served version of each model, and names the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxfid.core import ModelInfo
from jaxfid.core.errors import counted, listed
from jaxfid.core.scorer import Served
from jaxfid.scorers.remote.cache import Cache
from jaxfid.store.parts import Parts, Records
from jaxfid.store.store import Store
from jaxfid.study.study import Study

_SOURCE = ["version", "pinned"]


@dataclass(frozen=True)
class Selection:
    """`left_out` marks the scores of other versions. `details` are for the manifest."""

    left_out: Bool[np.ndarray, " keys"]
    notes: list[str]
    details: dict[str, Any]


def are_recorded(records: Records) -> bool:
    return not _served(records).empty


def choose(
    shelf: Parts, keys: Sequence[str], owners: Int[np.ndarray, " keys"], asked: str | None
) -> None:
    """Sets the shelf's version: the one asked for, or else the one with the most usable scores.

    `owners` gives the place of each key's unedited prompt. A choice stands, so that studies of
    one shelf, such as those under several system prompts, can be compared.
    """
    if shelf.preferred is not None:
        return
    sources = _ranked(_served(shelf.read(keys)), owners)
    named = [source for source in sources if source.version == asked]
    shelf.preferred = (named or sources)[0]
    if asked and not named:  # Its scores may lie under newer ones.
        shelf.preferred = replace(sources[0], version=asked)
        if asked not in shelf.read(keys).served["version"]:
            shelf.preferred = sources[0]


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
    name, periods, notes = _name(kept, mixed_pins), _periods(scores), []
    if left_out.any():
        notes.append(
            f"its replies came from {_described(periods, mixed_pins)}. The figures rest on {name} "
            f"alone, which leaves out {counted(int(left_out.sum()), 'score')}, in rows "
            f"{listed(sorted(set(np.asarray(rows)[left_out].tolist())))}. api.version=NAME chooses "
            "another version, and api.update_version=true asks again for all but the newest"
        )
    if asked and asked != kept.version:
        notes.append(f"no score is of api.version={asked}, so the figures rest on {name}")
    backends = scores["backend"][is_kept & (scores["backend"] != "")].value_counts()
    if len(backends) > 1:
        shares = [f"{one} ({counted(count, 'score')})" for one, count in backends.items()]
        notes.append(
            f"{name} answered under the system fingerprints {listed(shares)}. They are pooled, "
            "since a service spreads one model over several; api.repeat=true measures the noise"
        )
    details = {
        "served_as": sorted(set(scores["version"]) - {""}),
        "system_fingerprints": sorted(set(scores["backend"]) - {""}),
        "served_version": kept.version or None,
        "served_pins": kept.pinned,
        "served_periods": periods,
    }
    return Selection(left_out, notes, details)


def unsorted_versions(info: ModelInfo, records: Records, store: Store) -> list[str]:
    """A warning for a shelf whose scores do not say which version gave them."""
    details = info.details
    recorded = are_recorded(records) or not (records.status == "ok").any()
    if recorded or not {"served_as", "provider", "model", "base_url", "vertex"} <= details.keys():
        return []
    # Such a shelf lists only the versions of its last run; the replies hold them all.
    identity = [details[key] for key in ("provider", "model", "base_url", "vertex")]
    replies = pd.DataFrame(map(vars, Cache(store, identity).everything_served()))
    if len(replies) and replies["version"].nunique() > 1:
        versions = _described(_periods(replies.assign(pinned="")), with_pins=False)
    elif len(details["served_as"]) > 1:
        versions = " and ".join(details["served_as"])
    else:
        return []
    return [
        f"the store holds replies from {versions}. These scores do not record their version, so "
        "the figures may pool them; command=run sorts them by version, and pays for no reply again"
    ]


def mixture(records: Records) -> str | None:
    """Each version with its count and dates, if there are several."""
    scores = _served(records)
    periods = _periods(scores)
    return _described(periods, scores["pinned"].nunique() > 1) if len(periods) > 1 else None


def _served(records: Records) -> pd.DataFrame:
    """A line for each score that names its source, indexed by its place."""
    return pd.DataFrame(records.served)[records.status == "ok"].dropna()


def _ranked(scores: pd.DataFrame, owners: Int[np.ndarray, " keys"]) -> list[Served]:
    """An edit's score is of use only beside an original from the same source. Ties: the newest."""
    originals = scores.reindex(owners[scores.index]).set_axis(scores.index)
    usable = (scores[_SOURCE] == originals[_SOURCE]).all(axis=1)
    totals = scores.assign(usable=usable).groupby(_SOURCE).agg({"usable": "sum", "date": "max"})
    return [Served(*source) for source in totals.sort_values(["usable", "date"]).index[::-1]]


def _periods(scores: pd.DataFrame) -> list[dict[str, Any]]:
    periods = []
    for (version, pinned), own in scores.groupby(_SOURCE):
        dates = sorted(date[:16].replace("T", " ") for date in own["date"] if date) or [None]
        period = {"version": version, "pinned": pinned, "scores": len(own)}
        periods.append(period | {"first": dates[0], "last": dates[-1]})
    return sorted(periods, key=lambda period: period["first"] or "")


def _described(periods: list[dict[str, Any]], with_pins: bool) -> str:
    texts = []
    for period in periods:
        dates = " to ".join(dict.fromkeys(filter(None, (period["first"], period["last"]))))
        name = _name(Served(period["version"], period["pinned"]), with_pins)
        when = f"{dates} UTC" if dates else "undated"
        texts.append(f"{name} ({counted(period['scores'], 'score')}, {when})")
    return " and ".join(texts)


def _name(source: Served, with_pins: bool) -> str:
    name = source.version or "an unnamed version"
    return f"{name} with {source.pinned or 'nothing'} pinned" if with_pins else name


def provenance(study: Study) -> list[str]:
    """For each API model: when the replies behind its figures were given, and by which version."""
    said = []
    for name, shown in study.names.items():
        details = study.models[name].info.details
        kept = [details.get("served_version") or "", details.get("served_pins")]
        periods = details.get("served_periods", [])
        if own := [one for one in periods if [one[key] for key in _SOURCE] == kept]:
            source = _described(own, with_pins=False)
            said.append(f"The figures of {shown} rest on replies from {source}.")
    return said
