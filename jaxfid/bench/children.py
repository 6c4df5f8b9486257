"""The benchmark's other processes, and what they are asked.

OpenVINO's environment imports this too, so it needs no package but NumPy.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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


def python_for(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module with the packages that this process sees."""
    path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    return [sys.executable, "-P", "-m", module], os.environ | {"PYTHONPATH": path}


@contextmanager
def started(command: Sequence[str], log: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends with the block. What it prints goes to `log`."""
    with log.open("wb") as sink:
        options.setdefault("stdout", sink)
        process = subprocess.Popen(command, stderr=sink, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()


def serve(make: Callable[..., object]) -> None:
    """In a child, calls methods of `make(*arguments)`. Pickles pass on stdin and stdout."""
    # Whatever a library prints must not get between the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    methods, requests = make(*sys.argv[1:]), os.fdopen(0, "rb")
    while requests.peek(1):
        name, request = pickle.load(requests)
        pickle.dump(getattr(methods, name)(request), answers)
        answers.flush()


def last_words(process: subprocess.Popen[bytes], log: Path) -> str:
    """Why a process ended, in one line."""
    code, lines = process.wait(), log.read_text(errors="replace").strip().splitlines()
    said = [line for line in lines if "error" in line.lower()] or lines
    reason = f"signal {-code}" if code < 0 else f"exit code {code}"
    return f"{said[-1].strip()[:400].rstrip('.')} ({reason})" if said else reason
