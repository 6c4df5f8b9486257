"""OpenAI's chat format, and the ways in which compatible servers depart from it.

Where a model needs the Responses API, requests are still written and keyed in the chat format, and
are translated as they are sent. So `api.extra` has one form, and a reply is never paid for again
because it came by the other endpoint.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from jaxfid.config.api import PINS, ApiSettings
from jaxfid.core import Conversation
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.counting import Reply
from jaxfid.scorers.plain_text import carries_on, plain_text, raw_text, space_between
from jaxfid.scorers.remote.address import NO_KEY, Address
from jaxfid.scorers.remote.provider import (
    NEUTRAL,
    NEW_LIMIT,
    NO_REASONING,
    REASONING,
    RESPONSES,
    SPEAKERS,
    Entry,
    Json,
    Provider,
    Purpose,
    Request,
    Response,
    Step,
    Tools,
    as_call,
    as_count,
    as_text,
    cannot_continue,
    dig,
    items,
    merged,
    output_limit,
    posted,
)

_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
#: OpenAI's models, which a gateway may serve too.
_OPENAI_MODELS = re.compile(r"gpt-(4o|4\.|[5-9])|o[134]\b")
#: They reject `n`. While they reason, they reject a temperature too, and tools in the chat format.
_RECENT = re.compile(r"gpt-(5\.[6-9]|[6-9])")
#: They have only the Responses API.
_NO_CHAT = re.compile(r"(gpt-[5-9]|o[134]\b).*-(pro|codex)\b")
#: The Responses API rejects a lower limit on a reply.
_FEWEST_TOKENS = 16


class OpenAiApi(Provider):
    has_log_probs = True
    takes_raw_text = True
    heeds_prefills = False

    def __init__(self, address: Address, api: ApiSettings, raw: bool = False) -> None:
        super().__init__(address, api, raw)
        host = urlsplit(address.url).hostname or ""
        is_vendors = address.provider == "azure" or host.endswith(_OPENAI_HOSTS)
        self._is_openais = is_vendors or bool(_OPENAI_MODELS.match(address.model))
        self.sampling_options = PINS if self._is_openais else tuple(NEUTRAL)
        is_recent = bool(_RECENT.match(address.model) or _NO_CHAT.match(address.model))
        self.most_choices = 1 if is_recent else 128
        self._may_reason = api.extra.get("reasoning_effort") != "none"
        self._reasons = is_recent and self._may_reason
        #: Only the completions endpoint echoes, and it has no chat template.
        self._is_plain = api.continuation == "echo" and not raw
        if self.tools and (raw or self._is_plain):
            raise JaxfidError(
                f"{address.name} is sent bare text, which has no place for api.tools. Leave them "
                "out, or leave out `template: raw` and api.continuation=echo."
            )

    def request(self, prompt: Conversation, max_tokens: int, purpose: Purpose) -> Request:
        body, extra, top_k = self._asking(prompt, "", purpose), self.api.extra, self.api.top_k
        if purpose == "top_k":
            body |= {"logprobs": top_k} if self.raw else {"logprobs": True, "top_logprobs": top_k}
        else:
            extra = extra | {"logprobs": None, "top_logprobs": None}
        if purpose == "greedy":
            # A temperature in api.extra is meant for the scores. Only its removal is followed.
            has_none = self._reasons or extra.get("temperature", 0) is None
            extra["temperature"] = None if has_none else 0
        return self._request(body, prompt, max_tokens, extra)

    def scoring_request(self, prompt: Conversation, lead: str, is_word: bool = False) -> Request:
        """Has the server score the completion after `lead`, as the rest of the reply. In the plain
        format, a word follows the text itself."""
        text, prefill = prompt.completion or "", prompt.prefill
        if not self._is_plain:
            body = self._asking(prompt, lead + text, "top_k")
        elif is_word and not prefill:
            messages = [turn for turn in prompt.messages if turn.text or turn.role != "system"]
            body = {"prompt": f"{plain_text(messages, cued=False, tools=prompt.tools)} {text}"}
        else:
            asked = plain_text(prompt.messages, cued=True, tools=prompt.tools)
            started = f" {prefill}" if prefill[:1].strip() else prefill
            body = {"prompt": asked + started + lead + text}
        if self.api.continuation == "echo":
            body |= {"echo": True, "logprobs": 1}
        else:
            body["prompt_logprobs"] = 0  # The prompt's own tokens, and no rivals.
        return self._request(body, prompt.with_completion(lead + text), 1, self.api.extra)

    def lead(self, prompt: Conversation) -> str:
        """The space that a writer would put before the completion, if any."""
        text = prompt.completion or ""
        if carries_on(prompt.prefill, text):
            return ""
        if self.raw:
            return space_between(self._asking(prompt, "", "text")["prompt"], text)
        if prompt.prefill:
            return space_between(prompt.prefill, text)
        return " " if self._is_plain and not text[:1].isspace() else ""

    def lacks(self, prompt: Conversation, needs: Collection[str]) -> set[str]:
        is_bare = self.raw or (self._is_plain and (prompt.completion or prompt.options))
        # The Responses API takes back only its own items of reasoning.
        if is_bare or self._needs_responses(bool(prompt.tools or self.tools), needs):
            return {REASONING, SPEAKERS}
        return {REASONING} if self._is_openais or NO_REASONING in needs else set()

    def _needs_responses(self, has_tools: bool, needs: Collection[str] = ()) -> bool:
        """By the model's name, or because its server has said so."""
        by_name = _NO_CHAT.match(self.address.model) or (has_tools and self._reasons)
        return bool(by_name or RESPONSES in needs) and not (self.raw or self._is_plain)

    def _asking(self, prompt: Conversation, more: str, purpose: Purpose) -> Json:
        """The conversation, and a reply that starts with its prefill and `more`."""
        started = prompt.prefill + more
        if self.raw:
            return {"prompt": raw_text(prompt.messages, self.address.name, prompt.tools) + started}
        messages = [message.as_openai() for message in prompt.messages]
        body = {"messages": messages} | _tool_options(self._offered(prompt, purpose))
        if not started:
            return body
        if prompt.prefill and self._is_openais:
            raise JaxfidError(cannot_continue(self.address.name, "OpenAI always starts a new one"))
        messages.append({"role": "assistant", "content": started})
        return body | _CONTINUING

    def _request(self, body: Json, prompt: Conversation, max_tokens: int, extra: Json) -> Request:
        if "prompt" in body:
            extra = {NEW_LIMIT: None} | extra
        body = merged({"model": self.address.model, NEW_LIMIT: max_tokens} | body, extra)
        if NEW_LIMIT not in body:  # A server that knows only the older name.
            body.setdefault("max_tokens", max_tokens)
        limits = (body[key] for key in (NEW_LIMIT, "max_tokens") if key in body)
        limit = max(output_limit(tokens, body.get("n", 1)) for tokens in limits)
        fewest = _FEWEST_TOKENS if self._needs_responses("tools" in body) else 1
        return Request(body, prompt, max(limit, fewest))

    def connect(self, http: Json) -> None:
        import openai

        self._sdk = openai.OpenAI(
            api_key=NO_KEY,
            base_url=self.address.url,
            http_client=openai.DefaultHttpxClient(**http),
            timeout=self.api.timeout,
            max_retries=0,
        )

    def send(self, request: Request) -> Response:
        if not self._needs_responses("tools" in request.body, request.needs):
            path = "/chat/completions" if "messages" in request.body else "/completions"
            return self._post(path, self._as_sent(request))
        # While a model reasons, it rejects sampling parameters even at their defaults.
        pinned = () if self._may_reason else request.pinned
        chat = self._as_sent(replace(request, pinned=pinned, choices=1))
        # Azure's dated interface has this endpoint above its deployments.
        path = self.address.url.partition("/deployments/")[0] + "/responses"
        response = self._post(path, _as_responses_request(chat, request.output_tokens))
        return replace(response, body=_with_chat_fields(response.body))

    def _as_sent(self, request: Request) -> Json:
        body: Json = request.body | {option: NEUTRAL[option] for option in request.pinned}
        if request.choices > 1:
            body["n"] = request.choices
        # Ollama ignores the newer name, and OpenRouter finds no provider for it.
        takes_new = self._is_openais or NEW_LIMIT in request.needs or self.sets(NEW_LIMIT)
        if NEW_LIMIT in body and not takes_new:
            body.setdefault("max_tokens", body.pop(NEW_LIMIT))
        if "messages" in body and REASONING in self.lacks(request.prompt, request.needs):
            body["messages"] = [
                merged(turn, {"reasoning_content": None}) for turn in body["messages"]
            ]
        return body

    def _post(self, path: str, body: Json) -> Response:
        """As it stands, so that the SDK adds nothing."""
        import openai

        options: Json = {"security": {"bearer_auth": True}}  # Never OPENAI_ADMIN_KEY.
        return posted(openai, self._sdk, path, body=body, options=options)

    def choices(self, body: Json) -> list[Reply]:
        return [_choice(choice) for choice in items(body, "choices") if isinstance(choice, dict)]

    def _step(self, body: Json, at: int) -> Step | None:
        scores = dig(body, "choices", 0, "logprobs")
        content = dig(scores, "content", at)
        written = Entry(dig(scores, "tokens", at), dig(scores, "token_logprobs", at))
        written = _entry(content) if content else written
        top = dig(content, "top_logprobs") or dig(scores, "top_logprobs", at)
        if top and isinstance(top, dict):  # Together, and the legacy completions shape.
            return Step(written, [Entry(token, value) for token, value in top.items()])
        if top and isinstance(top, list):
            return Step(written, [_entry(entry) for entry in top])
        if content or written.token is not None:
            return Step(written, [written], ranked=False)
        return None

    def prompt_tokens(self, body: Json) -> list[tuple[str, Any]]:
        """Of a `scoring_request`: the prompt's own tokens, each with its log-probability."""
        if self.api.continuation == "prompt_logprobs":
            # vLLM maps token ids to entries, the prompt's own token first.
            entries = [
                next(iter(position.values()), None) if isinstance(position, dict) else None
                for position in items(body, "prompt_logprobs")
                or items(body, "choices", 0, "prompt_logprobs")
            ]
            return [(dig(entry, "decoded_token"), dig(entry, "logprob")) for entry in entries]
        if apart := dig(body, "prompt", 0, "logprobs"):  # Together lists the prompt on its own.
            return _paired(apart)
        tokens = _paired(dig(body, "choices", 0, "logprobs"))
        length = dig(body, "usage", "prompt_tokens")
        if not isinstance(length, int):
            return tokens[:-1]
        # A server that ignores `echo` lists only what it wrote, which may be the very word.
        return tokens[:length] if len(tokens) >= length else []

    def tokens_read(self, body: Json) -> int:
        count = as_count(dig(body, "usage", "prompt_tokens"))
        cached = as_count(dig(body, "usage", "prompt_tokens_details", "cached_tokens"))
        # OpenAI's count includes the cached tokens; a count below theirs cannot.
        return count if count >= cached else count + cached

    def _tokens_written(self, body: Json) -> Any:
        written = dig(body, "usage", "completion_tokens")
        # Some services count reasoning in the total alone.
        rest = as_count(dig(body, "usage", "total_tokens")) - self.tokens_read(body)
        return max(written, rest) if isinstance(written, int) else None


def _tool_options(tools: Tools | None) -> Json:
    if not tools:
        return {}
    options: Json = {"tools": [{"type": "function", "function": tool} for tool in tools.functions]}
    if tools.forced:
        options["tool_choice"] = {"type": "function", "function": {"name": tools.forced}}
    elif tools.mode:
        options["tool_choice"] = tools.mode
    return options


def _choice(choice: Any) -> Reply:
    message, ending = dig(choice, "message"), dig(choice, "finish_reason")
    content = dig(message, "content") or dig(choice, "text")
    if isinstance(content, list):  # Some servers list parts, of which reasoning is one.
        content = "".join(
            as_text(dig(part, "text")) for part in content if dig(part, "type") == "text"
        )
    functions = (dig(call, "function") for call in items(message, "tool_calls"))
    calls = tuple(as_call(dig(call, "name"), dig(call, "arguments")) for call in functions)
    refusal = "blocked: content_filter" if ending == "content_filter" else ""
    if said := dig(message, "refusal"):
        refusal = f"the model refused: {str(said)[:200]}"
    return Reply(as_text(content), calls, ending == "length", refusal)


def _entry(listed: Any) -> Entry:
    token_id = dig(listed, "token_id") if dig(listed, "id") is None else listed["id"]
    return Entry(dig(listed, "token"), dig(listed, "logprob"), token_id, dig(listed, "bytes"))


def _paired(scores: Any) -> list[tuple[str, Any]]:
    return list(zip(items(scores, "tokens"), items(scores, "token_logprobs"), strict=False))


# The Responses API


def _as_responses_request(chat: Json, max_tokens: int) -> Json:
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
