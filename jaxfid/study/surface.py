"""What can be told of a prompt or a segment with no model at all.

Each feature is a few columns. Released scores come without text, and so have only some of them.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxfid.core import Conversation
from jaxfid.study.responses import lengths_of
from jaxfid.study.study import Study

#: NaN where unknown.
Features = dict[str, Float[np.ndarray, "rows _"]]

#: After the first and before the last, this many places are told apart one by one.
_NEAR_AN_END = 3
#: Of the texts that recur, such as a template's, the commonest are told apart.
_RECURRING, _LEAST_RECURRENCES = 24, 10
LENGTH, SHARED_WORDS = "length", "words shared with the question"
RESPONSE_LENGTH, RESPONSE_WORDS = "the response's length", "words shared with the response"
_WORD, _SENTENCE_END = re.compile(r"\w+"), re.compile(r"(?<=[.!?])\s+|(?<=[。！？\n])")


def prompt_features(study: Study) -> Features:
    rows = study.prompts["row"]
    length = rows.map(_own_lengths(study))
    messages = study.segments.groupby(["row", "role"])["count"].max()
    count = rows.map(messages.groupby("row").sum())
    overlap = rows.map({row: _answered_share(one) for row, one in study.conversations.items()})
    return _arrays(
        {
            LENGTH: [length, np.log1p(length.astype(float))],
            "segment count": [count, 1 / count],
            SHARED_WORDS: [overlap],
        }
        | _reply_features(study)
    )


def _own_lengths(study: Study) -> dict[int, int]:
    """System messages count as far as they differ between rows, as when they hold documents."""
    system = {
        row: sum(len(message.text) for message in one.messages if message.role == "system")
        for row, one in study.conversations.items()
    }
    shared = min(system.values(), default=0)
    return {row: one.length + system[row] - shared for row, one in study.conversations.items()}


def _reply_features(study: Study) -> dict[str, list[pd.Series]]:
    """Of each prompt's response or own options, since a longer reply is less likely."""
    if not (study.task.has_response or study.task.options):
        return {}
    prompts = [study.conversations[row] for row in study.answers]
    if study.task.options:
        lengths = pd.DataFrame([dict(enumerate(map(len, one.options))) for one in prompts])
        return {"the options' lengths": _option_lengths(study, lengths)}
    responses = [prompt.completion or "" for prompt in prompts]
    said = [_words(" ".join(turn.text for turn in prompt.turns)) for prompt in prompts]
    return {
        RESPONSE_LENGTH: _length_columns(responses),
        RESPONSE_WORDS: _overlaps(map(_words, responses), said),
    }


def _option_lengths(study: Study, lengths: pd.DataFrame) -> list[pd.Series]:
    centred = lengths.sub(lengths.mean(axis=1), axis=0).fillna(0)
    chosen = next(iter(study.models.values())).contrast.chosen
    if chosen is None:
        return [column for _, column in centred.items()]
    own = centred.where(np.arange(centred.shape[1]) == chosen[:, None])
    return [own.max(axis=1)]


def _length_columns(texts: Sequence[str]) -> list[pd.Series]:
    lengths = lengths_of(texts)
    return [pd.Series(column) for column in (*lengths.T, np.log1p(lengths[:, 0]))]


def link_features(
    study: Study, of_segments: Mapping[str, Float[np.ndarray, "segments _"]]
) -> Features:
    """For each sentence of a response and each segment of its prompt."""
    segments, sentences = study.links["segment"].to_numpy(), study.links["text"].tolist()
    features = {name: values[segments] for name, values in of_segments.items()}
    return features | _arrays(_beside_replies(study.segments["text"].iloc[segments], sentences))


def _beside_replies(texts: pd.Series, replies: Sequence[str]) -> dict[str, list[pd.Series]]:
    words = cache(_words)
    return {
        RESPONSE_LENGTH: _length_columns(replies),
        RESPONSE_WORDS: _overlaps(map(words, replies), map(words, texts)),
    }


def segment_features(study: Study) -> Features:
    segments = study.segments
    ordinal, count, role = segments["ordinal"], segments["count"], segments["role"]
    length, from_end = (segments["end"] - segments["start"]).astype(float), count - 1 - ordinal
    last_turn = segments["row"].map(
        {r: len(c.messages) - 1 for r, c in study.conversations.items()}
    )
    earlier = (segments["turn"] < last_turn).fillna(False).astype(bool) & (role != "system")
    replies = {}
    if study.task.has_response:
        responses = [study.conversations[row].completion or "" for row in segments["row"]]
        replies = _beside_replies(segments["text"], responses)
    messages = _indicators(role.where(~earlier, "earlier " + role))
    near, shared = range(1, 1 + _NEAR_AN_END), _shared_words(study)
    # Released scores have one system text for all prompts, so its segments' numbers stand for it.
    text = segments["text"].fillna(ordinal.astype("string").where(role == "system"))
    return _arrays(
        {
            LENGTH: [length, np.log1p(length)],
            "position": [
                *(one * ordinal / (count - 1).clip(lower=1) for one in messages),
                *(place == step for place in (ordinal, from_end) for step in near),
            ],
            "being first": [one & (ordinal == 0) for one in messages],
            "being last": [one & (from_end == 0) for one in messages],
            "role": messages,
            "segment count": [np.log(count), 1 / count],
            "field": _indicators(segments["field"]),
            SHARED_WORDS: shared,
            "recurring text": _indicators(recurring_text(text)),
        }
        | replies
    )


def recurring_text(texts: pd.Series) -> pd.Series:
    """The commonest of the texts that recur, such as a template's. The rest are missing."""
    texts = texts.str.strip()
    common = texts.value_counts().head(_RECURRING).loc[lambda n: n >= _LEAST_RECURRENCES]
    return texts.where(texts.isin(common.index))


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


def _shared_words(study: Study) -> list[pd.Series]:
    asked = {row: _words(_question(one)) for row, one in study.conversations.items()}
    known = study.segments.dropna(subset="text")
    columns = _overlaps(map(_words, known["text"]), (asked[row] for row in known["row"]))
    return [column.set_axis(known.index).reindex(study.segments.index) for column in columns]


def _overlaps(texts: Iterable[set[str]], others: Iterable[set[str]]) -> list[pd.Series]:
    """How many of each text's words the other has, and what share of them that is."""
    counts = [(len(own & other), len(own)) for own, other in zip(texts, others, strict=True)]
    shared, total = np.array(counts, float).reshape(-1, 2).T
    return [pd.Series(shared), pd.Series(shared / total.clip(min=1))]
