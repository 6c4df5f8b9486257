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
    """How models behind an API are called."""

    #: How many of the likeliest tokens the server lists.
    top_k: int = 20
    #: The server; otherwise the vendor's, or the one in its SDK's variable, such as
    #: `OPENAI_BASE_URL`.
    base_url: str | None = field(default=None, repr=False)
    #: The variable that holds the key. No other is then read.
    key_env: str | None = field(default=None, repr=False)
    #: Use Vertex for `gemini:`. With `GOOGLE_CLOUD_PROJECT` set, Google's default credentials
    #: replace the key; that route is untested.
    vertex: bool = False
    #: The reply's length under `first_token`.
    max_tokens: int = 1
    #: Merged into each request's JSON at every depth; `null` removes a key. For OpenAI, always
    #: write it in the chat format.
    extra: dict[str, Any] = field(default_factory=dict, repr=False)
    #: How a given text is scored. `top_k` serves single words only. `prompt_logprobs` (vLLM) serves
    #: any text, and so does `echo` (Together, vLLM), without the chat template.
    continuation: str = "top_k"
    #: Make every call twice, to measure how well the model agrees with itself.
    repeat: bool = False
    #: Dollars for a million input tokens.
    input_price: float | None = None
    #: Dollars for a million output tokens.
    output_price: float | None = None
    #: The calls in flight.
    concurrency: int = 8
    #: Space the calls evenly at this rate.
    calls_per_minute: float | None = None
    #: Further tries after a temporary failure, with waits that double up to 30 seconds.
    retries: int = 5
    #: Seconds for a whole call. One that takes longer is tried only once more, since it may have
    #: been billed.
    timeout: float = 60.0
    #: The sampling parameters that are sent as 1, since some servers apply them before they list
    #: log-probabilities.
    pin: list[str] = field(default_factory=lambda: list(PINS))
    #: Ask again where a stored reply was refused, unreadable, too long or cut short.
    retry_unanswered: bool = False
    #: The served version to use; otherwise the one with the most scores.
    version: str | None = None
    #: Ask again for the replies of every version but the newest.
    update_version: bool = False
    #: How labels are read: from the `first_token`, along the reply's `path`, or by counting a
    #: `sample` of replies. `auto` chooses by the model and the labels.
    readout: str = "auto"
    #: The replies drawn for each variant. Raising it pays only for the new ones.
    samples: int = 8
    #: How many of them one call asks for; otherwise the service's most.
    samples_per_call: int | None = None
    #: The longest reply under `sample` or `path`, reasoning included. Unset, sampling allows 1,024,
    #: or 4,096 for an event. A new value pays for every reply again.
    reply_tokens: int | None = None
    #: Tools to offer beside a conversation's own: definitions in OpenAI's format, or a JSON file of
    #: them.
    tools: Any = None
    #: `auto`, `required`, `none` or a tool's name.
    tool_choice: str | None = None
    #: A number checks so many prompts for a change. `true` asks for every reply again, as a new
    #: period.
    refresh: bool | int = False
    #: The period to read, from 1; otherwise the one with most of the run's replies.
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
    """The most that one run, or one job of a sweep, may spend."""

    #: Dollars, over all models that have a price.
    max_usd: float = 10.0
    #: Calls, with retries and trial calls.
    max_calls: int = 10_000

    def __post_init__(self) -> None:
        at_least("budget.max_usd", self.max_usd, 0)
        at_least("budget.max_calls", self.max_calls, 0)
