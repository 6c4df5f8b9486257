"""Text with its attributions painted on, as HTML."""

import numpy as np
import pandas as pd
from markupsafe import Markup, escape

from jaxfid.core.errors import visible

_FOR, _AGAINST = "0,114,178", "213,94,0"
#: Of a longer message, an example shows this many characters around its strongest segment.
_MOST_CHARACTERS = 6000
_NONE = pd.DataFrame(columns=["start", "end", "attribution"], dtype=float)


def painted(
    text: str, segments: pd.DataFrame = _NONE, scale: float = 1, whole: bool = False
) -> Markup:
    """Blue raises the readout, and orange, underlined, lowers it.

    `segments` has start, end and attribution; the strongest colour stands for `scale`.
    """
    first, last = 0, len(text)
    if not whole and len(text) > _MOST_CHARACTERS:
        sizes = segments["attribution"].abs().fillna(0).to_numpy()
        middle = int(segments["start"].iloc[sizes.argmax()]) if len(sizes) else 0
        first = max(middle - _MOST_CHARACTERS // 2, 0)
        last = min(first + _MOST_CHARACTERS, len(text))
    pieces, done = [_omitted(first)], first
    for start, end, value in segments.sort_values("start")[
        ["start", "end", "attribution"]
    ].itertuples(index=False):
        start, end = max(start, first), min(end, last)
        if start >= end:
            continue
        if np.isfinite(value):
            strength = 0.55 * min(abs(value) / scale, 1) if scale > 0 else 0
            style = f"background:rgba({_FOR if value > 0 else _AGAINST},{strength:.2f})"
            if value < 0 and strength > 0.05:
                style += ";text-decoration:underline dotted"
            title = f"{value:+.3f}"
        else:
            style, title = "color:#888", "not measured"
        span = Markup('<span style="{}" title="{}">{}</span>').format(
            style, title, visible(text[start:end])
        )
        pieces += [escape(visible(text[done:start])), span]
        done = end
    pieces += [escape(visible(text[done:last])), _omitted(len(text) - last)]
    # Each line runs in the direction of its own script.
    style = "white-space:pre-wrap;overflow-wrap:anywhere;unicode-bidi:plaintext"
    return Markup('<div style="{}">{}</div>').format(style, Markup().join(pieces))


def _omitted(characters: int) -> Markup:
    return Markup("<em>[{:,} more characters]</em>").format(characters) if characters else Markup()
