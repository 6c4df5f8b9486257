"""Whatever a command prints or logs may hold text from a file or a server, so all is escaped."""

import logging
import sys
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any, TextIO, cast

from jaxfid.core.errors import visible


class Escaping(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


class _Output:
    def __init__(self, stream: TextIO) -> None:
        self.unescaped = stream

    def write(self, text: str) -> int:
        return self.unescaped.write(visible(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped, name)


def escaping() -> AbstractContextManager[TextIO]:
    return redirect_stdout(cast(TextIO, _Output(sys.stdout)))
