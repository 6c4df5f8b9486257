"""Plants secrets, has a server echo them, and looks for them in whatever a run leaves."""

import base64
import gzip
import hashlib
import html
import json
import re
from urllib.parse import quote, quote_plus

import pandas as pd

from support.api_servers import answering, error


class Secrets(dict):
    """A different one for each place that is asked for."""

    def __missing__(self, place):
        digits = hashlib.sha256(place.encode()).hexdigest()
        # Every encoding writes these symbols in its own way, and leaves the halves as they are.
        self[place] = f"{digits[:14]}+/<&>={digits[14:28]}"
        return self[place]

    def url(self, url, place):
        user, password, code, fragment = (
            quote(self[f"{place} {part}"], safe="") for part in ("user", "pw", "query", "fragment")
        )
        return f"{url.replace('//', f'//{user}:{password}@')}?code={code}#{fragment}"

    def found_in(self, *sources):
        """The places whose secret is in these texts, or in the files or names of these folders."""
        text = _decoded(b"\n".join(part for source in sources for part in _contents(source)))
        halves = {place: (one[:14].encode(), one[-14:].encode()) for place, one in self.items()}
        return {place for place, both in halves.items() if any(half in text for half in both)}


def _contents(source):
    if isinstance(source, str):
        yield source.encode()
        return
    for path in source.rglob("*"):
        yield bytes(path)
        if path.suffix == ".parquet":
            yield str(pd.read_parquet(path).to_dict("list")).encode()
        if path.is_file():
            yield gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def _decoded(text, depth=2):
    """With all that any stretch of it means as base64, however it is aligned."""
    if not depth:
        return text
    runs = set(re.findall(rb"[\w+/-]{16,}", text))
    parts = (run[start:] for run in runs for start in range(4))
    inner = b"\n".join(base64.urlsafe_b64decode(one[: len(one) // 4 * 4]) for one in parts)
    return text + _decoded(inner, depth - 1)


def echo_of(call):
    """The whole request, in each form in which servers pass text on."""
    plain = json.dumps([call.path, call.headers, call.body])
    login = call.headers.get("authorization", "").partition("Basic ")[2]
    forms = [plain, quote(plain), quote_plus(quote(plain)), html.escape(plain)]
    forms += [plain.replace("/", "\\/").replace("<", "\\u003c"), base64.b64decode(login).decode()]
    return " ".join([*forms, base64.b64encode(plain.encode()).decode()])


def echoing(call, answer=answering()):  # noqa: B008
    """Refuses what says "refuse", and fails on what says "fail". Every reply holds the echo."""
    # Messages quote only the start of an error.
    shown = [*(value for _, value in sorted(call.headers.items()) if len(value) > 30), call.path]
    echo = f"{' '.join(shown)} {echo_of(call)}"
    if "refuse" in call.user:
        return error(400, f"context length: {echo}")
    if "fail" in call.user:
        return error(401, echo)
    reply = answer(call)
    reply.body |= {"system_fingerprint": echo, "request": [call.headers, call.body]}
    written = "content" if call.anthropic else "candidates" if call.gemini else "choices"
    reply.body[written][0]["echo"] = echo
    return reply
