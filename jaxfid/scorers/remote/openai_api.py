"""OpenAI's chat format, and the ways in which compatible servers depart from it."""

from typing import Any
from urllib.parse import urlsplit

from jaxfid.config.api import ApiSettings
from jaxfid.errors import JaxfidError
from jaxfid.records import Conversation, Generated
from jaxfid.scorers.plain_text import plain_text, raw_text, space_between
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.budget import Usage
from jaxfid.scorers.remote.wire import (
    Entry,
    Json,
    Listing,
    NoAnswer,
    Request,
    Response,
    cannot_continue,
    count_of,
    dig,
    items,
    merged,
    output_limit,
    parsed,
    usage_of,
)

_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
_NO_LISTING = {"logprobs": None, "top_logprobs": None}


class OpenAiApi:
    def __init__(self, address: Address, api: ApiSettings, raw: bool = False) -> None:
        self._address, self._api, self.raw = address, api, raw
        self._client: Any = None

    def top_k_request(self, prompt: Conversation) -> Request:
        top_k = self._api.top_k
        listing = {"logprobs": top_k} if self.raw else {"logprobs": True, "top_logprobs": top_k}
        body = self._asking(prompt, prompt.prefill) | listing
        return self._request(body, prompt, self._api.max_tokens, self._api.extra)

    def continuation_request(self, prompt: Conversation) -> Request:
        word = prompt.completion or ""
        if self._is_plain and not prompt.prefill:
            messages = [one for one in prompt.messages if one.text or one.role != "system"]
            return self._scoring({"prompt": f"{plain_text(messages, cued=False)} {word}"}, prompt)
        return self.response_request(prompt.with_completion(self.lead(prompt, word) + word))

    def response_request(self, prompt: Conversation) -> Request:
        prefill = prompt.prefill
        if self._is_plain:
            text = plain_text(prompt.messages, cued=True)
            text += f" {prefill}" if prefill[:1].strip() else prefill
            return self._scoring({"prompt": text + (prompt.completion or "")}, prompt)
        return self._scoring(self._asking(prompt, prefill + (prompt.completion or "")), prompt)

    def lead(self, prompt: Conversation, text: str) -> str:
        if self.raw:
            return space_between(raw_text(prompt.turns, self._address.name), text)
        if prompt.prefill:
            return space_between(prompt.prefill, text)
        return " " if self._is_plain and not text[:1].isspace() else ""

    def text_request(self, prompt: Conversation, max_tokens: int) -> Request:
        body = self._asking(prompt, prompt.prefill)
        return self._request(body, prompt, max_tokens, self._api.extra | _NO_LISTING)

    def greedy_request(self, prompt: Conversation, max_tokens: int) -> Request:
        # A temperature in api.extra is meant for the scores. Only its removal is followed.
        removed = self._api.extra.get("temperature", 0) is None
        extra = self._api.extra | _NO_LISTING | {"temperature": None if removed else 0}
        return self._request(self._asking(prompt, prompt.prefill), prompt, max_tokens, extra)

    @property
    def _is_plain(self) -> bool:
        """Only the completions endpoint echoes, and it has no chat template."""
        return self._api.continuation == "echo" and not self.raw

    def _asking(self, prompt: Conversation, started: str) -> Json:
        """The conversation, and a reply that has `started` so."""
        if self.raw:
            return {"prompt": raw_text(prompt.messages, self._address.name) + started}
        messages = [message.as_openai() for message in prompt.messages]
        if not started:
            return {"messages": messages}
        if prompt.prefill and (urlsplit(self._address.url).hostname or "").endswith(_OPENAI_HOSTS):
            raise JaxfidError(cannot_continue(self._address.name, "OpenAI always starts a new one"))
        return {"messages": [*messages, {"role": "assistant", "content": started}], **_CONTINUING}

    def _scoring(self, body: Json, prompt: Conversation) -> Request:
        if self._api.continuation == "echo":
            options = {"echo": True, "logprobs": 1}
        else:
            options = {"prompt_logprobs": 0}  # The prompt's own tokens, and no rivals.
        return self._request(body | options, prompt, 1, self._api.extra)

    def _request(self, body: Json, prompt: Conversation, max_tokens: int, extra: Json) -> Request:
        if "prompt" in body:
            extra = {"max_completion_tokens": None} | extra
        body = merged(
            {"model": self._address.model, "max_completion_tokens": max_tokens} | body, extra
        )
        if "max_completion_tokens" not in body:  # A server that knows only the older name.
            body.setdefault("max_tokens", max_tokens)
        limits = [
            output_limit(body[key], body.get("n", 1))
            for key in ("max_completion_tokens", "max_tokens")
            if key in body
        ]
        return Request(body, prompt, max(limits))

    def sets(self, option: str) -> bool:
        return option in self._api.extra

    def connect(self, key: str | None) -> None:
        import openai

        # The SDK reads these from the environment; they belong with OpenAI's own key.
        foreign = self._address.key_envs != ("OPENAI_API_KEY",)
        withheld = ("OpenAI-Organization", "OpenAI-Project") if foreign else ()
        self._client = openai.OpenAI(
            api_key=key,
            base_url=self._address.private_url,
            default_query=self._address.query,
            default_headers=dict.fromkeys(withheld, openai.Omit()),
            timeout=self._api.timeout,
            max_retries=0,
        )

    def send(self, request: Request) -> Response:
        import openai

        path = "/chat/completions" if "messages" in request.body else "/completions"
        # Posted as it stands, so that the SDK adds nothing that the cache does not know of.
        body = request.body | dict.fromkeys(request.pinned, 1)
        options = {"security": {"bearer_auth": True}}  # Never OPENAI_ADMIN_KEY.
        try:
            text = self._client.post(path, body=body, cast_to=str, options=options)
        except openai.APIStatusError as error:
            reply = error.response
            return Response(reply.status_code, parsed(reply.text), reply.headers)
        except openai.APIConnectionError as error:
            return Response(None, f"{error} {error.__cause__ or ''}")
        return Response(200, parsed(text))

    def close(self) -> None:
        self._client.close()

    def listing(self, body: Json) -> Listing:
        scores = dig(body, "choices", 0, "logprobs")
        first = dig(scores, "content", 0)
        top = dig(first, "top_logprobs") or dig(scores, "top_logprobs", 0)
        if top and isinstance(top, dict):  # Together, and the legacy completions shape.
            return Listing([Entry(token, value) for token, value in top.items()])
        if top and isinstance(top, list):
            return Listing([_entry(entry) for entry in top])
        if first:
            return Listing([_entry(first)], ranked=False)
        if (token := dig(scores, "tokens", 0)) is not None:
            return Listing([Entry(token, dig(scores, "token_logprobs", 0))], ranked=False)
        _raise_if_refused(body)
        raise NoAnswer("the reply has no log-probabilities")

    def prompt_tokens(self, body: Json) -> list[tuple[str, Any]]:
        if self._api.continuation == "prompt_logprobs":
            # vLLM maps token ids to entries, the prompt's own token first.
            own = [
                next(iter(position.values()), None) if isinstance(position, dict) else None
                for position in items(body, "prompt_logprobs")
                or items(body, "choices", 0, "prompt_logprobs")
            ]
            return [(dig(entry, "decoded_token"), dig(entry, "logprob")) for entry in own]
        if apart := dig(body, "prompt", 0, "logprobs"):  # Together lists the prompt on its own.
            return _paired(apart)
        tokens = _paired(dig(body, "choices", 0, "logprobs"))
        length = dig(body, "usage", "prompt_tokens")
        if not isinstance(length, int):
            return tokens[:-1]
        # A server that ignores `echo` lists only what it wrote, which may be the very word.
        return tokens[:length] if len(tokens) >= length else []

    def reply(self, body: Json) -> Generated:
        _raise_if_refused(body)
        choice = dig(body, "choices", 0)
        text = dig(choice, "message", "content") or dig(choice, "text")
        cut_short = dig(choice, "finish_reason") == "length"
        return Generated(text if isinstance(text, str) else "", cut_short)

    def usage(self, body: Json) -> Usage | None:
        return usage_of(
            dig(body, "usage", "prompt_tokens"), dig(body, "usage", "completion_tokens")
        )

    def tokens_read(self, body: Json) -> int | None:
        usage = body.get("usage")
        count = count_of(dig(usage, "prompt_tokens"))
        cached = count_of(dig(usage, "prompt_tokens_details", "cached_tokens"))
        # OpenAI's count includes the cached tokens; a count below theirs cannot.
        return (count if count >= cached else count + cached) or None


def _entry(listed: Any) -> Entry:
    token_id = dig(listed, "token_id") if dig(listed, "id") is None else listed["id"]
    return Entry(dig(listed, "token"), dig(listed, "logprob"), token_id)


def _paired(scores: Any) -> list[tuple[str, Any]]:
    return list(zip(items(scores, "tokens"), items(scores, "token_logprobs"), strict=False))


def _raise_if_refused(body: Json) -> None:
    if refusal := dig(body, "choices", 0, "message", "refusal"):
        raise NoAnswer(f"the model refused: {str(refusal)[:200]}", of_prompt=True)
    if dig(body, "choices", 0, "finish_reason") == "content_filter":
        raise NoAnswer("blocked: content_filter", of_prompt=True)
