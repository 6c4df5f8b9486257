"""The page's headings, collected while it is written, so that its contents cannot go stale."""

import re
from dataclasses import dataclass, field

from markupsafe import Markup

from jaxfid.report.scripts import as_html


@dataclass
class Heading:
    title: str
    anchor: str
    below: list["Heading"] = field(default_factory=list)


@dataclass
class Outline:
    """With several tasks, each is a part of its own, and its headings stand one level lower."""

    contents: list[Heading] = field(default_factory=list)
    _part: Heading | None = None

    def part(self, title: str, anchor: str) -> Markup:
        self._part = Heading(title, anchor)
        self.contents.append(self._part)
        return _tag(2, "part", title, anchor)

    def end_part(self) -> str:
        self._part = None
        return ""

    def section(self, title: str, name: str = "") -> Markup:
        """`name` is its shorter title in the contents."""
        slug = re.sub(r"[^a-z0-9]+", "-", (name or title).lower()).strip("-")
        heading = Heading(name or title, f"{self._part.anchor}-{slug}" if self._part else slug)
        (self._part.below if self._part else self.contents).append(heading)
        return _tag(3 if self._part else 2, "section", title, heading.anchor)

    def subsection(self, title: str, aside: str = "", anchor: str = "") -> Markup:
        return _tag(4 if self._part else 3, "subsection", title, anchor, aside)


def _tag(level: int, kind: str, title: str, anchor: str, aside: str = "") -> Markup:
    text = as_html(title)
    if aside:
        text += Markup(' <span class="quiet">· {}</span>').format(as_html(aside))
    place = Markup(' id="{}"').format(anchor) if anchor else ""
    return Markup('<h{0} class="{1}"{2}>{3}</h{0}>').format(level, kind, place, text)
