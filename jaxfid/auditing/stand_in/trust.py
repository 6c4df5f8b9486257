"""On which prompts the stand-in's top segment can be taken for the target's.

Its lead must be clear enough, and the prompt must resemble the audited ones. One kind of segment,
such as a closing question, may be on top of most prompts. Naming it is then no feat, so `trusted`
is about the other segments, and `trusted_overall` about all of them.
"""

import base64
import re
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.auditing.stand_in.inputs import Column, Inputs, Layout, Reader
from jaxfid.auditing.top import Marks, Mask
from jaxfid.signals.outputs import ATTRIBUTION
from jaxfid.stats.shares import Choices, share_of
from jaxfid.study.study import Study

Prompts = Int[np.ndarray, " segments"]
Traits = dict[str, Float[np.ndarray, " prompts"]]

#: The shares of the prompts that may be trusted. They are few, so that luck seldom passes one.
_SHARES = np.linspace(1, 0.05, 20)

#: Words are counted at their hashes, so that a saved stand-in holds no row's text.
_BITS = 1 << 18
#: Scripts that put no spaces between words are read a character at a time.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W\d_]+")
_NEW_WORDS = "share of words that the audit never saw"
#: At most this many of each trait's values are kept, and the words of this many prompts.
_KEPT = 1000
#: A prompt is unfamiliar this far outside the audit's range, in shares of that range.
_MARGIN = 0.25
#: Rows differ as a whole if two distributions are this far apart, and surely so.
_DISTANCE, _FALSE_ALARMS = 0.25, 0.001
#: A shift of less than this share of a trait's size does not matter, however sure it is.
_LEAST_SHIFT = 0.1
_FEW = 50
#: One word, such as a month's name, makes no other topic.
_LEAST_TELLING = 3


@dataclass(frozen=True)
class Trust:
    """A prompt is trusted if its confidence reaches the threshold; with none, no prompt is."""

    #: The tag of the kind that is set aside.
    dominant: str | None
    threshold: float | None
    overall_threshold: float | None

    def marks(self, inputs: Inputs, predicted: Column, error: Column) -> dict[str, Mask]:
        prompt, everything = inputs.prompt, np.ones(len(predicted), bool)
        others = ~inputs.kinds[self.dominant] if self.dominant else everything

        def reaches(threshold: float | None, among: Mask) -> Mask:
            if threshold is None:
                return ~everything
            return _confidence(prompt, predicted, error, among)[prompt] >= threshold

        top = ~everything
        top[others] = _choices(prompt, predicted, others).first_top()
        return {
            "trusted": reaches(self.threshold, others),
            "top": top,
            "trusted_overall": reaches(self.overall_threshold, everything),
            "dominant": ~others,
        }


def calibrate_trust(
    inputs: Inputs, held_out: Column, error: Column, target: Column, precision: float, counted: Mask
) -> Trust:
    """The lowest thresholds at which the `counted` segments surely reach the precision."""
    if not counted.any():
        return Trust(None, None, None)
    prompt, prompts = inputs.prompt, np.arange(inputs.prompt.max() + 1)

    def threshold(among: Mask) -> float | None:
        marks = hits(prompt, held_out, target, among)
        confidence = _confidence(prompt, held_out, error, among)
        judged = confidence[np.isfinite(marks)]
        for least in np.quantile(judged, 1 - _SHARES, method="lower") if len(judged) else ():
            if share_of(np.where(confidence >= least, marks, np.nan), prompts).lo >= precision:
                return float(least)
        return None

    overall, choices = threshold(counted), _choices(prompt, target, counted)
    kinds = {tag: members[counted] for tag, members in inputs.kinds.items()}
    if dominant := choices.dominant(kinds, prompts):
        others = counted & ~inputs.kinds[dominant]
        # A top among the others is worth naming only if most prompts still offer a choice.
        if 2 * _choices(prompt, target, others).offered.sum() > choices.offered.sum():
            return Trust(dominant, threshold(others), overall)
    return Trust(None, overall, overall)


def hits(prompt: Prompts, predicted: Column, target: Column, among: Mask) -> Marks:
    return _choices(prompt, target, among).hits(np.abs(predicted[among]))


def _choices(prompt: Prompts, values: Column, among: Mask) -> Choices:
    return Choices(prompt[among], np.abs(values[among]), int(prompt.max()) + 1)


def _confidence(
    prompt: Prompts, predicted: Column, error: Column, among: Mask
) -> Float[np.ndarray, " prompts"]:
    """The log of the chance that the top beats each rival, were errors normal and independent.

    They are not, so it only orders the prompts. It is NaN for a prompt that leaves no choice.
    """
    from scipy.special import log_ndtr  # A run with no target does not wait for SciPy.

    choices = _choices(prompt, predicted, among)
    sizes, errors, is_top = np.abs(predicted[among]), error[among], choices.first_top()
    top_size, top_error = (
        choices.total(is_top * values)[choices.owner] for values in (sizes, errors)
    )
    beats = log_ndtr((top_size - sizes) / np.hypot(top_error, errors))
    return np.where(choices.segments > 1, choices.total(np.where(is_top, 0, beats)), np.nan)


class Resemblance(NamedTuple):
    """Of new prompts to the audited ones."""

    familiar: Bool[np.ndarray, " prompts"]
    #: Where the rows differ as a whole: each such trait's median now and in the audit, and how
    #: many words are far commoner in one set than in the other.
    shifted: dict[str, tuple[float, float]]
    telling_words: int
    #: The traits in which single rows lie outside the audit's range.
    outlying: list[str]


@dataclass(frozen=True)
class Audited:
    """The audit's values of each trait, in order, and how many of its `prompts` have each word."""

    traits: dict[str, list[float]]
    words: str
    prompts: int

    @classmethod
    def of(cls, study: Study, traits: Traits, prompts: Bool[np.ndarray, " prompts"]) -> "Audited":
        distinct = np.flatnonzero(prompts)[np.unique(study.cluster[prompts], return_index=True)[1]]
        drawn = np.random.default_rng(0).permutation(distinct)[:_KEPT]
        words = _hashed_words(study, drawn)
        users = np.bincount(np.concatenate(words), minlength=_BITS)
        # Each audited prompt is set against the others, as a new side will be against all.
        audited = {name: values[distinct] for name, values in traits.items()}
        audited[_NEW_WORDS] = _shares_outside(words, users > 1)
        kept = {}
        for name, values in audited.items():
            if len(known := np.sort(values[np.isfinite(values)])):
                ranks = np.linspace(0, len(known) - 1, min(len(known), _KEPT)).round().astype(int)
                kept[name] = known[ranks].tolist()
        return cls(
            kept,
            base64.b64encode(zlib.compress(users.astype("<u2").tobytes())).decode(),
            len(drawn),
        )

    def compare(self, study: Study, traits: Traits) -> Resemblance:
        users = np.frombuffer(zlib.decompress(base64.b64decode(self.words)), "<u2").astype(int)
        words = _hashed_words(study, np.arange(len(study.prompts)))
        traits = traits | {_NEW_WORDS: _shares_outside(words, users > 0)}
        distinct = np.unique(study.cluster, return_index=True)[1]
        shifted, outside = {}, {}
        for name in (name for name in traits if name in self.traits):
            then, values = np.array(self.traits[name]), traits[name]
            # A share is small or large by itself, and any other trait beside its usual size.
            size = 1 if name == _NEW_WORDS else np.abs(then).mean()
            margin = _MARGIN * max(np.ptp(then), size)
            if name == _NEW_WORDS:  # Fewer new words than usual do no harm.
                then, values = (np.maximum(side, np.median(then)) for side in (then, values))
            outside[name] = (values < then[0] - margin) | (values > then[-1] + margin)
            now = values[distinct][np.isfinite(values[distinct])]
            if _differ(then, now, _LEAST_SHIFT * size, _FALSE_ALARMS / len(traits)):
                shifted[name] = float(np.median(now)), float(np.median(then))
        telling = _telling_words(users, self.prompts, [words[at] for at in distinct])
        table = pd.DataFrame(outside)
        familiar = ~table.any(axis=1).to_numpy() & (not (shifted or telling))
        return Resemblance(familiar, shifted, telling, list(table.columns[table.any()]))


def prompt_traits(reader: Reader, layout: Layout, rows: Mask) -> Traits:
    """`rows` are the segments that count. The traits' names are those of the saved file."""
    study = reader.study
    prompts, owner = len(study.prompts), study.owner[rows]
    lengths = [
        chat.length if (chat := study.conversations.get(row)) else np.nan for row in study.answers
    ]
    traits = {"length in characters": np.array(lengths, float)}
    if not study.ablation.sample:
        traits["number of segments"] = np.bincount(owner, minlength=prompts).astype(float)
    for name in layout.signals:
        traits[f"readout of {name}"] = study.models[name].value("bounded")
        if not study.ablation.sample:
            values = reader.signals(name)[ATTRIBUTION.name]
            largest = pd.Series(np.abs(values[rows])).groupby(owner).max()
            traits[f"largest attribution of {name}"] = largest.reindex(range(prompts)).to_numpy()
    return traits


def _differ(
    then: Float[np.ndarray, " audited"], now: Float[np.ndarray, " new"], shift: float, risk: float
) -> bool:
    from scipy.stats import ks_2samp, wasserstein_distance  # They are slow to import.

    if not len(now) or wasserstein_distance(then, now) < shift:
        return False
    test = ks_2samp(then, now, method="exact" if len(now) < _FEW else "asymp")
    return bool(test.statistic >= _DISTANCE and test.pvalue < risk)


def _telling_words(
    then: Int[np.ndarray, " bits"], prompts: int, words: list[Int[np.ndarray, " _"]]
) -> int:
    """How many words surely differ in their share of the prompts, by Fisher's exact test.

    In a small audit most words are new to any prompt, so that alone shows no change of topic.
    """
    from scipy.stats import hypergeom  # It is slow to import.

    now = np.bincount(np.concatenate(words), minlength=_BITS)
    shares = np.array([then / prompts, now / len(words)])
    tried, apart = (shares.max(0) >= _DISTANCE).sum(), np.ptp(shares, axis=0) >= _DISTANCE
    chance = hypergeom(prompts + len(words), (then + now)[apart], len(words))
    tails = np.minimum(chance.cdf(now[apart]), chance.sf(now[apart] - 1))
    count = int((2 * tails * tried < _FALSE_ALARMS).sum())
    return count if count >= _LEAST_TELLING else 0


def _hashed_words(
    study: Study, prompts: Int[np.ndarray, " prompts"]
) -> list[Int[np.ndarray, " _"]]:
    """Each prompt's distinct words, as hashes. Released scores alone have none."""
    chats = map(study.conversations.get, study.prompts["row"].iloc[prompts])
    texts = (" ".join(turn.text for turn in chat.turns) if chat else "" for chat in chats)
    words = [set(_WORD.findall(text.lower())) for text in texts]
    hashes = {word: zlib.crc32(word.encode()) % _BITS for word in set().union(*words)}
    return [np.fromiter({hashes[word] for word in held}, int) for held in words]


def _shares_outside(
    words: list[Int[np.ndarray, " _"]], known: Bool[np.ndarray, " bits"]
) -> Float[np.ndarray, " prompts"]:
    return np.array([1 - known[held].mean() if len(held) else np.nan for held in words])
