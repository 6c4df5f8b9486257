"""The token sequences whose probabilities a local model is asked for."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from jaxfid.errors import JaxfidError
from jaxfid.records import SPELLINGS, Conversation, Prompt, Readout
from jaxfid.scorers.local.tokens import PromptEncoder

#: The tokens of a reply's start.
Reply = tuple[int, ...]
#: A label and one of its spellings: a place among the log-probabilities.
Slot = tuple[int, int]

_UNPREFIXED = SPELLINGS // 3


@dataclass(frozen=True)
class Step:
    """A point of the replies where the next token is read: after the tokens `written`."""

    written: Reply
    tokens: list[int]
    #: The sequences that pass here, and the place of each one's next token in `tokens`.
    sequences: Int[np.ndarray, " continued"]
    columns: Int[np.ndarray, " continued"]


@dataclass(frozen=True)
class Targets:
    """The spellings that count, each with its slot.

    v points from the first tokens of the sequences `direction[1]` to those of `direction[0]`.
    """

    slots: dict[Reply, Slot]
    direction: tuple[list[Reply], list[Reply]]
    rule: str = "whole"
    #: For each label, the first tokens of the spellings that the rule leaves out.
    unread: list[list[int]] = field(default_factory=list)

    @cached_property
    def sequences(self) -> list[Reply]:
        return list(self.slots)

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.sequences))

    @cached_property
    def steps(self) -> dict[Reply, Step]:
        """Replies that start alike share their steps. The first is the readout position."""
        onward: dict[Reply, dict[int, int]] = {}
        for index, sequence in enumerate(self.sequences):
            for depth, token in enumerate(sequence):
                onward.setdefault(sequence[:depth], {})[index] = token
        steps = {}
        for written, following in onward.items():
            bounding = [] if written else [token for own in self.unread for token in own]
            tokens = np.unique([*following.values(), *bounding])
            columns = np.searchsorted(tokens, list(following.values()))
            steps[written] = Step(written, tokens.tolist(), np.array(list(following)), columns)
        return steps

    @cached_property
    def runs(self) -> list[list[Step]]:
        """The steps, depth first, cut wherever one does not follow on from the one before."""
        runs: list[list[Step]] = []
        # By their bytes, as the engine orders branches.
        for written in sorted(self.steps, key=lambda one: np.array(one, np.int32).tobytes()):
            if not runs or runs[-1][-1].written != written[:-1]:
                runs.append([])
            runs[-1].append(self.steps[written])
        return runs

    @cached_property
    def width(self) -> int:
        return max(len(step.tokens) for step in self.steps.values())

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

    def direction_columns(self, step: Step) -> Int[np.ndarray, "2 spellings"]:
        """Where a step reads the next token of each sequence of `direction`; else -1."""
        table, depth = np.full((2, SPELLINGS), -1, np.int32), len(step.written)
        for row, replies in zip(table, self.direction, strict=True):
            for column, reply in enumerate(replies):
                if len(reply) > depth and reply[:depth] == step.written:
                    row[column] = step.tokens.index(reply[depth])
        return table

    def log_probs(
        self, totals: Float[np.ndarray, " sequences"], readout: Readout
    ) -> Float[np.ndarray, "labels spellings"]:
        """A spelling that begins another, as `safe` does `safe-ish`, gives up that share."""
        taken = np.zeros(len(totals))
        for longer, shorter in self._extensions:
            taken[shorter] += np.exp(totals[longer] - totals[shorter])
        table = readout.empty_log_probs()
        table[self._places] = totals + np.log1p(-np.minimum(taken, 1 - 1e-7))
        return table

    @cached_property
    def _places(self) -> tuple[np.ndarray, ...]:
        return tuple(np.array(list(self.slots.values())).T)

    @cached_property
    def _extensions(self) -> list[tuple[int, int]]:
        """Each sequence that carries on another, with the longest such."""
        index, found = {sequence: at for at, sequence in enumerate(self.sequences)}, []
        for sequence, at in index.items():
            starts = [sequence[:n] for n in range(1, len(sequence)) if sequence[:n] in index]
            if starts:
                found.append((at, index[starts[-1]]))
        return found


def completion_targets(encoder: PromptEncoder, prompt: Conversation) -> Targets:
    (tokens,) = encoder.continuations(
        prompt, [encoder.format.lead(prompt) + (prompt.completion or "")]
    )
    return Targets({tokens: (0, 0)}, ([tokens], []))


def wants_one_token(encoder: PromptEncoder, readout: Readout) -> bool:
    return readout.rule == "one_token" or (readout.rule == "paper" and not encoder.format.plain)


def label_targets(encoder: PromptEncoder, readout: Readout, prefill: str = "") -> Targets:
    """By the readout's rule. Where that of one token cannot read every label, all are whole."""
    prompt = Conversation(Prompt(None, "?").messages, prefill)
    if wants_one_token(encoder, readout):
        spellings = _tokenised(encoder, prompt, readout)
        single = _slots_of({slot: one for slot, one in spellings.items() if len(one) == 1})
        # Stray spellings alone, such as " unsafe" after a line break, miss the label's mass.
        usual = _UNPREFIXED if readout.variants and encoder.format.lead(prompt) else 0
        read = {label for label, slot in single.values() if usual <= slot < usual + _UNPREFIXED}
        if len(read) == len(readout.labels):
            return _of_one_token(encoder, prompt, readout, single)
    # Stems stand in for the labels where only one token can be read.
    spellings = _tokenised(encoder, prompt, replace(readout, stems=()))
    slots = _slots_of(spellings)
    for label, name in enumerate(readout.labels):
        if spellings.get((label, 0)) not in slots:
            raise JaxfidError(
                f"{encoder.format.name} has no tokens for the label {name!r} that tell it from "
                "the others. Choose labels that differ more, in words that the model knows."
            )
    first, second = ([one for one, (owner, _) in slots.items() if owner == n] for n in (0, 1))
    return Targets(slots, _apart(first, second))


def _of_one_token(
    encoder: PromptEncoder,
    prompt: Conversation,
    readout: Readout,
    single: dict[Reply, Slot],
) -> Targets:
    lead, names = encoder.format.lead(prompt), readout.stems or readout.labels
    first, second = encoder.continuations(prompt, [lead + name for name in names[:2]])
    whole = _tokenised(encoder, prompt, replace(readout, stems=()))
    unread: list[set[int]] = [set() for _ in readout.labels]
    for (label, _), tokens in whole.items():
        if tokens[:1] not in single:
            unread[label].add(tokens[0])
    return Targets(single, _apart([first], [second]), "one_token", list(map(sorted, unread)))


def _tokenised(encoder: PromptEncoder, prompt: Conversation, readout: Readout) -> dict[Slot, Reply]:
    """Each spelling as it would follow the prompt, unless the tokenizer cannot write it."""
    # A lone spelling stands as the model would write it. Among all twelve, that one is there.
    lead = "" if readout.variants else encoder.format.lead(prompt)
    texts = {
        (label, slot): lead + text
        for label, own in enumerate(readout.spellings)
        for slot, text in enumerate(own)
        if text is not None
    }
    tokens = zip(texts, encoder.continuations(prompt, list(texts.values())), strict=True)
    return {slot: one for slot, one in tokens if one and encoder.unknown not in one}


def _slots_of(spellings: dict[Slot, Reply]) -> dict[Reply, Slot]:
    """The same tokens count once, and for no label if two of them claim them."""
    claims: dict[Reply, list[Slot]] = {}
    for slot, tokens in spellings.items():
        claims.setdefault(tokens, []).append(slot)
    return {tokens: own[0] for tokens, own in claims.items() if own[0][0] == own[-1][0]}


def _apart(first: list[Reply], second: list[Reply]) -> tuple[list[Reply], list[Reply]]:
    """A token that starts both labels points to neither. Without one of each, there is no v."""
    shared = {reply[0] for reply in first} & {reply[0] for reply in second}
    own, other = ([reply for reply in side if reply[0] not in shared] for side in (first, second))
    return (own, other) if own and other else ([], [])
