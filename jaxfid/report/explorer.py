"""explore.html: every prompt and every model's values, as JSON for its script.

What was not measured is null. A prompt's segments are numbered in the order of its text.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfid.auditing.breakdown import disagreement
from jaxfid.core.errors import visible
from jaxfid.report.html import scripted
from jaxfid.report.painting import Entry, Side, texts
from jaxfid.report.results import Results


def explorer_html(result: Results, unit: str, others: Mapping[str, str]) -> str:
    """`others` are the files of the run's other tasks."""
    painting = result.painting
    study, shown, first = painting.study, painting.shown, painting.shown.reference
    entries = [painting.entry(row) for row in study.answers]
    # The target, or else the first model, and then the others, the leading candidate first.
    leading = [name for case in result.cases[:1] for name in case.models]
    models = [
        _model(painting.sides[name], entries)
        | {"disagreement": name != first and _values(disagreement(result.comparison, shown, name))}
        for name in dict.fromkeys([first, *leading, *study.models])
    ]
    # Each different message once, since prompts share their instructions.
    messages: dict[tuple[str, ...], int] = {}
    prompts = []
    for entry in entries:
        turns = [(who, messages.setdefault(text, len(messages))) for who, text, _ in entry.turns]
        prompts.append(vars(entry) | {"turns": turns})
    estimates = None
    if (stand_in := result.stand_in) and stand_in.sentences:
        predicted = np.full(len(study.segments), np.nan)
        predicted[study.applies(first)] = stand_in.table["predicted"]
        estimates = _by_prompt(predicted, entries)
    data = {
        "unit": unit,
        "legend": {"unit": shown.unit, "kind": study.objective.kind},
        "labels": [] if study.objective.options else list(map(visible, study.objective.labels)),
        "texts": list(messages),
        "prompts": prompts,
        "groups": [(visible(str(name)), texts(column)) for name, column in study.groups.items()],
        "models": models,
        "stand_in": estimates,
    }
    return scripted("explore.html", "explore.js", data, painting=painting, others=others)


def _model(side: Side, entries: Sequence[Entry]) -> dict[str, Any]:
    """Each list has an item for every prompt."""
    # Enough to paint with, however small a model's attributions are.
    digits = max(3, 2 - int(np.floor(np.log10(side.scale)))) if side.scale else 3
    tops = _by_prompt(side.is_top.astype(float), entries)
    model = {
        "name": side.name,
        "scale": side.scale,
        "value": _values(side.values),
        "chosen": side.chosen,
        "attributions": _by_prompt(side.attributions, entries, digits),
        "top": [is_top.index(1) if 1 in is_top else None for is_top in tops],
    }
    if (sources := side.sources) is not None:
        tables = (sources[entry.segments, : len(entry.sentences)].T for entry in entries)
        model["sources"] = [_values(table, digits) for table in tables]
    return model


def _by_prompt(
    values: Float[np.ndarray, " segments"], entries: Sequence[Entry], digits: int = 3
) -> list[list[Any]]:
    rounded = _values(values, digits)
    return [[rounded[segment] for segment in entry.segments] for entry in entries]


def _values(values: Float[np.ndarray, "..."], digits: int = 3) -> list[Any]:
    rounded = values.astype(float).round(digits).astype(object)
    rounded[~np.isfinite(values)] = None
    return list(rounded.tolist())
