"""OpenAI's Responses API, for the calls that a model does not take in the chat format.

Requests are written and keyed in the chat format, and translated as they are sent. So `api.extra`
has one form, and a reply is never paid for again because it came by the other endpoint.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from jaxfid.config.api import ApiSettings
from jaxfid.core import Conversation
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.openai_api import OpenAiApi
from jaxfid.scorers.remote.provider import (
    REASONING,
    RESPONSES,
    SPEAKERS,
    Json,
    Request,
    Response,
    as_text,
    dig,
    items,
    merged,
)

#: They reject `n`. While they reason, they reject a temperature too, and tools in the chat format.
_RECENT = re.compile(r"gpt-(5\.[6-9]|[6-9])")
_NO_CHAT = re.compile(r"(gpt-[5-9]|o[134]\b).*-(pro|codex)\b")
#: The service rejects a lower limit on a reply.
_FEWEST_TOKENS = 16


class ResponsesApi(OpenAiApi):
    """A model needs it by its name, or because its server has said so. Other calls stay chat."""

    def __init__(self, address: Address, api: ApiSettings, raw: bool = False) -> None:
        super().__init__(address, api, raw)
        is_recent, self._has_no_chat = _RECENT.match(address.model), _NO_CHAT.match(address.model)
        self._may_reason = api.extra.get("reasoning_effort") != "none"
        self._reasons = bool(is_recent or self._has_no_chat) and self._may_reason
        if is_recent or self._has_no_chat:
            self.most_choices = 1

    def _is_needed(self, has_tools: bool, needs: Collection[str] = ()) -> bool:
        needed = self._has_no_chat or RESPONSES in needs or (has_tools and self._reasons)
        return bool(needed) and not (self.raw or self._is_plain)

    @property
    def _can_be_greedy(self) -> bool:
        return super()._can_be_greedy and not self._reasons

    def _lacks(self, prompt: Conversation, needs: Collection[str]) -> set[str]:
        if self._is_needed(bool(prompt.tools or self.tools), needs):
            return {REASONING, SPEAKERS}  # It takes back only its own items of reasoning.
        return super()._lacks(prompt, needs)

    def _request(self, body: Json, prompt: Conversation, max_tokens: int, extra: Json) -> Request:
        request = super()._request(body, prompt, max_tokens, extra)
        if request.output_tokens < _FEWEST_TOKENS and self._is_needed("tools" in request.body):
            return replace(request, output_tokens=_FEWEST_TOKENS)
        return request

    def send(self, request: Request) -> Response:
        if not self._is_needed("tools" in request.body, request.needs):
            return super().send(request)
        # While a model reasons, it rejects sampling parameters even at their defaults.
        pinned = () if self._may_reason else request.pinned
        chat = self._as_sent(replace(request, pinned=pinned, choices=1))
        # Azure's dated interface has this endpoint above its deployments.
        root = self.address.url.partition("/deployments/")[0]
        response = self._post(f"{root}/responses", _translated(chat, request.output_tokens))
        if response.status == 200 and not dig(response.body, "error"):
            return replace(response, body=_with_chat_fields(response.body))
        return response


def _translated(chat: Json, max_tokens: int) -> Json:
    body = merged(chat, {"max_completion_tokens": None, "max_tokens": None})
    body["input"] = [item for message in body.pop("messages") for item in _input_items(message)]
    # Unlike the chat format, it would keep replies and make every schema strict.
    body = {"store": False, "max_output_tokens": max(max_tokens, _FEWEST_TOKENS)} | body
    if "tools" in body:
        body["tools"] = [{"strict": False, "parameters": None} | _flat(t) for t in body["tools"]]
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = _flat(body["tool_choice"])
    if body.pop("logprobs", None):
        body["include"] = ["message.output_text.logprobs"]
    if effort := body.pop("reasoning_effort", None):
        body = merged(body, {"reasoning": {"effort": effort}})
    if verbosity := body.pop("verbosity", None):
        body = merged(body, {"text": {"verbosity": verbosity}})
    if form := body.pop("response_format", None):
        body["text"] = body.get("text", {}) | {"format": _flat(form)}
    return body


def _flat(option: Json) -> Json:
    """The chat format has {type: X, X: {...}} where this one has {type: X, ...}."""
    kind = option.get("type", "")
    return {"type": kind} | option[kind] if kind in option else option


def _input_items(message: Json) -> Iterator[Json]:
    text, calls = message["content"] or "", message.get("tool_calls", [])
    if call_id := message.get("tool_call_id"):
        yield {"type": "function_call_output", "call_id": call_id, "output": text}
    elif text or not calls:
        yield {"role": message["role"], "content": text}
    for call in calls:
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _with_chat_fields(body: Any) -> Any:
    """The reply as it came, with the fields by which one in the chat format is read."""
    if not isinstance(dig(body, "output"), list):
        return body
    output, usage = body["output"], body.get("usage")
    messages = [item for item in output if dig(item, "type") == "message"]
    parts = [part for item in messages for part in items(item, "content")]
    message = {
        "content": "".join(as_text(dig(part, "text")) for part in parts),
        "refusal": "".join(as_text(dig(part, "refusal")) for part in parts),
        "tool_calls": [
            {"function": item} for item in output if dig(item, "type") == "function_call"
        ],
    }
    ending = "length" if body.get("status") == "incomplete" else "stop"
    if dig(body, "incomplete_details", "reason") == "content_filter":
        ending = "content_filter"
    listed = {"content": [token for part in parts for token in items(part, "logprobs")]}
    counts = {
        "prompt_tokens": dig(usage, "input_tokens"),
        "completion_tokens": dig(usage, "output_tokens"),
    }
    choice = {"message": message, "finish_reason": ending, "logprobs": listed}
    added = {"choices": [choice], "usage": counts, "created": body.get("created_at")}
    return merged(body, added | {"tools": None})  # It repeats every definition.
