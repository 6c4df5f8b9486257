"""How score caches are named, so that those of earlier releases are still found."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxfid.core import Readout


def where_set(**options: Any) -> dict[str, Any]:
    """An option that came later counts in a name only where it is set."""
    return {key: value for key, value in options.items() if value}


def with_first_alias(alias: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Version 1.0.0 had one rule of label tokens, and did not name it."""
    return [alias, {key: value for key, value in alias.items() if key != "rule"}]


def without_rule(readout: Readout) -> Readout:
    """For the same reason, an alias is filed under the readout as it is with the default rule."""
    return replace(readout, rule=Readout.rule)
