"""Single prompts with their attributions painted on: for the report, the explorer and notebooks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from markupsafe import Markup

from jaxfid.auditing.breakdown import Case, disagreement
from jaxfid.auditing.top import choices_among
from jaxfid.core import Conversation
from jaxfid.core.errors import visible
from jaxfid.core.objective import Occurrence
from jaxfid.report.text import plain, quoted
from jaxfid.study.assemble import SENTENCE_LOG_PROBS
from jaxfid.study.attributions import Attributions
from jaxfid.study.fidelity import Comparison
from jaxfid.study.study import Study

_MOST_SIDES = 3
#: A sentence lists this many sources, of those that have this share of its strongest one's effect.
_MOST_SOURCES, _LEAST_SHARE = 3, 0.1
_SOURCE_CHARACTERS = 400
#: In nats. Any deletion moves a response a little, which must not look like a source.
_LEAST_SCALE = 3.0
_FOR, _AGAINST = "0,114,178", "213,94,0"
#: Of a longer message, an example shows this many characters around its strongest segment.
MOST_CHARACTERS = 6000


class _Segment(NamedTuple):
    #: Among the study's segments.
    place: int
    #: -1 if it has no text, and then it has no start or end.
    turn: int
    start: Any
    end: Any
    role: str
    ordinal: int


class Turn(NamedTuple):
    #: Empty for the segments that have no text.
    speaker: str
    #: The message, cut so that its segments are the pieces at the odd places.
    pieces: tuple[str, ...]
    #: Their places among the study's segments.
    segments: list[int]


@dataclass(frozen=True)
class Entry:
    """One prompt. Its texts are safe to show."""

    #: Its place among the study's prompts.
    at: int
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

    @property
    def segments(self) -> list[int]:
        """In the order of the text."""
        return [segment for turn in self.turns for segment in turn.segments]


class Side:
    """One model's values, for all prompts."""

    def __init__(self, painting: "Painting", model: str) -> None:
        study, shown = painting.study, painting.shown
        self._study, self._scores, self._own = study, study.models[model], study.applies(model)
        self.name, self.values = study.names[model], shown.values[model]
        self.attributions = shown.by_segment[model]
        #: Its likeliest labels.
        self.chosen = texts(study.label_names(self._scores.choice))
        #: The held-out R², where the attributions come from a fit.
        self.fits = study.fit_quality(model)
        #: Each prompt's strongest segment, as an audit counts it. A tie has none.
        self.is_top = np.zeros(len(self._own), bool)
        kept = self._own & painting.eligible
        choices = choices_among(study, model, kept, self.attributions)
        self.is_top[kept] = choices.is_top & (choices.offered & (choices.tops == 1))[choices.owner]

    @cached_property
    def scale(self) -> float | None:
        """The attribution that gets the darkest colour in every prompt: the largest, unless a few
        outliers would leave all the others pale."""
        sizes = np.abs(self.attributions[np.isfinite(self.attributions)])
        if not sizes.size:
            return None
        least = _LEAST_SCALE if self._study.objective.by_sentence else 0
        return float(max(min(sizes.max(), 3 * np.sqrt(np.mean(sizes**2))), least))

    @cached_property
    def sources(self) -> Float[np.ndarray, "segments sentences"] | None:
        """Of a response, if the model scores single tokens."""
        by_sentence = len(self._study.links) and self._scores.has(SENTENCE_LOG_PROBS)
        return self._scores.sources() if by_sentence else None

    @cached_property
    def sentence_log_probs(self) -> Float[np.ndarray, "prompts sentences"]:
        return self._scores.by_prompt(SENTENCE_LOG_PROBS)

    def messages(self, entry: Entry, most: int | None) -> list[tuple[str, Markup]]:
        """Each speaker's painted text, cut to the `most` characters. With None, all is shown; or
        else a system prompt only where it was edited."""
        scale = self.scale or 0
        return [
            (speaker, painted(pieces, self.attributions[places], scale, self.is_top[places], most))
            for speaker, pieces, places in entry.turns
            if speaker not in ("system", "") or self._own[places].any() or most is None
        ]

    def strongest(self, entry: Entry, sentence: int) -> Iterator[tuple[float, str, Markup]]:
        """A sentence's sources: the attribution, the field or else the role, and the text."""
        assert self.sources is not None
        values = pd.Series(self.sources[entry.segments, sentence], entry.segments)
        values = values[(values > 0) & (values >= _LEAST_SHARE * values.max())]
        for at, value in values.nlargest(_MOST_SOURCES).to_dict().items():
            segment = self._study.segments.iloc[at]
            place, item = plain(segment["field"]) or segment["role"], plain(segment.get("item"))
            text = visible(segment["text"].strip())
            text = text if len(text) <= _SOURCE_CHARACTERS else text[:_SOURCE_CHARACTERS] + "…"
            place += "" if item is None else f"[{item}]"
            yield value, place, painted(["", text, ""], np.array([value]), self.scale or 0)


class Painting:
    """`eligible` are the segments that may be marked as the top; by default, all."""

    def __init__(
        self,
        study: Study,
        target: str | None = None,
        eligible: Bool[np.ndarray, " segments"] | bool = True,
    ) -> None:
        self.shown, self.eligible = Attributions.of(study, target), eligible
        self.study, self.has_fixed_text = self.shown.study, not np.all(eligible)
        self.sides = {model: Side(self, model) for model in study.models}
        self._places = {row: at for at, row in enumerate(study.answers)}
        self._answers, chosen = texts(study.answer_texts), self.study.objective.chosen
        self._explained = None if chosen is None else texts(self.study.label_names(chosen))

    @property
    def directions(self) -> list[str]:
        """What blue text does, and what orange text does."""
        objective = self.study.objective
        is_event = isinstance(objective, Occurrence)
        if objective.two_labels and objective.chosen is None and not is_event:
            return [f"pushes towards {quoted(label)}" for label in objective.labels[:2]]
        return [f"raises {self.shown.meaning}", "lowers it"]

    @property
    def caveat(self) -> str:
        """What a reader of single prompts must know."""
        if not (replies := self.shown.replies):
            return ""
        return (
            f"{self.study.names[self.shown.reference]} gave only text, so its values are smoothed "
            f"counts of {replies} replies, and not log-odds. A 0 can mean that it was too sure to "
            "show a change. Other models are shown as they would be expected to look with as many "
            "replies."
        )

    def of(self, case: Case) -> list[Side]:
        return [self.sides[model] for model in case.models]

    def entry(self, row: int) -> Entry:
        study, at = self.study, self._places[row]
        prompt = study.conversations.get(row)
        response = (prompt and prompt.completion) or ""
        return Entry(
            at=at,
            row=int(row),
            name=visible(study.row_name(row)),
            answer=self._answers[at],
            explained=self._explained[at] if self._explained else None,
            turns=list(_turns(prompt, self._segments[at])),
            options=[visible(option) for option in prompt.options] if prompt else [],
            sentences=[visible(response[a:b]) for a, b in study.response_spans.get(row, ())],
            cut_short=row in study.cut_short,
        )

    @cached_property
    def _segments(self) -> list[list[_Segment]]:
        """Each prompt's, from left to right, but for those with neither text nor a value."""
        segments, owners = self.study.segments.reset_index(drop=True), self.study.owner
        has_text = segments["start"].notna()
        has_value = np.isfinite(list(self.shown.by_segment.values())).any(0)
        segments = segments.assign(turn=segments["turn"].where(has_text, -1), place=segments.index)
        segments = segments[has_text | has_value].sort_values("start", kind="stable")
        by_prompt: list[list[_Segment]] = [[] for _ in self._places]
        for segment in map(_Segment, *(segments[name].tolist() for name in _Segment._fields)):
            by_prompt[owners[segment.place]].append(segment)
        return by_prompt


def first_cases(study: Study, count: int) -> list[Case]:
    """For a run with no target: the first rows that have text and attributions."""
    rows = study.segments.dropna(subset="text")["row"].unique()[:count]
    return [Case(row, list(study.models)[:_MOST_SIDES]) for row in rows.tolist()]


def opening_case(comparison: Comparison, painting: Painting, candidate: str) -> list[Case]:
    """Of the prompts with text, in the middle fifth by disagreement and with a top segment for
    both models if any is, the one with the most to see: the target's largest attribution."""
    study, shown = comparison.study, painting.shown
    models, rows = (shown.reference, candidate), study.segments["row"]
    gaps = pd.Series(disagreement(comparison, shown, candidate), list(study.answers)).dropna()
    tops = (gaps.index.isin(rows[painting.sides[name].is_top]) for name in models)
    sizes = pd.Series(np.abs(shown.by_segment[shown.reference]), rows).where(painting.eligible)
    merits = {
        "is_middling": gaps.rank(pct=True).between(0.4, 0.6),
        "has_tops": np.logical_and(*tops),
        "size": sizes.groupby(level=0).max().reindex(gaps.index),
    }
    prompts = pd.DataFrame(merits)[gaps.index.isin(rows[study.segments["text"].notna()])]
    best = prompts.sort_values(list(merits), ascending=False).index[:1]
    return [Case(row, models) for row in best.tolist()]


def texts(values: Any) -> list[Any]:
    """Safe to show, and None where one is missing."""
    codes, distinct = pd.factorize(values)
    shown = [*map(visible, distinct), None]  # A missing one has the code -1.
    return [shown[code] for code in codes.tolist()]


def _turns(prompt: Conversation | None, segments: Sequence[_Segment]) -> Iterator[Turn]:
    for turn, message in enumerate(prompt.turns if prompt else ()):
        text, here = message.shown, [segment for segment in segments if segment.turn == turn]
        cuts = [0, *(at for segment in here for at in _span(segment, text)), len(text)]
        if prompt and (text or here):
            pieces = tuple(visible(text[a:b]) for a, b in pairwise(cuts))
            yield Turn(visible(_speaker(prompt, turn)), pieces, [segment.place for segment in here])
    # Released scores have no text, so each segment stands as its number.
    if rest := [segment for segment in segments if segment.turn < 0]:
        numbers = (text for part in rest for text in (f"{part.role} {part.ordinal + 1}", " "))
        yield Turn("", ("", *numbers), [segment.place for segment in rest])


def _span(segment: _Segment, text: str) -> tuple[int, int]:
    """From its first visible character: a space could stand framed by itself at a line's end."""
    start, end = int(segment.start), int(segment.end)
    return end - len(text[start:end].lstrip() or text[start:end]), end


def _speaker(prompt: Conversation, turn: int) -> str:
    if turn == len(prompt.messages):
        return "assistant, " + ("reasoning" if prompt.reasoning_end else "the start of its reply")
    message = prompt.turns[turn]
    return f"{message.role} ({message.name})" if message.name else message.role


def painted(
    pieces: Sequence[str],
    values: Float[np.ndarray, " segments"],
    scale: float,
    is_top: Bool[np.ndarray, " segments"] | bool = False,
    most: int | None = MOST_CHARACTERS,
) -> Markup:
    """The pieces at the odd places have the `values`. The darkest colour stands for `scale`."""
    starts = np.cumsum([0, *map(len, pieces)]).tolist()
    is_top, first, last = np.broadcast_to(is_top, len(values)), 0, starts[-1]
    if most and last > most:
        sizes = np.where(is_top, np.inf, np.nan_to_num(np.abs(values)))
        middle = starts[2 * sizes.argmax() + 1] if len(sizes) else 0
        first = max(min(middle - most // 2, last - most), 0)
        last = first + most
    parts: list[str] = [_omitted(first)]
    for at, (piece, start) in enumerate(zip(pieces, starts, strict=False)):
        if text := piece[max(first - start, 0) : max(last - start, 0)]:
            parts.append(_mark(text, values[at // 2], scale, is_top[at // 2]) if at % 2 else text)
    parts.append(_omitted(starts[-1] - last))
    # Each line runs in the direction of its own script.
    style = "white-space:pre-wrap;overflow-wrap:anywhere;unicode-bidi:plaintext"
    return Markup('<div style="{}">{}</div>').format(style, Markup().join(parts))


def _mark(text: str, value: float, scale: float, is_top: np.bool_) -> Markup:
    """Blue raises the readout, and orange, underlined, lowers it. The top is framed."""
    style, title = "color:#888", "not measured"
    if np.isfinite(value):
        strength = 0.55 * min(abs(value) / scale, 1) if scale > 0 else 0
        style = f"background:rgba({_FOR if value > 0 else _AGAINST},{strength:.2f})"
        style += ";text-decoration:underline dotted" if value < 0 and strength > 0.05 else ""
        style += ";outline:1.5px solid;border-radius:2px" if is_top else ""
        title = f"{value:+.3f}"
    return Markup('<span style="{}" title="{}">{}</span>').format(style, title, text)


def _omitted(characters: int) -> Markup:
    return Markup("<em>[{:,} more characters]</em>").format(characters) if characters else Markup()
