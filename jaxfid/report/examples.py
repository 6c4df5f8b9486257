"""Single prompts with their attributions painted on, and the sources of a response."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from markupsafe import Markup, escape

from jaxfid.auditing.breakdown import Case, disagreement
from jaxfid.auditing.top import choices_among
from jaxfid.core import Conversation, Message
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
#: Beyond this many characters in an example, its prompt is not painted again for each sentence.
_MOST_REPAINTED = 200_000
_FOR, _AGAINST = "0,114,178", "213,94,0"
#: Of a longer message, an example shows this many characters around its strongest segment.
MOST_CHARACTERS = 6000
_STRONGEST = ";outline:1.5px solid;border-radius:2px"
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
    #: What blue text does, and what orange text does.
    raises: str
    lowers: str

    @classmethod
    def of(cls, shown: Attributions) -> "Legend":
        caveat = (
            f"{shown.study.names[shown.reference]} gave only text, so its values are smoothed "
            f"counts of {shown.replies} replies, and not log-odds. A 0 can mean that it was too "
            "sure to show a change. Other models are shown as they would be expected to look with "
            "as many replies."
        )
        objective, ways = shown.objective, [f"raises {shown.meaning}", "lowers it"]
        is_event = isinstance(objective, Occurrence)
        if objective.two_labels and objective.chosen is None and not is_event:
            ways = [f"pushes towards {quoted(label)}" for label in objective.labels[:2]]
        return cls(
            shown.unit, shown.meaning, objective.kind, caveat if shown.replies else "", *ways
        )


@dataclass(frozen=True)
class Side:
    model: str
    value: float | None
    #: Its likeliest label.
    chosen: str | None
    #: The held-out R², where the attributions come from a fit.
    fit: float | None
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


def opening_case(
    comparison: Comparison,
    shown: Attributions,
    candidate: str,
    eligible: Bool[np.ndarray, " segments"],
) -> list[Case]:
    """Of the prompts with text, in the middle fifth by disagreement and with a top segment for
    both models if any is, the one with the most to see: the target's largest attribution."""
    study, models = comparison.study, (shown.reference, candidate)
    gaps = pd.Series(disagreement(comparison, shown, candidate), list(study.answers)).dropna()
    rows = study.segments["row"]
    tops = (gaps.index.isin(rows[top_segments(shown, name, eligible)]) for name in models)
    sizes = pd.Series(np.abs(shown.by_segment[shown.reference]), rows)[eligible]
    merits = {
        "is_middling": gaps.rank(pct=True).between(0.4, 0.6),
        "has_tops": np.logical_and(*tops),
        "size": sizes.groupby(level=0).max().reindex(gaps.index),
    }
    prompts = pd.DataFrame(merits)[gaps.index.isin(rows[study.segments["text"].notna()])]
    best = prompts.sort_values(list(merits), ascending=False).index[:1]
    return [Case(row, models) for row in best.tolist()]


def make_examples(
    shown: Attributions,
    cases: Sequence[Case],
    eligible: Bool[np.ndarray, " segments"] | bool = True,
    most: int | None = MOST_CHARACTERS,
) -> list[Example]:
    """A message is cut to the `most` characters. With None, none is cut or left out."""
    names = {name for case in cases for name in case.models}
    tops = {name: top_segments(shown, name, eligible) for name in names}
    return [
        _Painter(shown, row, {name: tops[name] for name in models}, most).example()
        for row, models in cases
    ]


def colour_scale(shown: Attributions, name: str) -> float | None:
    """A model's largest attribution, unless a few outliers would leave all the others pale."""
    attributions = shown.by_segment[name]
    sizes = np.abs(attributions[np.isfinite(attributions)])
    if not sizes.size:
        return None
    least = _LEAST_SCALE if shown.objective.by_sentence else 0
    return float(max(min(sizes.max(), 3 * np.sqrt(np.mean(sizes**2))), least))


def top_segments(
    shown: Attributions, name: str, eligible: Bool[np.ndarray, " segments"] | bool
) -> Bool[np.ndarray, " segments"]:
    """Each prompt's strongest, as an audit counts it. A tie has none."""
    kept = shown.study.applies(name) & eligible
    choices = choices_among(shown.study, name, kept, shown.by_segment[name])
    tops = np.zeros(len(kept), bool)
    tops[kept] = choices.is_top & (choices.offered & (choices.tops == 1))[choices.owner]
    return tops


class _Painter:
    """`tops` has the top segments of each model that is shown."""

    def __init__(
        self,
        shown: Attributions,
        row: int,
        tops: Mapping[str, Bool[np.ndarray, " segments"]],
        most: int | None,
    ) -> None:
        self.shown, self.row, self.tops, self.most = shown, row, tops, most
        self.study, self.names = shown.study, shown.study.names
        self.at = list(self.study.answers).index(row)
        self.prompt = self.study.conversations.get(row)
        self.scales = {name: colour_scale(shown, name) or 0 for name in tops}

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
            sides=[self._side(name) for name in self.tops],
            sentences=self._sentences(),
        )

    def _label(self, places: Float[np.ndarray, " prompts"]) -> str | None:
        return plain(self.study.label_names(places)[self.at])

    def _side(self, name: str) -> Side:
        study, shown = self.study, self.shown
        segments = study.segments.assign(attribution=shown.by_segment[name], top=self.tops[name])
        segments = segments[(study.owner == self.at) & study.applies(name)]
        return Side(
            model=self.names[name],
            value=plain(shown.values[name][self.at]),
            chosen=self._label(study.models[name].choice),
            fit=plain(study.fit_quality(name)[self.at]),
            messages=self._messages(segments, self.scales[name]),
        )

    def _sentences(self) -> list[Sentence]:
        study = self.study
        sentences = study.sentences[study.sentences["prompt"] == self.at]
        if self.prompt is None or sentences.empty:
            return []
        links = study.links[study.links["prompt"] == self.at]
        values = {
            name: pd.Series(study.sources(name))[links.index]
            for name in self.tops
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
                scale = self.scales[name]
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
            if message.role != "system" or len(here) or (self.most is None and message.text):
                text = painted(message.text, here, scale, self.most)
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
    text: str, segments: pd.DataFrame = _NONE, scale: float = 1, most: int | None = MOST_CHARACTERS
) -> Markup:
    """Blue raises the readout, and orange, underlined, lowers it.

    `segments` has start, end, attribution and perhaps top, which is framed. The strongest
    colour stands for `scale`.
    """
    first, last = 0, len(text)
    spans = segments.assign(top=segments.get("top", False))[["start", "end", "attribution", "top"]]
    if most and len(text) > most:
        sizes = spans["attribution"].abs().fillna(0).mask(spans["top"], np.inf).to_numpy()
        middle = int(spans["start"].iloc[sizes.argmax()]) if len(sizes) else 0
        first = max(min(middle - most // 2, len(text) - most), 0)
        last = first + most
    pieces, done = [_omitted(first)], first
    for start, end, value, is_top in spans.sort_values("start").itertuples(index=False):
        start, end = max(start, first), min(end, last)
        # A space that starts a segment could stand framed by itself at the end of a line.
        start = end - len(text[start:end].lstrip() or text[start:end])
        if start >= end:
            continue
        if np.isfinite(value):
            strength = 0.55 * min(abs(value) / scale, 1) if scale > 0 else 0
            style = f"background:rgba({_FOR if value > 0 else _AGAINST},{strength:.2f})"
            if value < 0 and strength > 0.05:
                style += ";text-decoration:underline dotted"
            style, title = style + _STRONGEST * is_top, f"{value:+.3f}"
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
