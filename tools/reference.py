"""`make docs`: writes the manual's reference, which is all that follows MARK on its pages."""

import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args

import yaml

import jaxfid
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import OwnSignalSettings, Settings
from jaxfid.library.arguments import ApplyOptions, Options
from jaxfid.paper.analyses import catalogue
from jaxfid.report.columns import COLUMNS

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARK = "<!-- `make docs` writes the rest of this page. -->\n"
TABLES: dict[str, dict[str, str]] = yaml.safe_load(
    Path(__file__).with_name("columns.yaml").read_text()
)
TABLES["verdict.csv"] |= {column.names: column.about for column in COLUMNS if column.about}


def item(text: str) -> str:
    lines = textwrap.wrap(
        f"- {text}", 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines)


def as_code(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


# Settings


def descriptions(section: type) -> dict[str, str]:
    """The `#:` comment above each field."""
    commented = re.findall(r"((?: +#: .*\n)+) +(\w+):", inspect.getsource(section))
    return {name: " ".join(comment.replace("#:", "").split()) for comment, name in commented}


def default(setting: Field[Any]) -> str:
    """As it is typed, after an equals sign. Nothing where the setting is empty."""
    value = setting.default_factory() if callable(setting.default_factory) else setting.default
    if value in (None, MISSING, "", [], {}):
        return ""
    return "=" + json.dumps(value, separators=(",", ":")).replace('"', "")


def section_lines(heading: str, section: type, prefix: str = "") -> Iterator[str]:
    described = descriptions(section)
    yield f"\n## {heading}\n"
    if section is not Settings:
        yield f"{inspect.getdoc(section)}\n"
    for setting in fields(section):
        key = prefix + setting.name
        if is_dataclass(setting.default_factory):
            continue
        if setting.name not in described:
            raise ValueError(f"{section.__name__}.{setting.name} needs a `#:` comment above it.")
        most = max((getattr(part, "most", 0) or 0 for part in get_args(setting.type)), default=0)
        limit = f" At most {most:,}." if most else ""
        yield item(f"`{key}{default(setting)}`: {described[setting.name]}{limit}")


def settings() -> Iterator[str]:
    yield from section_lines("The run", Settings)
    yield from section_lines("A model", ModelSettings)
    yield from section_lines("A signal's file", OwnSignalSettings)
    for setting in fields(Settings):
        if isinstance(section := setting.default_factory, type) and is_dataclass(section):
            yield from section_lines(f"`{setting.name}`", section, f"{setting.name}.")


# Columns


def own_columns(table: dict[str, str]) -> dict[str, str]:
    return {names: text for names, text in table.items() if names not in ("about", "like")}


def outputs() -> Iterator[str]:
    for heading, table in TABLES.items():
        like = f" Its other columns are as in {table['like']}." if "like" in table else ""
        yield f"\n## {heading}\n\n{table['about']}{like}\n"
        for names, text in own_columns(table).items():
            yield item(f"{as_code(names.split(', '))}: {text}")
    yield "\n## Analyses\n"
    yield "Each writes `figures/NAME.png`, `.pdf` and `.csv`. The report explains each plot.\n"
    for analysis in catalogue().values():
        yield item(f"`{analysis.name}`: {analysis.title}")


# Python

#: The later fields of `Capabilities` serve jaxfid's own scorers.
_USERS_CAPABILITIES = 5


def signature(name: str, function: Callable[..., Any]) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("=<factory>", "=...")


def docstring(name: str, export: Any) -> str:
    text = export.__doc__
    if name in ("Readout", "Conversation"):  # The rest is for those who change jaxfid.
        text = text.partition("\n")[0]
    if not text or text.startswith(f"{name}("):  # A dataclass with none is given its signature.
        raise ValueError(f"{name} needs a docstring.")
    return " ".join(text.split())


def class_lines(name: str, export: type) -> Iterator[str]:
    """A result shows its own attributes, and a class that users make shows its arguments."""
    if name in ("Model", "Scorer"):
        yield item(f"`{name}`: {docstring(name, export)}")
        for method, function in vars(export).items():
            if inspect.isfunction(function) and not method.startswith("_"):
                line = item(f"`{signature(method, function)}`: {docstring(method, function)}")
                yield textwrap.indent(line, "  ")
    elif export.__module__.endswith(("results", "estimates")) or issubclass(export, Exception):
        bases = [base.__name__ for base in export.__bases__ if base.__name__ in jaxfid.__all__]
        names = [name for name in inspect.get_annotations(export) if not name.startswith("_")]
        held = ", ".join(filter(None, [*(f"all of `{base}`" for base in bases), as_code(names)]))
        yield item(f"`{name}`{held and f' ({held})'}: {docstring(name, export)}")
    elif name == "Capabilities":
        yield item(f"`{name}`: {docstring(name, export)}")
        for capability, text in list(descriptions(export).items())[:_USERS_CAPABILITIES]:
            yield textwrap.indent(item(f"`{capability}`: {text}"), "  ")
    else:
        yield item(f"`{signature(name, export)}`: {docstring(name, export)}")


def python() -> Iterator[str]:
    exports = {name: getattr(jaxfid, name) for name in jaxfid.__all__}
    yield "\n## Functions\n"
    for name, export in exports.items():
        if inspect.isfunction(export):
            yield item(f"`{signature(name, export)}`: {docstring(name, export)}")
    yield "\n## Options\n"
    yield "Most set [the setting](configuration.md) of their name, in `task` or `ablation`.\n"
    yield item(f"`explain`, `score`, `compare` and `audit`: {as_code(Options.__annotations__)}")
    yield item(f"`apply`: {as_code(ApplyOptions.__annotations__)}")
    yield "\n## Classes\n"
    for name, export in exports.items():
        if inspect.isclass(export):
            yield from class_lines(name, export)


PAGES = {"configuration.md": settings, "outputs.md": outputs, "python-reference.md": python}


def page(name: str) -> str:
    """As it should be."""
    opening = (DOCS / name).read_text().partition(MARK)[0]
    return opening + MARK + "\n".join(PAGES[name]()) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(page(name))
