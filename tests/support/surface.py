"""What a release promises, read off the code and off real runs in a form that JSON can hold."""

import inspect
from dataclasses import asdict, fields, is_dataclass

import pandas as pd
import yaml

import jaxfid
from jaxfid.config.model import ModelSettings
from jaxfid.config.presets import CONF
from jaxfid.config.settings import Settings


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Every export, and every public member of an exported class. Attributes have None."""
    found = {}
    for name in jaxfid.__all__:
        export = getattr(jaxfid, name)
        if inspect.isfunction(export) or is_dataclass(export):
            found[name] = parameters(export)
        else:
            found[name] = None
        if inspect.isclass(export) and not issubclass(export, Exception):
            members = set(dir(export))
            if is_dataclass(export):
                members |= {one.name for one in fields(export)}
            for member in sorted(one for one in members if not one.startswith("_")):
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
            found[name] = list(yaml.safe_load(path.read_text()))
        elif path.is_file():
            found[name] = []
    return found
