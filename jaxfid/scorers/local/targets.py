"""The token sequences whose probabilities a local model is asked for."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import permutations

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import SPELLINGS, Conversation, Prompt, Readout
from jaxfid.core.errors import JaxfidError
from jaxfid.engine.tree import Reply
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.scorers.plain_text import call_to

#: The tokens that a reply starts with.
Spelled = tuple[int, ...]
#: A label and one of its spellings: a place among the log-probabilities.
Slot = tuple[int, int]

_UNPREFIXED = SPELLINGS // 3
_ANY_PROMPT = Prompt(None, "?")
_CAPITALS = re.compile(r"\A[ _]?[A-Z]{2}[^a-z]*\Z")


@dataclass(frozen=True)
class Steps:
    """The replies that are scored after a prompt, as a small tree that is read at every token.

    Step 0 is the prompt's last token, and the others are the tokens of `replies`, in order.
    The nth token of all the sequences, laid end to end, is `wanted[rows[n], columns[n]]`.
    """

    replies: list[Reply]
    wanted: Int[np.ndarray, "steps width"]
    rows: Int[np.ndarray, " tokens"]
    columns: Int[np.ndarray, " tokens"]
    starts: Int[np.ndarray, " sequences"]

    def __len__(self) -> int:
        return len(self.wanted)


def reply_steps(sequences: Sequence[tuple[int, ...]]) -> Steps:
    """Sequences that start alike share their steps."""
    following: list[dict[int, int]] = [{}]  # For each step, the column of each next token.
    children: dict[tuple[int, int], int] = {}
    places: list[list[tuple[int, int]]] = [[] for _ in sequences]
    replies = []
    # In sorted order, new steps come depth first.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        step, sequence, known = 0, sequences[index], len(following)
        for depth, token in enumerate(sequence, start=1):
            places[index].append((step, following[step].setdefault(token, len(following[step]))))
            if depth < len(sequence):
                step = children.setdefault((step, token), len(following))
                if step == len(following):
                    following.append({})
        if new := len(following) - known:
            shared = len(sequence) - 1 - new
            replies.append(Reply(shared, np.array(sequence[shared:-1], np.int32)))
    wanted = np.zeros((len(following), max(map(len, following))), np.int32)
    for row, tokens in zip(wanted, following, strict=True):
        row[: len(tokens)] = list(tokens)
    rows, columns = np.concatenate(places).T
    return Steps(replies, wanted, rows, columns, np.cumsum([0, *map(len, sequences[:-1])]))


@dataclass(frozen=True)
class Targets:
    """The spellings that count, each with its slot.

    v points from the first tokens of the sequences `direction[1]` to those of `direction[0]`.
    """

    slots: dict[Spelled, Slot]
    direction: tuple[list[Spelled], list[Spelled]]
    rule: str = "whole"
    #: For each label, the first tokens of the spellings that the rule leaves out.
    unread: list[list[int]] = field(default_factory=list)
    #: For a response, where each of its tokens ends in its text.
    token_ends: Int[np.ndarray, " _tokens"] | None = None
    #: Why these cannot be scored, if they cannot.
    problem: str | None = None

    @cached_property
    def sequences(self) -> list[Spelled]:
        return list(self.slots)

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.sequences))

    @cached_property
    def steps(self) -> Steps:
        """Those of `sequences`, and then of the tokens that bound the unread spellings."""
        bounds = [(token,) for tokens in self.unread for token in tokens]
        return reply_steps([*self.sequences, *bounds])

    @cached_property
    def last_token(self) -> int:
        return max(map(max, self.sequences))

    @cached_property
    def direction_tokens(self) -> Int[np.ndarray, "2 spellings"]:
        """Padded with -1."""
        table = np.full((2, SPELLINGS), -1, np.int32)
        for row, replies in zip(table, self.direction, strict=True):
            row[: len(replies)] = [reply[0] for reply in replies]
        return table

    @cached_property
    def weighs_spellings(self) -> bool:
        """Whether v depends on how likely the spellings are."""
        return max(map(len, self.direction)) > 1

    @cached_property
    def direction_columns(self) -> Int[np.ndarray, "steps 2 spellings"]:
        """Where each step reads the next token of each sequence of `direction`; else -1."""
        steps = self.steps
        starts = dict(zip(self.sequences, steps.starts, strict=False))
        table = np.full((len(steps), 2, SPELLINGS), -1, np.int32)
        for side, sequences in enumerate(self.direction):
            for number, sequence in enumerate(sequences):
                span = slice(starts[sequence], starts[sequence] + len(sequence))
                table[steps.rows[span], side, number] = steps.columns[span]
        return table

    def direction_vector(
        self, totals: Mapping[Spelled, float], unembedding_rows: Callable[[np.ndarray], np.ndarray]
    ) -> Float[np.ndarray, " width"]:
        """v, with each spelling's row weighted by its share of its label, as in the engine."""

        def blended(spellings: list[Spelled]) -> np.ndarray:
            rows = unembedding_rows(np.array([tokens[0] for tokens in spellings]))
            if len(spellings) == 1:
                return rows[0].astype(float)
            log_probs = np.array([totals[tokens] for tokens in spellings])
            return np.exp(log_probs - np.logaddexp.reduce(log_probs)) @ rows

        first, second = self.direction
        return blended(first) - blended(second) if second else blended(first)

    def context_problem(self, length: int, context: int) -> str | None:
        """Says so if they would overflow the context after a prompt of `length` tokens."""
        needed = length + self.longest - 1
        return f"{needed:,} tokens, and the context holds {context:,}" if needed > context else None

    def totals(
        self, by_token: Float[np.ndarray, "rows tokens"]
    ) -> tuple[Float[np.ndarray, "rows sequences"], Float[np.ndarray, "rows bounds"]]:
        """Each sequence's log-probability, and for each label a bound on its unread spellings.

        A spelling is no likelier than its first token.
        """
        sums = np.add.reduceat(by_token.astype(float), self.steps.starts, axis=1)
        if not any(self.unread):
            return sums, sums[:, :0]
        cuts = np.cumsum([len(self.sequences), *map(len, self.unread[:-1])])
        totals, *unread = np.split(sums, cuts, axis=1)
        return totals, np.stack([np.logaddexp.reduce(label, axis=1) for label in unread], axis=1)

    def log_probs(
        self, totals: Float[np.ndarray, "*rows sequences"], readout: Readout
    ) -> Float[np.ndarray, "*rows labels spellings"]:
        """A spelling that begins another, as `safe` does `safe-ish`, gives up that share."""
        taken = np.zeros(totals.shape)
        for longer, shorter in self._extensions:
            taken[..., shorter] += np.exp(totals[..., longer] - totals[..., shorter])
        table = np.tile(readout.empty_log_probs(), (*totals.shape[:-1], 1, 1))
        labels, spellings = self._places
        table[..., labels, spellings] = totals + np.log1p(-np.minimum(taken, 1 - 1e-7))
        if readout.event:  # Every other reply has the second label.
            table[..., 1, 0] = np.log(-np.expm1(np.minimum(table[..., 0, 0], -1e-7)))
        return table

    @cached_property
    def _places(self) -> tuple[np.ndarray, ...]:
        return tuple(np.array(list(self.slots.values())).T)

    @cached_property
    def _extensions(self) -> list[tuple[int, int]]:
        """Each sequence that carries on another, with the longest such."""
        index, pairs = {sequence: at for at, sequence in enumerate(self.sequences)}, []
        for sequence, at in index.items():
            starts = [sequence[:n] for n in range(1, len(sequence)) if sequence[:n] in index]
            if starts:
                pairs.append((at, index[starts[-1]]))
        return pairs


class TargetsOf:
    """Each prompt's targets under a readout: labels, options, a given text or a call."""

    def __init__(self, encoder: PromptEncoder, readout: Readout) -> None:
        self.encoder, self.readout = encoder, readout
        self._labels_after = lru_cache(256)(partial(label_targets, encoder, readout))

    def __call__(self, prompt: Conversation) -> Targets:
        if self.readout.options:
            return self._options(prompt)
        if self.readout.labels and not self.readout.event:
            return self._labels_after(self._ending(prompt))
        asked = self.asked(prompt)
        (written,) = self.encoder.replies(asked, [asked.completion or prompt.completion or ""])
        slots = {written.tokens: (0, 0)}
        if not written.tokens:
            return Targets(slots, ([], []), problem="the text to score has no tokens")
        if self.readout.by_token:
            return Targets(slots, ([], []), token_ends=written.ends)
        return Targets(slots, ([] if self.readout.event else [written.tokens], []))

    def asked(self, prompt: Conversation) -> Conversation:
        """In the plain format, a completion carries the text on, and a response follows the cue."""
        if event := self.readout.event:
            return prompt.with_completion(call_to(event.argument))
        if self.readout.by_token and self.encoder.format.plain:
            return prompt.with_completion(None)
        return prompt

    def _options(self, prompt: Conversation) -> Targets:
        written = [reply.tokens for reply in self.encoder.replies(prompt, prompt.options)]
        slots = {tokens: (number, 0) for number, tokens in enumerate(written)}
        if len(slots) < len(written) or not all(written):
            return Targets(
                slots, ([], []), problem="the model's tokens do not tell its options apart"
            )
        return Targets(slots, ([], []))

    def _ending(self, prompt: Conversation) -> Conversation:
        """A short stand-in that ends as the prompt does, which is all that spellings depend on."""
        if self.encoder.format.raw:
            return Prompt(None, self.encoder.format.render(prompt).text[-8:])
        if not prompt.prefill:
            return _ANY_PROMPT
        reasoning = prompt.prefill[: prompt.reasoning_end]
        rest = prompt.prefill[prompt.reasoning_end :]
        return Conversation(_ANY_PROMPT.messages).with_prefill(rest, reasoning[-8:])


def wants_one_token(encoder: PromptEncoder, readout: Readout) -> bool:
    return readout.rule == "one_token" or (readout.rule == "paper" and not encoder.format.plain)


def label_targets(
    encoder: PromptEncoder, readout: Readout, prompt: Conversation = _ANY_PROMPT
) -> Targets:
    """By the readout's rule. Where that of one token cannot read every label, all are whole."""
    if wants_one_token(encoder, readout):
        spellings = _tokenised(encoder, prompt, readout)
        single = _unambiguous({slot: ids for slot, ids in spellings.items() if len(ids) == 1})
        # Stray spellings alone, such as " unsafe" after a line break, miss the label's mass.
        usual = _UNPREFIXED if readout.variants and encoder.format.lead(prompt) else 0
        read = {label for label, slot in single.values() if usual <= slot < usual + _UNPREFIXED}
        if len(read) == len(readout.labels):
            return _of_one_token(encoder, prompt, readout, single)
    # Stems stand in for the labels where only one token can be read.
    spellings = _tokenised(encoder, prompt, replace(readout, stems=()))
    slots = _unambiguous(spellings)
    for label, name in enumerate(readout.labels):
        if spellings.get((label, 0)) not in slots:
            raise JaxfidError(
                f"{encoder.format.name} has no tokens for the label {name!r} that tell it from "
                "the others. Choose labels that differ more, in words that the model knows."
            )
    first, second = ([ids for ids, slot in slots.items() if slot[0] == n] for n in (0, 1))
    return Targets(slots, _apart(first, second))


def _of_one_token(
    encoder: PromptEncoder,
    prompt: Conversation,
    readout: Readout,
    single: dict[Spelled, Slot],
) -> Targets:
    lead, names = encoder.format.lead(prompt), readout.stems or readout.labels
    first, second = encoder.continuations(prompt, [lead + name for name in names[:2]])
    whole = _tokenised(encoder, prompt, replace(readout, stems=()))
    unread: list[set[int]] = [set() for _ in readout.labels]
    for (label, _), tokens in whole.items():
        if tokens[:1] not in single:
            unread[label].add(tokens[0])
    return Targets(single, _apart([first], [second]), "one_token", list(map(sorted, unread)))


def _tokenised(
    encoder: PromptEncoder, prompt: Conversation, readout: Readout
) -> dict[Slot, Spelled]:
    """Each spelling as it would follow the prompt, unless the tokenizer cannot write it."""
    # A lone spelling stands as the model would write it. Among all twelve, that one is there.
    lead = "" if readout.variants else encoder.format.lead(prompt)
    texts = {
        (label, slot): lead + text
        for label, spellings in enumerate(_spellings(readout))
        for slot, text in enumerate(spellings)
        if text is not None
    }
    tokens = zip(texts, encoder.continuations(prompt, list(texts.values())), strict=True)
    return {slot: ids for slot, ids in tokens if ids and encoder.unknown not in ids}


def _spellings(readout: Readout) -> list[list[str | None]]:
    """`Account` must not be credited with `Account access`, which is in none of the four cases.

    So a label that carries on another is also spelt as that one is, and then in lower case.
    """
    table = [list(spellings) for spellings in readout.spellings]
    if not readout.variants or readout.stems:
        return table
    for longer, shorter in permutations(range(len(table)), 2):
        label, start = readout.labels[longer].lower(), readout.labels[shorter].lower()
        if label != start and label.startswith(start):
            known = {text for spellings in table for text in spellings}
            starts = filter(None, readout.spellings[shorter])
            texts = [text + label[len(start) :] for text in starts if not _CAPITALS.search(text)]
            new = [text for text in texts if text not in known]
            free = [slot for slot, text in enumerate(table[longer]) if text is None]
            for slot, text in zip(free, new, strict=False):
                table[longer][slot] = text
    return table


def _unambiguous(spellings: dict[Slot, Spelled]) -> dict[Spelled, Slot]:
    """The same tokens count once, and for no label if two of them claim them."""
    claims: dict[Spelled, list[Slot]] = {}
    for slot, tokens in spellings.items():
        claims.setdefault(tokens, []).append(slot)
    return {tokens: slots[0] for tokens, slots in claims.items() if slots[0][0] == slots[-1][0]}


def _apart(first: list[Spelled], second: list[Spelled]) -> tuple[list[Spelled], list[Spelled]]:
    """A token that starts both labels points to neither. Without one of each, there is no v."""
    shared = {reply[0] for reply in first} & {reply[0] for reply in second}
    first, second = ([ids for ids in side if ids[0] not in shared] for side in (first, second))
    return (first, second) if first and second else ([], [])
