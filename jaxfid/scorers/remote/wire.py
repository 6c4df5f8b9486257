"""What the providers have in common: a request, a reply, and what is read from it."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from jaxfid.core import Conversation, Generated, Status, ToolCall
from jaxfid.core.errors import JaxfidError
from jaxfid.core.hashing import ListDigest
from jaxfid.scorers.remote.budget import Usage
from jaxfid.store.atomic import storable

Json = dict[str, Any]

# Far more than a chat template adds, default system text included.
_TEMPLATE_TOKENS = 256
# Likewise for the instructions that a service adds to a list of tools.
_TOOL_TOKENS = 1024
#: The parts of a body that a service writes into the prompt.
_DEFINITIONS = ("tools", "response_format", "output_config")

#: What servers write for a log-probability that they do not have.
NO_VALUE = -9999
#: The values at which each sampling option leaves a model's probabilities as they are.
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}


@dataclass(frozen=True)
class Request:
    """`draw` and `period` tell repeated calls apart in the cache; they are not sent.

    The options in `pinned` are sent as `NEUTRAL` has them. Like `choices`, they are no part of
    the key, so that a reply is never paid for again on their account; the reply records them.
    """

    body: Json
    prompt: Conversation
    output_tokens: int
    draw: int = 0
    pinned: tuple[str, ...] = ()
    #: The key of the unedited conversation.
    row: str = ""
    #: How many replies are asked for. `output_tokens` is the limit on each.
    choices: int = 1
    period: int = 1
    #: Of `body`, where that is known already.
    hashed: ListDigest | None = field(default=None, compare=False, repr=False)

    @cached_property
    def key(self) -> str:
        hashed = self.hashed or ListDigest(self.body)
        return hashed.followed_by(self.draw, *([self.period] if self.period > 1 else []))

    @property
    def likely_tokens(self) -> Usage:
        text = "".join(message.text for message in self.prompt.turns)
        calls = (call for message in self.prompt.messages for call in message.tool_calls)
        text += "".join(call.name + call.arguments for call in calls)
        text += self.prompt.completion or ""
        text += "".join(json.dumps(self.body[key]) for key in _DEFINITIONS if key in self.body)
        return Usage(math.ceil(_bytes(text) / 4) + 12, self.output_tokens * self.choices)

    @property
    def most_tokens(self) -> Usage:
        """No token is shorter than a byte."""
        size = _bytes(json.dumps(self.body, ensure_ascii=False))
        size += _TEMPLATE_TOKENS + (_TOOL_TOKENS if "tools" in self.body else 0)
        return Usage(size, self.output_tokens * self.choices)


@dataclass(frozen=True)
class Response:
    """What came back. With no HTTP reply, `status` is None and `body` says why."""

    status: int | None
    body: Any
    headers: Mapping[str, str] = field(default_factory=dict)
    #: Why a reply with status 200 is of no use.
    flaw: str | None = None
    #: When it arrived, in ISO form, and what its request pinned. Older stores have neither.
    received: str = ""
    pinned: tuple[str, ...] = ()


class NoAnswer(Exception):
    """A reply that holds no answer. With `of_prompt`, another prompt may well get one.

    `advice` is for when no prompt does.
    """

    def __init__(
        self,
        reason: str,
        *,
        of_prompt: bool = False,
        status: Status = "unanswered",
        advice: str = "",
    ) -> None:
        super().__init__(storable(reason))
        self.of_prompt, self.status, self.advice = of_prompt, status, advice


class NoLogProbs(NoAnswer):
    def __init__(self, reason: str = "the reply has no log-probabilities") -> None:
        super().__init__(reason)


class Entry(NamedTuple):
    """One listed token, as the server wrote it."""

    token: Any
    log_prob: Any
    id: Any = None
    #: Its UTF-8, as numbers. A token may hold a part of a character.
    bytes: Any = None


@dataclass(frozen=True)
class Listing:
    """Tokens for one position. Not `ranked`: the server gave only the token it sampled."""

    tokens: list[Entry]
    ranked: bool = True


class Step(NamedTuple):
    """One token of a reply, and those that were listed in its place."""

    written: Entry
    listing: Listing


@dataclass(frozen=True)
class Choice:
    """One of the replies to a request, without any reasoning that the server keeps apart."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    cut_short: bool = False
    #: Why it was withheld, if it was.
    refusal: str = ""


class Provider(Protocol):
    """One wire format. Only `connect`, `send` and `close` touch the SDK."""

    #: Whether a conversation is sent as its bare text.
    raw: bool
    #: Whether the format has a place for log-probabilities. Without one, replies are sampled.
    has_log_probs: bool
    #: Whether a prefill is sure to be either carried on or refused, and never ignored.
    heeds_prefills: bool
    #: The most replies that one request may ask for.
    most_choices: int
    #: The options of `NEUTRAL` that the server may have.
    sampling_options: tuple[str, ...]

    def top_k_request(self, prompt: Conversation, max_tokens: int | None = None) -> Request:
        """Lists the likeliest tokens at each position. The limit is otherwise api.max_tokens."""

    def sample_request(self, prompt: Conversation, max_tokens: int) -> Request: ...

    def continuation_request(self, prompt: Conversation) -> Request:
        """Scores the completion as the next word."""

    def response_request(self, prompt: Conversation) -> Request:
        """Scores the completion exactly as it stands, as the rest of the reply."""

    def lead(self, prompt: Conversation, text: str) -> str:
        """The space that `text` needs before it in a `response_request`, if any."""

    def text_request(self, prompt: Conversation, max_tokens: int) -> Request: ...

    def greedy_request(self, prompt: Conversation, max_tokens: int) -> Request: ...

    def sets(self, option: str) -> bool:
        """Whether api.extra sets, or removes, a sampling option."""

    def connect(self, http: Json) -> None:
        """`http` holds the options of the SDK's HTTP client."""

    def send(self, request: Request) -> Response: ...

    def close(self) -> None: ...

    def path(self, body: Json) -> list[Step]:
        """At least one step, or it raises `NoAnswer`."""

    def choices(self, body: Json) -> list[Choice]:
        """Raises `NoAnswer` if the prompt itself was blocked."""

    def prompt_tokens(self, body: Json) -> list[tuple[str, Any]]:
        """The prompt's own tokens in order, each with its log-probability."""

    def reply(self, body: Json) -> Generated: ...

    def usage(self, body: Json) -> Usage | None: ...

    def tokens_read(self, body: Json) -> int | None:
        """The length of the prompt as the server counts it, cached tokens included."""


def cannot_continue(name: str, why: str) -> str:
    return (
        f"{name} cannot be given the start of its reply: {why}. Leave out task.prefill and any "
        "reasoning, or serve the model with vLLM or llama.cpp."
    )


def cannot_score(name: str, what: str, why: str) -> str:
    return (
        f"{name} cannot score {what}: {why}. That takes a server that scores its prompt: set "
        "api.continuation=prompt_logprobs for vLLM, or echo for Together. OpenAI, Gemini, "
        "Claude and llama.cpp have no such thing; take such a model out of `models`."
    )


def merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> Json:
    """`extra` laid over `body` at every depth; None removes a key."""
    result = dict(body)
    for key, value in extra.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            inner = result.get(key)
            result[key] = merged(inner if isinstance(inner, Mapping) else {}, value)
        else:
            result[key] = value
    return result


def output_limit(tokens: Any, choices: Any) -> int:
    """The most tokens a request can be billed for, once api.extra has had its say."""
    if not all(isinstance(count, int) and count >= 1 for count in (tokens, choices)):
        raise JaxfidError(
            "api.extra leaves the reply's length without a limit, so its cost has none. "
            "Set api.max_tokens instead."
        )
    return tokens * choices


def dig(content: Any, *path: str | int) -> Any:
    """`content[a][b]...`, or None: servers leave out or null any part of a reply."""
    for step in path:
        if isinstance(step, str) and isinstance(content, dict):
            content = content.get(step)
        elif isinstance(step, int) and isinstance(content, list) and step < len(content):
            content = content[step]
        else:
            return None
    return content


def items(content: Any, *path: str | int) -> list[Any]:
    found = dig(content, *path)
    return found if isinstance(found, list) else []


def is_log_prob(value: Any) -> bool:
    """Rounding may lift one above 0."""
    return type(value) in (int, float) and NO_VALUE < value < 1e-3


def steps_in(scores: Any, step_at: Callable[[Any, int], Step | None]) -> list[Step]:
    """Up to the first position that has none."""
    steps: list[Step] = []
    while step := step_at(scores, len(steps)):
        steps.append(step)
    return steps


def usage_of(input_tokens: Any, output_tokens: Any) -> Usage | None:
    if isinstance(input_tokens, int) and isinstance(output_tokens, int):
        return Usage(max(input_tokens, 0), max(output_tokens, 0))
    return None


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else ""


def arguments_of(call: ToolCall) -> Json:
    """For the formats that hold a call's arguments as an object."""
    given = parsed(call.arguments or "{}")
    return given if isinstance(given, dict) else {"arguments": call.arguments}


def call_of(name: Any, arguments: Any) -> ToolCall:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall("", text_of(name), text)


def count_of(value: Any) -> int:
    return value if type(value) is int and value > 0 else 0


def parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def posted(sdk: Any, client: Any, path: str, **arguments: Any) -> Response:
    """Through OpenAI's SDK or Anthropic's, whose clients and errors have the same names."""
    try:
        text = client.post(path, cast_to=str, **arguments)
    except sdk.APIStatusError as error:
        reply = error.response
        return Response(reply.status_code, parsed(reply.text), reply.headers)
    except sdk.APIConnectionError as error:
        return Response(None, f"{error} {error.__cause__ or ''}")
    return Response(200, parsed(text))
