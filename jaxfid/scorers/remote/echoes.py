"""Takes out of a reply whatever it repeats of the secrets in its request."""

import base64
import re
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote

from jaxfid.core.errors import HIDDEN

# A shorter secret may be a placeholder such as "x" or "EMPTY"; hiding it would mangle real text.
_SHORTEST = 8
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/_-]|%2[BFbf]|\\/){11,}=*")
#: The parts of a reply that the model wrote.
_WRITTEN = ("choices", "candidates", "content", "prompt", "prompt_logprobs")


class Echoes:
    def __init__(self) -> None:
        #: Each secret, and the name that it is sent under.
        self._secrets: dict[str, str] = {}

    def add(self, secret: str, name: str = "") -> None:
        """A value with a `name` may be a plain word too. In what the model wrote, it counts only
        beside that name, so that no token is lost."""
        if len(secret) >= _SHORTEST and self._secrets.get(secret) not in ("", name):
            # Replaced whole, since other threads are reading it. The longest go first.
            known = self._secrets | {secret: name}
            self._secrets = dict(sorted(known.items(), key=lambda one: -len(one[0])))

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
                self._clean(key, under): self._clean(one, under and key)
                for key, one in content.items()
            }
        if isinstance(content, list):
            return [self._clean(one, under) for one in content]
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
                text = base64.urlsafe_b64decode(digits[start:] + "==").decode(errors="replace")
                if self._clean(text, None) != text:
                    return True
        return False


@cache
def _pattern(secret: str) -> re.Pattern[str]:
    """Escaping leaves letters and digits alone."""
    return re.compile(re.sub(r"[^A-Za-z0-9]", lambda found: _spellings(found[0]), secret))


def _spellings(symbol: str) -> str:
    """As it is, or as URLs, JSON, Python and HTML write it, once or more."""
    in_url = "".join(f"%(?:25)*{byte:02x}" for byte in symbol.encode(errors="replace"))
    in_json = r"\\+u\w{4}" * (2 if symbol > "\uffff" else 1)
    plain = {" ": r"[ +]|%2b", "\n": r"\n|\\+n"}.get(symbol, rf"\\*{re.escape(symbol)}")
    return rf"(?i:{in_url}|{in_json}|&(?:amp;)*#?\w+;|{plain})"
