"""What exists only to find and to open the data that earlier releases stored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxfid.core import Readout
from jaxfid.store.replies import Replies

#: Version 1.1.0 kept a server's profile among its replies, under keys of the form `prefix:name`.
#: These give the profile's field for each prefix.
_SETS = {"worked": "worked", "labelled": "labelled", "failed": "failed_rows"}
_MAPS = {
    "continues": "continues_prefills",
    "control": "control_tokens",
    "pinned": "pinned",
    "lengths": "lengths",
}


def where_set(**options: Any) -> dict[str, Any]:
    """An option that came later counts in a name only where it is set."""
    return {key: value for key, value in options.items() if value}


def with_first_alias(alias: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Version 1.0.0 had one rule of label tokens, and did not name it."""
    return [alias, {key: value for key, value in alias.items() if key != "rule"}]


def without_rule(readout: Readout) -> Readout:
    """For the same reason, an alias is filed under the readout as it is with the default rule."""
    return replace(readout, rule=Readout.rule)


def profile_in(log: Replies) -> dict[str, Any]:
    """As `profile.json` would hold it."""
    profile: dict[str, Any] = {"most_given": 2 if "choices:several" in log else 1}
    for key in log:
        prefix, _, name = key.partition(":")
        if prefix in _SETS:
            profile.setdefault(_SETS[prefix], []).append(name)
        elif prefix in _MAPS:
            profile.setdefault(_MAPS[prefix], {})[name] = log.newest(key)
        elif prefix == "singly":
            profile.setdefault("refused_choices", []).append(int(name))
    return profile


def write_order(log: Replies, key: str) -> tuple[float, int]:
    """Version 1.0.0 did not date its replies. This sorts them as far as the files still show it."""
    path, offset = log.place(key)
    return path.stat().st_mtime, offset
