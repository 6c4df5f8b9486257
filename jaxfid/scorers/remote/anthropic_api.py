"""Anthropic's format. It has no log-probabilities and no sampling options."""

from collections.abc import Sequence
from typing import Any

from jaxfid.config.api import ApiSettings
from jaxfid.core import Conversation, Generated, Message
from jaxfid.core.conversation import SYSTEM_ROLES
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.remote.address import NO_KEY, Address
from jaxfid.scorers.remote.budget import Usage
from jaxfid.scorers.remote.tools import tools_of
from jaxfid.scorers.remote.wire import (
    Choice,
    Json,
    NoAnswer,
    NoLogProbs,
    Request,
    Response,
    Step,
    arguments_of,
    call_of,
    cannot_score,
    count_of,
    dig,
    items,
    merged,
    output_limit,
    posted,
    text_of,
    usage_of,
)

_MODES = {"auto": "auto", "required": "any", "none": "none"}
_CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "pause_turn")
_WITHHELD = ("refusal", "schema_enforcement_failed")
#: `input_tokens` leaves these out.
_CACHED_TOKENS = ("cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicApi:
    raw = False
    has_log_probs = False
    heeds_prefills = True
    most_choices = 1
    sampling_options: tuple[str, ...] = ()

    def __init__(self, address: Address, api: ApiSettings, raw: bool = False) -> None:
        if raw:
            raise JaxfidError(
                f"Claude takes no raw text. Remove `template: raw` from {address.name}."
            )
        self._address, self._api = address, api
        self._client: Any = None
        self._tools = _tool_options(api)

    def top_k_request(self, prompt: Conversation, max_tokens: int | None = None) -> Request:
        raise JaxfidError(f"{self._address.name} gives no log-probabilities.")

    def continuation_request(self, prompt: Conversation) -> Request:
        return self.response_request(prompt)

    def response_request(self, prompt: Conversation) -> Request:
        why = "Claude gives no log-probabilities"
        raise JaxfidError(cannot_score(self._address.name, "a given text", why))

    def lead(self, prompt: Conversation, text: str) -> str:
        return ""

    def sample_request(self, prompt: Conversation, max_tokens: int) -> Request:
        return self._request(prompt, {"max_tokens": max_tokens} | self._tools)

    def text_request(self, prompt: Conversation, max_tokens: int) -> Request:
        return self._request(prompt, {"max_tokens": max_tokens})

    def greedy_request(self, prompt: Conversation, max_tokens: int) -> Request:
        """Sampled, since there is no temperature to set."""
        return self.text_request(prompt, max_tokens)

    def _request(self, prompt: Conversation, options: Json) -> Request:
        messages = _messages([one for one in prompt.messages if one.role not in SYSTEM_ROLES])
        if started := prompt.prefill.rstrip():  # White space at its end is refused.
            messages.append({"role": "assistant", "content": started})
        body: Json = {"model": self._address.model, "messages": messages} | options
        system = [text for role, text in prompt.messages if role in SYSTEM_ROLES and text.strip()]
        if system:
            body["system"] = "\n\n".join(system)
        body = merged(body, self._api.extra)
        return Request(body, prompt, output_limit(body.get("max_tokens"), 1))

    def sets(self, option: str) -> bool:
        return option in self._api.extra

    def connect(self, http: Json) -> None:
        try:
            import anthropic
        except ImportError:
            raise JaxfidError(
                f"{self._address.name} needs Anthropic's SDK: pip install 'jaxfid[anthropic]'."
            ) from None
        self._client = anthropic.Anthropic(
            api_key=NO_KEY,
            base_url=self._address.url,
            http_client=anthropic.DefaultHttpxClient(**http),
            timeout=self._api.timeout,
            max_retries=0,
        )

    def send(self, request: Request) -> Response:
        import anthropic

        return posted(anthropic, self._client, "/v1/messages", body=request.body)

    def close(self) -> None:
        self._client.close()

    def path(self, body: Json) -> list[Step]:
        raise NoLogProbs

    def prompt_tokens(self, body: Json) -> list[tuple[str, Any]]:
        return []

    def choices(self, body: Json) -> list[Choice]:
        return [_choice(body)] if isinstance(body.get("content"), list) else []

    def reply(self, body: Json) -> Generated:
        if (choice := _choice(body)).refusal:
            raise NoAnswer(choice.refusal, of_prompt=True)
        return Generated(choice.text, choice.cut_short)

    def usage(self, body: Json) -> Usage | None:
        # Thinking is among the output tokens.
        return usage_of(self.tokens_read(body), dig(body, "usage", "output_tokens"))

    def tokens_read(self, body: Json) -> int | None:
        counts = (dig(body, "usage", name) for name in ("input_tokens", *_CACHED_TOKENS))
        return sum(map(count_of, counts)) or None


def _tool_options(api: ApiSettings) -> Json:
    if not (tools := tools_of(api)):
        return {}
    options: Json = {
        "tools": [
            {key: one[key] for key in ("name", "description", "strict") if key in one}
            | {"input_schema": one.get("parameters") or {"type": "object"}}
            for one in tools.functions
        ]
    }
    if tools.forced:
        options["tool_choice"] = {"type": "tool", "name": tools.forced}
    elif tools.mode:
        options["tool_choice"] = {"type": _MODES[tools.mode]}
    return options


def _messages(dialogue: Sequence[Message]) -> list[Json]:
    """The service refuses an empty turn, and itself joins those of one role that then meet."""
    messages: list[Json] = []
    for turn, message in enumerate(dialogue):
        role = "assistant" if message.role == "assistant" else "user"
        blocks = _blocks(message)
        if turn and message.role == dialogue[turn - 1].role == "tool" and blocks and messages:
            messages[-1]["content"] += blocks  # Parallel calls are answered in one turn.
        # Without the last turn, the one before it would be taken for a prefill.
        elif blocks or turn == len(dialogue) - 1:
            messages.append({"role": role, "content": blocks})
    return messages


def _blocks(message: Message) -> list[Json]:
    if message.role == "tool" and message.tool_call_id:
        result = {"content": message.text} if message.text.strip() else {}
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, **result}]
    blocks: list[Json] = [{"type": "text", "text": message.text}] if message.text.strip() else []
    for call in message.tool_calls:
        use = {"id": call.id, "name": call.name, "input": arguments_of(call)}
        blocks.append({"type": "tool_use", **use})
    return blocks


def _choice(body: Json) -> Choice:
    blocks, ending = items(body, "content"), body.get("stop_reason")
    text = "".join(text_of(dig(one, "text")) for one in blocks if dig(one, "type") == "text")
    uses = (one for one in blocks if dig(one, "type") == "tool_use")
    calls = tuple(call_of(dig(one, "name"), dig(one, "input")) for one in uses)
    refusal = f"blocked: {ending}" if ending in _WITHHELD else ""
    return Choice(text, calls, ending in _CUT_SHORT, refusal)
