"""All that explore.html shows, as plain values for its script. What was not measured is None.

Each list of a `Column` has an entry for every prompt. A prompt's segments are numbered in the order
in which they are read.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.auditing.breakdown import disagreement
from jaxfid.core import Conversation
from jaxfid.core.errors import visible
from jaxfid.report.estimates import StandIn
from jaxfid.report.examples import Legend, colour_scale, speaker, tool_calls_text, top_segments
from jaxfid.report.html import scripted
from jaxfid.report.results import Results
from jaxfid.study.assemble import SENTENCE_LOG_PROBS
from jaxfid.study.attributions import Attributions

Values = list[float | None]
#: A message, cut so that its segments are the pieces at the odd places.
Pieces = tuple[str, ...]


class Turn(NamedTuple):
    #: Empty for the segments that have no text.
    speaker: str
    #: Its place in `Explorer.texts`.
    text: int


@dataclass(frozen=True)
class Entry:
    row: int
    #: The row's id, or else its number.
    name: str
    answer: str | None
    #: The label that is set against the rest.
    explained: str | None
    turns: list[Turn]
    options: list[str]
    #: Those of its response.
    sentences: list[str]
    cut_short: bool


@dataclass(frozen=True)
class Column:
    """One model's values."""

    name: str
    #: The attribution that gets the darkest colour, in every prompt. None if it has none.
    scale: float | None
    value: Values
    chosen: list[str | None]
    attributions: list[Values]
    #: For each sentence of the response, if the model scores single tokens.
    sources: list[list[Values]] | None
    #: Its strongest segment, where there are several, all have a value, and there is no tie.
    top: list[int | None]
    #: With the first model.
    disagreement: Values | None


@dataclass(frozen=True)
class Explorer:
    task: str
    unit: str
    legend: Legend
    #: Whether some text is fixed, and so is never marked as the top.
    has_fixed_text: bool
    labels: list[str]
    #: Each different message once, since prompts share their instructions.
    texts: list[Pieces]
    prompts: list[Entry]
    #: The columns of `audit.by`.
    groups: list[tuple[str, list[str]]]
    #: The target, or else the first model, and then the others, the leading candidate first.
    models: list[Column]
    #: Its estimates, each from a fit that did not see that prompt.
    stand_in: list[Values] | None


def explorer_html(explorer: Explorer, others: Mapping[str, str]) -> str:
    """`others` are the files of the run's other tasks."""
    return scripted("explore.html", "explore.js", explorer, explorer=explorer, others=others)


def make_explorer(result: Results, unit: str) -> Explorer:
    shown, comparison = result.attributions, result.comparison
    study, first = shown.study, shown.reference
    leading = [name for case in result.cases[:1] for name in case.models]
    eligible = result.eligible
    ordered = _InTextOrder(shown, eligible)
    columns = [
        ordered.column(name, None if name == first else disagreement(comparison, shown, name))
        for name in dict.fromkeys([first, *leading, *study.models])
    ]
    prompts, stand_in = list(ordered.entries()), result.stand_in
    return Explorer(
        task=visible(study.task.name),
        unit=unit,
        legend=Legend.of(shown),
        has_fixed_text=not eligible.all(),
        labels=[] if shown.objective.options else list(map(visible, shown.objective.labels)),
        texts=list(ordered.texts),
        prompts=prompts,
        groups=[(visible(str(name)), _texts(column)) for name, column in study.groups.items()],
        models=columns,
        stand_in=ordered.estimates(stand_in, first) if stand_in and stand_in.sentences else None,
    )


class _InTextOrder:
    """A study's segments, prompt by prompt, in the order of the text. `eligible` may be the top."""

    def __init__(self, shown: Attributions, eligible: Bool[np.ndarray, " segments"]) -> None:
        study = self.study = shown.study
        self.shown, self.eligible, self.texts = shown, eligible, dict[Pieces, int]()
        segments = study.segments.reset_index(drop=True).assign(prompt=study.owner)
        valued = np.isfinite(list(shown.by_segment.values())).any(0)
        has_text = segments["start"].notna()
        # Those with no text come last, in the order that they had.
        turns = segments["turn"].astype(float).where(has_text, np.inf)
        segments = segments.assign(turn=turns)[has_text | valued]
        self.segments = segments.sort_values(["prompt", "turn", "start"], kind="stable")
        edges = np.searchsorted(self.segments["prompt"], range(len(study.answers) + 1))
        self.segments["number"] = self.segments.groupby("prompt").cumcount()
        self.spans = list(pairwise(edges.tolist()))

    def entries(self) -> Iterator[Entry]:
        study = self.study
        lines = list(self.segments[["turn", "start", "end", "role", "ordinal"]].itertuples())
        answers, chosen = _texts(study.answer_texts), study.objective.chosen
        explained = None if chosen is None else _texts(study.label_names(chosen))
        for at, (row, (first, last)) in enumerate(zip(study.answers, self.spans, strict=True)):
            prompt = study.conversations.get(row)
            response = (prompt and prompt.completion) or ""
            yield Entry(
                row=int(row),
                name=visible(study.row_name(row)),
                answer=answers[at],
                explained=explained[at] if explained else None,
                turns=[
                    Turn(visible(who), self.texts.setdefault(pieces, len(self.texts)))
                    for who, pieces in _turns(prompt, lines[first:last])
                ],
                options=[visible(option) for option in prompt.options] if prompt else [],
                sentences=[visible(response[a:b]) for a, b in study.response_spans.get(row, ())],
                cut_short=row in study.cut_short,
            )

    def column(self, name: str, gaps: Float[np.ndarray, " prompts"] | None) -> Column:
        study, scores = self.study, self.study.models[name]
        attributions = self.shown.by_segment[name]
        scale = colour_scale(self.shown, name)
        # Enough to paint with, however small a model's attributions are.
        digits = max(3, 2 - int(np.floor(np.log10(scale)))) if scale else 3
        values = _values(attributions[self.segments.index], digits)
        by_sentence = len(study.links) and scores.has(SENTENCE_LOG_PROBS)
        return Column(
            name=study.names[name],
            scale=scale,
            value=_values(self.shown.values[name]),
            chosen=_texts(study.label_names(scores.choice)),
            attributions=[values[first:last] for first, last in self.spans],
            sources=self._sources(name, digits) if by_sentence else None,
            top=self._tops(name),
            disagreement=None if gaps is None else _values(gaps),
        )

    def estimates(self, stand_in: StandIn, target: str) -> list[Values]:
        table = stand_in.table.set_axis(np.flatnonzero(self.study.applies(target)))
        table = table.reindex(self.segments.index)
        values = _values(table["predicted"].to_numpy())
        return [values[first:last] for first, last in self.spans]

    def _sources(self, name: str, digits: int) -> list[list[Values]]:
        study = self.study
        table = study.models[name].sources()[self.segments.index]
        counts = (len(study.response_spans.get(row, ())) for row in study.answers)
        return [
            _values(table[first:last, :count].T, digits)
            for (first, last), count in zip(self.spans, counts, strict=True)
        ]

    def _tops(self, name: str) -> list[int | None]:
        tops = self.segments.loc[np.flatnonzero(top_segments(self.shown, name, self.eligible))]
        numbers = dict(zip(tops["prompt"].tolist(), tops["number"].tolist(), strict=True))
        return [numbers.get(prompt) for prompt in range(len(self.spans))]


def _turns(prompt: Conversation | None, segments: Sequence[Any]) -> Iterator[tuple[str, Pieces]]:
    located = [segment for segment in segments if segment.turn < np.inf]
    for turn, message in enumerate(prompt.turns if prompt else ()):
        text = "\n".join(filter(None, [message.text, tool_calls_text(message)]))
        cuts = [at for segment in located if segment.turn == turn for at in _span(segment, text)]
        if prompt and (text or cuts):
            pieces = (visible(text[a:b]) for a, b in pairwise([0, *cuts, len(text)]))
            yield speaker(prompt, turn), tuple(pieces)
    if rest := segments[len(located) :]:
        # Released scores have no text, so each segment stands as its number.
        yield (
            "",
            (
                "",
                *(
                    piece
                    for segment in rest
                    for piece in (f"{segment.role} {segment.ordinal + 1}", " ")
                ),
            ),
        )


def _span(segment: Any, text: str) -> tuple[int, int]:
    """From its first visible character, where its number will stand."""
    start, end = int(segment.start), int(segment.end)
    return end - len(text[start:end].lstrip() or text[start:end]), end


def _values(values: np.ndarray, digits: int = 3) -> list[Any]:
    rounded = values.astype(float).round(digits).astype(object)
    rounded[~np.isfinite(values)] = None
    return list(rounded.tolist())


def _texts(texts: Any) -> list[Any]:
    codes, distinct = pd.factorize(texts)
    # A missing text has the code -1.
    shown = [*map(visible, distinct), None]
    return [shown[code] for code in codes.tolist()]
