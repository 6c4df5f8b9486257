"""The pages. Each is one file with no outside resources, and report.html has no scripts."""

import base64
import hashlib
import json
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from jaxfid.core.digits import share, with_interval
from jaxfid.core.errors import visible
from jaxfid.report.formats import MISSING, fidelity, number
from jaxfid.report.outline import Outline
from jaxfid.report.page import Page
from jaxfid.report.scripts import as_html

_TEMPLATES = Path(__file__).parent / "templates"


def _share(value: float | None) -> str:
    return MISSING if value is None else share(value)


def _finished(value: object) -> object:
    return as_html(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _plain(text: str) -> Markup:
    """For places where a tag would be read as text."""
    return Markup.escape(visible(text))


def html_of(page: Page) -> str:
    return rendered("report.html", page=page, outline=Outline())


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


def rendered(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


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
    environment.filters |= {"number": number, "fidelity": fidelity, "share": _share}
    environment.filters |= {"with_interval": with_interval, "plain": _plain}
    return environment
