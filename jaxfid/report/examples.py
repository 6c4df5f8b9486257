"""Single prompts with their attributions painted on, and the sources of a response."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from markupsafe import Markup

from jaxfid.auditing.examples import Case
from jaxfid.core import Conversation, Message
from jaxfid.report import page
from jaxfid.report.formats import plain
from jaxfid.report.painting import painted
from jaxfid.study import old as tables
from jaxfid.study.assemble import SENTENCE_LOG_PROBS
from jaxfid.study.old import chooser, for_chosen_label, on_sampled_scale, quantity_of
from jaxfid.study.study import Study

#: A sentence lists this many sources, of those that have this share of its strongest one's effect.
_MOST_SOURCES, _LEAST_SHARE = 3, 0.1
_SOURCE_CHARACTERS = 400
#: In nats. Any deletion moves a response a little, which must not look like a source.
LEAST_SCALE = 3.0
#: Beyond this many characters in an example, its prompt is not painted again for each sentence.
_MOST_REPAINTED = 200_000


class Painted(NamedTuple):
    """A study as its single prompts are shown."""

    study: Study
    readout: page.Readout
    #: The model whose label is explained, and that the others are set against.
    reference: str


def as_painted(study: Study, target: str | None) -> Painted:
    sampled = [name for name, scores in study.models.items() if scores.sampled]
    reference = chooser([*sampled, *study.models], target)
    shown = for_chosen_label(on_sampled_scale(study, reference), reference)
    readout = readout_in_words(shown)
    if reference in sampled:
        name, replies = study.names[reference], study.models[reference].replies
        readout = replace(
            readout,
            quantity=readout.quantity if readout.kind == "expected" else "leaning",
            meaning=readout.meaning.replace("the log-odds of", "the leaning to"),
            caveat=f"{name} gave only text, so its values are smoothed counts of {replies} "
            "replies, and not log-odds. A 0 can mean that it was too sure to show a change. Other "
            "models are shown as they would be expected to look with as many replies.",
        )
    return Painted(shown, readout, reference)


def examples_of(
    study: Study, cases: Iterable[Case], names: Mapping[str, str], whole: bool = False
) -> list[page.Example]:
    """With `whole`, no message is shortened or left out."""
    return [_Painter(study, row, models, names, whole).example() for row, models in cases]


def readout_in_words(study: Study) -> page.Readout:
    task, quantity = study.task, quantity_of(study.task)
    if task.has_response:
        return page.Readout(quantity, "the response’s log-probability", "response")
    if task.readout == "choice":
        return page.Readout(quantity, "the log-odds of the chosen label against the rest", "choice")
    if task.readout == "expected":
        return page.Readout(quantity, "the expected score", "expected")
    if task.options:
        return page.Readout(quantity, "the log-odds of the first option over the second", "options")
    if task.labels:
        meaning = f"the log-odds of “{task.labels[0]}” over “{task.labels[1]}”"
        return page.Readout(quantity, meaning, "labels")
    return page.Readout(quantity, "the last word’s log-probability", "last_word")


class _Painter:
    def __init__(
        self, study: Study, row: int, models: Sequence[str], names: Mapping[str, str], whole: bool
    ) -> None:
        self.study, self.row, self.models, self.names, self.whole = study, row, models, names, whole
        self.at, self.prompt = list(study.answers).index(row), study.conversations.get(row)

    def example(self) -> page.Example:
        study, prompt = self.study, self.prompt
        chosen, answer = study.models[self.models[0]].contrast.chosen, study.answers[self.row]
        return page.Example(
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
        return plain(tables.labels_at(self.study, places)[self.at])

    def _sides(self) -> list[page.Side]:
        study, own = self.study, self.study.owner == self.at
        values = pd.DataFrame({name: study.models[name].attribution for name in self.models})
        # The strongest attribution on any side, in each model's own units.
        typical = np.sqrt((values**2).mean())
        scales = typical * (values[own] / typical).abs().max().max()
        if study.task.has_response:
            scales = scales.clip(lower=LEAST_SCALE)
        sides = []
        for name in self.models:
            scores = study.models[name]
            segments = study.segments.assign(attribution=values[name])[own & study.applies(name)]
            side = page.Side(
                model=self.names[name],
                value=plain(scores.log_odds[self.at]),
                chosen=self._label(scores.choice),
                fit=plain(study.fit_quality(name)[self.at]),
                scale=plain(scales[name]),
                messages=self._messages(segments, scales[name]),
            )
            sides.append(side)
        return sides

    def _sentences(self) -> list[page.Sentence]:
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
            own, sides = links[links["sentence"] == number], []
            for name, sources in values.items():
                segments = study.segments.iloc[own["segment"]]
                segments = segments.assign(attribution=sources[own.index].to_numpy())
                # One scale for all sentences, so that one with no source stays pale.
                scale = np.maximum(sources.abs().max(), LEAST_SCALE)
                log_prob = study.models[name].by_prompt(SENTENCE_LOG_PROBS)[self.at, number]
                messages = self._messages(segments, scale) if repaints and len(own) else []
                top = _strongest(segments, scale)
                sides.append(page.Sources(self.names[name], plain(log_prob), top, messages))
            shown.append(page.Sentence(text, sides))
        return shown

    def _messages(self, segments: pd.DataFrame, scale: float) -> list[tuple[str, Markup]]:
        """A system prompt is shown only where it was edited."""
        if self.prompt is None:
            return [("", _without_text(segments, scale))]
        spans, messages = segments.dropna(subset="start"), []
        for turn, message in enumerate(self.prompt.turns):
            own = spans[spans["turn"] == turn]
            if message.role != "system" or len(own) or (self.whole and message.text):
                text = painted(message.text, own, scale, self.whole)
                if message.tool_calls:
                    text += painted(calls_of(message))
                messages.append((speaker_of(self.prompt, turn), text))
        return messages


def speaker_of(prompt: Conversation, turn: int) -> str:
    if turn == len(prompt.messages):
        return "assistant, " + ("reasoning" if prompt.reasoning_end else "the start of its reply")
    message = prompt.messages[turn]
    return f"{message.role} ({message.name})" if message.name else message.role


def calls_of(message: Message) -> str:
    return "\n".join(f"→ {call.name}({call.arguments})" for call in message.tool_calls)


def _strongest(segments: pd.DataFrame, scale: float) -> list[page.Source]:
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
        sources.append(page.Source(line["attribution"], place, painted(text, span, scale)))
    return sources


def _without_text(segments: pd.DataFrame, scale: float) -> Markup:
    """Released scores have no text, so each segment stands as its number."""
    labels = [f" {one.role} {one.ordinal + 1} " for one in segments.itertuples()]
    lengths = np.array([len(label) for label in labels], int)
    spans = segments.assign(start=lengths.cumsum() - lengths, end=lengths.cumsum())
    return painted("".join(labels), spans, scale)
