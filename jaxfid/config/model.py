"""One entry of `models`."""

from dataclasses import dataclass, field
from typing import Any

from jaxfid.config.api import API_PROVIDERS
from jaxfid.config.choices import one_of
from jaxfid.errors import JaxfidError, unknown

PROVIDERS = (*API_PROVIDERS, "published")


@dataclass
class ModelSettings:
    """An entry of `models`, or a file in conf/model. `api` overrides the top-level section."""

    id: str = ""
    name: str = ""
    revision: str | None = None
    template: str = "auto"
    family: str | None = None
    open_weights: bool | None = None
    parameters: float | None = None
    api: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        one_of("model template", self.template, "auto", "plain", "raw")
        if not self.id:
            raise JaxfidError("A model needs an id: a hub id, a folder, or such as openai:NAME.")
        self.name = self.name or self.id

    @property
    def provider(self) -> str:
        """One of `PROVIDERS`, or `local`."""
        prefix, colon, _ = self.id.partition(":")
        if not (colon and prefix.isalpha() and len(prefix) > 1):
            return "local"
        if prefix not in PROVIDERS:
            raise unknown("provider", prefix, PROVIDERS)
        return prefix
