"""OpenAI's chat format, and the ways in which compatible servers depart from it."""

import re
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from jaxfid.config.api import PINS, ApiSettings
from jaxfid.core import Conversation
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.plain_text import carries_on, plain_text, raw_text, space_between
from jaxfid.scorers.remote.address import NO_KEY, Address
from jaxfid.scorers.remote.budget import Usage
from jaxfid.scorers.remote.provider import (
    NEUTRAL,
    NEW_LIMIT,
    NO_REASONING,
    REASONING,
    SPEAKERS,
    Choice,
    Entry,
    Json,
    NoLogProbs,
    Provider,
    Request,
    Response,
    Step,
    Tools,
    as_call,
    as_count,
    as_text,
    as_usage,
    cannot_continue,
    dig,
    items,
    merged,
    offered,
    output_limit,
    posted,
    steps_in,
)

_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
#: OpenAI's models, which a gateway may serve too.
_OPENAI_MODELS = re.compile(r"gpt-(4o|4\.|[5-9])|o[134]\b")
_NO_LISTING = {"logprobs": None, "top_logprobs": None}


class OpenAiApi(Provider):
    has_log_probs = True
    takes_raw_text = True
    heeds_prefills = False
    most_choices = 128

    def __init__(self, address: Address, api: ApiSettings, raw: bool = False) -> None:
        super().__init__(address, api, raw)
        host = urlsplit(address.url).hostname or ""
        is_vendors = address.provider == "azure" or host.endswith(_OPENAI_HOSTS)
        self._is_openais = is_vendors or bool(_OPENAI_MODELS.match(address.model))
        self.sampling_options = PINS if self._is_openais else tuple(NEUTRAL)
        if self.tools and (raw or self._is_plain):
            raise JaxfidError(
                f"{address.name} is sent bare text, which has no place for api.tools. Leave them "
                "out, or leave out `template: raw` and api.continuation=echo."
            )

    def top_k_request(self, prompt: Conversation, max_tokens: int | None = None) -> Request:
        top_k = self.api.top_k
        listing = {"logprobs": top_k} if self.raw else {"logprobs": True, "top_logprobs": top_k}
        body = self._asking(prompt, prompt.prefill, self.tools) | listing
        return self._request(body, prompt, max_tokens or self.api.max_tokens, self.api.extra)

    def sample_request(self, prompt: Conversation, max_tokens: int) -> Request:
        body = self._asking(prompt, prompt.prefill, self.tools)
        return self._request(body, prompt, max_tokens, self.api.extra | _NO_LISTING)

    def continuation_request(self, prompt: Conversation) -> Request:
        word = prompt.completion or ""
        if self._is_plain and not prompt.prefill:
            messages = [turn for turn in prompt.messages if turn.text or turn.role != "system"]
            text = plain_text(messages, cued=False, tools=prompt.tools)
            return self._scoring({"prompt": f"{text} {word}"}, prompt)
        return self.response_request(prompt.with_completion(self.lead(prompt, word) + word))

    def response_request(self, prompt: Conversation) -> Request:
        prefill = prompt.prefill
        if self._is_plain:
            text = plain_text(prompt.messages, cued=True, tools=prompt.tools)
            text += f" {prefill}" if prefill[:1].strip() else prefill
            return self._scoring({"prompt": text + (prompt.completion or "")}, prompt)
        started = prefill + (prompt.completion or "")
        return self._scoring(self._asking(prompt, started, self.tools), prompt)

    def lead(self, prompt: Conversation, text: str) -> str:
        if carries_on(prompt.prefill, text):
            return ""
        if self.raw:
            return space_between(self._asking(prompt, prompt.prefill)["prompt"], text)
        if prompt.prefill:
            return space_between(prompt.prefill, text)
        return " " if self._is_plain and not text[:1].isspace() else ""

    def text_request(self, prompt: Conversation, max_tokens: int) -> Request:
        body = self._asking(prompt, prompt.prefill)
        return self._request(body, prompt, max_tokens, self.api.extra | _NO_LISTING)

    def greedy_request(self, prompt: Conversation, max_tokens: int) -> Request:
        extra = self.api.extra | _NO_LISTING | {"temperature": 0 if self._can_be_greedy else None}
        return self._request(self._asking(prompt, prompt.prefill), prompt, max_tokens, extra)

    def _lacks(self, prompt: Conversation, needs: Collection[str]) -> set[str]:
        if self.raw or (self._is_plain and (prompt.completion or prompt.options)):
            return {REASONING, SPEAKERS}
        return {REASONING} if self._is_openais or NO_REASONING in needs else set()

    @property
    def _can_be_greedy(self) -> bool:
        """A temperature in api.extra is meant for the scores. Only its removal is followed."""
        return self.api.extra.get("temperature", 0) is not None

    @property
    def _is_plain(self) -> bool:
        """Only the completions endpoint echoes, and it has no chat template."""
        return self.api.continuation == "echo" and not self.raw

    def _asking(self, prompt: Conversation, started: str, tools: Tools | None = None) -> Json:
        """The conversation, and a reply that has `started` so."""
        if self.raw:
            return {"prompt": raw_text(prompt.messages, self.address.name, prompt.tools) + started}
        messages = [message.as_openai() for message in prompt.messages]
        body = {"messages": messages} | _tool_options(offered(prompt, tools))
        if not started:
            return body
        if prompt.prefill and self._is_openais:
            raise JaxfidError(cannot_continue(self.address.name, "OpenAI always starts a new one"))
        messages.append({"role": "assistant", "content": started})
        return body | _CONTINUING

    def _scoring(self, body: Json, prompt: Conversation) -> Request:
        if self.api.continuation == "echo":
            options = {"echo": True, "logprobs": 1}
        else:
            options = {"prompt_logprobs": 0}  # The prompt's own tokens, and no rivals.
        return self._request(body | options, prompt, 1, self.api.extra)

    def _request(self, body: Json, prompt: Conversation, max_tokens: int, extra: Json) -> Request:
        if "prompt" in body:
            extra = {"max_completion_tokens": None} | extra
        body = merged(
            {"model": self.address.model, "max_completion_tokens": max_tokens} | body, extra
        )
        if "max_completion_tokens" not in body:  # A server that knows only the older name.
            body.setdefault("max_tokens", max_tokens)
        limits = [
            output_limit(body[key], body.get("n", 1))
            for key in ("max_completion_tokens", "max_tokens")
            if key in body
        ]
        return Request(body, prompt, max(limits))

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
        path = "/chat/completions" if "messages" in request.body else "/completions"
        return self._post(path, self._as_sent(request))

    def _as_sent(self, request: Request) -> Json:
        body: Json = request.body | {option: NEUTRAL[option] for option in request.pinned}
        if request.choices > 1:
            body["n"] = request.choices
        # Ollama ignores the newer name, and OpenRouter finds no provider for it.
        takes_new = self._is_openais or NEW_LIMIT in request.needs or self.sets(NEW_LIMIT)
        if NEW_LIMIT in body and not takes_new:
            body.setdefault("max_tokens", body.pop(NEW_LIMIT))
        if "messages" in body and REASONING in self.left_out(request.prompt, request.needs):
            body["messages"] = [
                merged(turn, {"reasoning_content": None}) for turn in body["messages"]
            ]
        return body

    def _post(self, path: str, body: Json) -> Response:
        """As it stands, so that the SDK adds nothing."""
        import openai

        options: Json = {"security": {"bearer_auth": True}}  # Never OPENAI_ADMIN_KEY.
        return posted(openai, self._sdk, path, body=body, options=options)

    def path(self, body: Json) -> list[Step]:
        if steps := steps_in(dig(body, "choices", 0, "logprobs"), _step):
            return steps
        self.reply(body)  # Raises if it was withheld.
        if dig(body, "choices", 0, "message", "tool_calls"):
            raise NoLogProbs("the reply is a tool call, which has no log-probabilities")
        raise NoLogProbs

    def choices(self, body: Json) -> list[Choice]:
        return [_choice(choice) for choice in items(body, "choices") if isinstance(choice, dict)]

    def prompt_tokens(self, body: Json) -> list[tuple[str, Any]]:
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

    def usage(self, body: Json) -> Usage | None:
        usage = body.get("usage")
        if used := as_usage(dig(usage, "prompt_tokens"), dig(usage, "completion_tokens")):
            # Some services count reasoning in the total alone.
            rest = as_count(dig(usage, "total_tokens")) - used.input
            return Usage(used.input, max(used.output, rest))
        return None

    def tokens_read(self, body: Json) -> int | None:
        usage = body.get("usage")
        count = as_count(dig(usage, "prompt_tokens"))
        cached = as_count(dig(usage, "prompt_tokens_details", "cached_tokens"))
        # OpenAI's count includes the cached tokens; a count below theirs cannot.
        return (count if count >= cached else count + cached) or None


def _tool_options(tools: Tools | None) -> Json:
    if not tools:
        return {}
    options: Json = {"tools": [{"type": "function", "function": tool} for tool in tools.functions]}
    if tools.forced:
        options["tool_choice"] = {"type": "function", "function": {"name": tools.forced}}
    elif tools.mode:
        options["tool_choice"] = tools.mode
    return options


def _step(scores: Any, at: int) -> Step | None:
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


def _choice(choice: Any) -> Choice:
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
    return Choice(as_text(content), calls, ending == "length", refusal)


def _entry(listed: Any) -> Entry:
    token_id = dig(listed, "token_id") if dig(listed, "id") is None else listed["id"]
    return Entry(dig(listed, "token"), dig(listed, "logprob"), token_id, dig(listed, "bytes"))


def _paired(scores: Any) -> list[tuple[str, Any]]:
    return list(zip(items(scores, "tokens"), items(scores, "token_logprobs"), strict=False))
