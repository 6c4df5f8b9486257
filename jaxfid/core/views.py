"""A notebook's view of the results that need only sentences and a table."""

import html
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_MOST_LINES = 20


def plain_view(title: str, sentences: Iterable[str], table: "pd.DataFrame | None" = None) -> str:
    """All text stays text: none is read as a tag, or typeset as a formula."""
    parts = [f"<p><b>{html.escape(title)}</b></p>"]
    parts += [f"<p>{html.escape(sentence)}</p>" for sentence in sentences]
    if table is not None and len(table):
        shown = table.dropna(axis=1, how="all")
        lines = shown.to_html(
            index=False, max_rows=_MOST_LINES, na_rep="–", float_format="{:.3g}".format, border=0
        )
        parts.append(f'<div style="overflow-x:auto">{lines}</div>')
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
