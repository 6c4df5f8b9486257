"""What a run has to say beside its numbers."""

from typing import Literal, Self

#: "info" says what was done. A "warning" is a reason to doubt a figure.
Severity = Literal["info", "warning"]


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
