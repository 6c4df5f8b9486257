"""Servers that refuse what their vendors are documented or reported to refuse.

The names of options come from the vendors' SDKs. `server.respond = vendor_of(model)`.
"""

import json
import re

from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses import Response, ResponseInputItem, Tool
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter

from support.api_servers import Reply, error

_TOGETHER = {"model", "messages", "tools", "max_tokens", "logprobs", "temperature", "top_p", "n"}
_LISTED = [("yes", -0.2), ("no", -2.0)]


def vendor_of(model):
    if model.open_weights:
        return together
    return {"openai": openai, "gemini": gemini, "anthropic": anthropic}[model.provider]


def _answer(call):
    return call.listing(_LISTED) if call.top_k else call.several([call.text("yes")] * call.choices)


def _unknown(body, known):
    if names := sorted(body.keys() - known):
        return error(400, f"Unrecognized request argument supplied: {names[0]}")
    return None


def together(call):
    reply = call.listing(_LISTED) if call.body.get("logprobs") else _answer(call)
    return _unknown(call.body, _TOGETHER) or reply


def anthropic(call):
    if '"thinking"' in json.dumps(call.body["messages"]):
        return error(400, "thinking.signature: Field required")
    return _unknown(call.body, MessageCreateParamsBase.__annotations__) or _answer(call)


def gemini(call):
    config, name = call.body["generationConfig"], re.search(r"models/(.*):", call.path)[1]
    thinking = config.get("thinkingConfig", {})
    if {"thinkingBudget", "thinkingLevel"} <= thinking.keys():
        return error(400, "You can only set only one of thinking budget and thinking level.")
    if name.startswith("gemini-2"):
        return _answer(call)
    parts = (part for turn in call.body["contents"] for part in turn["parts"])
    calls = [part for part in parts if "functionCall" in part]
    if any(part.get("thoughtSignature") != "skip_thought_signature_validator" for part in calls):
        return error(400, "Function call is missing a thought_signature in functionCall parts.")
    if call.choices > 1:
        return error(400, "Multiple candidates is not enabled for this model")
    if thinking.get("thinkingBudget") == 0:
        return error(400, "Request contains an invalid argument.")
    if thinking.get("thinkingLevel") == "MINIMAL" and "lite" not in name:
        return error(400, "'minimal' is not a supported thinking level for this model.")
    return error(400, "Logprobs is not supported for this model") if call.top_k else _answer(call)


def openai(call, name=None):
    """`name` is the model behind a deployment."""
    body, name = call.body, name or call.body["model"]
    is_newer, is_newest = not name.startswith("gpt-4"), name.startswith("gpt-6")
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
    reasons = is_newest and effort != "none"
    if effort == "none" and name in ("gpt-6.2-sol", "gpt-6.3-astra"):
        return error(400, "Unsupported value: 'reasoning_effort' does not support 'none'.")
    if reasons and body.get("temperature", 1) != 1:
        return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if call.path.endswith("/responses"):
        return _responses(body, reasons)
    if name.endswith("-pro"):
        return error(404, "This model is only supported in v1/responses.")
    if is_newer and "max_tokens" in body:
        return error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    if is_newest and "n" in body:
        return error(400, "Unsupported parameter: 'n' is not supported with this model.")
    if reasons and "tools" in body:
        return error(
            400,
            f"Function tools with reasoning_effort are not supported for {name} in /v1/chat/"
            "completions. To use function tools, use /v1/responses or set reasoning_effort to "
            "'none'.",
        )
    if is_newer and call.top_k and (effort != "none" or call.top_k > 5):
        return error(403, "You are not allowed to request logprobs from this model")
    if is_newer and body["max_completion_tokens"] < 2:
        return error(400, "Could not finish the message because max_tokens was reached.")
    fields = {name: 1 for message in body["messages"] for name in message}
    known = {"role", "content", "name", "tool_calls", "tool_call_id"}
    refusal = _unknown(body, CompletionCreateParamsBase.__annotations__) or _unknown(fields, known)
    return refusal or _answer(call)


def _responses(body, reasons):
    if reasons and "top_p" in body:
        return error(400, "Unsupported parameter: 'top_p' is not supported with this model.")
    if body["max_output_tokens"] < 16:
        return error(400, "Invalid 'max_output_tokens': integer below minimum value.")
    TypeAdapter(list[ResponseInputItem]).validate_python(body["input"])
    TypeAdapter(list[Tool]).validate_python(body.get("tools", []))
    known = ResponseCreateParamsBase.__annotations__
    return _unknown(body, known) or output(said("yes", "top_logprobs" in body))


def said(text, listing=False):
    """An item of a reply of the Responses API."""
    top = [{"token": token, "logprob": value, "bytes": []} for token, value in _LISTED]
    part = {"type": "output_text", "text": text, "annotations": []}
    part["logprobs"] = [top[0] | {"top_logprobs": top}] if listing else []
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    return message | {"content": [part]}


def output(*items, **fields):
    """A reply of the Responses API, as its SDK reads one. It bills 20 tokens in and 7 out."""
    usage = {"input_tokens": 20, "output_tokens": 7, "total_tokens": 27}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 6}
    thought = {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "no"}]}
    body = {"id": "resp", "object": "response", "created_at": 1.8e9, "model": "m-1", "error": None}
    body |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "usage": usage}
    body |= {"status": "completed", "output": [thought, *items]} | fields
    Response.model_validate(body)
    return Reply(body)
