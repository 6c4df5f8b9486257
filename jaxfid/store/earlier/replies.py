"""What earlier versions stored of API models."""

from typing import Any

from jaxfid.core import Readout
from jaxfid.store.replies import Replies
from jaxfid.store.store import ScoreCache, Store

#: Version 1.1.0 kept a server's profile among its replies, under keys of the form `prefix:name`.
#: These give the profile's field for each prefix.
_SETS = {"worked": "worked", "labelled": "labelled", "failed": "failed_rows"}
_MAPS = {
    "continues": "continues_prefills",
    "control": "control_tokens",
    "pinned": "pinned",
    "lengths": "lengths",
}


def profile_in(log: Replies) -> dict[str, Any]:
    """As `profile.json` would hold it."""
    profile: dict[str, Any] = {"gives_several": "choices:several" in log}
    for key in log:
        prefix, _, name = key.partition(":")
        if prefix in _SETS:
            profile.setdefault(_SETS[prefix], []).append(name)
        elif prefix in _MAPS:
            profile.setdefault(_MAPS[prefix], {})[name] = log.newest(key)
        elif prefix == "singly":
            profile.setdefault("refused_choices", []).append(int(name))
    return profile


def first_scores(store: Store, asking: str, readout: Readout) -> ScoreCache:
    """Version 1.0.0 named a model's scores by its server and request options alone."""
    return store.scores(asking, readout)


def write_order(log: Replies, key: str) -> tuple[float, int]:
    """Version 1.0.0 did not date its replies. This sorts them as far as the files still show it."""
    path, offset = log.place(key)
    return path.stat().st_mtime, offset
