"""The secrets that go to a server. The SDKs are given none of them, and whatever a reply repeats
of them is taken out of it."""

import re
from base64 import b64encode, urlsafe_b64decode
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote
from urllib.request import getproxies

from jaxfid.config.validation import Key, each_value, public
from jaxfid.core.errors import HIDDEN, url_parts
from jaxfid.scorers.remote.address import NO_KEY, Address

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


class Secrets:
    def __init__(self, address: Address, extra: dict[str, Any]) -> None:
        self._address, self._key, self.echoes = address, address.key(), Echoes()
        # A placeholder such as "anything" is also a word that a model may write.
        is_word = re.fullmatch(r"[a-z-]{,15}", self._key or "")
        self.echoes.add(self._key or "", address.service.key_header if is_word else "")
        self._login = self._basic(address.private_url)
        self._query = dict(parse_qsl(address.private_url.query))
        for name, value in self._query.items():
            if name != "api-version":  # A date, which a model's version may hold too.
                self.echoes.add(value, name)
                self.echoes.add(f"{name}={value}")
        each_value(extra, ("extra",), self._note_option)
        for proxy in filter(None, map(url_parts, getproxies().values())):
            self._basic(proxy)  # Its error pages are replies too.

    def sign(self, request: Any) -> None:
        """A hook of the SDK's HTTP client: the request leaves with these secrets, and no others."""
        headers, key, header = request.headers, self._key, self._address.service.key_header
        for name, value in list(headers.items()):
            is_wanted = self._address.takes_sdks_headers and not value.endswith(NO_KEY)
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
