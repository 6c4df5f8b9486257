"""What the calls that are still to be made would cost. This needs neither a key nor the network."""

import math
from collections.abc import Iterable
from itertools import compress

from jaxfid.core import Conversation, Job, Note, Variant, variant_edits
from jaxfid.scorers.remote.batch import Batch
from jaxfid.scorers.remote.budget import Quote, Usage, likely_tokens
from jaxfid.scorers.remote.client import Client
from jaxfid.scorers.remote.provider import Request, utf8
from jaxfid.scorers.remote.readers import Case, LabelReader, SampledReader
from jaxfid.store.parts import Parts

#: Writing out every variant of a conversation takes time that is quadratic in its turns.
_MANY_TURNS = 16


class Bill:
    """Adds calls up, with no trust in a server that has not yet shown what it does."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._calls = self._cached = self._inputs = 0
        self._outputs = self._most_usd = 0.0
        #: That of a reply, if it is known to stop short of its limit.
        self._length: float | None = None
        #: Some call asks for more replies than the server is known to give.
        self._may_be_refused = False

    def add(self, requests: Iterable[Request], more_bytes: int = 0) -> None:
        client, length = self._client, math.inf if self._length is None else self._length
        for request in requests:
            calls = math.ceil(request.choices / client.profile.most_given)
            self._may_be_refused |= calls > 1
            self._calls += calls
            self._inputs += calls * likely_tokens(request.prompt_bytes + more_bytes)
            self._outputs += min(request.output_tokens, length) * request.choices
            if client.api.input_price is not None:
                most = request.most_tokens
                most = Usage(calls * (most.input + max(more_bytes, 0)), most.output)
                self._most_usd += most.usd(client.api) or 0

    def add_cached(self, count: int) -> None:
        self._cached += count

    def add_prefill_checks(self, prompts: Iterable[Conversation]) -> None:
        if self._calls and any(prompt.prefill for prompt in prompts):
            self.add(self._client.prefill_checks())

    def quote(self) -> Quote:
        tokens = Usage(self._inputs, math.ceil(self._outputs))
        usd, calls = tokens.usd(self._client.api), self._calls + self._may_be_refused
        most_usd = None if usd is None else self._most_usd
        return Quote(calls, self._cached, tokens.input, tokens.output, usd, self._basis(), most_usd)

    def _basis(self) -> str:
        return ""


class Estimate(Bill):
    """For scores. A reply is taken to be as long as the stored ones, or to reach its limit."""

    def __init__(self, reader: LabelReader) -> None:
        super().__init__(reader.client)
        self._reader = reader
        tokens, replies = self._client.profile.lengths.get(reader.key, (0, 0))
        self._length = tokens / replies if replies else None

    def add_batch(self, batch: Batch) -> None:
        for request in batch.requests():
            self._cached += self._client.has(request)
            if not (batch.ended or self._client.is_settled(request)):
                self.add([request])

    def add_long(self, job: Job, scores: Parts | None) -> Job:
        """Adds those edits of a long conversation that need not be written out; returns the rest.

        If it has no stored reply, each edit is taken to need a call. One in `scores` needs none.
        """
        if len(job.prompt.messages) <= _MANY_TURNS:
            return job
        draws = self._reader.most_draws(Case(job.prompt, None))
        if draws[0].key not in self._client.cache:
            for edit in job.edits:
                self.add(draws, _bytes_added(job.prompt, edit))
            return Job(job.prompt)
        if scores is None:
            return job
        records = scores.read([job.prompt.key(edit) for edit in job.edits])
        scored = records.found & (records.status != "failed")
        self._cached += int(scored.sum()) * len(draws)
        return Job(job.prompt, tuple(compress(job.edits, ~scored)))

    def _basis(self) -> str:
        """What the quote rests on, where replies are read beyond their first token."""
        if not self._reader.reads_whole_reply:
            return ""
        how = "Labels are read along each reply's path."
        if isinstance(self._reader, SampledReader):
            how = self._reader.basis
        if self._may_be_refused:
            how += " Far fewer calls will do if the server gives all of them to one call."
        if self._length is not None:
            text = f"Stored replies have {self._length:,.0f} tokens on average, reasoning included."
            return Note("quote_by_mean_length", f"{how} {text}", "info")
        text = (
            "The quote takes each to reach its limit (api.reply_tokens), reasoning included; "
            "after a run of a few rows, it goes by their length."
        )
        return Note("quote_by_limit", f"{how} {text}", "info")


def _bytes_added(prompt: Conversation, variant: Variant) -> int:
    added = 0
    for edit in variant_edits(variant):
        turn = prompt.turn_of(edit)
        removed = "" if turn is None else prompt.turns[turn].text[edit.start : edit.end]
        added += len(utf8(edit.replacement)) - len(utf8(removed))
    return added
