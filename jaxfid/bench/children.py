"""The benchmark's other processes, and what they are asked.

OpenVINO's environment imports this too, so it needs no package but NumPy.
"""

import os
import pickle
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

#: The most tokens of a generated reply.
NEW_TOKENS = 64


@dataclass(frozen=True)
class Query:
    """One prompt's variants, the original first, and the tokens to read at their last positions."""

    sequences: list[np.ndarray]
    #: By read, and by token.
    wanted: np.ndarray

    def forks(self) -> list[tuple[int, int]]:
        """Each sequence's index and how many tokens it can take from the one before.

        After the original, the latest fork goes first, so one cache only has to be cut shorter.
        """
        original, shared = self.sequences[0], {}
        for index, tokens in enumerate(self.sequences[1:], 1):
            most = min(len(original), len(tokens)) - len(self.wanted)
            differences = np.flatnonzero(original[:most] != tokens[:most])
            shared[index] = int(differences[0]) if differences.size else most
        return [(0, 0), *sorted(shared.items(), key=lambda fork: -fork[1])]


class Baseline(NamedTuple):
    #: The log-probabilities of each query's wanted tokens: by sequence, read and token.
    answer: Callable[[Sequence[Query]], list[np.ndarray]]
    #: Called before each turn, off the clock. With none, it warms up on a short query.
    prepare: Callable[[Sequence[Query]], object] | None = None


class Child(subprocess.Popen[bytes]):
    """A process that is killed at the end of its `with` block. One that runs `serve` is asked."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
        super().__init__(command, stderr=self._log, **options)

    def __exit__(self, *details: Any) -> None:
        self.kill()
        with self._log, suppress(BrokenPipeError):
            super().__exit__(*details)

    def ask(self, method: str, *arguments: object, deadline: float | None = None) -> Any:
        assert self.stdin and self.stdout
        try:
            pickle.dump((method, arguments), self.stdin)
            self.stdin.flush()
            wait = deadline and max(deadline - time.monotonic(), 0)
            if not any(select.select([self.stdout], [], [], wait)):
                raise TimeoutError
            return pickle.load(self.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise ChildProcessError(self.last_words()) from None

    def last_words(self) -> str:
        """Why it ended, in one line."""
        code = self.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        said = [line for line in lines if "error" in line.lower()] or lines
        reason = f"signal {-code}" if code < 0 else f"exit code {code}"
        return f"{said[-1].strip()[:400].rstrip('.')} ({reason})" if said else reason


def python(arguments: Sequence[str], variables: dict[str, str], **options: Any) -> Child:
    """With the packages that this process sees."""
    path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    environment = os.environ | variables | {"PYTHONPATH": path}
    return Child([sys.executable, "-P", *arguments], env=environment, **options)


def serve(make: Callable[..., object]) -> None:
    """In a child, calls methods of what `make` makes of its command line. Pickles pass in pipes."""
    # Whatever a library prints must not get between the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    methods, requests = make(*sys.argv[1:]), os.fdopen(0, "rb")
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        pickle.dump(getattr(methods, name)(*arguments), answers)
        answers.flush()
