"""A PEFT adapter's files. `lora.py` merges one into the weights."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.models.repository import Repository

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TABLES = ("embed_tokens", "embed_in", "wte", "lm_head", "embed_out")


@dataclass(frozen=True)
class Adapter:
    id: str
    folder: Path

    @cached_property
    def fields(self) -> dict[str, Any]:
        path = self.folder / ADAPTER_CONFIG
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError):
            fields = None
        if not (isinstance(fields, dict) and fields.get("peft_type")):
            raise JaxfidError(f"{path} is damaged. Save the adapter again with PEFT.")
        return fields

    @property
    def base(self) -> Repository:
        """The model that it was trained on."""
        if not (name := self.fields.get("base_model_name_or_path")):
            raise JaxfidError(
                f"The adapter {self.id} does not name its base model. Give both, as "
                f"{{id:BASE,adapter:{self.id}}}."
            )
        return Repository(str(name), self.fields.get("revision"))

    @property
    def weights(self) -> Path:
        if not (path := self.folder / ADAPTER_WEIGHTS).is_file():
            raise JaxfidError(
                f"The adapter {self.id} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) can run "
                "code and are never loaded: save it again with PEFT."
            )
        return path

    @property
    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, self.weights]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        try:
            with safe_open(self.weights, framework="numpy") as file:
                names = file.keys()
                return {name: tuple(file.get_slice(name).get_shape()) for name in names}
        except SafetensorError as error:
            raise JaxfidError(
                f"{self.weights} is damaged ({first_line(error)}). Download it again."
            ) from None

    @property
    def vocabulary(self) -> int | None:
        """The rows of the embedding or head that it brings, as it does after tokens were added."""
        endings = tuple(f".{one}{via}.weight" for one in _TABLES for via in ("", ".base_layer"))
        return next((size[0] for name, size in self.shapes.items() if name.endswith(endings)), None)
