"""How an API is called, and how much may be spent on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxfid.config.limits import require_limits
from jaxfid.core.errors import JaxfidError, at_least, one_of

API_PROVIDERS = ("openai", "gemini", "anthropic", "azure")
#: The sampling options that some servers apply before they list log-probabilities.
PINS = ("temperature", "top_p")


def is_variable(name: str) -> bool:
    """Tells a variable's name from a key that was put in its place."""
    return name.isidentifier() and name.isupper()


def overlaid(api: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A key that was named beside one server does not follow the settings to another."""
    moved = api.get("base_url") and overrides.get("base_url", api["base_url"]) != api["base_url"]
    return {**api, **({"key_env": None} if moved else {}), **overrides}


@dataclass
class ApiSettings:
    top_k: int = 20
    base_url: str | None = field(default=None, repr=False)
    key_env: str | None = field(default=None, repr=False)
    vertex: bool = False
    max_tokens: int = 1
    extra: dict[str, Any] = field(default_factory=dict, repr=False)
    continuation: str = "top_k"
    repeat: bool = False
    input_price: float | None = None
    output_price: float | None = None
    concurrency: int = 8
    calls_per_minute: float | None = None
    retries: int = 5
    timeout: float = 60.0
    pin: list[str] = field(default_factory=lambda: list(PINS))
    retry_unanswered: bool = False
    version: str | None = None
    update_version: bool = False
    readout: str = "auto"
    samples: int = 8
    samples_per_call: int | None = None
    #: The limit on a reply that is read beyond its first token, reasoning included.
    reply_tokens: int | None = None
    #: Definitions in OpenAI's format, or a JSON file that holds them.
    tools: Any = None
    tool_choice: str | None = None
    #: True asks for every reply again. A number checks so many prompts for a change.
    refresh: bool | int = False
    period: int | None = None

    def __post_init__(self) -> None:
        one_of("api.readout", self.readout, "auto", "first_token", "path", "sample")
        one_of("api.continuation", self.continuation, "top_k", "prompt_logprobs", "echo")
        for name in self.pin:
            one_of("api.pin entry", name, *PINS)
        sampling = ("samples", "samples_per_call", "reply_tokens")
        for key in ("top_k", "max_tokens", "concurrency", "period", *sampling):
            at_least(f"api.{key}", getattr(self, key), 1)
        for key in ("input_price", "output_price", "retries", "refresh"):
            at_least(f"api.{key}", getattr(self, key), 0)
        for key in ("timeout", "calls_per_minute"):
            at_least(f"api.{key}", getattr(self, key), 0.01)
        require_limits(self, "api.")
        if (self.input_price is None) != (self.output_price is None):
            raise JaxfidError("Set both api.input_price and api.output_price, or neither.")
        if self.key_env and not is_variable(self.key_env):
            raise JaxfidError(
                "api.key_env takes the upper-case name of an environment variable, not the key."
            )
        if self.tool_choice and not self.tools:
            raise JaxfidError("api.tool_choice needs the tools' definitions in api.tools.")


@dataclass
class BudgetSettings:
    max_usd: float = 10.0
    max_calls: int = 10_000

    def __post_init__(self) -> None:
        at_least("budget.max_usd", self.max_usd, 0)
        at_least("budget.max_calls", self.max_calls, 0)
