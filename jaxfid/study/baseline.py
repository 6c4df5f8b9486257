"""What needs no model: the one baseline that fidelity is read against, and the controls.

The baseline is a linear fit from features of the text and, in an audit, from the target's value on
the whole prompt. It is judged on prompts that it has not seen.
Each feature is a few columns. Released scores come without text, and so have only some of them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxfid.core import Conversation
from jaxfid.stats.agreement import FEWEST_ROWS, Series, agree, present
from jaxfid.stats.bootstrap import FEWEST_TO_QUALIFY, Agreement, Weights
from jaxfid.stats.held_out import Features, HeldOutRegression, standardised, within
from jaxfid.study.study import Study

#: After the first and before the last, this many places are told apart one by one.
_NEAR_AN_END = 3
#: Of the texts that recur, such as a template's, the commonest are told apart.
_RECURRING, _LEAST_RECURRENCES = 24, 10
#: A word of a template's own comes at least this often for each prompt.
_FRAME_WORD = 0.05
LENGTH, SHARED_WORDS = "length", "words shared with the question"
RESPONSE_LENGTH, RESPONSE_WORDS = "the response's length", "words shared with the response"
_WORD, _SENTENCE_END = re.compile(r"\w+"), re.compile(r"(?<=[.!?])\s+|(?<=[。！？\n])")
#: A word, a digit or a mark: about what a token is, with no tokenizer.
_PIECE = re.compile(r"[^\W\d]+|\S")
#: Text in three prompts or more is fixed above the first share of them, and recurs above the
#: second: so few texts are less evidence than a yes needs.
_FIXED, _RARE = 0.2, 1 / FEWEST_TO_QUALIFY
#: A word is the same text only with so many of the same characters on one side.
_CONTEXT = 12
#: A model's value on the whole prompt may be spread over its segments by these features.
_SPREADS = {
    "position": ("position", "being first", "being last", "role", "segment count"),
    "wording": (LENGTH, SHARED_WORDS, RESPONSE_WORDS, "field", "recurring text"),
}
#: Options that this many rows share are labels in all but name.
_SHARED_OPTIONS = 5

Rows = Bool[np.ndarray, " rows"]


class Fit(NamedTuple):
    """Two series to compare, and the features that made the first or were taken from both."""

    x: Series
    y: Series
    features: list[str]


class Baseline:
    """Of one metric's rows. `owner` gives each row's prompt, where a prompt has several."""

    def __init__(
        self,
        features: Features,
        cluster: Int[np.ndarray, " rows"],
        owner: Int[np.ndarray, " rows"] | None = None,
    ) -> None:
        self.features, self._cluster, self._owner = features, cluster, owner
        self._last: tuple[tuple[bytes, bool], HeldOutRegression] | None = None

    def fit(
        self, target: Series, rows: Rows, among: Sequence[str] | None = None, within: bool = False
    ) -> Fit:
        """The best held-out fit to the target on those rows."""
        target = self.on(target, rows, within)
        rows = present(target)
        features, predicted = self._regression(rows, within).best(target[rows], among)
        return Fit(spread(predicted, rows), target, features)

    def on(self, values: Series, rows: Rows, within_prompts: bool = False) -> Series:
        """NaN off those rows. Within prompts, each loses its prompt's mean; a lone value then says
        nothing, nor does what is left by rounding alone."""
        if not within_prompts or self._owner is None:
            return spread(values[rows], rows)
        rows = rows & (np.bincount(self._owner, rows)[self._owner] > 1)
        left = within(values[rows], self._owner[rows])
        real = np.square(left).sum() > 1e-10 * np.square(values[rows]).sum()
        return spread(left if real else np.full_like(left, np.nan), rows)

    def removed(self, features: list[str], x: Series, y: Series, rows: Rows) -> Fit:
        """Both models' values, less what the features explain of each."""
        regression = self._regression(rows, False)
        # What is left counts if it runs the way that the whole does.
        sign = np.copysign(1, ((x[rows] - x[rows].mean(0)) * y[rows]).sum())
        x, y = (spread(regression.without(features, side[rows]), rows) for side in (x, y))
        return Fit(sign * x, y, features)

    def leaves(self, x: Series, y: Series, rows: Rows, more: Features) -> tuple[Series, Series]:
        """Both sides within prompts, less the best fit to `y` from these features and `more`.
        Where nothing is left, `x` is 0 and `y` is NaN.

        Large prompts are scaled down, or a few that both models react to would stand for all.
        """
        x, y = np.nan_to_num(self.on(x, rows, True)), self.on(y, rows, True)
        if (rows := present(y)).sum() < FEWEST_ROWS:
            return x, y
        owner = None if self._owner is None else self._owner[rows]
        scale = np.minimum(_taming(x[rows], owner), _taming(y[rows], owner))
        design = self._design | {name: standardised(block) for name, block in more.items()}
        regression = HeldOutRegression(_taken(design, rows), self._cluster[rows], owner, scale)
        features, _ = regression.best(y[rows])
        x, y = (spread(regression.without(features, side[rows]), rows) for side in (x, y))
        return np.nan_to_num(x), y

    def table(self, fits: Sequence[Fit], weights: Weights) -> pd.DataFrame:
        """Value, lo, hi, n and features."""
        table = explained(agree([(x, y) for x, y, _ in fits], self._cluster, weights))
        return table.assign(features=[", ".join(fit.features) or None for fit in fits])

    @cached_property
    def _design(self) -> Features:
        return {
            name: np.asfortranarray(standardised(block)) for name, block in self.features.items()
        }

    def _regression(self, rows: Rows, within_prompts: bool) -> HeldOutRegression:
        """Fits to the same rows, one after another, share it."""
        key = rows.tobytes(), within_prompts
        if self._last is None or self._last[0] != key:
            owner = self._owner[rows] if within_prompts and self._owner is not None else None
            design = _taken(self._design, rows)
            self._last = key, HeldOutRegression(design, self._cluster[rows], owner)
        return self._last[1]


def _taken(features: Features, rows: Rows) -> dict[str, Float[np.ndarray, "taken _"]]:
    """They are kept by column, from which rows are taken fastest."""
    return {name: block.T.compress(rows, axis=1).T for name, block in features.items()}


def _taming(values: Series, owner: Int[np.ndarray, " rows"] | None) -> Float[np.ndarray, " rows"]:
    """Brings the largest quarter of the prompts down to the size of the next."""
    if owner is None:
        values, owner = values - np.median(values, axis=0), np.arange(len(values))
    squares = np.square(values).reshape(len(values), -1).sum(1)
    sizes = np.sqrt(np.bincount(owner, squares) / np.bincount(owner).clip(1))
    most = np.quantile(sizes[sizes > 0], 0.75) if sizes.any() else 1
    return most / sizes.clip(most)[owner]


def explained(agreement: Agreement) -> pd.DataFrame:
    """Value, lo, hi and n. Values that run against the target explain none of it."""
    table = pd.DataFrame(agreement.columns())
    table.loc[agreement.value("r") < 0, ["value", "lo"]] = 0.0
    table.loc[agreement.interval("r")[1] < 0, "hi"] = 0.0
    return table


def spread(values: np.ndarray, rows: Rows) -> Series:
    whole = np.full((len(rows), *values.shape[1:]), np.nan)
    whole[rows] = values
    return whole


# The features.


def prompt_features(study: Study) -> Features:
    rows = study.prompts["row"]
    length = rows.map(_prompt_lengths(study))
    messages = study.segments.groupby(["row", "role"])["count"].max()
    count = rows.map(messages.groupby("row").sum())
    holders = study.segments["row"].groupby(recurring_text(study.segments["text"]))
    overlap = rows.map({row: _answered_share(p) for row, p in study.conversations.items()})
    return _arrays(
        {
            LENGTH: [length, np.log1p(length.astype(float))],
            "segment count": [count, 1 / count],
            SHARED_WORDS: [overlap],
            "recurring text": [rows.isin(part) for _, part in holders],
        }
        | _reply_features(study)
    )


def _prompt_lengths(study: Study) -> dict[int, int]:
    """System messages count as far as they differ between rows, as when they hold documents."""
    system = {
        row: sum(len(message.text) for message in prompt.messages if message.role == "system")
        for row, prompt in study.conversations.items()
    }
    shared = min(system.values(), default=0)
    return {row: p.length + system[row] - shared for row, p in study.conversations.items()}


def _reply_features(study: Study) -> dict[str, list[pd.Series]]:
    """Of each prompt's response or own options, since a longer reply is less likely."""
    if not (study.objective.by_sentence or study.objective.options):
        return {}
    prompts = [study.conversations[row] for row in study.answers]
    if study.objective.options:
        lengths = pd.DataFrame([dict(enumerate(map(len, p.options))) for p in prompts])
        return {"the options' lengths": _option_lengths(study, lengths)}
    responses = [prompt.completion or "" for prompt in prompts]
    said = [_words(" ".join(turn.text for turn in prompt.turns)) for prompt in prompts]
    return {
        RESPONSE_LENGTH: _length_columns(responses),
        RESPONSE_WORDS: _overlaps(map(_words, responses), said),
    }


def _option_lengths(study: Study, lengths: pd.DataFrame) -> list[pd.Series]:
    centred = lengths.sub(lengths.mean(axis=1), axis=0).fillna(0)
    chosen = study.objective.chosen
    if chosen is None:
        return [column for _, column in centred.items()]
    return [centred.where(np.arange(centred.shape[1]) == chosen[:, None]).max(axis=1)]


def _length_columns(texts: Sequence[str]) -> list[pd.Series]:
    lengths = text_lengths(texts)
    return [pd.Series(column) for column in (*lengths.T, np.log1p(lengths[:, 0]))]


def link_features(study: Study) -> Features:
    """What each sentence of a response adds to the features of each segment of its prompt."""
    texts = study.segments["text"].iloc[study.links["segment"]]
    return _arrays(_beside_replies(texts, study.links["text"].tolist()))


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
    if study.objective.by_sentence:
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
                *(kind * ordinal / (count - 1).clip(lower=1) for kind in messages),
                *(place == step for place in (ordinal, from_end) for step in near),
            ],
            "being first": [kind & (ordinal == 0) for kind in messages],
            "being last": [kind & (from_end == 0) for kind in messages],
            "role": messages,
            "segment count": [np.log(count), 1 / count],
            "field": _indicators(segments["field"]),
            SHARED_WORDS: shared,
            "recurring text": _indicators(recurring_text(_frames(text, len(study.answers)))),
        }
        | replies
    )


def spreads(surface: Features) -> Features:
    """Every attribution holds the value of its whole prompt. So that value foretells much of them,
    once it is multiplied by these columns."""
    ones = np.ones_like(surface[LENGTH][:, :1])
    return {
        way: np.hstack([ones, *(standardised(surface[name]) for name in names if name in surface)])
        for way, names in _SPREADS.items()
    }


class Evidence(NamedTuple):
    """The segments that can show how two models read. However many rows have a text, it is one."""

    #: All but the fixed text, such as an instruction.
    varying: Rows
    #: Of those, what a prompt has to itself, unlike instructions in turn or a pool of documents.
    unshared: Rows


def evidence(study: Study) -> Evidence:
    """A prompt's unshared segments are those whose frame is rare; with none, those whose exact
    text is; and with none of those, the texts that no earlier prompt has, so each counts once."""
    segments, cluster = study.segments, pd.Series(study.cluster[study.owner])
    # `ablation.sample` keeps only a share of each text's places.
    kept = len(segments) / max(segments.groupby(["row", "role"])["count"].max().sum(), 1)

    def at_most(share: float, wordings: Sequence[pd.Series]) -> Rows:
        most = max(share * (study.cluster.max() + 1) * min(kept, 1), 2)
        counts = [cluster.groupby(text).transform("nunique").to_numpy(float) for text in wordings]
        return ~np.asarray((np.array(counts) > most).any(0))

    texts = _wordings(study)
    # Released scores have one system text for all prompts, which they do not give.
    untold = segments["text"].isna() & (segments["role"] == "system")
    varying, unshared = (
        at_most(_FIXED, texts) & ~untold.to_numpy(bool),
        np.zeros(len(cluster), bool),
    )
    # A word needs no frame, since a name or a number stands on only one side of it.
    frames = texts if len(texts) > 1 else [_frames(texts[0], len(study.answers))]
    first = np.all([cluster.groupby(text).transform("first") == cluster for text in texts], axis=0)
    for rare in (at_most(_RARE, frames), at_most(_RARE, texts), first):
        unshared |= rare & varying & (np.bincount(study.owner, unshared) == 0)[study.owner]
    return Evidence(varying, unshared)


def _wordings(study: Study) -> list[pd.Series]:
    """Each segment's text. A word has two: with what precedes it, and with what follows."""
    segments = study.segments
    if study.ablation.unit != "word" or segments[["text", "turn"]].isna().any(axis=None):
        return [segments["text"].str.strip().reset_index(drop=True)]
    places = segments[["row", "turn", "start", "end"]].to_numpy(int).tolist()
    turns = {row: prompt.turns for row, prompt in study.conversations.items()}
    spans = [(turns[row][turn].text, start, end) for row, turn, start, end in places]
    return [
        pd.Series([text[max(start - _CONTEXT, 0) : end] for text, start, end in spans], dtype=str),
        pd.Series([text[start : end + _CONTEXT] for text, start, end in spans], dtype=str),
    ]


def recurring_text(texts: pd.Series) -> pd.Series:
    """The commonest of the texts that recur, such as a template's. The rest are missing."""
    texts = texts.str.strip()
    common = texts.value_counts().head(_RECURRING).loc[lambda n: n >= _LEAST_RECURRENCES]
    return texts.where(texts.isin(common.index))


def _frames(texts: pd.Series, prompts: int) -> pd.Series:
    """A template's sentence is one text, whichever number or few rare words fill it."""
    texts = texts.str.replace(r"\d+", "0", regex=True)
    counts = Counter(" ".join(texts.dropna()).split())
    least = max(_FRAME_WORD * prompts, _LEAST_RECURRENCES)
    common = {word for word, count in counts.items() if count >= least}

    def frame(text: str) -> str:
        kept = [word for word in text.split() if word in common]
        return " ".join(kept) if 2 * len(kept) > len(text.split()) else text

    return texts.map(frame, na_action="ignore").astype("string")


def _indicators(column: pd.Series) -> list[pd.Series]:
    return [indicator for _, indicator in pd.get_dummies(column, dtype=bool).items()]


def _arrays(features: dict[str, list[pd.Series]]) -> Features:
    return {
        name: np.column_stack([c.to_numpy(np.float32, na_value=np.nan) for c in columns])
        for name, columns in features.items()
        if columns
    }


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def _question(prompt: Conversation) -> str:
    """The user's last sentence with a question mark, or else the last of all."""
    sentences = [text for text in _SENTENCE_END.split(prompt.user) if _WORD.search(text)]
    asked = [text for text in sentences if "?" in text or "？" in text]
    return (asked or sentences or [""])[-1]


def _answered_share(prompt: Conversation) -> float:
    """The share of the question's words that the rest of the user's message has too."""
    question = _question(prompt)
    asked, rest = _words(question), _words(prompt.user.replace(question, " "))
    return len(asked & rest) / max(len(asked), 1)


def _shared_words(study: Study) -> list[pd.Series]:
    asked = {row: _words(_question(prompt)) for row, prompt in study.conversations.items()}
    known = study.segments.dropna(subset="text")
    columns = _overlaps(map(_words, known["text"]), (asked[row] for row in known["row"]))
    return [column.set_axis(known.index).reindex(study.segments.index) for column in columns]


def _overlaps(texts: Iterable[set[str]], others: Iterable[set[str]]) -> list[pd.Series]:
    """How many of each text's words the other has, and what share of them that is."""
    counts = [(len(text & other), len(text)) for text, other in zip(texts, others, strict=True)]
    shared, total = np.array(counts, float).reshape(-1, 2).T
    return [pd.Series(shared), pd.Series(shared / total.clip(min=1))]


# The controls: what `Objective.control` takes out of every model's values.


def text_lengths(texts: Sequence[str]) -> Float[np.ndarray, "rows 2"]:
    """In characters and in words, so that they are the same for every model."""
    lengths = [(len(text), len(_PIECE.findall(text))) for text in texts]
    return np.array(lengths, float).reshape(-1, 2)


def response_lengths(study: Study) -> Float[np.ndarray, "prompts 2"]:
    return text_lengths([study.conversations[row].completion or "" for row in study.answers])


def sentence_lengths(study: Study) -> Float[np.ndarray, "links 2"]:
    codes, texts = study.links["text"].factorize()
    return text_lengths(list(texts))[codes]


def choice_classes(study: Study) -> Int[np.ndarray, " prompts"]:
    """Numbers the prompts so that a fixed leaning is worth the same to those of one number.

    A model can lean to a label; or to an option's place among so many, or to a recurring option.
    """
    assert study.objective.chosen is not None
    offered = [study.conversations[row].options for row in study.answers]
    places = np.nan_to_num(study.objective.chosen, nan=-1).astype(int)
    sets = Counter(frozenset(options) for options in offered if options)
    kinds = [
        (place, frozenset(options), options[place])
        if sets[frozenset(options)] >= _SHARED_OPTIONS
        else (place, len(options))
        for options, place in zip(offered, places, strict=True)
    ]
    return pd.Series(kinds).factorize()[0]


def beyond_length(
    values: Float[np.ndarray, " rows"], lengths: Float[np.ndarray, "rows 2"]
) -> Float[np.ndarray, " rows"]:
    """What a straight line in the lengths leaves. All NaN if it leaves too little to compare."""
    if (known := np.isfinite(values)).sum() < FEWEST_ROWS:
        return np.full(len(values), np.nan)
    centred, design = (side[known] - side[known].mean(0) for side in (values, lengths))
    slopes, _, rank, _ = np.linalg.lstsq(design, centred, rcond=1e-9)
    return _left(centred - design @ slopes, known, int(rank), 1e-10 * (centred @ centred))


def beyond_class(
    values: Float[np.ndarray, " rows"], classes: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """Each value less its class's mean. All NaN if that leaves too little to compare."""
    known = np.isfinite(values)
    kept, members = values[known], classes[known]
    return _left(within(kept, members), known, len(np.unique(members)) - 1, 1e-12 * (kept @ kept))


def _left(rest: np.ndarray, known: Rows, fitted: int, rounding: float) -> Series:
    """Two models that follow the control alone must not agree by their rounding."""
    enough = len(rest) - fitted >= FEWEST_ROWS
    return spread(rest * (rest @ rest > rounding) * (1 if enough else np.nan), known)
