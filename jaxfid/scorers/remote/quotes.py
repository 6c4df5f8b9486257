"""What the calls that are still to be made would cost. This needs neither a key nor the network."""

import math
from collections.abc import Iterable
from itertools import compress

from jaxfid.core import Conversation, Job, Note, Variant, variant_edits
from jaxfid.scorers.remote.batch import Batch
from jaxfid.scorers.remote.budget import Quote, Usage, likely_tokens
from jaxfid.scorers.remote.provider import Request, utf8
from jaxfid.scorers.remote.readers import Case, LabelReader
from jaxfid.store.parts import Parts

#: Writing out every variant of a conversation takes time that is quadratic in its turns.
_MANY_TURNS = 16
#: So the variants that are written out of one, to look for their replies, have so many in all.
_MOST_WRITTEN_TURNS = 100_000


class Estimate:
    """Adds calls up, with no trust in a server that has not yet shown what it does. A reply is
    taken to be as long as the stored ones, or to reach its limit."""

    def __init__(self, reader: LabelReader) -> None:
        self._reader, self._client = reader, reader.client
        self._calls = self._cached = self._inputs = 0
        self._outputs = self._most_usd = 0.0
        tokens, replies = self._client.profile.lengths.get(reader.key, (0, 0))
        self._length = tokens / replies if replies else math.inf
        #: Some call asks for more replies than the server is known to give.
        self._may_be_refused = False
        #: The variants that are taken to need calls, though they may have stored replies.
        self._unchecked = 0

    def add(self, requests: Iterable[Request], more_bytes: int = 0) -> None:
        client = self._client
        for request in requests:
            calls = math.ceil(request.choices / client.profile.most_given)
            self._may_be_refused |= calls > 1
            self._calls += calls
            self._inputs += calls * likely_tokens(request.prompt_bytes + more_bytes)
            self._outputs += min(request.output_tokens, self._length) * request.choices
            if client.api.input_price is not None:
                most = request.most_tokens
                most = Usage(calls * (most.input + max(more_bytes, 0)), most.output)
                self._most_usd += most.usd(client.api) or 0

    def add_batch(self, batch: Batch) -> "Estimate":
        for request in batch.requests():
            self._cached += self._client.has(request)
            if not (batch.ended or self._client.is_settled(request)):
                self.add([request])
        if self._calls:
            self.add(self._reader.checks(batch.prompts))
        return self

    def add_long(self, job: Job, scores: Parts | None) -> Job:
        """Adds those edits of a long conversation that are not written out; returns the rest.

        One in `scores` needs no call. If the conversation has no stored reply, every edit does.
        """
        if (turns := len(job.prompt.messages)) <= _MANY_TURNS:
            return job
        draws, edits, written = self._reader.most_draws(Case(job.prompt, None)), job.edits, 0
        if draws[0].key in self._client.cache:
            if scores:
                records = scores.read([job.prompt.key(edit) for edit in edits])
                scored = records.found & (records.status != "failed")
                self._cached += int(scored.sum()) * len(draws)
                edits = tuple(compress(edits, ~scored))
            written = _MOST_WRITTEN_TURNS // turns
            self._unchecked += len(edits[written:])
        for edit in edits[written:]:
            self.add(draws, _bytes_added(job.prompt, edit))
        return Job(job.prompt, edits[:written])

    def quote(self) -> Quote:
        tokens = Usage(self._inputs, math.ceil(self._outputs))
        usd, calls = tokens.usd(self._client.api), self._calls + self._may_be_refused
        most_usd = None if usd is None else self._most_usd
        return Quote(calls, self._cached, tokens.input, tokens.output, usd, self._basis(), most_usd)

    def _basis(self) -> str:
        """What the quote rests on, where that needs saying."""
        code, texts = "quote_unchecked", []
        if self._unchecked:
            texts.append(
                f"Of very long conversations, {self._unchecked:,} variants are quoted as new, and "
                "may have stored replies."
            )
        if self._reader.reads_whole_reply:
            texts.append(self._reader.basis)
            if self._may_be_refused:
                texts.append("Far fewer calls will do if the server gives all of them to one call.")
            if (length := self._length) < math.inf:
                code = "quote_by_mean_length"
                text = f"Stored replies have {length:,.0f} tokens on average, reasoning included."
            else:
                code = "quote_by_limit"
                text = (
                    "The quote takes each to reach its limit (api.reply_tokens), reasoning "
                    "included; after a run of a few rows, it goes by their length."
                )
            texts.append(text)
        return Note(code, " ".join(texts), "info") if texts else ""


def _bytes_added(prompt: Conversation, variant: Variant) -> int:
    added = 0
    for edit in variant_edits(variant):
        turn = prompt.turn_of(edit)
        removed = "" if turn is None else prompt.turns[turn].text[edit.start : edit.end]
        added += len(utf8(edit.replacement)) - len(utf8(removed))
    return added
