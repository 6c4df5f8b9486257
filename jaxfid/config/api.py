"""The APIs that there are, how one is called, and how much may be spent on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from jaxfid.config.limits import TOKENS, Between, OneOf, Section
from jaxfid.core.errors import JaxfidError, at_least


class Service(NamedTuple):
    #: The module and class of its wire format, in `scorers/remote/`.
    format: str
    url: str
    #: The variable that takes the place of `url`.
    url_env: str
    #: A pattern for the vendor's own hosts.
    hosts: str
    key_envs: tuple[str, ...]
    key_header: str


#: By the prefix of a model's id.
API_PROVIDERS = {
    "openai": Service(
        "openai_api:OpenAiApi",
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        r"(\w+\.)?api\.openai\.com",
        ("OPENAI_API_KEY",),
        "authorization",
    ),
    "gemini": Service(
        "gemini_api:GeminiApi",
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        r"generativelanguage\.googleapis\.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "x-goog-api-key",
    ),
    "anthropic": Service(
        "anthropic_api:AnthropicApi",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        r"api\.anthropic\.com",
        ("ANTHROPIC_API_KEY",),
        "x-api-key",
    ),
    "azure": Service(
        "openai_api:OpenAiApi",
        "",
        "AZURE_OPENAI_ENDPOINT",
        r"[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
        ("AZURE_OPENAI_API_KEY",),
        "api-key",
    ),
}
#: Takes the place of Gemini's under `api.vertex`.
VERTEX = API_PROVIDERS["gemini"]._replace(
    url="https://aiplatform.googleapis.com",
    url_env="GOOGLE_VERTEX_BASE_URL",
    hosts=r"([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com",
    key_envs=("GOOGLE_API_KEY",),
)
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
class ApiSettings(Section):
    """How models behind an API are called."""

    prefix = "api."
    #: How many of the likeliest tokens the server lists.
    top_k: Annotated[int, TOKENS] = 20
    #: The server; otherwise the vendor's, or the one in its SDK's variable, such as
    #: `OPENAI_BASE_URL`.
    base_url: str | None = field(default=None, repr=False)
    #: The variable that holds the key. No other is then read.
    key_env: str | None = field(default=None, repr=False)
    #: Use Vertex for `gemini:`. With `GOOGLE_CLOUD_PROJECT` set, Google's default credentials
    #: replace the key; that route is untested.
    vertex: bool = False
    #: The reply's length under `first_token`.
    max_tokens: Annotated[int, TOKENS] = 1
    #: Merged into each request's JSON at every depth; `null` removes a key. For OpenAI, always
    #: write it in the chat format.
    extra: dict[str, Any] = field(default_factory=dict, repr=False)
    #: How a given text is scored. `top_k` serves single words only. `prompt_logprobs` (vLLM) serves
    #: any text, and so does `echo` (Together, vLLM), without the chat template.
    continuation: Annotated[str, OneOf(["top_k", "prompt_logprobs", "echo"])] = "top_k"
    #: Make every call twice, to measure how well the model agrees with itself.
    repeat: bool = False
    #: Dollars for a million input tokens.
    input_price: float | None = None
    #: Dollars for a million output tokens.
    output_price: float | None = None
    #: The calls in flight.
    concurrency: Annotated[int, Between(1, 1_024)] = 8
    #: Space the calls evenly at this rate.
    calls_per_minute: Annotated[float | None, Between(0.01)] = None
    #: Further tries after a temporary failure, with waits that double up to 30 seconds.
    retries: Annotated[int, Between(0, 100)] = 5
    #: Seconds for a whole call. One that takes longer is tried only once more, since it may have
    #: been billed.
    timeout: Annotated[float, Between(0.01, 86_400)] = 60.0
    #: The sampling parameters that are sent as 1, since some servers apply them before they list
    #: log-probabilities.
    pin: Annotated[list[str], OneOf(PINS)] = field(default_factory=lambda: list(PINS))
    #: Ask again where a stored reply was refused, unreadable, too long or cut short.
    retry_unanswered: bool = False
    #: The served version to use; otherwise the one with the most scores.
    version: str | None = None
    #: Ask again for the replies of every version but the newest.
    update_version: bool = False
    #: How labels are read: from the `first_token`, along the reply's `path`, or by counting a
    #: `sample` of replies. `auto` chooses by the model and the labels.
    readout: Annotated[str, OneOf(["auto", "first_token", "path", "sample"])] = "auto"
    #: The replies drawn for each variant. Raising it pays only for the new ones.
    samples: Annotated[int, Between(1, 1_000)] = 8
    #: How many of them one call asks for; otherwise the service's most.
    samples_per_call: Annotated[int | None, Between(1, 1_000)] = None
    #: The longest reply under `sample` or `path`, reasoning included. Unset, sampling allows 1,024,
    #: or 4,096 for an event. A new value pays for every reply again.
    reply_tokens: Annotated[int | None, TOKENS] = None
    #: Tools to offer beside a conversation's own: definitions in OpenAI's format, or a JSON file of
    #: them.
    tools: Any = None
    #: `auto`, `required`, `none` or a tool's name.
    tool_choice: str | None = None
    #: A number checks so many prompts for a change. `true` asks for every reply again, as a new
    #: period.
    refresh: Annotated[bool | int, Between(0)] = False
    #: The period to read, from 1; otherwise the one with most of the run's replies.
    period: Annotated[int | None, Between(1)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.input_price is None) != (self.output_price is None):
            raise JaxfidError("Set both api.input_price and api.output_price, or neither.")
        at_least("api.input_price", self.input_price, 0)
        at_least("api.output_price", self.output_price, 0)
        if self.key_env and not is_variable(self.key_env):
            raise JaxfidError(
                "api.key_env takes the upper-case name of an environment variable, not the key."
            )
        if self.tool_choice and not self.tools:
            raise JaxfidError("api.tool_choice needs the tools' definitions in api.tools.")


@dataclass
class BudgetSettings(Section):
    """The most that one run, or one job of a sweep, may spend."""

    prefix = "budget."
    #: Dollars, over all models that have a price.
    max_usd: Annotated[float, Between(0)] = 10.0
    #: Calls, with retries and trial calls.
    max_calls: Annotated[int, Between(0)] = 10_000
