"""A `Provider` is one wire format: it writes requests, sends them, and parses their replies."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxfid.config.api import ApiSettings
from jaxfid.core import Conversation, Status, ToolCall
from jaxfid.core.errors import JaxfidError, unknown
from jaxfid.core.hashing import ListDigest
from jaxfid.core.scorer import Served
from jaxfid.scorers.counting import Reply
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.budget import Usage
from jaxfid.store.atomic import storable

Json = dict[str, Any]
#: `top_k` lists the likeliest tokens at each position, and `greedy` is at temperature 0 if the
#: format has one. Only `top_k` and `sample` are read for labels, and offer api.tools.
Purpose = Literal["top_k", "sample", "greedy", "text"]

#: What servers write for a log-probability that they do not have.
NO_VALUE = -9999
#: The values at which each sampling parameter leaves a model's probabilities as they are.
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
#: What a server may turn out to need: another endpoint, another name for the limit on a reply, or
#: messages without their reasoning.
RESPONSES, NEW_LIMIT, NO_REASONING = "responses", "max_completion_tokens", "no_reasoning"
#: What a format may have no place for.
REASONING, SPEAKERS = "earlier turns' reasoning", "speakers' names"

# Far more than a chat template adds, default system text included.
_TEMPLATE_TOKENS = 256
# Likewise for the instructions that a service adds to a list of tools.
_TOOL_TOKENS = 1024
#: The parts of a body that a service writes into the prompt.
_DEFINITIONS = ("tools", "response_format", "output_config")
_TOOL_MODES = ("auto", "required", "none")
# Some servers write 0, or a count of milliseconds, for `created`.
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (2020, 2200))


@dataclass(frozen=True)
class Request:
    """`draw` and `period` tell repeated calls apart in the cache; they are not sent.

    The parameters in `pinned` are sent as `NEUTRAL` has them. Like `choices` and `needs`, they
    are no part of the key, so that a reply is never paid for again on their account.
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
    #: What the server has asked for in earlier refusals, such as `RESPONSES`.
    needs: frozenset[str] = frozenset()
    #: Of `body`, where that is known already.
    hashed: ListDigest | None = field(default=None, compare=False, repr=False)

    @cached_property
    def key(self) -> str:
        hashed = self.hashed or ListDigest(self.body)
        return hashed.followed_by(self.draw, *([self.period] if self.period > 1 else []))

    @cached_property
    def prompt_bytes(self) -> int:
        """Of all that the model reads."""
        text = "".join(message.text + message.reasoning for message in self.prompt.messages)
        calls = (call for message in self.prompt.messages for call in message.tool_calls)
        text += "".join(call.name + call.arguments for call in calls)
        text += self.prompt.prefill + (self.prompt.completion or "")
        text += "".join(json.dumps(self.body[key]) for key in _DEFINITIONS if key in self.body)
        if "tools" not in self.body:  # A bare text has them written out.
            text += "".join(tool.text for tool in self.prompt.tools)
        return len(utf8(text))

    @cached_property
    def most_tokens(self) -> Usage:
        """No token is shorter than a byte."""
        size = len(utf8(json.dumps(self.body, ensure_ascii=False)))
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
    #: When it arrived, in ISO form, and what its request pinned.
    received: str = ""
    pinned: tuple[str, ...] = ()
    #: No whole reply came within api.timeout. The call may have been billed all the same.
    timed_out: bool = False

    @property
    def version(self) -> str:
        return storable(str(dig(self.body, "model") or dig(self.body, "modelVersion") or ""))

    @property
    def snapshot(self) -> tuple[str, tuple[str, ...]]:
        """Within one period, replies can be pooled only if they agree in this."""
        return self.version, self.pinned

    @property
    def served(self) -> Served:
        """As it is stored with a score."""
        backend = storable(str(dig(self.body, "system_fingerprint") or ""))
        date = self._created or self.received
        return Served(self.version, " and ".join(self.pinned), date, backend)

    @property
    def _created(self) -> str | None:
        seconds = dig(self.body, "created")
        if isinstance(seconds, int | float) and _EARLIEST < seconds < _LATEST:
            return datetime.fromtimestamp(seconds, UTC).isoformat()
        try:
            date = datetime.fromisoformat(str(dig(self.body, "createTime")))
            return date.astimezone(UTC).isoformat()
        except (ValueError, OverflowError):
            return None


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
    """Such a model may still be sampled."""


class Entry(NamedTuple):
    """One listed token, as the server wrote it."""

    token: Any
    log_prob: Any
    id: Any = None
    #: Its UTF-8, as numbers. A token may hold a part of a character.
    bytes: Any = None


class Step(NamedTuple):
    """One token of a reply, and those that were listed in its place."""

    written: Entry
    listed: list[Entry]
    #: False if the server listed only the token that it sampled.
    ranked: bool = True


@dataclass(frozen=True)
class Tools:
    """What a model is offered. Users write it in OpenAI's format, for every provider."""

    #: Each has a `name`, and may have a `description` and `parameters`.
    functions: list[Json]
    #: One of `_TOOL_MODES`. None leaves it to the service.
    mode: str | None = None
    #: The one function that must be called.
    forced: str | None = None


class Provider(ABC):
    """Only `connect`, `send` and `close` touch the SDK. What a format lacks is refused here."""

    #: Without log-probabilities, replies are sampled.
    has_log_probs = False
    takes_raw_text = False
    #: Whether a prefill is sure to be either carried on or refused, and never ignored.
    heeds_prefills = True
    #: The most replies that one request may ask for.
    most_choices = 1
    #: The parameters of `NEUTRAL` that the server may have.
    sampling_options: tuple[str, ...] = ()

    def __init__(self, address: Address, api: ApiSettings, raw: bool = False) -> None:
        """With `raw`, a conversation is sent as its bare text."""
        if raw and not self.takes_raw_text:
            raise JaxfidError(f"{address.name} takes no raw text. Remove its `template: raw`.")
        self.address, self.api, self.raw = address, api, raw
        self.tools = read_tools(api)
        self._sdk: Any = None

    # Requests

    @abstractmethod
    def request(self, prompt: Conversation, max_tokens: int, purpose: Purpose) -> Request: ...

    def sets(self, option: str) -> bool:
        """Whether api.extra sets, or removes, a sampling parameter."""
        return option in self.api.extra

    @abstractmethod
    def lacks(self, prompt: Conversation, needs: Collection[str]) -> set[str]:
        """What the conversation's requests have no place for."""

    def _offered(self, prompt: Conversation, purpose: Purpose) -> Tools | None:
        """The conversation's own tools, and those of api.tools that have other names."""
        shared = self.tools if purpose in ("top_k", "sample") else None
        if not prompt.tools:
            return shared
        shared, names = shared or Tools([]), {tool.name for tool in prompt.tools}
        others = [function for function in shared.functions if function["name"] not in names]
        functions = [tool.as_openai()["function"] for tool in prompt.tools]
        return replace(shared, functions=[*functions, *others])

    # Calls

    @abstractmethod
    def connect(self, http: Json) -> None:
        """`http` holds the options of the SDK's HTTP client."""

    @abstractmethod
    def send(self, request: Request) -> Response: ...

    def close(self) -> None:
        self._sdk.close()

    # Replies

    @abstractmethod
    def choices(self, body: Json) -> list[Reply]:
        """Raises `NoAnswer` if the prompt itself was blocked."""

    def reply(self, body: Json) -> Reply:
        """The first choice. Raises `NoAnswer` if it was withheld."""
        reply = next(iter(self.choices(body)), Reply())
        if reply.refusal:
            raise NoAnswer(reply.refusal, of_prompt=True)
        return reply

    def path(self, body: Json) -> list[Step]:
        """The first choice's tokens, up to one that has no step. With none, raises `NoAnswer`."""
        steps: list[Step] = []
        while step := self._step(body, len(steps)):
            steps.append(step)
        if steps:
            return steps
        if self.reply(body).tool_calls:
            raise NoLogProbs("the reply is a tool call, which has no log-probabilities")
        raise NoLogProbs("the reply has no log-probabilities")

    def _step(self, body: Json, at: int) -> Step | None:
        return None

    def usage(self, body: Json) -> Usage | None:
        read, written = self.tokens_read(body), self._tokens_written(body)
        return Usage(read, max(written, 0)) if read and isinstance(written, int) else None

    @abstractmethod
    def tokens_read(self, body: Json) -> int:
        """The length of the prompt as the server counts it, cached tokens included; or else 0."""

    @abstractmethod
    def _tokens_written(self, body: Json) -> Any:
        """As they are billed, reasoning included."""


# For writing requests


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


def read_tools(api: ApiSettings) -> Tools | None:
    if not (given := api.tools):
        return None
    if isinstance(given, str):
        try:
            given = json.loads(Path(given).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            message = f"api.tools={api.tools} must name a JSON file of tools: {error}."
            raise JaxfidError(message) from None
    listed = given if isinstance(given, list) else dig(given, "tools") or [given]
    functions = [_function(tool) for tool in listed]
    names = [function["name"] for function in functions]
    if api.tool_choice in names:
        return Tools(functions, "required", api.tool_choice)
    if api.tool_choice not in (None, *_TOOL_MODES):
        raise unknown("api.tool_choice", api.tool_choice, [*_TOOL_MODES, *names])
    return Tools(functions, api.tool_choice)


def _function(tool: Any) -> Json:
    function = dig(tool, "function") or tool
    if not isinstance(dig(function, "name"), str) or "input_schema" in function:
        raise JaxfidError(
            "Each of api.tools must be in OpenAI's format, {type: function, function: {name: ..., "
            f"parameters: ...}}}}, for every provider. One is {str(tool)[:100]}."
        )
    return {key: value for key, value in function.items() if key != "type"}


def parsed_arguments(call: ToolCall) -> Json:
    """For the formats that hold a call's arguments as an object."""
    given = parsed(call.arguments or "{}")
    return given if isinstance(given, dict) else {"arguments": call.arguments}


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


def output_limit(tokens: Any, choices: Any = 1) -> int:
    """The most tokens a request can be billed for, once api.extra has had its say."""
    if not all(isinstance(count, int) and count >= 1 for count in (tokens, choices)):
        raise JaxfidError(
            "api.extra leaves the reply's length without a limit, so its cost has none. "
            "Set api.max_tokens instead."
        )
    return tokens * choices


def utf8(text: str) -> bytes:
    return text.encode(errors="replace")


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


# For parsing replies, of which a server may leave out, null or mistype any part


def parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def dig(content: Any, *path: str | int) -> Any:
    """`content[a][b]...`, or None."""
    for step in path:
        if isinstance(step, str) and isinstance(content, dict):
            content = content.get(step)
        elif isinstance(step, int) and isinstance(content, list) and step < len(content):
            content = content[step]
        else:
            return None
    return content


def items(content: Any, *path: str | int) -> list[Any]:
    value = dig(content, *path)
    return value if isinstance(value, list) else []


def is_log_prob(value: Any) -> bool:
    """Rounding may lift one above 0."""
    return type(value) in (int, float) and NO_VALUE < value < 1e-3


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: Any) -> int:
    return value if type(value) is int and value > 0 else 0


def as_call(name: Any, arguments: Any) -> ToolCall:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall("", as_text(name), text)
