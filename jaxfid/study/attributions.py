"""What a page shows of single prompts: every model's values on one scale; and what one model did,
with the segments that stand out from noise as its sources."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxfid.core.objective import Expected, Objective, Occurrence, PerPrompt
from jaxfid.signals.outputs import SENTENCE_LOG_PROBS
from jaxfid.study.sampling import Sampling
from jaxfid.study.scores import Effects, PerSegment, probability, share, tallies
from jaxfid.study.study import Study

Unit = Literal["nats", "probability", "points"]

#: Any deletion moves a model a little. To stand out, one must at least halve the odds, or move an
#: expected score by a twentieth of its scale.
_LEAST_NATS, _LEAST_OF_SCALE = np.log(2), 0.05
#: It must also be so many times the median deletion's size, given enough of them for a median.
_TIMES_THE_MEDIAN, _FEWEST_FOR_A_MEDIAN = 4, 8
#: And it must not vanish beside the strongest.
_LEAST_OF_STRONGEST = 0.1
#: A "sentence" that is a bare tag, a rule or a fence says nothing.
_MARKUP = r"\s*(</?\w+>|[-=*_]{3,}|```\w*)\s*"

RECURRING_COLUMNS = ["model", "role", "text", "rows", "measured", "source_in", "mean_size", "unit"]


@dataclass(frozen=True)
class Attributions:
    """Every model on one scale and, among many labels, on the one that `reference` chose."""

    #: Read on that label. It has the text, and the sources of a response.
    study: Study
    reference: str
    values: Mapping[str, PerPrompt]
    by_segment: Mapping[str, Float[np.ndarray, " segments"]]
    #: Set where the reference gave only text. Its numbers are then smoothed counts of so many
    #: replies, and a model with log-probabilities has what it would be expected to show instead.
    replies: int | None = None

    @classmethod
    def of(cls, study: Study, target: str | None) -> "Attributions":
        """With no target, the reference is the first model that gave only text, or the first."""
        sampling = Sampling(study)
        if target not in study.models:
            target = next(iter(sampling.names), None)
        if (reference := study.chooser(target)) in sampling.names:
            return cls._of_counts(sampling, reference)
        study = study.on_choice_of(reference)
        values = {name: scores.log_odds for name, scores in study.models.items()}
        by_segment = {name: scores.attribution for name, scores in study.models.items()}
        return cls(study, reference, values, by_segment)

    @classmethod
    def _of_counts(cls, sampling: Sampling, reference: str) -> "Attributions":
        study, layout = sampling.study, sampling.layout
        label = sampling.replies(reference).explained(study.objective)
        values, by_segment = {}, {}
        for name in study.models:
            by_label = sampling.on_scale_of(reference, name)
            smoothed = by_label[np.arange(len(by_label)), label[layout.prompt_of]]
            values[name], edited = np.split(smoothed, [len(label)])
            by_segment[name] = values[name][layout.owner] - edited
        if study.objective.explains_choice:
            study = study.on_labels(label.astype(float))
        return cls(study, reference, values, by_segment, study.models[reference].replies)

    @property
    def objective(self) -> Objective:
        return self.study.objective

    @property
    def unit(self) -> str:
        return "leaning" if self._of_smoothed_odds else self.objective.unit

    @property
    def meaning(self) -> str:
        if self._of_smoothed_odds:
            return f"the leaning to {self.objective.sides}"
        return self.objective.meaning

    @property
    def _of_smoothed_odds(self) -> bool:
        """A mean score is the same thing whether it comes from replies or from probabilities."""
        return self.replies is not None and self.objective.worth is None


@dataclass(frozen=True, eq=False)
class Outcome:
    """One thing to explain: a sentence of a reply, an event or a chosen label."""

    study: Study
    model: str
    row: int
    #: The sentence or the label. Empty for an event, or a value with no text.
    text: str
    #: The row's segments, with `size` and `stands_out`; if sampled, with `low` and `high` too.
    segments: pd.DataFrame
    unit: Unit
    #: How likely the event or the label is, with nothing deleted.
    probability: float = np.nan
    #: The number of sampled replies that this rests on.
    replies: int | None = None

    @cached_property
    def sources(self) -> pd.DataFrame:
        """The segments that stand out and make it likelier, the strongest first."""
        segments = self.segments
        chosen = segments[segments["stands_out"] & (segments["size"] > 0)]
        return chosen.sort_values("size", ascending=False, kind="stable")


def outcomes(study: Study, model: str) -> list[Outcome]:
    """In the order of the rows, and of each reply's sentences."""
    scores = study.models[model]
    if scores.sampled:
        return list(_of_replies(study, model))
    if study.objective.by_sentence and scores.has(SENTENCE_LOG_PROBS):
        return list(_of_sentences(study, model))
    return list(_of_values(study, model))


def recurring(explained: Sequence[Outcome]) -> pd.DataFrame:
    """One model's ranking of the text that stands in several prompts.

    `source_in` counts the rows where it is a source, and `mean_size` is its mean size in those.
    A mean over all rows would bury a rule that decides a few of them.
    """
    lines = pd.concat(
        outcome.segments[["row", "role", "text", "size"]].assign(
            source=outcome.sources["size"],
            prompt=hash(outcome.study.conversations[outcome.row].question),
        )
        for outcome in explained
    )
    lines = lines.assign(text=lines["text"].str.strip())
    lines = lines[lines.groupby(["role", "text"])["prompt"].transform("nunique") > 1]
    by_row = lines.groupby(["role", "text", "row"], sort=False)[["size", "source"]].max()
    table = by_row.groupby(["role", "text"], sort=False).agg(
        rows=("size", "size"),
        measured=("size", "count"),
        source_in=("source", "count"),
        mean_size=("source", "mean"),
        total=("source", "sum"),
    )
    table = table.sort_values("total", ascending=False, kind="stable").reset_index()
    return table.assign(model=explained[0].model, unit=explained[0].unit)[RECURRING_COLUMNS]


def _of_sentences(study: Study, model: str) -> Iterator[Outcome]:
    sizes = study.models[model].sources()
    for at, (row, here) in enumerate(_rows(study)):
        sentences = study.sentences[study.sentences["prompt"] == at]
        is_markup = sentences["text"].str.fullmatch(_MARKUP)
        sentences = sentences if is_markup.all() else sentences[~is_markup]
        for number, text in zip(sentences["sentence"], sentences["text"], strict=True):
            segments = _marked(study.segments[here], sizes[here, number], _LEAST_NATS)
            yield Outcome(study, model, row, text, segments, "nats")


def _of_values(study: Study, model: str) -> Iterator[Outcome]:
    objective, least = study.objective, _LEAST_NATS
    unit: Unit = "nats"
    texts = [study.conversations[row].completion or "" for row in study.answers]
    shares = np.full(len(texts), np.nan)
    if isinstance(objective, Expected):
        unit, least = "points", _LEAST_OF_SCALE * np.ptp(objective.worth)
        texts = [f"{value:.2f}" for value in study.models[model].log_odds]
    elif isinstance(objective, Occurrence):
        shares = probability(study.models[model].log_odds)
    elif objective.labels:
        study = study.on_labels(choice := study.models[model].choice)
        texts = list(study.label_names(choice).fillna(""))
        shares = probability(study.models[model].value("bounded"))
    # A deletion that drives the label off an API's list is no missing value.
    sizes = study.models[model].effect("bounded")
    for at, (row, here) in enumerate(_rows(study)):
        segments = _marked(study.segments[here], sizes[here], least)
        yield Outcome(study, model, row, texts[at], segments, unit, shares[at])


def _of_replies(study: Study, model: str) -> Iterator[Outcome]:
    scores, is_event = study.models[model], isinstance(study.objective, Occurrence)
    label = scores.counts.counts[: len(study.answers)].argmax(1) * (not is_event)
    before, after = tallies(scores, label)
    shares = share(before)
    for at, (row, here) in enumerate(_rows(study)):
        whole, count = before[study.owner[here]], max(int(here.sum()), 1)
        size, low, high = Effects.of_tallies(whole, after[here])
        # Among many segments, one would pass its own interval by chance.
        _, least, most = Effects.of_tallies(whole, after[here], comparisons=count)
        stands_out = (least > 0) | (most < 0)
        segments = study.segments[here].assign(size=size, low=low, high=high, stands_out=stands_out)
        gave, replies = before[at, 0], int(before[at, :2].sum())
        text = study.label_text(row, study.task.labels[label[at]]) if gave and not is_event else ""
        yield Outcome(study, model, row, text, segments, "probability", shares[at], replies)


def _rows(study: Study) -> Iterator[tuple[int, Bool[np.ndarray, " segments"]]]:
    return ((row, study.owner == at) for at, row in enumerate(study.answers))


def _marked(segments: pd.DataFrame, sizes: PerSegment, least: float) -> pd.DataFrame:
    # A search leaves the weak segments unmeasured.
    strengths = np.abs(np.nan_to_num(sizes))
    if len(sizes) >= _FEWEST_FOR_A_MEDIAN:
        least = max(least, _TIMES_THE_MEDIAN * float(np.median(strengths)))
    least = max(least, _LEAST_OF_STRONGEST * strengths.max(initial=0))
    return segments.assign(size=sizes, stands_out=strengths >= least)
