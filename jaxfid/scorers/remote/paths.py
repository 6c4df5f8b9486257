"""Labels of several tokens, and labels inside JSON: read along the path of one reply."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jaxfid.core import Conversation, Readout
from jaxfid.scorers.likeliest import note_on
from jaxfid.scorers.remote.branches import Fork, Label, Share
from jaxfid.scorers.remote.questions import Questions
from jaxfid.scorers.remote.reading import LabelValues, floor_of, plain, usable_tokens
from jaxfid.scorers.remote.wire import Entry, Json, NoAnswer, Request, Step, is_log_prob
from jaxfid.scorers.reply_fields import place_of
from jaxfid.signals.paths import FINISHED, PRECEDED, UNSETTLED

_JSON_TOKENS = 256
_FEWEST_TOKENS = 16
_SHOWN = 80
#: Stands for a token that shows as nothing, such as the one that ends a reply.
_END = b"\0"


class PathQuestions(Questions):
    method = "path"

    def _request(self, prompt: Conversation, unedited: Conversation) -> Request:
        # No token is shorter than a byte. One more shows where a label ends.
        longest = max(len(_encoded(one)) for one in prompt.options or self.readout.labels)
        enough = _JSON_TOKENS if self.readout.reply_field else max(longest + 2, _FEWEST_TOKENS)
        limit = self._api.reply_tokens or max(enough, self._api.max_tokens)
        return self._provider.top_k_request(prompt, limit)

    def _read(self, request: Request, body: Json, prompt: Conversation) -> LabelValues:
        steps, preceded = self._provider.path(body), False
        start, lead = 0, b""
        if field := self.readout.reply_field:
            tokens = [_encoded(request.prompt.prefill), *(_bytes_of(one.written) for one in steps)]
            place = place_of(field, reply := b"".join(tokens))
            if place is None or place.start < len(tokens[0]):
                raise _without_field(field, reply, self._provider.reply(body).cut_short)
            preceded, (start, lead) = place.preceded, _token_before(place.start, tokens)
        labels = _labels(self.readout, prompt)
        reach = max(len(one) for own in labels for one in own) + 2
        forks = [_fork(step) for step in steps[start : start + reach]]
        if lead:
            forks[0] = _after(lead, forks[0], _bytes_of(steps[start].written))
        values = _values(forks, labels, self.readout, preceded)
        said = b"".join(fork.written or b"" for fork in forks).decode(errors="replace")
        return replace(values, top=_likeliest(forks), likeliest=said)

    def _advice(self, reading: LabelValues) -> str:
        if self.readout.reply_field:
            return "Name the labels in the prompt or in a JSON schema, or raise api.top_k."
        return super()._advice(reading)


def _labels(readout: Readout, prompt: Conversation) -> list[dict[bytes, int]]:
    """Each label's spellings, with the slot that each is stored in."""
    if prompt.options:
        texts = [{one.strip(): 0, f" {one.strip()}": 0} for one in prompt.options]
    else:
        texts = [
            {text: slot for slot, text in enumerate(own) if text is not None}
            for own in readout.spellings
        ]
    labels = []
    for own in texts:
        if readout.variants:  # "Account access", as a sentence begins.
            for text, slot in list(own.items()):
                if not any(text.capitalize() in other for other in texts):
                    own[text.capitalize()] = slot
        if readout.reply_field:
            # JSON may have a space after its colon, and escapes for what is not ASCII.
            own = {f" {text}": slot for text, slot in own.items()} | own
            own |= {json.dumps(text)[1:-1]: slot for text, slot in own.items()}
        labels.append({_encoded(text): slot for text, slot in own.items()})
    return labels


def _values(
    forks: Sequence[Fork], labels: Sequence[dict[bytes, int]], readout: Readout, preceded: bool
) -> LabelValues:
    probabilities, shares = np.zeros_like(readout.empty_log_probs()), list[Share]()
    for place, own in enumerate(labels):
        rivals = [one for other in labels if other is not own for one in other]
        is_stem = bool(readout.stems) and readout.stems[place] != readout.labels[place]
        shares.append(share := Label(own, rivals, is_stem).share(forks))
        if share.known:
            for spelling, probability in share.settled.items():
                probabilities[place, own[spelling]] += probability
    missing = [share for share in shares if not share.known]
    undecided = {text: p for share in missing for text, p in share.undecided.items()}
    unsettled = sum(undecided.values()) + sum(sum(one.settled.values()) for one in missing)
    finished = [share.finished / share.started for share in shares if share.started]
    more = {
        UNSETTLED.name: np.array([unsettled]),
        FINISHED.name: np.array(finished[:1] or [math.nan]),
        PRECEDED.name: np.array([float(preceded)]),
    }
    # As with one token, an option that is not listed has no bound.
    bounds = np.nan if readout.options else _log(np.array([share.bound for share in shares]))
    return LabelValues(_log(probabilities), bounds, more=more)


def _fork(step: Step) -> Fork:
    # Latin-1 holds any bytes as text, and has none of the signs that `usable_tokens` replaces.
    entries = [
        one._replace(token=(_bytes_of(one) or _END).decode("latin-1"))
        for one in step.listing.tokens
        if isinstance(one.token, str)
    ]
    tokens, listed = usable_tokens(entries), dict[bytes, float]()
    for token, value in tokens:
        exact = token.encode("latin-1")
        listed[exact] = listed.get(exact, 0) + math.exp(value)
    floor = math.exp(floor_of([value for _, value in tokens], step.listing.ranked))
    written, own = _bytes_of(step.written) or _END, step.written.log_prob
    if not isinstance(step.written.token, str):
        return Fork(None, listed, floor)
    if written not in listed:
        # A token that is likely enough to be listed, and is not, does not belong to this list.
        if not is_log_prob(own) or math.exp(own) > floor * 1.01:
            return Fork(None, listed, floor)
        listed[written] = math.exp(own)
    return Fork(written, listed, floor)


def _token_before(offset: int, tokens: Sequence[bytes]) -> tuple[int, bytes]:
    """The step that holds the byte before `offset`, and its text up to there. It may go on into
    the label, and so may those that were listed in its place. `tokens` start with the prefill."""
    for at, token in enumerate(tokens):
        if offset <= len(token):
            return (at - 1, token[:offset]) if at else (0, b"")
        offset -= len(token)
    raise AssertionError("The offset lies beyond the reply.")


def _after(lead: bytes, fork: Fork, written: bytes) -> Fork:
    """The fork, given that the reply goes on with `lead`."""
    listed = {token[len(lead) :]: p for token, p in fork.listed.items() if token.startswith(lead)}
    if not (total := sum(listed.values())):  # As when a schema forced the token.
        return Fork(b"", {b"": 1.0}, 0.0) if written == lead else Fork(None, {}, 1.0)
    listed = {token: p / total for token, p in listed.items()}
    return Fork(fork.written and written[len(lead) :], listed, min(fork.floor / total, 1.0))


def _likeliest(forks: Sequence[Fork]) -> str:
    first = next((one for one in forks if one.written is None or one.written.strip()), None)
    listed = first.listed if first else {}
    return note_on((token.decode(errors="replace"), p) for token, p in listed.items())


def _without_field(field: str, reply: bytes, cut_short: bool) -> NoAnswer:
    start = reply.decode(errors="replace")[:_SHOWN]
    if cut_short:
        advice = f"Raise api.reply_tokens, or have the field come first. One reply began {start!r}."
        reason = f"the reply reached its limit on tokens before the field {field!r}"
    else:
        advice = (
            f"Ask for that JSON in the prompt, or mend task.reply_field. One reply was {start!r}."
        )
        reason = f"the reply has no JSON field {field!r}"
    return NoAnswer(reason, of_prompt=True, advice=advice)


def _bytes_of(entry: Entry) -> bytes:
    """A token's text shows a part of a letter as a sign, an escape or nothing."""
    with suppress(TypeError, ValueError):
        exact = bytes(entry.bytes if isinstance(entry.bytes, list) else [])
        if exact.decode(errors="replace").encode() != exact:
            return exact
    return _encoded(plain(entry.token).replace("Ċ", "\n")) if isinstance(entry.token, str) else b""


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _log(probabilities: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.log(np.where(probabilities > 0, probabilities, np.nan))
