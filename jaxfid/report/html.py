"""Fills the templates. Each page is one file, with no outside resources."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from jaxfid.core.digits import with_interval
from jaxfid.core.errors import visible
from jaxfid.report.text import as_html, fidelity, known, number, percentage

_TEMPLATES = Path(__file__).parent / "templates"


def rendered(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


def scripted(template: str, script: str, data: object, **values: object) -> str:
    """A page whose policy lets this one script run. It reads `data`, of dataclasses, as JSON."""
    code = (_TEMPLATES / script).read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    text = json.dumps(
        data, default=vars, ensure_ascii=False, allow_nan=False, separators=(",", ":")
    )
    # With no "<", no text can end the element that holds it.
    inert = Markup(text.replace("<", "\\u003c"))
    return rendered(template, data=inert, script=Markup(code), digest=digest, **values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_finished,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "fidelity": fidelity, "share": percentage}
    environment.filters |= {"with_interval": with_interval, "plain": _plain}
    environment.tests["known"] = known
    return environment


def _finished(value: object) -> object:
    return as_html(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _plain(text: str) -> Markup:
    """For places where a tag would be read as text."""
    return Markup.escape(visible(text))


@dataclass
class Heading:
    title: str
    anchor: str
    below: list["Heading"] = field(default_factory=list)


@dataclass
class Outline:
    """A page's headings, collected while it is written, so that its contents cannot go stale.

    With several tasks, each is a part of its own, and its headings stand one level lower.
    """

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
