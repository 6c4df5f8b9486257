"""Names by content."""

import hashlib
import json
from typing import Any


def digest(content: Any) -> str:
    """A 128-bit name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
