"""report.html: one file with no scripts and no outside resources."""

from pathlib import Path

import jinja2

from jaxfid.auditing.sentences import against, share
from jaxfid.report.formats import number
from jaxfid.report.page import Page


def _share(value: float | None) -> str:
    return "–" if value is None else share(value)


def html_of(page: Page) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "against": against, "share": _share}
    return environment.get_template("report.html").render(page=page)
