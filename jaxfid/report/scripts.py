"""Text in any script, made readable in a terminal, in the page and in a figure."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import count

from anyascii import anyascii
from markupsafe import Markup, escape

from jaxfid.core.errors import visible
from jaxfid.study.names import escaped

_LETTERS = r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]+"
_RIGHT_TO_LEFT = re.compile(rf"{_LETTERS}(?:[ \u200c\u200d]{_LETTERS})*")


def as_html(text: str) -> Markup:
    """Words that run from right to left are set apart, or they would swap the figures near them."""
    return Markup(_RIGHT_TO_LEFT.sub(r"<bdi>\g<0></bdi>", str(escape(visible(text)))))


def drawable(texts: Iterable[str]) -> dict[str, str]:
    """In Latin letters where a figure's font has no others. Different texts stay different."""
    spelled = {text: "".join(map(_drawn, escaped(text))) for text in texts}
    taken = {text for text, own in spelled.items() if own == text}
    for text, own in spelled.items():
        if own != text:
            numbered = (f"{own} ({number})" for number in count(2))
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
    if has_glyph and not _RIGHT_TO_LEFT.match(character):
        return character
    return anyascii(character) or ascii(character)[1:-1]
