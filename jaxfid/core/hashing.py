"""Names by content."""

import hashlib
import json
from typing import Any


def digest(content: Any) -> str:
    """A 128-bit name for anything that JSON can hold."""
    return hashlib.sha256(_json(content)).hexdigest()[:32]


class ListDigest:
    """`digest` of lists that start with the same large item, which is read only once."""

    def __init__(self, first: Any) -> None:
        self._start = hashlib.sha256(_json([first])[:-1] + b", ")

    def followed_by(self, second: Any, *rest: Any) -> str:
        whole = self._start.copy()
        whole.update(_json([second, *rest])[1:])
        return whole.hexdigest()[:32]


def _json(content: Any) -> bytes:
    return json.dumps(content, sort_keys=True).encode()
