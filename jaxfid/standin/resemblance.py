"""Whether new prompts are like the audited ones. A stand-in's promises hold only if they are."""

import base64
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.core.errors import counted, listed
from jaxfid.study.study import Study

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

Traits = dict[str, Float[np.ndarray, " prompts"]]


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
        words = _words_of(study, drawn)
        users = np.bincount(np.concatenate(words), minlength=_BITS)
        # Each audited prompt is set against the others, as a new one will be against all.
        found = {name: values[distinct] for name, values in traits.items()}
        found[_NEW_WORDS] = _shares_outside(words, users > 1)
        kept = {}
        for name, values in found.items():
            if len(known := np.sort(values[np.isfinite(values)])):
                ranks = np.linspace(0, len(known) - 1, min(len(known), _KEPT)).round().astype(int)
                kept[name] = known[ranks].tolist()
        return cls(
            kept,
            base64.b64encode(zlib.compress(users.astype("<u2").tobytes())).decode(),
            len(drawn),
        )

    def compare(
        self, study: Study, traits: Traits
    ) -> tuple[Bool[np.ndarray, " prompts"], list[str]]:
        """Which prompts are familiar, and warnings about the rest."""
        users = np.frombuffer(zlib.decompress(base64.b64decode(self.words)), "<u2").astype(int)
        words = _words_of(study, np.arange(len(study.prompts)))
        traits = traits | {_NEW_WORDS: _shares_outside(words, users > 0)}
        distinct = np.unique(study.cluster, return_index=True)[1]
        shifted, outside = [], {}
        for name in (name for name in traits if name in self.traits):
            then, values = np.array(self.traits[name]), traits[name]
            # A share is small or large by itself, and any other trait beside its usual size.
            size = 1 if name == _NEW_WORDS else np.abs(then).mean()
            margin = _MARGIN * max(np.ptp(then), size)
            if name == _NEW_WORDS:  # Fewer new words than usual do no harm.
                then, values = (np.maximum(one, np.median(then)) for one in (then, values))
            outside[name] = (values < then[0] - margin) | (values > then[-1] + margin)
            now = values[distinct][np.isfinite(values[distinct])]
            if _differ(then, now, _LEAST_SHIFT * size, _FALSE_ALARMS / len(traits)):
                shifted.append(f"{name} (median {np.median(now):.3g}, not {np.median(then):.3g})")
        if telling := _telling_words(users, self.prompts, [words[at] for at in distinct]):
            shifted.append(f"{telling} words that are far commoner in one set than in the other")
        if shifted:
            return np.zeros(len(study.prompts), bool), [
                f"These rows do not resemble the audited ones. They differ in: {listed(shifted)}. "
                "The intervals may not hold, and no prompt is trusted. Audit some of these rows."
            ]
        table = pd.DataFrame(outside)
        familiar = ~table.any(axis=1).to_numpy()
        if familiar.all():
            return familiar, []
        rows = [study.row_name(row) for row in study.prompts["row"][~familiar]]
        return familiar, [
            f"Some rows do not resemble the audited ones: {counted(len(rows), 'row')} "
            f"({listed(rows)}), by: {listed(list(table.columns[table.any()]))}. Their intervals "
            "may not hold, and they are not trusted."
        ]


def traits_of(
    study: Study,
    attributions: Mapping[str, Float[np.ndarray, " segments"]],
    rows: Bool[np.ndarray, " segments"],
) -> Traits:
    """`attributions` are by candidate, and `rows` are the segments that count."""
    prompts, owner = len(study.prompts), study.owner[rows]
    lengths = [
        one.length if (one := study.conversations.get(row)) else np.nan for row in study.answers
    ]
    traits = {"length in characters": np.array(lengths, float)}
    if not study.ablation.sample:
        traits["number of segments"] = np.bincount(owner, minlength=prompts).astype(float)
    for name, values in attributions.items():
        traits[f"readout of {name}"] = study.models[name].value("bounded")
        if not study.ablation.sample:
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


def _words_of(study: Study, prompts: Int[np.ndarray, " prompts"]) -> list[Int[np.ndarray, " _"]]:
    """Each prompt's distinct words, as hashes. Released scores alone have none."""
    said = map(study.conversations.get, study.prompts["row"].iloc[prompts])
    texts = (" ".join(turn.text for turn in one.turns) if one else "" for one in said)
    words = [set(_WORD.findall(text.lower())) for text in texts]
    hashes = {one: zlib.crc32(one.encode()) % _BITS for one in set().union(*words)}
    return [np.fromiter({hashes[word] for word in own}, int) for own in words]


def _shares_outside(
    words: list[Int[np.ndarray, " _"]], known: Bool[np.ndarray, " bits"]
) -> Float[np.ndarray, " prompts"]:
    return np.array([1 - known[own].mean() if len(own) else np.nan for own in words])
