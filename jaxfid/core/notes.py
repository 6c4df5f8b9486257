"""What a run has to say beside its numbers, and a notebook's plain view of sentences."""

import html
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:
    import pandas as pd

#: "info" says what was done. A "warning" is a reason to doubt a figure.
Severity = Literal["info", "warning"]
_MOST_LINES = 20


class Note(str):
    """Its text is for people. Code goes by `code` and `severity`, and never reads the text."""

    code: str
    severity: Severity

    def __new__(cls, code: str, text: str, severity: Severity = "warning") -> Self:
        note = super().__new__(cls, text)
        note.code, note.severity = code, severity
        return note

    def __getnewargs__(self) -> tuple[str, str, Severity]:  # type: ignore[override]
        return self.code, str(self), self.severity

    def about(self, model: str) -> "Note":
        """A model's own remark, as a sentence of the run."""
        return Note(self.code, f"{model}: {self}.", self.severity)


def as_note(text: str) -> Note:
    """A user's scorer, and a store from before notes had codes, give plain text."""
    return text if isinstance(text, Note) else Note("remark", text)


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
