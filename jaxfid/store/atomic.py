"""Files that are whole or absent, whenever the process dies."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from jaxfid.core.errors import JaxfidError


def write_failure(path: Path, error: OSError) -> JaxfidError:
    return JaxfidError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose another "
        "folder, then repeat the command; finished work is kept."
    )


def write_bytes(path: Path, content: bytes) -> None:
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise write_failure(path, error) from None


def storable(text: str) -> str:
    """With any lone surrogate, which UTF-8 cannot hold, written as its escape."""
    return text.encode(errors="backslashreplace").decode()


def json_bytes(content: Any) -> bytes:
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False, default=str)
    return storable(text + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json_bytes(content))


def read_json(path: Path) -> Any:
    """None if the file is absent or torn."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
