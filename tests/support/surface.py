"""What a release promises, read off the code and off real runs in a form that JSON can hold."""

import importlib.util
import inspect
import json
import re
from dataclasses import asdict, fields, is_dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd
import yaml

import jaxfid
from jaxfid.config.model import ModelSettings
from jaxfid.config.presets import CONF
from jaxfid.config.settings import Settings

_spec = importlib.util.spec_from_file_location("reference", CONF.parent / "tools" / "reference.py")
reference = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(reference)

RELEASES = {
    path.stem: json.loads(path.read_text())
    for path in sorted((Path(__file__).parent.parent / "promises").glob("release*.json"))
}


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def signatures(examples):
    """Every export, and each member of an exported class with no underscore before its name.

    Attributes have None. Those that only an instance has are read off the `examples`.
    """
    found = {}
    for name in jaxfid.__all__:
        export = getattr(jaxfid, name)
        is_error = inspect.isclass(export) and issubclass(export, Exception)
        found[name] = None if is_error else parameters(export)
        if inspect.isclass(export) and not is_error:
            members = {*dir(export), *inspect.get_annotations(export)}
            members.update(field.name for field in (fields(export) if is_dataclass(export) else ()))
            members.update(*(dir(example) for example in examples if type(example) is export))
            for member in sorted(member for member in members if not member.startswith("_")):
                value = getattr(export, member, None)
                found[f"{name}.{member}"] = parameters(value) if callable(value) else None
    return found


def flattened(values, prefix=""):
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def config_keys():
    """With their defaults."""
    return flattened(asdict(Settings()) | {"model": asdict(ModelSettings("id"))})


def presets():
    """What each sets, by `group/name`."""
    return {
        f"{path.parent.name}/{path.stem}": flattened(yaml.safe_load(path.read_text()))
        for path in sorted(CONF.glob("*/*.yaml"))
    }


def columns(out):
    """Every file of an output folder, with its columns or its top-level keys."""
    found = {}
    for path in sorted(out.rglob("*")):
        name = path.relative_to(out).as_posix()
        if path.suffix == ".parquet":
            found[name] = list(pd.read_parquet(path))
        elif path.name.endswith((".csv", ".tsv.gz")):
            found[name] = list(pd.read_csv(path, sep="," if path.suffix == ".csv" else "\t"))
        elif path.suffix == ".json":
            found[name] = list(json.loads(path.read_text()))
        elif path.is_file():
            found[name] = []
    return found


def described(file):
    """The patterns of the columns that the manual describes for a table."""
    for files, table in reference.TABLES.items():
        if file in files.split(", "):
            for names in reference.own_columns(table):
                yield from re.sub(r"<\w+>", "*", names).split(", ")
            yield from described(table.get("like"))


def undescribed(found):
    """A plot's data are described in the report, and an export's by the paper's authors."""
    lacking = {}
    for file, names in found.items():
        if file.endswith((".csv", ".parquet")) and "/" not in file:
            known = [*described("In any table"), *described(file)]
            lacking[file] = [n for n in names if not any(fnmatchcase(n, like) for like in known)]
    return {file: names for file, names in lacking.items() if names}


def assert_columns(found, run):
    """Old columns keep their order, so that reading them by position works too."""
    assert undescribed(found) == {}, "Describe them in tools/columns.yaml."
    pinned = [one["outputs"][run] for one in RELEASES.values() if run in one["outputs"]]
    assert pinned, run
    for name, then in (item for files in pinned for item in files.items()):
        assert name in found, name
        assert [column for column in found[name] if column in then] == then, name
        assert name.endswith(".json") or found[name][: len(then)] == then, name
