"""OpenAI's chat format, and the ways in which compatible servers depart from it."""

from typing import Any

from jaxfid.config.settings import ApiSettings
from jaxfid.records import Conversation
from jaxfid.scorers.remote.address import Address
from jaxfid.scorers.remote.budget import Usage
from jaxfid.scorers.remote.wire import (
    Entry,
    Json,
    Listing,
    NoAnswer,
    Request,
    Response,
    count_of,
    dig,
    items,
    merged,
    output_limit,
    parsed,
    usage_of,
)


class OpenAiApi:
    def __init__(self, address: Address, api: ApiSettings) -> None:
        self._address, self._api = address, api
        self._client: Any = None

    def top_k_request(self, prompt: Conversation) -> Request:
        body = {"messages": _messages(prompt), "logprobs": True, "top_logprobs": self._api.top_k}
        return self._request(body, prompt, self._api.max_tokens, self._api.extra)

    def continuation_request(self, prompt: Conversation) -> Request:
        if self._api.continuation == "echo":
            texts = [text for role, text in prompt.messages if text or role != "system"]
            text = "\n\n".join(texts) + f" {prompt.completion}"
            extra = {"max_completion_tokens": None} | self._api.extra
            return self._request({"prompt": text, "echo": True, "logprobs": 1}, prompt, 1, extra)
        body = {
            "messages": [*_messages(prompt), {"role": "assistant", "content": prompt.completion}],
            "add_generation_prompt": False,
            "continue_final_message": True,
            "prompt_logprobs": 0,  # The prompt's own tokens, and no rivals.
        }
        return self._request(body, prompt, 1, self._api.extra)

    def text_request(self, prompt: Conversation, max_tokens: int) -> Request:
        extra = self._api.extra | {"logprobs": None, "top_logprobs": None}
        return self._request({"messages": _messages(prompt)}, prompt, max_tokens, extra)

    def _request(self, body: Json, prompt: Conversation, max_tokens: int, extra: Json) -> Request:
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

    def text(self, body: Json) -> str:
        _raise_if_refused(body)
        if dig(body, "choices", 0, "finish_reason") == "length":
            raise NoAnswer("the reply was cut off at the token limit")
        content = dig(body, "choices", 0, "message", "content")
        return content if isinstance(content, str) else ""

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


def _messages(prompt: Conversation) -> list[Json]:
    return [{"role": role, "content": text} for role, text in prompt.messages]


def _paired(scores: Any) -> list[tuple[str, Any]]:
    return list(zip(items(scores, "tokens"), items(scores, "token_logprobs"), strict=False))


def _raise_if_refused(body: Json) -> None:
    if refusal := dig(body, "choices", 0, "message", "refusal"):
        raise NoAnswer(f"the model refused: {str(refusal)[:200]}", of_prompt=True)
    if dig(body, "choices", 0, "finish_reason") == "content_filter":
        raise NoAnswer("blocked: content_filter", of_prompt=True)
