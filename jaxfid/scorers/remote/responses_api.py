"""OpenAI's Responses API, for the calls that a model does not take in the chat format.

Requests are written and keyed in the chat format, and translated as they are sent. So `api.extra`
has one form, and a reply is never paid for again because it came by the other endpoint.
"""

from collections.abc import Iterator
from typing import Any

from jaxfid.scorers.remote.provider import Json, as_text, dig, items, merged

#: The service rejects a lower limit on a reply.
FEWEST_TOKENS = 16


def translated(chat: Json, max_tokens: int) -> Json:
    body = merged(chat, {"max_completion_tokens": None, "max_tokens": None})
    body["input"] = [item for message in body.pop("messages") for item in _input_items(message)]
    # Unlike the chat format, it would keep replies and make every schema strict.
    body = {"store": False, "max_output_tokens": max(max_tokens, FEWEST_TOKENS)} | body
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


def with_chat_fields(body: Any) -> Any:
    """The reply as it came, with the fields by which one in the chat format is read."""
    if dig(body, "error") or not isinstance(dig(body, "output"), list):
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
