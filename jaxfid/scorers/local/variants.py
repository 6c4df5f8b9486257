"""Jobs as branches of the token tree, and the branches' leaves as scores."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import Conversation, Edit, Job, Readout, Score, Variant, variant_edits
from jaxfid.core.conversation import DEFINITION
from jaxfid.core.errors import JaxfidError
from jaxfid.core.scorer import note_on
from jaxfid.engine.tree import Branch, Tokens, depth_first
from jaxfid.scorers.local.targets import Targets, TargetsOf
from jaxfid.scorers.local.tokens import PromptEncoder, reason_for
from jaxfid.signals import internals, outputs

#: Edits of the system prompt or a tool wait for this many prompts, which then share each one.
WINDOW = 64
_SHARED_ROLES = ("system", DEFINITION)
#: About this much text is tokenised at a time, and this many such batches wait for the device.
_CHARACTERS, _AHEAD = 100_000, 3
#: The rows of `Trunk.attention`.
ATTENTION = (internals.MEAN.name, internals.MAX.name, internals.ROLLOUT.name)


class Limits(Protocol):
    """The most tokens that a model reads, and how many it has embeddings for."""

    @property
    def context(self) -> int: ...

    @property
    def vocabulary(self) -> int: ...


@dataclass(eq=False, slots=True)
class Trunk:
    """A prompt as it stands. Its reads always come before those of its edits."""

    #: Counts the trunks that are scored, with no gaps.
    number: int
    prompt: Conversation
    targets: Targets
    #: The tokens of each segment that a variant edits alone.
    segments: dict[Variant, slice]
    #: Once they have been read: `TokenAttention` by position, and the original's own values.
    attention: Float[np.ndarray, "3 _length"] | None = None
    for_edits: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Leaf:
    """Edits that give the same tokens share a leaf, so one that changes nothing scores 0."""

    trunk: Trunk
    edits: list[Variant]
    #: The log-probability of each token of the targets, and how many reads are still to come.
    log_probs: Float[np.ndarray, " _tokens"]
    unread: int
    values: dict[str, np.ndarray] = field(default_factory=dict)
    note: str | None = None
    #: Whether it is probed by a branch of its own, which reads its last token a second time.
    probed_apart: bool = False

    @property
    def is_original(self) -> bool:
        return self.edits[0] is None


class Variants:
    """Gives each branch a `Leaf` as its tag. What cannot be scored is added to `refused`.

    A thread tokenises while the device works.
    """

    def __init__(self, encoder: PromptEncoder, readout: Readout, config: Limits) -> None:
        self.encoder, self.config = encoder, config
        self.targets_of = TargetsOf(encoder, readout)
        self.refused: deque[Score] = deque()
        self._numbers, self._abandoned = count(), threading.Event()

    def branches(self, jobs: Sequence[Job]) -> Generator[Branch, None, None]:
        postponed: list[Branch] = []
        for number, (original, *others) in enumerate(self.trees(jobs), start=1):
            for branch in (*_settled(original), *others):
                if any(edit.role in _SHARED_ROLES for edit in variant_edits(branch.tag.edits[0])):
                    postponed.append(branch)
                else:
                    yield branch
            if number % WINDOW == 0:
                yield from _by_tokens(postponed)
                postponed = []
        yield from _by_tokens(postponed)

    def trees(self, jobs: Sequence[Job]) -> Generator[list[Branch], None, None]:
        """Each prompt's branches: its original, and then its edits, depth first."""
        # Like lengths share a compiled shape, and like openings share the root.
        jobs = sorted(jobs, key=lambda job: (_opening(job.prompt), -job.prompt.length))
        pool = ThreadPoolExecutor(1, "tokenise")
        waiting: deque[Future[list[list[Branch]]]] = deque()
        try:
            for batch in _batches(jobs):
                waiting.append(pool.submit(self._trees, batch))
                if len(waiting) == _AHEAD:
                    yield from waiting.popleft().result()
            while waiting:
                yield from waiting.popleft().result()
        finally:
            self._abandoned.set()
            pool.shutdown(cancel_futures=True)

    def _trees(self, jobs: Sequence[Job]) -> list[list[Branch]]:
        # Only a prompt that can be scored has its edits tokenised.
        rooted = [(job, *root) for job in jobs if (root := self._root(job))]
        edited = self._edited([job for job, _, _ in rooted])
        return [
            self._tree(job, trunk, [tokens, *islice(edited, len(job.edits))])
            for job, trunk, tokens in rooted
        ]

    def _root(self, job: Job) -> tuple[Trunk, Tokens] | None:
        prompt = job.prompt
        try:
            targets = self.targets_of(prompt)
            encoded = self.encoder.encode(self.targets_of.asked(prompt))
        except JaxfidError as error:
            self._refuse(job, reason_for(error))
            return None
        if problem := targets.context_problem(len(encoded.tokens), self.config.context):
            self.refused.append(Score(prompt, None, status="too_long", note=problem))
            return None
        if problem := targets.problem or self._unreadable(encoded.tokens, targets):
            self._refuse(job, problem)
            return None
        alone = (edit for edit in job.edits if isinstance(edit, Edit))
        segments: dict[Variant, slice] = {edit: encoded.tokens_of(prompt, edit) for edit in alone}
        return Trunk(next(self._numbers), prompt, targets, segments), encoded.tokens

    def _refuse(self, job: Job, reason: str) -> None:
        self.refused += (Score(job.prompt, edit, {}, "unanswered", reason) for edit in job.variants)

    def _edited(self, jobs: Sequence[Job]) -> Iterator[Tokens | str]:
        asked = ((self.targets_of.asked(job.prompt), job.edits) for job in jobs)
        prompts = (prompt.edited(edit) for prompt, edits in asked for edit in edits)
        while batch := list(islice(prompts, 64)):
            if self._abandoned.is_set():
                raise CancelledError
            yield from self.encoder.encode_each(batch)

    def _tree(self, job: Job, trunk: Trunk, sequences: list[Tokens | str]) -> list[Branch]:
        prompt, targets = trunk.prompt, trunk.targets
        steps, branches = targets.steps, dict[bytes, Branch]()
        for edit, tokens in zip(job.variants, sequences, strict=True):
            if isinstance(tokens, str):
                self.refused.append(Score(prompt, edit, status="unanswered", note=tokens))
            elif problem := self._unreadable(tokens, targets):
                self.refused.append(Score(prompt, edit, status="unanswered", note=problem))
            elif same := branches.get(key := tokens.tobytes()):
                same.tag.edits.append(edit)
            else:
                leaf = Leaf(trunk, [edit], np.empty(len(steps.rows), np.float32), len(steps))
                branches[key] = Branch(tokens, steps.replies, tag=leaf)
        original, *others = branches.values()
        return [original, *depth_first(original.tokens, others)]

    def _unreadable(self, tokens: Tokens, targets: Targets) -> str | None:
        if not len(tokens):
            return "no token is left"
        # The device would take another embedding for a token that has none.
        if (last := max(int(tokens.max()), targets.last_token)) >= self.config.vocabulary:
            return f"the model has no embedding for the token {self.encoder.text_of(last)!r}"
        return targets.context_problem(len(tokens), self.config.context)


def _settled(original: Branch) -> list[Branch]:
    """Where v hangs on the replies, the original is probed after them, at its last token anew."""
    if not (original.replies and original.tag.trunk.targets.weighs_spellings):
        return [original]
    original.tag.unread += 1
    original.tag.probed_apart = True
    return [original._replace(probed=False), original._replace(replies=())]


def _by_tokens(branches: list[Branch]) -> list[Branch]:
    return sorted(branches, key=lambda branch: branch.tokens.tobytes())


def _opening(prompt: Conversation) -> list[str]:
    """The tools, the system prompt and any few-shot turns."""
    return [*map(str, prompt.tools), *(message.text for message in prompt.messages[:-1])]


def _batches(jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    start, characters = 0, 0
    for stop, job in enumerate(jobs, start=1):
        characters += (100 + job.prompt.length) * len(job.variants)
        if characters >= _CHARACTERS or stop == len(jobs):
            yield jobs[start:stop]
            start, characters = stop, 0


def leaf_scores(trunk: Trunk, leaves: Sequence[Leaf], readout: Readout) -> Iterator[Score]:
    """Of leaves whose reads are all in."""
    targets, prompt = trunk.targets, trunk.prompt
    by_token = np.array([leaf.log_probs for leaf in leaves])
    totals, bounds = targets.totals(by_token)
    sound = np.isfinite(totals).all(1).tolist()
    for row, log_probs in enumerate(targets.log_probs(totals, readout)):
        leaf = leaves[row]
        shared: dict[str, Any] = leaf.values | {outputs.LOG_PROBS.name: log_probs}
        if targets.token_ends is not None:
            shared[outputs.TOKEN_LOG_PROBS.name] = by_token[row]
            shared[outputs.TOKEN_ENDS.name] = targets.token_ends
        if leaf.is_original:
            # An edit's score holds the original's from the same pass.
            trunk.for_edits[outputs.ORIGINAL_LOG_PROBS.name] = log_probs
        for edit in leaf.edits:
            if not sound[row]:
                yield Score(prompt, edit, status="unanswered", note="its logits are not finite")
            elif edit is None:
                bound = {outputs.UNREAD_LOG_PROBS.name: bounds[row]} if bounds.size else {}
                yield Score(prompt, None, shared | bound, note=leaf.note)
            else:
                values = shared | trunk.for_edits
                values.pop(internals.LENS_KL.name, None)
                if trunk.attention is not None and (tokens := trunk.segments.get(edit)):
                    values.update(zip(ATTENTION, trunk.attention[:, tokens].sum(1), strict=True))
                yield Score(prompt, edit, values)


def note_on_likeliest(
    tokens: Int[np.ndarray, " top"],
    log_probs: Float[np.ndarray, " top"],
    text_of: Callable[[int], str],
) -> str:
    return note_on(zip(map(text_of, tokens.tolist()), np.exp(log_probs).tolist(), strict=True))
