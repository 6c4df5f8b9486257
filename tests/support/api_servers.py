"""A loopback server that speaks OpenAI's, Gemini's and Anthropic's formats, for the real SDKs.

with ApiServer() as server:
    server.respond = lambda call: call.listing([("yes", -0.1), ("no", -2.4)])
    ...  # api.base_url is server.url + "/v1" for openai:NAME, and server.url for the others
    assert len(server.calls) == 3
"""

import json
import math
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

KEY = "dummy-key-5f0c1e9a77"

#: By service, the variables for its URL and its key.
SERVICES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "azure": ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
    "vertex": ("GOOGLE_VERTEX_BASE_URL", "GOOGLE_API_KEY"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
}
#: Variables that would point a client elsewhere, or hand it a real key.
AMBIENT = (
    *(variable for pair in SERVICES.values() for variable in pair),
    *("GOOGLE_CLOUD_PROJECT", "TOGETHER_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
)


@dataclass
class Reply:
    body: Any
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    #: It sends blank lines to keep the connection alive, and never a body.
    endless: bool = False


def error(status, message, code=None, headers=None, **fields) -> Reply:
    return Reply(
        {"error": {"message": message, "code": code or status, **fields}}, status, headers or {}
    )


@dataclass
class Call:
    """One request. Its methods build a reply in the format that it came in."""

    number: int
    path: str
    headers: dict[str, str]
    body: dict[str, Any]

    @property
    def gemini(self) -> bool:
        return ":generateContent" in self.path

    @property
    def anthropic(self) -> bool:
        return "/v1/messages" in self.path

    @property
    def choices(self) -> int:
        """How many replies it asks for."""
        return self.body.get("n") or self.body.get("generationConfig", {}).get("candidateCount", 1)

    @property
    def top_k(self) -> int | None:
        """None if it asks for no log-probabilities."""
        return self.body.get("top_logprobs") or self.body.get("generationConfig", {}).get(
            "logprobs"
        )

    @property
    def user(self) -> str:
        if self.anthropic:
            return "".join(block["text"] for block in self.body["messages"][0]["content"])
        if self.gemini:
            return self.body["contents"][0]["parts"][0]["text"]
        if "prompt" in self.body:
            return self.body["prompt"]
        return next(turn["content"] for turn in self.body["messages"] if turn["role"] == "user")

    @property
    def system(self) -> str | None:
        if self.anthropic:
            return self.body.get("system")
        if self.gemini:
            return self.body.get("systemInstruction", {"parts": [{}]})["parts"][0].get("text")
        turns = self.body.get("messages", [])
        return next((turn["content"] for turn in turns if turn["role"] == "system"), None)

    def listing(self, tokens: list[tuple[str, float]], ids: Sequence[int | None] = ()) -> Reply:
        reply = self.text(tokens[0][0])
        if self.anthropic:
            return reply
        if self.gemini:
            top = [{"token": token, "logProbability": value} for token, value in tokens]
            reply.body["candidates"][0]["logprobsResult"] = {
                "topCandidates": [{"candidates": top}],
                "chosenCandidates": top[:1],
            }
        else:
            top = [{"token": token, "logprob": value, "bytes": None} for token, value in tokens]
            reply.body["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
        for entry, token_id in zip(top, ids, strict=False):
            entry["tokenId" if self.gemini else "id"] = token_id
        return reply

    def along(self, steps: Sequence[tuple[str, float, list[tuple[str, float]]]]) -> Reply:
        """A reply of several tokens: each with its log-probability, and those listed there."""
        reply = self.text("".join(token for token, _, _ in steps))
        name = "logProbability" if self.gemini else "logprob"
        chosen = [{"token": token, name: value} for token, value, _ in steps]
        tops = [[{"token": token, name: value} for token, value in top] for _, _, top in steps]
        if self.gemini:
            reply.body["candidates"][0]["logprobsResult"] = {
                "topCandidates": [{"candidates": top} for top in tops],
                "chosenCandidates": chosen,
            }
        else:
            content = [one | {"top_logprobs": top} for one, top in zip(chosen, tops, strict=True)]
            reply.body["choices"][0]["logprobs"] = {"content": content}
        return reply

    def several(self, replies: Sequence[Reply], tokens: int = 1) -> Reply:
        """One reply that holds these as its choices, and bills so many tokens for each."""
        body, billed = replies[0].body, tokens * len(replies)
        if self.anthropic:
            body["usage"]["output_tokens"] = billed
        elif self.gemini:
            body["candidates"] = [one.body["candidates"][0] for one in replies]
            body["usageMetadata"] |= {
                "thoughtsTokenCount": billed - 1,
                "totalTokenCount": 20 + billed,
            }
        else:
            body["choices"] = [
                one.body["choices"][0] | {"index": at} for at, one in enumerate(replies)
            ]
            body["usage"] |= {"completion_tokens": billed, "total_tokens": 20 + billed}
        return Reply(body)

    def tool_call(self, name: str, arguments: dict[str, Any]) -> Reply:
        reply = self.text("")
        if self.anthropic:
            use = {"type": "tool_use", "id": "toolu_1", "name": name, "input": arguments}
            reply.body |= {"content": [use], "stop_reason": "tool_use"}
        elif self.gemini:
            part = {"functionCall": {"name": name, "args": arguments}}
            reply.body["candidates"][0]["content"]["parts"] = [part]
        else:
            function = {"name": name, "arguments": json.dumps(arguments)}
            calls = [{"id": "call_1", "type": "function", "function": function}]
            message = {"role": "assistant", "content": None, "tool_calls": calls}
            reply.body["choices"][0] |= {"message": message, "finish_reason": "tool_calls"}
        return reply

    def counted(self, reply: Reply, tokens: int) -> Reply:
        """The reply, saying that so many tokens of the prompt were read."""
        if self.gemini:
            reply.body["usageMetadata"] |= {
                "promptTokenCount": tokens,
                "totalTokenCount": tokens + 1,
            }
        else:
            reply.body["usage"] |= {"prompt_tokens": tokens, "total_tokens": tokens + 1}
        return reply

    def text(self, text: str, cut_off: bool = False) -> Reply:
        """A reply without log-probabilities. Every reply bills 20 tokens in and 1 out."""
        if self.anthropic:
            thought = {"type": "thinking", "thinking": "Answer: maybe", "signature": "s"}
            return Reply(
                {
                    "type": "message",
                    "role": "assistant",
                    "model": "m-1",
                    "content": [thought, {"type": "text", "text": text}],
                    "stop_reason": "max_tokens" if cut_off else "end_turn",
                    "usage": {"input_tokens": 15, "cache_read_input_tokens": 5, "output_tokens": 1},
                }
            )
        if self.gemini:
            candidate = {
                "content": {"role": "model", "parts": [{"text": text}]},
                "finishReason": "MAX_TOKENS" if cut_off else "STOP",
            }
            usage = {"promptTokenCount": 20, "candidatesTokenCount": 1, "totalTokenCount": 21}
            return Reply({"candidates": [candidate], "usageMetadata": usage, "modelVersion": "m-1"})
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": text},
            "logprobs": None,
            "finish_reason": "length" if cut_off else "stop",
        }
        usage = {"prompt_tokens": 20, "completion_tokens": 1, "total_tokens": 21}
        return Reply(
            {"choices": [choice], "usage": usage, "model": "m-1", "system_fingerprint": "fp_1"}
        )

    def blocked(self) -> Reply:
        if self.anthropic:
            return error(400, "Output blocked by content filtering policy")
        if self.gemini:
            return Reply({"promptFeedback": {"blockReason": "SAFETY"}})
        return error(400, "The prompt was filtered.", "content_filter")

    def too_long(self) -> Reply:
        if self.anthropic:
            return error(400, "prompt is too long: 9 tokens > 8 maximum")
        if self.gemini:
            return error(400, "The input token count (9) exceeds the maximum number of tokens.")
        return error(400, "This model's maximum context length is 8.", "context_length_exceeded")


def log_odds(text: str) -> float:
    """What `answering` says of a message: a sum over its words, so ablations differ."""
    return math.tanh(sum(zlib.crc32(word.encode()) % 201 - 100 for word in text.split()) / 400) * 4


def answering(first: str = "yes", second: str = "no") -> Callable[[Call], Reply]:
    def respond(call: Call) -> Reply:
        share = 1 / (1 + math.exp(-log_odds(call.user)))
        masses = {first: 0.99 * share, second: 0.99 * (1 - share), "The": 0.001}
        ranked = sorted(masses.items(), key=lambda item: -item[1])
        return call.listing([(token, math.log(mass)) for token, mass in ranked])

    return respond


class ApiServer:
    """`respond` runs in the request's own thread, so it may block. None drops the connection."""

    def __init__(self, respond: Callable[[Call], Reply | None] | None = None) -> None:
        self.respond = respond or answering()
        self.calls: list[Call] = []
        self.most_at_once = 0
        self.closing = threading.Event()
        self._active = 0
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self) -> "ApiServer":
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_) -> None:
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def hang(self) -> None:
        self.closing.wait(120)

    def handle(self, path, headers, body) -> Reply | None:
        with self._lock:
            self.calls.append(call := Call(len(self.calls), path, headers, body))
            self._active += 1
            self.most_at_once = max(self.most_at_once, self._active)
        try:
            return self.respond(call)
        finally:
            with self._lock:
                self._active -= 1


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    owner: ApiServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        if (reply := self.server.owner.handle(self.path, headers, body)) is None:
            return
        content = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        fixed = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        if reply.endless:
            del fixed["Content-Length"]
        try:
            self.send_response(reply.status)
            for name, value in (fixed | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            while reply.endless and not self.server.owner.closing.wait(0.02):
                self.wfile.write(b"\n")
            self.wfile.write(content)
        except ConnectionError:  # The client timed out, or was killed.
            pass

    def log_message(self, *_) -> None:
        pass


@contextmanager
def as_openai(monkeypatch):
    """A server that `openai:` models reach with no setting of their own."""
    with ApiServer() as server:
        for variable in AMBIENT:
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield server
