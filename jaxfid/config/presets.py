"""Task and model presets: the YAML files of conf/, and of the user's own config folders."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from jaxfid.config.api import overlaid
from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import TaskSettings
from jaxfid.config.validation import validated
from jaxfid.core.errors import JaxfidError, unknown

_PACKAGE = Path(__file__).resolve().parent.parent
#: A wheel holds conf/ inside the package; a checkout holds it beside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

#: Lists whose items are text, though YAML would read yes, true or 007 as something else.
TEXT_LISTS = ("labels", "stems", "answer_values")
_TAG = "tag:yaml.org,2002:"


class SettingsLoader(yaml.CSafeLoader):
    """Leaves labels, few-shot replies, revisions and dates as they are written."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen and key.tag == f"{_TAG}str":
                raise yaml.MarkedYAMLError(None, None, f"found {name} twice", key.start_mark)
            seen.add(name)
            for text in _texts_in(name, value):
                if isinstance(text, yaml.ScalarNode):
                    text.tag = f"{_TAG}str"
        return super().construct_mapping(node, deep)


SettingsLoader.add_constructor(f"{_TAG}timestamp", SettingsLoader.construct_yaml_str)
# PyYAML alone would take 1e-3 for text.
SettingsLoader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _texts_in(key: str, value: yaml.Node) -> list[yaml.Node]:
    items = value.value if isinstance(value, yaml.SequenceNode) else []
    if key in (*TEXT_LISTS, "revisions"):
        return items
    texts = [value] if key == "revision" else []
    if key == "turns":
        pairs = [
            pair for turn in items if isinstance(turn, yaml.MappingNode) for pair in turn.value
        ]
        texts = [text for name, text in pairs if name.value == "content"]
    return [text for text in texts if text.tag != f"{_TAG}null"]


def read_yaml(path: Path, loader: Any = SettingsLoader) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # Given the text, an error would quote the faulty line.
            content = yaml.load(file, loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise JaxfidError(f"Cannot read {path} as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise JaxfidError(f"{path} must hold `key: value` lines.")
    return content


@dataclass(frozen=True)
class Presets:
    """Looks presets up in `folders`; the first folder that has a name wins, as in Hydra."""

    folders: Sequence[Path] = (CONF,)

    def files(self, group: str) -> dict[str, Path]:
        paths: dict[str, Path] = {}
        for folder in self.folders:
            for path in sorted((folder / group).glob("*.yaml")):
                paths.setdefault(path.stem, path)
        return paths

    def task(self, name: str, **overrides: Any) -> TaskSettings:
        values = {"name": name} | self._values("task", name) | overrides
        return validated(TaskSettings, values, "task.")

    def model(self, entry: str | Mapping[str, Any]) -> ModelSettings:
        """A preset's name, any other id, or a mapping of settings whose id may be a preset."""
        values = dict(entry) if isinstance(entry, Mapping) else {"id": str(entry)}
        name = str(values.get("id"))
        if self._file("model", bare := name.removeprefix("hf:")):
            preset = self._values("model", bare)
            api = overlaid(_section(preset, "api", name), _section(values, "api", name))
            fixed = {"id": name.removesuffix(bare) + str(preset.get("id", "")), "api": api}
            values = preset | {"name": values.get("adapter") or name} | values | fixed
        return validated(ModelSettings, values, "model.")

    def families(self) -> dict[str, str]:
        """The family of each id that a preset names."""
        models = []
        for name in self.files("model"):
            with suppress(JaxfidError):  # A faulty preset matters only to a run that uses it.
                models.append(self._values("model", name))
        return {
            str(model.get("id")): str(model["family"]) for model in models if model.get("family")
        }

    def _file(self, group: str, name: str) -> Path | None:
        """As in `files`, but without listing the folders, which is slow."""
        for path in (folder / group / f"{name}.yaml" for folder in self.folders):
            with suppress(OSError):  # A name may be too long for a file.
                if path.stem == name and path.is_file():
                    return path
        return None

    def _values(self, group: str, name: str, within: tuple[str, ...] = ()) -> dict[str, Any]:
        if not (path := self._file(group, name)):
            raise unknown(group, name, self.files(group))
        if name in within:
            raise JaxfidError(f"{path} includes itself through `defaults`. Remove that.")
        written = read_yaml(path)
        values: dict[str, Any] = {}
        for parent in written.pop("defaults", None) or []:
            if parent != "_self_":
                values |= self._values(group, str(parent), (*within, name))
        return values | written


def _section(values: Mapping[str, Any], key: str, name: str) -> dict[str, Any]:
    if not isinstance(section := values.get(key) or {}, dict):
        raise JaxfidError(f"`{key}` of {name} must hold `key: value` lines.")
    return section
