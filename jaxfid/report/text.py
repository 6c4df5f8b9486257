"""Numbers, lists and users' text in any script, made readable in a terminal, a page or a plot."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from anyascii import anyascii

from jaxfid.core.digits import written
from jaxfid.core.errors import listed
from jaxfid.study.study import escaped

MISSING = "–"
_LETTERS = r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]+"
RIGHT_TO_LEFT = re.compile(rf"{_LETTERS}(?:[ \u200c\u200d]{_LETTERS})*")


def known(value: Any) -> bool:
    return not pd.isna(value)


def plain(value: Any) -> Any:
    """A value of Python's own, and None for what was not measured."""
    if pd.isna(value):
        return None
    return value.item() if isinstance(value, np.generic) else value


def number(value: Any, form: str = ".2f") -> str:
    """What was not measured shows as a dash."""
    return MISSING if pd.isna(value) else format(value, form)


def fidelity(value: Any, least: int = 2, sign: str = "") -> str:
    return MISSING if pd.isna(value) else written(value, least, sign)


def joined(items: Sequence[str]) -> str:
    if 1 < len(items) <= 4:
        return f"{', '.join(items[:-1])} and {items[-1]}"
    return listed(items, 3)


def with_verb(subjects: Sequence[str], singular: str, plural: str) -> str:
    return f"{joined(subjects)} {singular if len(subjects) == 1 else plural}"


def quoted(text: str) -> str:
    """A user's text, on one line and short."""
    return f"“{shortened(text, 51)}”"


def shortened(text: str, most: int = 60) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "…"


def drawable(texts: Iterable[str]) -> dict[str, str]:
    """In Latin letters where a figure's font has no others. Different texts stay different."""
    spelled = {text: "".join(map(_drawn, escaped(text))) for text in texts}
    taken = {text for text, spelling in spelled.items() if spelling == text}
    for text, spelling in spelled.items():
        if spelling != text:
            numbered = (f"{spelling} ({number})" for number in count(2))
            while spelled[text] in taken:
                spelled[text] = next(numbered)
            taken.add(spelled[text])
    return spelled


@cache
def _drawn(character: str) -> str:
    if " " <= character <= "~":
        return character
    from matplotlib.font_manager import FontProperties, findfont, get_font

    # Not every version of matplotlib can set text from right to left.
    has_glyph = get_font(findfont(FontProperties())).get_char_index(ord(character))
    if has_glyph and not RIGHT_TO_LEFT.match(character):
        return character
    return anyascii(character) or ascii(character)[1:-1]
