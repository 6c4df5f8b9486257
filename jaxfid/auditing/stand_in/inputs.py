"""What a stand-in reads of each segment: the candidates' signals, and what needs no model."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.auditing.stand_in.earlier import at_place
from jaxfid.auditing.top import Kind, Mask, at_end
from jaxfid.signals.outputs import ATTRIBUTION
from jaxfid.stats.bootstrap import mean_over
from jaxfid.study.baseline import LENGTH, RESPONSE_LENGTH, RESPONSE_WORDS, SHARED_WORDS, Features
from jaxfid.study.fidelity import FIXED_TEXT
from jaxfid.study.study import Study

Column = Float[np.ndarray, " segments"]

#: Those of a study's features whose columns mean the same in every study.
_OF_THE_TEXT = (LENGTH, SHARED_WORDS, RESPONSE_LENGTH, RESPONSE_WORDS)
#: A signal is read if this share of the segments has it.
_LEAST_KNOWN = 0.5
#: The commonest roles, fields and recurring texts are told apart.
_MOST_TAGS, _LEAST_TAGGED = 24, 10


@dataclass(frozen=True)
class Layout:
    """Which columns are read, so that new rows give the same ones as the audit's."""

    #: The names of each candidate's signals.
    signals: dict[str, list[str]]
    tags: list[str]
    #: Whether all of a prompt's segments are scored, so that each can be set against the others.
    whole: bool

    def only(self, models: Sequence[str]) -> "Layout":
        return replace(self, signals={name: self.signals[name] for name in models})


@dataclass(frozen=True)
class Inputs:
    """NaN where unknown. `lean` is the log-odds of each segment's prompt."""

    prompt: Int[np.ndarray, " segments"]
    plain: Float[np.ndarray, "segments plain"]
    #: An attribution tends to have its prompt's sign and size, so these are multiples of `lean`.
    products: Float[np.ndarray, "segments products"]
    lean: Column

    def __getitem__(self, rows: Mask) -> "Inputs":
        return Inputs(self.prompt[rows], self.plain[rows], self.products[rows], self.lean[rows])


class Reader:
    """Of a study's segments. `surface` are its features that need no model."""

    def __init__(self, study: Study, surface: Features) -> None:
        self.study, self._tags = study, _segment_tags(study.segments)
        self._text = [
            column for name in _OF_THE_TEXT if name in surface for column in surface[name].T
        ]

    def layout(self, models: Sequence[str], rows: Mask) -> Layout:
        """Models that have no signal on those rows are left out."""
        signals = {
            model: [
                name
                for name, values in self.signals(model).items()
                if np.isfinite(values[rows]).mean() >= _LEAST_KNOWN
            ]
            for model in models
        }
        counts = pd.Series(self._tags[rows].ravel()).value_counts()
        tags = counts[(counts >= _LEAST_TAGGED) & (counts < rows.sum())].head(_MOST_TAGS)
        return Layout(
            {model: names for model, names in signals.items() if names},
            sorted(tags.index),
            whole=not self.study.ablation.sample,
        )

    def signals(self, model: str) -> dict[str, Column]:
        """Every signal that has one number a segment, so a new one needs no word here."""
        scores = self.study.models[model]
        by_name = {ATTRIBUTION.name: scores.effect("bounded")}
        for signal in self.study.signals:
            if signal.metric and signal.on in ("variant", "segment") and scores.has(signal):
                by_name[signal.name] = scores.signal(signal)
        return {name: _known(values) for name, values in by_name.items()}

    def informed(self, layout: Layout) -> Mask:
        """The segments for which some candidate gave some signal."""
        return np.asarray(np.isfinite(list(self._chosen(layout).values())).any(0))

    def inputs(self, layout: Layout, called: Float[np.ndarray, " prompts"] | None) -> Inputs:
        """`called` are the target's own log-odds, where it was asked."""
        study, owner = self.study, self.study.owner
        signals, sizes = self._chosen(layout), self._surface(layout)
        if layout.whole:
            sizes += [_share_of_prompt(values, owner) for values in signals.values()]
        leans = [_known(study.models[name].value("bounded"))[owner] for name in layout.signals]
        lean = mean_over(np.array(leans)) if leans else np.zeros(len(owner))
        if called is not None:
            lean = _known(called)[owner]
            leans.append(lean)
        plain = np.column_stack([*signals.values(), *leans, *sizes])
        sizes += [np.abs(values) for values in signals.values()]
        products = np.column_stack(sizes) * lean[:, None]
        return Inputs(owner, plain, products, lean)

    def tagged(self, tag: str | None) -> Mask:
        """The segments of the kind that `kind_tag` gave this tag, in whichever study."""
        if tag is None:
            return np.zeros(len(self.study.owner), bool)
        (group, name), segments = tag.split(" ", 1), self.study.segments
        if group == "position":
            return at_end(self.study, name)
        if group == "field":
            fields = segments["field"].fillna(FIXED_TEXT)
            named = (fields == name) | (fields + ", " + segments["role"] == name)
            return (named & segments["turn"].notna()).to_numpy(bool)
        if group in ("role", "text"):
            return np.asarray((self._tags == tag).any(1))
        return at_place(segments, group, name)

    def _chosen(self, layout: Layout) -> Mapping[tuple[str, str], Column]:
        unknown = np.full(len(self.study.owner), np.nan)
        by_name = {model: self.signals(model) for model in layout.signals}
        return {
            (model, name): by_name[model].get(name, unknown)
            for model, names in layout.signals.items()
            for name in names
        }

    def _surface(self, layout: Layout) -> list[np.ndarray]:
        ordinal, count = (self.study.segments[key].to_numpy(float) for key in ("ordinal", "count"))
        position = [ordinal == 0, ordinal == count - 1, ordinal / count, 1 / count]
        return [*position, *self._text, *((self._tags == tag).any(1) for tag in layout.tags)]


def kind_tag(kind: Kind) -> str:
    """As it is saved."""
    return f"text {_hashed(kind.name)}" if kind.group == "recurring text" else " ".join(kind)


def _hashed(text: str) -> str:
    """A saved stand-in holds no row's text."""
    return str(zlib.crc32(text.encode()))


def _known(values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    return np.where(np.isfinite(values), values, np.nan)


def _share_of_prompt(values: Column, prompt: Int[np.ndarray, " segments"]) -> Column:
    sizes = np.abs(values)
    totals = np.bincount(prompt, np.nan_to_num(sizes))[prompt]
    return sizes / np.where(totals > 0, totals, 1)


def _segment_tags(segments: pd.DataFrame) -> np.ndarray:
    """Each segment's role, field and text."""
    # Released scores have one system text for all prompts, so its segments' numbers stand for it.
    numbers = segments["ordinal"].astype("string").where(segments["role"] == "system")
    text = segments["text"].astype("string").str.strip().fillna(numbers)
    hashes = {wording: _hashed(wording) for wording in text.dropna().unique()}
    tags = {"role": segments["role"], "field": segments["field"], "text": text.map(hashes)}
    columns = (f"{kind} " + values.astype("string") for kind, values in tags.items())
    return np.column_stack([column.to_numpy(object, na_value=None) for column in columns])
