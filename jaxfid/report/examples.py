"""Single prompts with their attributions painted on, and the sources of a response."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from markupsafe import Markup, escape

from jaxfid.auditing.breakdown import Case
from jaxfid.core import Conversation, Message
from jaxfid.core.errors import visible
from jaxfid.report.text import plain
from jaxfid.study.assemble import SENTENCE_LOG_PROBS
from jaxfid.study.attributions import Attributions
from jaxfid.study.study import Study

_MOST_SIDES = 3
#: A sentence lists this many sources, of those that have this share of its strongest one's effect.
_MOST_SOURCES, _LEAST_SHARE = 3, 0.1
_SOURCE_CHARACTERS = 400
#: In nats. Any deletion moves a response a little, which must not look like a source.
_LEAST_SCALE = 3.0
#: Beyond this many characters in an example, its prompt is not painted again for each sentence.
_MOST_REPAINTED = 200_000
_FOR, _AGAINST = "0,114,178", "213,94,0"
#: Of a longer message, an example shows this many characters around its strongest segment.
_MOST_CHARACTERS = 6000
_NONE = pd.DataFrame(columns=["start", "end", "attribution"], dtype=float)


@dataclass(frozen=True)
class Legend:
    """What the painted values are. What was not measured is None, here and below."""

    unit: str
    meaning: str
    #: The objective's.
    kind: str
    #: What a reader of single prompts must know.
    caveat: str

    @classmethod
    def of(cls, shown: Attributions) -> "Legend":
        caveat = (
            f"{shown.study.names[shown.reference]} gave only text, so its values are smoothed "
            f"counts of {shown.replies} replies, and not log-odds. A 0 can mean that it was too "
            "sure to show a change. Other models are shown as they would be expected to look with "
            "as many replies."
        )
        return cls(shown.unit, shown.meaning, shown.objective.kind, caveat if shown.replies else "")


@dataclass(frozen=True)
class Side:
    model: str
    value: float | None
    #: Its likeliest label.
    chosen: str | None
    #: The held-out R², where the attributions come from a fit.
    fit: float | None
    scale: float | None
    #: Each message's speaker, and its painted text.
    messages: list[tuple[str, Markup]]


@dataclass(frozen=True)
class Source:
    attribution: float
    #: Its field, or else its role.
    place: str
    text: Markup


@dataclass(frozen=True)
class Sources:
    """One model's, for one sentence of a response."""

    model: str
    log_prob: float | None
    strongest: list[Source]
    #: Empty where the prompt is not painted for this sentence alone.
    messages: list[tuple[str, Markup]]


@dataclass(frozen=True)
class Sentence:
    text: str
    sides: list[Sources]


@dataclass(frozen=True)
class Example:
    row: int
    #: The row's id, or else its number.
    name: str
    answer: str | None
    #: The label that is set against the rest.
    explained: str | None
    options: list[str]
    cut_short: bool
    sides: list[Side]
    sentences: list[Sentence]


def first_cases(study: Study, count: int) -> list[Case]:
    """For a run with no target: the first rows that have text and attributions."""
    rows = study.segments.dropna(subset="text")["row"].unique()[:count]
    return [Case(row, list(study.models)[:_MOST_SIDES]) for row in rows.tolist()]


def make_examples(shown: Attributions, cases: Iterable[Case], whole: bool = False) -> list[Example]:
    """With `whole`, no message is shortened or left out."""
    return [_Painter(shown, row, models, whole).example() for row, models in cases]


def least_scale(shown: Attributions) -> float:
    return _LEAST_SCALE if shown.objective.by_sentence else 0


class _Painter:
    def __init__(self, shown: Attributions, row: int, models: Sequence[str], whole: bool) -> None:
        self.shown, self.row, self.models, self.whole = shown, row, models, whole
        self.study, self.names = shown.study, shown.study.names
        self.at = list(self.study.answers).index(row)
        self.prompt = self.study.conversations.get(row)

    def example(self) -> Example:
        study, prompt = self.study, self.prompt
        chosen, answer = study.objective.chosen, study.answers[self.row]
        return Example(
            row=self.row,
            name=study.row_name(self.row),
            answer=answer and study.label_text(self.row, answer),
            explained=None if chosen is None else self._label(chosen),
            options=list(prompt.options) if prompt else [],
            cut_short=self.row in study.cut_short,
            sides=self._sides(),
            sentences=self._sentences(),
        )

    def _label(self, places: Float[np.ndarray, " prompts"]) -> str | None:
        return plain(self.study.label_names(places)[self.at])

    def _sides(self) -> list[Side]:
        study, here = self.study, self.study.owner == self.at
        values = pd.DataFrame({name: self.shown.by_segment[name] for name in self.models})
        # The strongest attribution on any side, in each model's here units.
        typical = np.sqrt((values**2).mean())
        scales = typical * (values[here] / typical).abs().max().max()
        scales = scales.clip(lower=least_scale(self.shown))
        sides = []
        for name in self.models:
            scores = study.models[name]
            segments = study.segments.assign(attribution=values[name])[here & study.applies(name)]
            side = Side(
                model=self.names[name],
                value=plain(self.shown.values[name][self.at]),
                chosen=self._label(scores.choice),
                fit=plain(study.fit_quality(name)[self.at]),
                scale=plain(scales[name]),
                messages=self._messages(segments, scales[name]),
            )
            sides.append(side)
        return sides

    def _sentences(self) -> list[Sentence]:
        study = self.study
        sentences = study.sentences[study.sentences["prompt"] == self.at]
        if self.prompt is None or sentences.empty:
            return []
        links = study.links[study.links["prompt"] == self.at]
        values = {
            name: pd.Series(study.sources(name))[links.index]
            for name in self.models
            if study.models[name].has(SENTENCE_LOG_PROBS)
        }
        size = len(sentences) * len(values) * sum(len(turn.text) for turn in self.prompt.turns)
        repaints = len(sentences) > 1 and size <= _MOST_REPAINTED
        shown = []
        for number, text in zip(sentences["sentence"], sentences["text"], strict=True):
            here, sides = links[links["sentence"] == number], []
            for name, sources in values.items():
                segments = study.segments.iloc[here["segment"]]
                segments = segments.assign(attribution=sources[here.index].to_numpy())
                # One scale for all sentences, so that segment with no source stays pale.
                scale = np.maximum(sources.abs().max(), least_scale(self.shown))
                log_prob = study.models[name].by_prompt(SENTENCE_LOG_PROBS)[self.at, number]
                messages = self._messages(segments, scale) if repaints and len(here) else []
                top = _strongest(segments, scale)
                sides.append(Sources(self.names[name], plain(log_prob), top, messages))
            shown.append(Sentence(text, sides))
        return shown

    def _messages(self, segments: pd.DataFrame, scale: float) -> list[tuple[str, Markup]]:
        """A system prompt is shown only where it was edited."""
        if self.prompt is None:
            return [("", _without_text(segments, scale))]
        spans, messages = segments.dropna(subset="start"), []
        for turn, message in enumerate(self.prompt.turns):
            here = spans[spans["turn"] == turn]
            if message.role != "system" or len(here) or (self.whole and message.text):
                text = painted(message.text, here, scale, self.whole)
                if message.tool_calls:
                    text += painted(tool_calls_text(message))
                messages.append((speaker(self.prompt, turn), text))
        return messages


def speaker(prompt: Conversation, turn: int) -> str:
    if turn == len(prompt.messages):
        return "assistant, " + ("reasoning" if prompt.reasoning_end else "the start of its reply")
    message = prompt.turns[turn]
    return f"{message.role} ({message.name})" if message.name else message.role


def tool_calls_text(message: Message) -> str:
    return "\n".join(f"→ {call.name}({call.arguments})" for call in message.tool_calls)


def _strongest(segments: pd.DataFrame, scale: float) -> list[Source]:
    values = segments["attribution"]
    kept = segments[(values > 0) & (values >= _LEAST_SHARE * values.max())]
    sources = []
    for line in kept.nlargest(_MOST_SOURCES, "attribution").to_dict("records"):
        text = line["text"].strip()
        text = text if len(text) <= _SOURCE_CHARACTERS else text[:_SOURCE_CHARACTERS] + "…"
        span = pd.DataFrame({"start": [0], "end": [len(text)], "attribution": line["attribution"]})
        place = plain(line["field"]) or line["role"]
        if (item := plain(line.get("item"))) is not None:
            place += f"[{item}]"
        sources.append(Source(line["attribution"], place, painted(text, span, scale)))
    return sources


def _without_text(segments: pd.DataFrame, scale: float) -> Markup:
    """Released scores have no text, so each segment stands as its number."""
    labels = [f" {segment.role} {segment.ordinal + 1} " for segment in segments.itertuples()]
    lengths = np.array([len(label) for label in labels], int)
    spans = segments.assign(start=lengths.cumsum() - lengths, end=lengths.cumsum())
    return painted("".join(labels), spans, scale)


def painted(
    text: str, segments: pd.DataFrame = _NONE, scale: float = 1, whole: bool = False
) -> Markup:
    """Blue raises the readout, and orange, underlined, lowers it.

    `segments` has start, end and attribution; the strongest colour stands for `scale`.
    """
    first, last = 0, len(text)
    if not whole and len(text) > _MOST_CHARACTERS:
        sizes = segments["attribution"].abs().fillna(0).to_numpy()
        middle = int(segments["start"].iloc[sizes.argmax()]) if len(sizes) else 0
        first = max(middle - _MOST_CHARACTERS // 2, 0)
        last = min(first + _MOST_CHARACTERS, len(text))
    pieces, done = [_omitted(first)], first
    for start, end, value in segments.sort_values("start")[
        ["start", "end", "attribution"]
    ].itertuples(index=False):
        start, end = max(start, first), min(end, last)
        if start >= end:
            continue
        if np.isfinite(value):
            strength = 0.55 * min(abs(value) / scale, 1) if scale > 0 else 0
            style = f"background:rgba({_FOR if value > 0 else _AGAINST},{strength:.2f})"
            if value < 0 and strength > 0.05:
                style += ";text-decoration:underline dotted"
            title = f"{value:+.3f}"
        else:
            style, title = "color:#888", "not measured"
        span = Markup('<span style="{}" title="{}">{}</span>').format(
            style, title, visible(text[start:end])
        )
        pieces += [escape(visible(text[done:start])), span]
        done = end
    pieces += [escape(visible(text[done:last])), _omitted(len(text) - last)]
    # Each line runs in the direction of its own script.
    style = "white-space:pre-wrap;overflow-wrap:anywhere;unicode-bidi:plaintext"
    return Markup('<div style="{}">{}</div>').format(style, Markup().join(pieces))


def _omitted(characters: int) -> Markup:
    return Markup("<em>[{:,} more characters]</em>").format(characters) if characters else Markup()
