"""Figures as text, with the decimals that tell them from 1, from a bar and from their interval."""

import math

_MOST = 10


def decimals(*figures: float | None, least: int = 2) -> int:
    """Near 1, the distance from 1 keeps two digits. An exact copy's rounding does not count."""
    gaps = [1 - abs(figure) for figure in figures if figure is not None]
    close = [gap for gap in gaps if 10**-_MOST < gap < 0.01]
    return max([least, *(min(math.ceil(-math.log10(gap)) + 1, _MOST) for gap in close)])


def written(value: float, least: int = 2, sign: str = "") -> str:
    """With the digits that tell a near-copy from a copy. `sign` is as `format` takes it."""
    return f"{value:{sign}.{decimals(value, least=least)}f}"


def share(value: float) -> str:
    """In percent. Only the whole is 100%."""
    return f"{min(value, 0.99) if value < 1 else value:.0%}"


def with_interval(
    value: float, lo: float | None, hi: float | None, least: int = 2, bar: float | None = None
) -> tuple[str, str, str]:
    """All three with the same decimals; an end that was not measured is empty."""
    ends = [end for end in (lo, hi) if end is not None and not math.isnan(end)]
    # An upper end near 1 is no sign of a near-copy.
    places = decimals(value, least=least)
    apart = [(bar, figure) for figure in (value, *ends) if bar is not None]
    apart += [(ends[0], ends[1])] if len(ends) == 2 else []
    if any(abs(a - b) > 10**-_MOST and f"{a:.{places}f}" == f"{b:.{places}f}" for a, b in apart):
        places += 1
    low, high = (f"{end:.{places}f}" for end in ends) if ends else ("", "")
    return f"{value:.{places}f}", low, high
