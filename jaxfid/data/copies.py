"""Which prompts are copies or near-copies of each other, and so are one piece of evidence."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.core import Conversation

_MARKS, _DIGIT = re.compile(r"[^\w\s]+"), re.compile(r"\d")
_ASCII_MARKS = bytes(code for code in range(128) if _MARKS.match(chr(code)))
#: These scripts put no space between words, so each character stands for one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")
#: What this share of the prompts have is their template, and makes no two of them alike.
_TEMPLATE = 0.9
#: Two words apart, or three in a row, change so many pairs of neighbouring words.
_MOST_CHANGED = 4
#: Fewer pairs in common may be no more than one of several ways to ask about a number.
_LEAST_SHARED = 6
#: A prompt is tried against so many earlier ones for each pair of words, to keep time linear.
_MOST_TRIED = 16
#: So many wordings of one text are different prompts if they vary this much, of what all do.
_SEVERAL, _MOST_VARIED = 5, 0.5


class _Wording(NamedTuple):
    """`pairs` are of neighbouring words, in which all numbers and ids read alike."""

    pairs: set[int]
    numbers: set[int]
    #: The rarest pairs. Near-copies cannot differ in all of them.
    keys: list[int]

    def is_near(self, other: "_Wording") -> bool:
        shared = len(self.pairs & other.pairs)
        changed = max(len(self.pairs), len(other.pairs)) - shared
        renumbered = max(len(self.numbers - other.numbers), len(other.numbers - self.numbers))
        least = max(2 * (changed + renumbered), _LEAST_SHARED) if changed or renumbered else 0
        return changed <= _MOST_CHANGED and shared >= least


def distinct_prompts(
    prompts: Sequence[Conversation], scores: Iterable[Float[np.ndarray, "prompts _"]] = ()
) -> list[int]:
    """Numbers the prompts from 0, with one number for those that differ only in case, marks,
    numbers or a word or two. They stay apart where that is most of what varies: in the text, as
    in sums, or in every model's `scores`, as in short questions on one passage."""
    numbers = {question: at for at, question in enumerate({p.question: 0 for p in prompts})}
    texts = [" ".join([*(m.text for m in messages), *options]) for messages, options in numbers]
    question = np.array([numbers[prompt.question] for prompt in prompts], int)
    original = np.array(_originals(texts), int)
    if (several := np.bincount(original) >= _SEVERAL).any():
        shares = pd.DataFrame([_varied(values, question, original) for values in scores])
        apart = several[original] & (shares.min().reindex(original) > _MOST_VARIED).to_numpy()
        original[apart] = np.flatnonzero(apart)
    return pd.factorize(original[question])[0].tolist()


def _varied(
    scores: Float[np.ndarray, "prompts _"],
    question: Int[np.ndarray, " prompts"],
    original: Int[np.ndarray, " questions"],
) -> pd.Series:
    """By original: the variance among its near-copies, as a share of that among all questions."""
    means = pd.DataFrame(scores).where(np.isfinite(scores)).groupby(question).mean()
    return means.groupby(original).var().sum(axis=1, min_count=1) / means.var().sum()


def _originals(texts: Sequence[str]) -> list[int]:
    """For each text, the index of the earlier one that it nearly copies, or else its own."""
    originals = list(range(len(texts)))
    holders: dict[int, list[tuple[int, _Wording]]] = {}
    for index, wording in _wordings(texts):
        earlier = (held for key in wording.keys for held in holders.get(key, [])[-_MOST_TRIED:])
        originals[index] = next((at for at, other in earlier if wording.is_near(other)), index)
        for key in wording.keys if originals[index] == index else ():
            holders.setdefault(key, []).append((index, wording))
    return originals


def _wordings(texts: Sequence[str]) -> Iterator[tuple[int, _Wording]]:
    """By index, of the texts that have so little to themselves that they may be near-copies."""
    split = [_words(text.lower()) for text in texts]
    words, vocabulary = pd.factorize(np.array(list(chain.from_iterable(split)), object))
    owner = np.repeat(np.arange(len(texts)), [len(text) for text in split])
    is_number = np.array([bool(_DIGIT.search(word)) for word in vocabulary], bool)[words]
    masked, inside = np.where(is_number, len(vocabulary), words), owner[1:] == owner[:-1]
    codes = pd.factorize(masked[:-1] * (len(vocabulary) + 1) + masked[1:])[0]
    holder, pairs = np.divmod(pd.unique((owner[1:] * len(words) + codes)[inside]), len(words))
    counts = np.bincount(pairs)[pairs]
    lone = np.bincount(holder[counts == 1], minlength=len(texts))
    for index in np.flatnonzero(lone <= _MOST_CHANGED).tolist():
        held, said = (slice(*np.searchsorted(rows, [index, index + 1])) for rows in (holder, owner))
        ranked = sorted(zip(counts[held].tolist(), pairs[held].tolist(), strict=True))
        kept = [pair for count, pair in ranked if count < _TEMPLATE * len(texts)]
        numbers = words[said][is_number[said]].tolist()
        yield index, _Wording(set(kept), set(numbers), kept[: _MOST_CHANGED + 1])


def _words(text: str) -> list[str]:
    if text.isascii():  # Many times as fast.
        return text.encode().translate(None, _ASCII_MARKS).decode().split()
    return _UNSPACED.sub(r" \g<0> ", _MARKS.sub("", text)).split()
