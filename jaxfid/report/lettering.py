"""Text for figures: its sizes in print, its width in inches, its line breaks and subscripts."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import matplotlib
from fontTools.ttLib import TTFont
from matplotlib.font_manager import FontEntry, FontProperties, fontManager
from matplotlib.textpath import text_to_path

#: In points: labels and titles; ticks, keys and notes; the numbers in a heatmap.
SIZE, SMALL, TINY = 7.5, 6.5, 6
#: The height of a line of text, in inches.
LINE = 0.125

_SUBSCRIPT = re.compile(r"(?<![\w\\])([FS])_(pred|attr|mag|align|attn|repr|cross)\b")


@cache
def font_family() -> str:
    """matplotlib's own font, less its tables for ligatures and for shaping other scripts.

    Every PDF would read those anew to embed the font, for a third of the time that a figure takes.
    """
    path = Path(matplotlib.get_cachedir(), f"jaxfid-sans-{matplotlib.__version__}.ttf")
    if not path.exists():
        with TTFont(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")) as font:
            for table in {"GDEF", "GPOS", "GSUB", "MATH"} & {*font.keys()}:
                del font[table]
            # Another process may be reading the file.
            font.save(part := path.with_suffix(f".{os.getpid()}"))
        part.replace(path)
    fontManager.ttflist.append(FontEntry(str(path), name="jaxfid sans", size="scalable"))
    return "jaxfid sans"


def typeset(text: str) -> str:
    """F_attr gets its subscript, and no other text is taken for a formula."""
    return _SUBSCRIPT.sub(r"$\1_{\2}$", text.replace("$", r"\$"))


def width_of(text: str, size: float = SIZE) -> float:
    return max(sum(map(_advance, line.rstrip())) for line in text.split("\n")) * size / 72


def widest(texts: Iterable[str], size: float = SMALL) -> float:
    return max((width_of(text, size) for text in texts), default=0)


def height_of(text: str) -> float:
    return LINE * len(text.splitlines())


def wrapped(text: str, inches: float, size: float = SIZE, after: str = " /-") -> str:
    """Broken `after` these characters, and inside a word only where that is too wide by itself."""
    lines = [""]
    for piece in _pieces(text, max(inches, 1.0), size, after):
        if lines[-1] and width_of(lines[-1] + piece, size) > inches:
            lines.append("")
        lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


def _pieces(text: str, inches: float, size: float, after: str) -> Iterator[str]:
    for piece in re.findall(f"[^{after}]+[{after}]*|[{after}]+", text):
        yield from piece if width_of(piece, size) > inches else [piece]


@cache
def _advance(character: str) -> float:
    """As a share of the font's size. Measured between two bars, since a space has no ink."""
    font = FontProperties(size=100)
    full, bare = (
        text_to_path.get_text_width_height_descent(text, font, False)[0]
        for text in (f"|{character}|", "||")
    )
    return (full - bare) / 100
