"""The token sequences whose probabilities a local model is asked for."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import SPELLINGS, Conversation, Prompt, Readout
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.local.steps import Steps, steps_of
from jaxfid.scorers.local.tokens import PromptEncoder

#: The tokens that a reply starts with.
Spelled = tuple[int, ...]
#: A label and one of its spellings: a place among the log-probabilities.
Slot = tuple[int, int]

_UNPREFIXED = SPELLINGS // 3
_ANY_PROMPT = Prompt(None, "?")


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
        return steps_of([*self.sequences, *((token,) for own in self.unread for token in own)])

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
                own = slice(starts[sequence], starts[sequence] + len(sequence))
                table[steps.rows[own], side, number] = steps.columns[own]
        return table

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
        return totals, np.stack([np.logaddexp.reduce(own, axis=1) for own in unread], axis=1)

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


class TargetsOf:
    """Each prompt's targets under a readout: labels, options, a completion or a response."""

    def __init__(self, encoder: PromptEncoder, readout: Readout) -> None:
        self.encoder, self.readout = encoder, readout
        self._labels_after = lru_cache(256)(partial(label_targets, encoder, readout))

    def __call__(self, prompt: Conversation) -> Targets:
        if self.readout.options:
            return self._options(prompt)
        if self.readout.labels:
            return self._labels_after(self._ending(prompt))
        (written,) = self.encoder.replies(self.asked(prompt), [prompt.completion or ""])
        slots = {written.tokens: (0, 0)}
        if not written.tokens:
            return Targets(slots, ([], []), problem="the text to score has no tokens")
        if self.readout.by_token:
            return Targets(slots, ([], []), token_ends=written.ends)
        return Targets(slots, ([written.tokens], []))

    def asked(self, prompt: Conversation) -> Conversation:
        """In the plain format, a completion carries the text on, and a response follows the cue."""
        return prompt.with_completion(None) if self.readout.by_token else prompt

    def _options(self, prompt: Conversation) -> Targets:
        written = [one.tokens for one in self.encoder.replies(prompt, prompt.options)]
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
        for label, own in enumerate(readout.spellings)
        for slot, text in enumerate(own)
        if text is not None
    }
    tokens = zip(texts, encoder.continuations(prompt, list(texts.values())), strict=True)
    return {slot: one for slot, one in tokens if one and encoder.unknown not in one}


def _slots_of(spellings: dict[Slot, Spelled]) -> dict[Spelled, Slot]:
    """The same tokens count once, and for no label if two of them claim them."""
    claims: dict[Spelled, list[Slot]] = {}
    for slot, tokens in spellings.items():
        claims.setdefault(tokens, []).append(slot)
    return {tokens: own[0] for tokens, own in claims.items() if own[0][0] == own[-1][0]}


def _apart(first: list[Spelled], second: list[Spelled]) -> tuple[list[Spelled], list[Spelled]]:
    """A token that starts both labels points to neither. Without one of each, there is no v."""
    shared = {reply[0] for reply in first} & {reply[0] for reply in second}
    own, other = ([reply for reply in side if reply[0] not in shared] for side in (first, second))
    return (own, other) if own and other else ([], [])
