"""The note on a score that shows what the model would most likely have written."""

from collections.abc import Iterable

_SHOWN = 5


def note_on(tokens: Iterable[tuple[str, float]]) -> str:
    """From each token's text and probability. Equal ones keep their order."""
    ranked = sorted(tokens, key=lambda token: -token[1])[:_SHOWN]
    return ", ".join(f"{text!r} {probability:.2f}" for text, probability in ranked)
