"""Where a model is served, and the key that opens it."""

import ipaddress
import os
from collections.abc import Iterable
from itertools import combinations
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from jaxfid.config.api import API_PROVIDERS, ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.errors import JaxfidError

#: By service: the default URL, the variable that overrides it, and the variables for the key.
_SERVICES = {
    "openai": ("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)),
    "gemini": (
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ),
    "vertex": ("https://aiplatform.googleapis.com", "GOOGLE_VERTEX_BASE_URL", ("GOOGLE_API_KEY",)),
    "anthropic": ("https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",)),
    "azure": ("", "AZURE_OPENAI_ENDPOINT", ("AZURE_OPENAI_API_KEY",)),
}

# A shorter key is a placeholder such as "x" or "EMPTY"; hiding it would mangle real tokens.
_SHORTEST_SECRET = 8


class Address:
    def __init__(self, model: ModelSettings, api: ApiSettings) -> None:
        self.provider, _, self.model = model.id.partition(":")
        if self.provider not in API_PROVIDERS or not self.model.strip():
            forms = ", ".join(f"{provider}:NAME" for provider in API_PROVIDERS)
            raise JaxfidError(f"{model.id!r} is no API model; write one of {forms}.")
        self.name, self.notice, self.base_url = model.name, model.notice, api.base_url
        self.vertex = api.vertex and self.provider == "gemini"
        default, url_env, key_envs = _SERVICES["vertex" if self.vertex else self.provider]
        self.key_envs = (api.key_env,) if api.key_env else key_envs
        if not all(name.isidentifier() and name.isupper() for name in self.key_envs):
            raise JaxfidError(
                "api.key_env takes the upper-case name of an environment variable, not the key."
            )

        given = api.base_url or os.environ.get(url_env)
        #: Whether the user named the server, in place of the provider's own.
        self.chosen = bool(given)
        try:
            parts = urlsplit((given or default).strip())
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:  # Not quoted: it may hold a password.
            form = "http://localhost:8000/v1" if default else "https://RESOURCE.openai.azure.com"
            raise JaxfidError(
                f"The base URL of {self.name} must look like {form}. "
                f"Check api.base_url and {url_env}."
            )
        if parts.query and self.provider == "gemini":
            raise JaxfidError(f"The base URL of {self.name} cannot hold a query; cut it at '?'.")
        query = dict(parse_qsl(parts.query))
        bare = parts._replace(path=self._root(parts.path, query), query="", fragment="")
        #: For the SDK alone: these two may hold credentials.
        self.private_url, self.query = bare.geturl(), query
        self.url = bare._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self.loopback = _is_loopback(parts.hostname or "")
        #: Set where Google's application default credentials take the place of a key.
        self.project = (
            os.environ.get("GOOGLE_CLOUD_PROJECT")
            if self.vertex and not given and not api.key_env
            else None
        )
        self._secrets = {
            parts.username or "",
            parts.password or "",
            unquote(parts.password or ""),
            # Azure's is a date, which a model's version may hold too.
            *(value for name, value in query.items() if name != "api-version"),
        }

    def _root(self, path: str, query: dict[str, str]) -> str:
        """The path that the provider's own paths are added to."""
        path = path.rstrip("/")
        if self.provider == "anthropic":
            return path.removesuffix("/v1")
        if self.provider != "azure":
            return path
        if path not in ("", "/openai"):  # Azure's portal shows a deployment's whole address.
            return path.removesuffix("/chat/completions")
        dated = query.get("api-version", "")[:1].isdigit()
        return f"/openai/deployments/{quote(self.model, safe='')}" if dated else "/openai/v1"

    @property
    def identity(self) -> list[Any]:
        return [self.provider, self.model, self.url, self.vertex]

    def key(self) -> str | None:
        """None only where `project` is set."""
        if self.project:
            return None
        for name in self.key_envs:
            if key := os.environ.get(name, "").strip():
                if not (key.isascii() and key.isprintable()):
                    raise JaxfidError(f"{name} holds a character that no key has. Set it again.")
                self._secrets = self._secrets | {key}
                return key
        if self.loopback:
            return "no-key"  # The SDKs would otherwise look for one of their own.
        other = ", or set GOOGLE_CLOUD_PROJECT and log in with gcloud" if self.vertex else ""
        raise JaxfidError(
            f"{self.name} needs a key for {self.url}. Set {' or '.join(self.key_envs)}, or name "
            f"another variable in api.key_env{other}."
        )

    def scrubbed(self, content: Any) -> Any:
        """Text or JSON from the server, without any credential that it echoes."""
        if isinstance(content, str):
            for secret in self._secrets:
                if len(secret) >= _SHORTEST_SECRET:
                    content = content.replace(secret, "[hidden]")
        elif isinstance(content, dict):
            return {self.scrubbed(key): self.scrubbed(item) for key, item in content.items()}
        elif isinstance(content, list):
            return [self.scrubbed(item) for item in content]
        return content


def require_keys_apart(addresses: Iterable[Address], shared: ApiSettings) -> None:
    """Raises where a setting for all models, but meant for one, would misdirect another's key."""
    for one, other in combinations(addresses, 2):
        providers = {one.provider, other.provider}
        # One gateway may serve OpenAI's format and Gemini's, as version 1.0.0 allowed.
        if len(providers) == 1 or providers == {"openai", "gemini"}:
            continue
        same_host = urlsplit(one.url).hostname == urlsplit(other.url).hostname
        if one.key_envs == other.key_envs == (shared.key_env,) and not same_host:
            setting, sent = "key_env", f"{shared.key_env} to both {one.url} and {other.url}"
        elif one.base_url == other.base_url == shared.base_url and not shared.key_env:
            if not shared.base_url or one.loopback or one.key_envs == other.key_envs:
                continue
            setting, sent = "base_url", f"{one.key_envs[0]} and {other.key_envs[0]} to one host"
        else:
            continue
        raise JaxfidError(
            f"api.{setting} holds for both {one.name} and {other.name}, and would send {sent}. "
            f"Set it for one model alone, as in {{id:NAME,api:{{{setting}:...}}}}."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
