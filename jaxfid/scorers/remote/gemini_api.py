"""Gemini's format, on the Developer API and on Vertex."""

import math
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from jaxfid.config.api import PINS, ApiSettings
from jaxfid.core import Conversation, Message
from jaxfid.core.conversation import SYSTEM_ROLES
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.counting import Reply
from jaxfid.scorers.remote.address import NO_KEY, Address
from jaxfid.scorers.remote.provider import (
    SPEAKERS,
    Entry,
    Json,
    NoAnswer,
    Provider,
    Purpose,
    Request,
    Response,
    Step,
    Tools,
    as_call,
    as_count,
    cannot_continue,
    dig,
    items,
    merged,
    output_limit,
    parsed,
    parsed_arguments,
)

_OPTION_NAMES = {"temperature": "temperature", "top_p": "topP", "n": "candidateCount"}
_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
_CUT_SHORT = ("MAX_TOKENS", "CONTINUATION")
#: Any other reason for a reply's end means that it was withheld.
_PLAIN_ENDINGS = (None, "STOP", *_CUT_SHORT)
#: Gemini 3 and later. They give one reply to a call, think by levels, and want calls signed.
_RECENT = re.compile(r"(.*/)?gemini-(?![12]\b)")
#: Google's documented stand-in for the signature of a call that the model did not make itself.
_UNSIGNED = "skip_thought_signature_validator"


class GeminiApi(Provider):
    has_log_probs = True
    sampling_options = PINS

    def __init__(self, address: Address, api: ApiSettings, raw: bool = False) -> None:
        super().__init__(address, api, raw)
        self._is_recent = bool(_RECENT.match(address.model))
        self.most_choices = 1 if self._is_recent else 8

    def request(self, prompt: Conversation, max_tokens: int, purpose: Purpose) -> Request:
        if prompt.prefill:
            raise JaxfidError(cannot_continue(self.address.name, "Gemini has no option for it"))
        config: Json = {"maxOutputTokens": max_tokens}
        if purpose == "top_k":
            config |= {"responseLogprobs": True, "logprobs": self.api.top_k}
        if purpose in ("top_k", "greedy"):  # Thinking would use up the reply's tokens.
            config["thinkingConfig"] = {"thinkingBudget": 0}
        dialogue = [turn for turn in prompt.messages if turn.role not in SYSTEM_ROLES]
        body: Json = {"contents": _contents(dialogue), "generationConfig": config}
        # Gemini has no empty turn.
        if system := [
            {"text": text} for role, text in prompt.messages if role in SYSTEM_ROLES and text
        ]:
            body["systemInstruction"] = {"parts": system}
        body = merged(body | _tool_options(self._offered(prompt, purpose)), self.api.extra)
        if purpose == "greedy":
            body = merged(body, {"generationConfig": {"temperature": 0}})
        limit = output_limit(
            dig(body, "generationConfig", "maxOutputTokens"),
            dig(body, "generationConfig", "candidateCount") or 1,
        )
        return Request(body, prompt, limit)

    def sets(self, option: str) -> bool:
        # The service takes both spellings of every name.
        configs = [self.api.extra.get(name) for name in ("generationConfig", "generation_config")]
        return any(
            option in config or _OPTION_NAMES.get(option) in config
            for config in configs
            if isinstance(config, dict)
        )

    def lacks(self, prompt: Conversation, needs: Collection[str]) -> set[str]:
        return {SPEAKERS}

    def connect(self, http: Json) -> None:
        from google import genai

        options: Json = {"timeout": math.ceil(self.api.timeout * 1000), "client_args": http}
        if self.address.project:  # The SDK picks the region's URL.
            location = os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
            access = {"project": self.address.project, "location": location}
        else:
            access = {"api_key": NO_KEY}
            options["base_url"] = self.address.url
        self._sdk = genai.Client(vertexai=self.address.vertex, http_options=options, **access)

    def send(self, request: Request) -> Response:
        from google.genai import errors

        unkeyed: Json = {_OPTION_NAMES[option]: 1 for option in request.pinned}
        if request.choices > 1:
            unkeyed[_OPTION_NAMES["n"]] = request.choices
        body = merged(request.body, {"generationConfig": unkeyed | self._thinking(request.body)})
        contents = body.pop("contents", [])
        if self._is_recent:
            contents = list(map(_signed, contents))
        config = {
            "http_options": {"extra_body": body},
            "should_return_http_response": True,
            # Either would let the SDK make calls that the budget never sees.
            "automatic_function_calling": {"disable": True},
            "automatic_continuation": False,
        }
        try:
            reply = self._sdk.models.generate_content(
                model=self.address.model, contents=contents, config=config
            ).sdk_http_response
        except errors.APIError as error:
            headers = getattr(error.response, "headers", {})
            return Response(error.code, error.details, headers)
        except Exception as error:
            # The SDK passes on the errors of whichever HTTP library it has found.
            if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
                return Response(None, f"{type(error).__name__}: {error}")
            raise
        return Response(200, parsed(reply.body or ""))

    def _thinking(self, body: Json) -> Json:
        """What takes the place of a budget of 0, which goes with no level and no recent model."""
        chosen = str(self.api.extra).lower().replace("_", "")
        budget = dig(body, "generationConfig", "thinkingConfig", "thinkingBudget")
        if budget is None or "thinkingbudget" in chosen:
            return {}
        if "thinkinglevel" in chosen:
            is_merged = len(body["generationConfig"]["thinkingConfig"]) > 1
            return {"thinkingConfig": {"thinkingBudget": None} if is_merged else None}
        if not self._is_recent:
            return {}
        least = "MINIMAL" if "flash-lite" in self.address.model else "LOW"
        return {"thinkingConfig": {"thinkingBudget": None, "thinkingLevel": least}}

    def choices(self, body: Json) -> list[Reply]:
        candidates, reason = items(body, "candidates"), dig(body, "promptFeedback", "blockReason")
        if reason and not candidates:
            raise NoAnswer(f"blocked: {reason}", of_prompt=True)
        return [_choice(candidate) for candidate in candidates if isinstance(candidate, dict)]

    def _step(self, body: Json, at: int) -> Step | None:
        scores = dig(body, "candidates", 0, "logprobsResult")
        top = _entries(items(scores, "topCandidates", at, "candidates"))
        chosen = _entries(items(scores, "chosenCandidates")[at : at + 1])
        if not (top or chosen):
            return None
        return Step(chosen[0] if chosen else Entry(None, None), top or chosen, ranked=bool(top))

    def tokens_read(self, body: Json) -> int:
        return as_count(dig(body, "usageMetadata", "promptTokenCount"))

    def _tokens_written(self, body: Json) -> Any:
        total = as_count(dig(body, "usageMetadata", "totalTokenCount"))
        return total - self.tokens_read(body) if total else None


def _tool_options(tools: Tools | None) -> Json:
    if not tools:
        return {}
    names = {"name": "name", "description": "description", "parameters": "parametersJsonSchema"}
    declared = [{names[key]: tool[key] for key in names if key in tool} for tool in tools.functions]
    options: Json = {"tools": [{"functionDeclarations": declared}]}
    if tools.mode:
        only = {"allowedFunctionNames": [tools.forced]} if tools.forced else {}
        options["toolConfig"] = {"functionCallingConfig": {"mode": _MODES[tools.mode], **only}}
    return options


def _entries(listed: list[Any]) -> list[Entry]:
    tokens = [
        Entry(dig(entry, "token") or "", dig(entry, "logProbability"), dig(entry, "tokenId"))
        for entry in listed
    ]
    # Protobuf leaves out a 0.0, which only the first can have.
    if tokens and tokens[0].log_prob is None:
        tokens[0] = tokens[0]._replace(log_prob=0.0)
    return tokens


def _choice(candidate: Any) -> Reply:
    parts, ending = items(candidate, "content", "parts"), dig(candidate, "finishReason")
    text = "".join(str(dig(part, "text") or "") for part in parts if not dig(part, "thought"))
    functions = filter(None, (dig(part, "functionCall") for part in parts))
    calls = tuple(as_call(dig(call, "name"), dig(call, "args")) for call in functions)
    refusal = "" if ending in _PLAIN_ENDINGS else f"blocked: {ending}"
    return Reply(text, calls, ending in _CUT_SHORT, refusal)


def _contents(dialogue: Sequence[Message]) -> list[Json]:
    contents: list[Json] = []
    functions: dict[str | None, str] = {}  # A result is matched to its call by the function's name.
    for turn, message in enumerate(dialogue):
        functions |= {call.id: call.name for call in message.tool_calls}
        parts = _parts(message, functions.get(message.tool_call_id) or message.name)
        if not parts:  # A blank stands in for an emptied turn, so that the others can be read.
            parts = [{"text": " " if len(dialogue) > 1 else ""}]
        if turn and message.role == dialogue[turn - 1].role == "tool":
            contents[-1]["parts"] += parts  # Parallel calls are answered in one turn.
        else:
            role = "model" if message.role == "assistant" else "user"
            contents.append({"role": role, "parts": parts})
    return contents


def _parts(message: Message, function: str | None) -> list[Json]:
    if message.role == "tool" and function:
        return [{"functionResponse": {"name": function, "response": {"output": message.text}}}]
    parts: list[Json] = [{"text": message.reasoning, "thought": True}] if message.reasoning else []
    parts += [{"text": message.text}] if message.text else []
    for call in message.tool_calls:
        parts.append({"functionCall": {"name": call.name, "args": parsed_arguments(call)}})
    return parts


def _signed(content: Json) -> Json:
    """Of calls that are made together, the first alone has a signature."""
    parts = list(content["parts"])
    for at, part in enumerate(parts):
        if "functionCall" in part:
            parts[at] = part | {"thoughtSignature": _UNSIGNED}
            break
    return content | {"parts": parts}
