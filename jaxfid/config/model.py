"""One entry of `models`."""

from dataclasses import dataclass, field
from typing import Any

from jaxfid.config.api import API_PROVIDERS
from jaxfid.config.choices import at_least, one_of
from jaxfid.core.errors import JaxfidError, unknown

PROVIDERS = (*API_PROVIDERS, "published", "hf")
#: The providers of weights that run here: on jaxfid's engine, or through transformers.
WITH_WEIGHTS = ("local", "hf")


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
    api: dict[str, Any] = field(default_factory=dict, repr=False)
    adapter: str | None = None
    tokenizer: str | None = None
    dtype: str | None = None
    revisions: list[str] = field(default_factory=list)
    step: int | None = None
    series: str | None = None
    #: Shown before the model is called, as when it is retired.
    notice: str | None = None

    def __post_init__(self) -> None:
        one_of("model template", self.template, "auto", "plain", "raw")
        if not self.id:
            raise JaxfidError("A model needs an id: a hub id, a folder, or such as openai:NAME.")
        one_of("model dtype", self.dtype, "auto", "float32", "bfloat16")
        at_least("model step", self.step, 0)
        self.name = self.name or self.adapter or self.id
        given = [key for key in ("adapter", "tokenizer", "dtype", "revisions") if vars(self)[key]]
        if given and self.provider not in WITH_WEIGHTS:
            raise JaxfidError(f"{self.id} has no weights here, so `{given[0]}` does not apply.")
        if self.revision and self.revisions:
            raise JaxfidError(f"{self.name} has both `revision` and `revisions`. Keep one.")

    @property
    def source(self) -> str:
        """The folder or hub id of a model with weights."""
        return self.id.removeprefix("hf:")

    @property
    def provider(self) -> str:
        """One of `PROVIDERS`, or `local`."""
        prefix, colon, _ = self.id.partition(":")
        if not (colon and prefix.isalpha() and len(prefix) > 1):
            return "local"
        if prefix not in PROVIDERS:
            raise unknown("provider", prefix, PROVIDERS)
        return prefix
