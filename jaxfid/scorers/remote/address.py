"""Where a model is served, and the secrets that go there.

The SDKs are given none of them, and whatever a reply repeats of them is taken out of it.
"""

import ipaddress
import os
import re
from base64 import b64encode, urlsafe_b64decode
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit
from urllib.request import getproxies

from jaxfid.config.api import API_PROVIDERS, ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.config.validation import Key, each_value, public
from jaxfid.core.errors import HIDDEN, JaxfidError, url_parts


class _Service(NamedTuple):
    url: str
    #: The variable that takes the place of `url`.
    url_env: str
    #: A pattern for the vendor's own hosts.
    hosts: str
    key_envs: tuple[str, ...]
    key_header: str


_SERVICES = {
    "openai": _Service(
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        r"(\w+\.)?api\.openai\.com",
        ("OPENAI_API_KEY",),
        "authorization",
    ),
    "gemini": _Service(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        r"generativelanguage\.googleapis\.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "x-goog-api-key",
    ),
    "vertex": _Service(
        "https://aiplatform.googleapis.com",
        "GOOGLE_VERTEX_BASE_URL",
        r"([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com",
        ("GOOGLE_API_KEY",),
        "x-goog-api-key",
    ),
    "anthropic": _Service(
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        r"api\.anthropic\.com",
        ("ANTHROPIC_API_KEY",),
        "x-api-key",
    ),
    "azure": _Service(
        "",
        "AZURE_OPENAI_ENDPOINT",
        r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
        ("AZURE_OPENAI_API_KEY",),
        "api-key",
    ),
}

#: What an SDK is given as the key, or it would look for one of its own. It is never sent.
NO_KEY = "no-key"
#: The headers that any server may see.
_PLAIN_HEADERS = re.compile(
    r"host|connection|user-agent|accept(-encoding)?|content-(type|length)|anthropic-version"
    r"|x-stainless-.*|x-goog-api-client|x-server-timeout"
)

# A shorter secret may be a placeholder such as "x" or "EMPTY"; hiding it would mangle real text.
_SHORTEST = 8
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/_-]|%2[BFbf]|\\/){11,}=*")
#: The parts of a reply that the model wrote.
_WRITTEN = ("choices", "candidates", "content", "output", "prompt", "prompt_logprobs")


class Address:
    def __init__(self, model: ModelSettings, api: ApiSettings) -> None:
        self.provider, _, self.model = model.id.partition(":")
        if self.provider not in API_PROVIDERS or not self.model.strip():
            forms = ", ".join(f"{provider}:NAME" for provider in API_PROVIDERS)
            raise JaxfidError(f"{model.id!r} is no API model; write one of {forms}.")
        self.name, self.notice = model.name, model.notice
        self.vertex = api.vertex and self.provider == "gemini"
        self._service = service = _SERVICES["vertex" if self.vertex else self.provider]

        given = api.base_url or os.environ.get(service.url_env)
        #: Whether the user named the server, in place of the provider's own.
        self.chosen = bool(given)
        if not (parts := url_parts(given or service.url)):  # Not quoted: it may hold a password.
            local = "http://localhost:8000/v1"
            form = local if service.url else "https://RESOURCE.openai.azure.com"
            raise JaxfidError(
                f"The base URL of {self.name} must look like {form}. "
                f"Check api.base_url and {service.url_env}."
            )
        host, self._query = parts.netloc.rpartition("@")[2], dict(parse_qsl(parts.query))
        self.url = SplitResult(parts.scheme, host, self._root(parts.path), "", "").geturl()
        self.loopback = _is_loopback(parts.hostname or "")
        gets_its_key = self._is_given_the_providers_key(parts)
        #: Where the key is looked for. Empty for a server that gets none.
        self.key_envs = (api.key_env,) if api.key_env else service.key_envs if gets_its_key else ()
        # An SDK reads more headers from its vendor's variables. They go with that vendor's key.
        vendors_key = gets_its_key and self.key_envs[0] in service.key_envs
        self._takes_sdks_headers = vendors_key and self.provider != "azure"
        #: Set where Google's application default credentials take the place of a key.
        self.project = (
            os.environ.get("GOOGLE_CLOUD_PROJECT")
            if self.vertex and not given and not api.key_env
            else None
        )

        self.echoes = Echoes()
        self._login = self._basic(parts)
        for name, value in self._query.items():
            if name != "api-version":  # A date, which a model's version may hold too.
                self.echoes.add(value, name)
                self.echoes.add(f"{name}={value}")
        each_value(api.extra, ("extra",), self._note_option)

    def _is_given_the_providers_key(self, parts: SplitResult) -> bool:
        if named := url_parts(os.environ.get(self._service.url_env, "")):
            same_host = _origin(named) == _origin(parts)
            if self.provider == "azure":  # Each resource has a key of its own.
                return same_host
            if same_host and self._root(named.path) == self._root(parts.path):
                return True
        is_vendors = re.fullmatch(self._service.hosts, parts.hostname or "")
        return parts.scheme == "https" and bool(is_vendors)

    def _root(self, path: str) -> str:
        """The path that the provider's own paths are added to."""
        path = path.rstrip("/")
        if self.provider == "anthropic":
            return path.removesuffix("/v1")
        if self.provider != "azure":
            return path
        if path not in ("", "/openai"):  # Azure's portal shows a deployment's whole address.
            return path.removesuffix("/chat/completions")
        dated = self._query.get("api-version", "")[:1].isdigit()
        return f"/openai/deployments/{quote(self.model, safe='')}" if dated else "/openai/v1"

    @property
    def identity(self) -> list[Any]:
        return [self.provider, self.model, self.url, self.vertex]

    def key(self) -> str | None:
        """Raises if the server needs one, and none is set."""
        if self.project:
            return None
        for name in self.key_envs:
            if key := os.environ.get(name, "").strip():
                if not (key.isascii() and key.isprintable()):
                    raise JaxfidError(f"{name} holds a character that no key has. Set it again.")
                return key
        if self.loopback or not self.key_envs:
            return None
        other = ", or set GOOGLE_CLOUD_PROJECT and log in with gcloud" if self.vertex else ""
        raise JaxfidError(
            f"{self.name} needs a key for {self.url}. Set {' or '.join(self.key_envs)}, or name "
            f"another variable in api.key_env{other}."
        )

    def http_options(self) -> dict[str, Any]:
        """For the SDK's HTTP client, so that each request leaves with this server's secrets."""
        key, header = self.key(), self._service.key_header
        # A placeholder such as "anything" is also a word that a model may write.
        self.echoes.add(key or "", header if re.fullmatch(r"[a-z-]{,15}", key or "") else "")
        for proxy in filter(None, map(url_parts, getproxies().values())):
            self._basic(proxy)  # Its error pages are replies too.

        def sign(request: Any) -> None:
            headers = request.headers
            for name, value in list(headers.items()):
                is_wanted = self._takes_sdks_headers and not value.endswith(NO_KEY)
                if not (is_wanted or _PLAIN_HEADERS.fullmatch(name)):
                    del headers[name]
            if key:
                headers.setdefault(header, f"Bearer {key}" if header == "authorization" else key)
            if self._login:
                headers["authorization"] = self._login
            for name, value in headers.items():
                if not _PLAIN_HEADERS.fullmatch(name):
                    self._note(value, name)
            if self._query:
                request.url = request.url.copy_merge_params(self._query)

        # A redirect would take the request to another server.
        return {"event_hooks": {"request": [sign]}, "follow_redirects": False}

    def _basic(self, url: SplitResult) -> str | None:
        """The header for the user and password in a URL, which are secrets from now on."""
        user, password = unquote(url.username or ""), unquote(url.password or "")
        if not (user or password):
            return None
        encoded = b64encode(f"{user}:{password}".encode()).decode()
        for secret in (password or user, f"{user}:{password}", encoded):
            self.echoes.add(secret)
        self.echoes.add(user, "user")
        return f"Basic {encoded}"

    def _note_option(self, value: Any, key: Key) -> None:
        if public(value, key) != value:
            self._note(str(value), key[-1])

    def _note(self, value: str, name: str) -> None:
        """With and without a first word such as Bearer."""
        self.echoes.add(value, name)
        self.echoes.add(value.partition(" ")[2], name)


def require_keys_apart(models: Iterable[tuple[ModelSettings, ApiSettings]]) -> None:
    """Raises if an `api.key_env` that API models share would send one key to two hosts."""
    addresses = (
        Address(model, api) for model, api in models if api.key_env and "key_env" not in model.api
    )
    by_host = {urlsplit(address.url).hostname: address for address in addresses}
    if len(by_host) > 1:
        first, second, *_ = by_host.values()
        raise JaxfidError(
            f"api.key_env holds for both {first.name} and {second.name}, and would send "
            f"{first.key_envs[0]} to both {first.url} and {second.url}. Set it for one model "
            "alone, as in {id:NAME,api:{key_env:...}}."
        )


def _origin(url: SplitResult) -> tuple[object, ...]:
    return url.scheme, url.hostname, url.port or {"http": 80, "https": 443}[url.scheme]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Echoes:
    """The secrets of one server's requests, to be hidden in its replies."""

    def __init__(self) -> None:
        #: Each secret, and the name that it is sent under.
        self._secrets: dict[str, str] = {}

    def add(self, secret: str, name: str = "") -> None:
        """A value with a `name` may be a plain word too. In what the model wrote, it counts only
        beside that name, so that no token is lost."""
        if len(secret) >= _SHORTEST and self._secrets.get(secret) not in ("", name):
            # Replaced whole, since other threads are reading it. The longest go first.
            known = self._secrets | {secret: name}
            self._secrets = dict(sorted(known.items(), key=lambda item: -len(item[0])))

    def removed_from(self, reply: Any) -> Any:
        """Text or JSON."""
        if not isinstance(reply, dict):
            return self._clean(reply, None)
        return {
            self._clean(key, None): self._clean(part, key if key in _WRITTEN else None)
            for key, part in reply.items()
        }

    def _clean(self, content: Any, under: str | None) -> Any:
        """`under` is the nearest key, within what the model wrote."""
        if isinstance(content, dict):
            return {
                self._clean(key, under): self._clean(value, under and key)
                for key, value in content.items()
            }
        if isinstance(content, list):
            return [self._clean(item, under) for item in content]
        if type(content) is int and str(content) in self._secrets:
            return HIDDEN
        if not isinstance(content, str) or len(content) < _SHORTEST:
            return content
        text = content
        for secret, name in self._secrets.items():
            if under is None or not name or name.lower() in f"{under} {content}".lower():
                text = _pattern(secret).sub(HIDDEN, text)
        return _BASE64.sub(lambda run: HIDDEN if self._encodes_one(run[0]) else run[0], text)

    def _encodes_one(self, run: str) -> bool:
        digits = unquote(run).replace("\\", "").rstrip("=")
        for start in range(4):  # Other text may run into it.
            with suppress(ValueError):
                text = urlsafe_b64decode(digits[start:] + "==").decode(errors="replace")
                if self._clean(text, None) != text:
                    return True
        return False


@cache
def _pattern(secret: str) -> re.Pattern[str]:
    """Escaping leaves letters and digits alone."""
    return re.compile(re.sub(r"[^A-Za-z0-9]", lambda match: _spellings(match[0]), secret))


def _spellings(symbol: str) -> str:
    """As it is, or as URLs, JSON, Python and HTML write it, once or more."""
    in_url = "".join(f"%(?:25)*{byte:02x}" for byte in symbol.encode(errors="replace"))
    in_json = r"\\+u\w{4}" * (2 if symbol > "\uffff" else 1)
    plain = {" ": r"[ +]|%2b", "\n": r"\n|\\+n"}.get(symbol, rf"\\*{re.escape(symbol)}")
    return rf"(?i:{in_url}|{in_json}|&(?:amp;)*#?\w+;|{plain})"
