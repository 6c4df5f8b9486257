"""Fills the templates. Each page is one file, with no outside resources."""

import base64
import hashlib
import json
import marshal
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from jaxfid.core.errors import counted, visible
from jaxfid.report.text import RIGHT_TO_LEFT, known, number
from jaxfid.runtime.remembered import remembered

_TEMPLATES = Path(__file__).parent / "templates"


def rendered(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


def scripted(template: str, script: str, data: object, **values: object) -> str:
    """A page whose policy lets this one script run. The script reads `data` as JSON."""
    code = (_TEMPLATES / script).read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # With no "<", no text can end the element that holds it.
    inert = Markup(text.replace("<", "\\u003c"))
    return rendered(template, data=data, json=inert, script=Markup(code), digest=digest, **values)


class _Loader(jinja2.BaseLoader):
    """Compiling the templates takes far longer than filling them, so their code is remembered."""

    def load(self, environment: jinja2.Environment, name: str, globals: Any = None) -> Any:
        code = remembered(_compiled, name, (_TEMPLATES / name).read_text(encoding="utf-8"))
        return jinja2.Template.from_code(environment, marshal.loads(code), globals)


def _compiled(name: str, source: str) -> bytes:
    return marshal.dumps(_environment().compile(source, name, name))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_Loader(),
        autoescape=True,
        finalize=_finished,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "counted": counted}
    environment.filters |= {"plain": _plain, "data_url": _data_url}
    environment.tests["known"] = known
    return environment


def _finished(value: object) -> object:
    """Words that run from right to left are set apart, or they would swap the figures near them."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return Markup(RIGHT_TO_LEFT.sub(r"<bdi>\g<0></bdi>", str(_plain(value))))


def _plain(text: str) -> Markup:
    """For places where a tag would be read as text."""
    return escape(visible(text))


def _data_url(png: bytes) -> Markup:
    return Markup(f"data:image/png;base64,{base64.b64encode(png).decode()}")
