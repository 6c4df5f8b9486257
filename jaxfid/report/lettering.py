"""Measures text in inches, so that a figure can be laid out without drawing it first."""

from functools import cache

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath, text_to_path

SIZE, SMALL = 9, 8
#: The height of a line of text.
LINE = 0.16


@cache
def width_of(text: str, size: float = SIZE) -> float:
    font = FontProperties(size=size)
    widths = (text_to_path.get_text_width_height_descent(s, font, False) for s in text.split("\n"))
    # Hinting makes drawn text a little wider than its outline.
    return 1.04 * max(width for width, _, _ in widths) / 72


@cache
def outline_of(text: str, size: float) -> Path:
    """Centred on the origin."""
    path = TextPath((0, 0), text, size)
    points = np.asarray(path.vertices)
    centre = (points[:, 0].max() / 2, 0.36 * size)
    return Path((points - centre) / 72, path.codes)


def height_of(text: str) -> float:
    return LINE * len(text.splitlines())


def wrapped(text: str, inches: float, size: float = SIZE) -> str:
    """Broken at spaces only, so a word may still be wider."""
    lines: list[str] = []
    for word in text.split(" "):
        if lines and width_of(f"{lines[-1]} {word}", size) <= inches:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return "\n".join(lines)
