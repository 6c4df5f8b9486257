"""What can be told of a prompt or a segment with no model at all.

Each feature is a few columns. Released scores come without text, and so have only some of them.
"""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.records import Conversation
from jaxfid.study.study import Study

#: NaN where unknown.
Features = dict[str, Float[np.ndarray, "rows _"]]

#: After the first and before the last, this many places are told apart one by one.
_NEAR_AN_END = 3
#: Of the texts that recur, such as a template's, the commonest are told apart.
_RECURRING, _LEAST_RECURRENCES = 24, 10
_WORD, _SENTENCE_END = re.compile(r"\w+"), re.compile(r"(?<=[.!?])\s+|(?<=[。！？\n])")


def prompt_features(study: Study) -> Features:
    rows = study.prompts["row"]
    length = rows.map({row: one.length for row, one in study.conversations.items()})
    messages = study.segments.groupby(["row", "role", "turn"], dropna=False)["count"].max()
    count = rows.map(messages.groupby("row").sum())
    overlap = rows.map({row: _answered_share(one) for row, one in study.conversations.items()})
    return _arrays(
        {
            "length": [length, np.log1p(length.astype(float))],
            "segment count": [count, 1 / count],
            "words shared with the question": [overlap],
        }
    )


def segment_features(study: Study) -> Features:
    segments = study.segments
    ordinal, count, role = segments["ordinal"], segments["count"], segments["role"]
    length, from_end = (segments["end"] - segments["start"]).astype(float), count - 1 - ordinal
    last_turn = segments["row"].map(
        {r: len(c.messages) - 1 for r, c in study.conversations.items()}
    )
    earlier = (segments["turn"] < last_turn).fillna(False).astype(bool) & (role != "system")
    messages = _indicators(role.where(~earlier, "earlier " + role))
    near, shared = range(1, 1 + _NEAR_AN_END), _shared_words(study)
    # Every prompt has the same system text, so its segments are known without their text.
    text = segments["text"].str.strip().fillna(ordinal.astype("string").where(role == "system"))
    recurring = text.value_counts().head(_RECURRING).loc[lambda n: n >= _LEAST_RECURRENCES]
    return _arrays(
        {
            "length": [length, np.log1p(length)],
            "position": [
                *(one * ordinal / (count - 1).clip(lower=1) for one in messages),
                *(place == step for place in (ordinal, from_end) for step in near),
            ],
            "being first": [one & (ordinal == 0) for one in messages],
            "being last": [one & (from_end == 0) for one in messages],
            "role": messages,
            "segment count": [np.log(count), 1 / count],
            "field": _indicators(segments["field"]),
            "words shared with the question": [shared["words"], shared["share"]],
            "recurring text": _indicators(text.where(text.isin(recurring.index))),
        }
    )


def _indicators(column: pd.Series) -> list[pd.Series]:
    return [one for _, one in pd.get_dummies(column, dtype=bool).items()]


def _arrays(features: dict[str, list[pd.Series]]) -> Features:
    return {
        name: np.column_stack([one.to_numpy(np.float32, na_value=np.nan) for one in columns])
        for name, columns in features.items()
        if columns
    }


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def _question(prompt: Conversation) -> str:
    """The user's last sentence with a question mark, or else the last of all."""
    sentences = [one for one in _SENTENCE_END.split(prompt.user) if _WORD.search(one)]
    asked = [one for one in sentences if "?" in one or "？" in one]
    return (asked or sentences or [""])[-1]


def _answered_share(prompt: Conversation) -> float:
    """The share of the question's words that the rest of the user's message has too."""
    question = _question(prompt)
    asked, rest = _words(question), _words(prompt.user.replace(question, " "))
    return len(asked & rest) / max(len(asked), 1)


def _shared_words(study: Study) -> pd.DataFrame:
    """How many of each segment's words the question has, and what share of them that is."""
    asked = {row: _words(_question(one)) for row, one in study.conversations.items()}
    known, lines = study.segments.dropna(subset="text"), []
    for row, text in zip(known["row"].tolist(), known["text"].tolist(), strict=True):
        words = _words(text)
        shared = len(words & asked[row])
        lines.append((shared, shared / max(len(words), 1)))
    table = pd.DataFrame(lines, known.index, ["words", "share"], dtype=float)
    return table.reindex(study.segments.index)
