"""Anthropic's format. It has no log-probabilities and no sampling options."""

from collections.abc import Collection, Sequence
from typing import Any

from jaxfid.core import Conversation, Message
from jaxfid.core.conversation import SYSTEM_ROLES
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.counting import Reply
from jaxfid.scorers.remote.address import NO_KEY
from jaxfid.scorers.remote.provider import (
    REASONING,
    SPEAKERS,
    Json,
    Provider,
    Purpose,
    Request,
    Response,
    Tools,
    as_call,
    as_count,
    as_text,
    dig,
    merged,
    output_limit,
    parsed_arguments,
    posted,
)

_MODES = {"auto": "auto", "required": "any", "none": "none"}
_CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "pause_turn")
_WITHHELD = ("refusal", "schema_enforcement_failed")
_INPUT_TOKENS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicApi(Provider):
    def request(self, prompt: Conversation, max_tokens: int, purpose: Purpose) -> Request:
        options = {"max_tokens": max_tokens} | _tool_options(self._offered(prompt, purpose))
        messages = _messages([turn for turn in prompt.messages if turn.role not in SYSTEM_ROLES])
        if started := prompt.prefill.rstrip():  # White space at its end is refused.
            messages.append({"role": "assistant", "content": started})
        body: Json = {"model": self.address.model, "messages": messages} | options
        system = [text for role, text in prompt.messages if role in SYSTEM_ROLES and text.strip()]
        if system:
            body["system"] = "\n\n".join(system)
        body = merged(body, self.api.extra)
        return Request(body, prompt, output_limit(body.get("max_tokens")))

    def lacks(self, prompt: Conversation, needs: Collection[str]) -> set[str]:
        return {REASONING, SPEAKERS}  # A block of thinking is refused without Claude's signature.

    def connect(self, http: Json) -> None:
        try:
            import anthropic
        except ImportError:
            raise JaxfidError(
                f"{self.address.name} needs Anthropic's SDK: pip install 'jaxfid[anthropic]'."
            ) from None
        self._sdk = anthropic.Anthropic(
            api_key=NO_KEY,
            base_url=self.address.url,
            http_client=anthropic.DefaultHttpxClient(**http),
            timeout=self.api.timeout,
            max_retries=0,
        )

    def send(self, request: Request) -> Response:
        import anthropic

        return posted(anthropic, self._sdk, "/v1/messages", body=request.body)

    def choices(self, body: Json) -> list[Reply]:
        if not isinstance(blocks := body.get("content"), list):
            return []
        texts = (as_text(dig(block, "text")) for block in blocks if dig(block, "type") == "text")
        uses = (block for block in blocks if dig(block, "type") == "tool_use")
        calls = tuple(as_call(dig(use, "name"), dig(use, "input")) for use in uses)
        ending = body.get("stop_reason")
        refusal = f"blocked: {ending}" if ending in _WITHHELD else ""
        return [Reply("".join(texts), calls, ending in _CUT_SHORT, refusal)]

    def tokens_read(self, body: Json) -> int:
        return sum(as_count(dig(body, "usage", name)) for name in _INPUT_TOKENS)

    def _tokens_written(self, body: Json) -> Any:
        return dig(body, "usage", "output_tokens")


def _tool_options(tools: Tools | None) -> Json:
    if not tools:
        return {}
    options: Json = {
        "tools": [
            {key: tool[key] for key in ("name", "description", "strict") if key in tool}
            | {"input_schema": tool.get("parameters") or {"type": "object"}}
            for tool in tools.functions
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
        use = {"id": call.id, "name": call.name, "input": parsed_arguments(call)}
        blocks.append({"type": "tool_use", **use})
    return blocks
