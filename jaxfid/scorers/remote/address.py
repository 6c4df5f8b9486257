"""Where a model is served, and which key may go there."""

import ipaddress
import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, urlsplit

from jaxfid.config.api import API_PROVIDERS, VERTEX, ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core.errors import JaxfidError, url_parts

#: What an SDK is given as the key, or it would look for one of its own. It is never sent.
NO_KEY = "no-key"


class Address:
    def __init__(self, model: ModelSettings, api: ApiSettings) -> None:
        self.provider, _, self.model = model.id.partition(":")
        if self.provider not in API_PROVIDERS or not self.model.strip():
            forms = ", ".join(f"{provider}:NAME" for provider in API_PROVIDERS)
            raise JaxfidError(f"{model.id!r} is no API model; write one of {forms}.")
        self.name, self.notice = model.name, model.notice
        self.vertex = api.vertex and self.provider == "gemini"
        self.service = service = VERTEX if self.vertex else API_PROVIDERS[self.provider]

        given = api.base_url or os.environ.get(service.url_env)
        #: Whether the user named the server, in place of the provider's own.
        self.chosen = bool(given)
        if not (parts := url_parts(given or service.url)):  # Not quoted: it may hold a password.
            local = "http://localhost:8000/v1"
            form = local if service.url else "https://RESOURCE.openai.azure.com"
            raise JaxfidError(
                f"The base URL of {self.name} must look like {form}. "
                f"Check api.base_url and {service.url_env}."
            )
        #: As it was given, with any login and query. `url` has neither, and may be shown.
        self.private_url = parts
        host = parts.netloc.rpartition("@")[2]
        self.url = SplitResult(parts.scheme, host, self._root(parts.path), "", "").geturl()
        self.loopback = _is_loopback(parts.hostname or "")
        gets_its_key = self._is_given_the_providers_key(parts)
        #: Where the key is looked for. Empty for a server that gets none.
        self.key_envs = (api.key_env,) if api.key_env else service.key_envs if gets_its_key else ()
        # An SDK reads more headers from its vendor's variables. They go with that vendor's key.
        vendors_key = gets_its_key and self.key_envs[0] in service.key_envs
        self.takes_sdks_headers = vendors_key and self.provider != "azure"
        #: Set where Google's application default credentials take the place of a key.
        self.project = (
            os.environ.get("GOOGLE_CLOUD_PROJECT")
            if self.vertex and not given and not api.key_env
            else None
        )

    def _is_given_the_providers_key(self, parts: SplitResult) -> bool:
        if named := url_parts(os.environ.get(self.service.url_env, "")):
            same_host = _origin(named) == _origin(parts)
            if self.provider == "azure":  # Each resource has a key of its own.
                return same_host
            if same_host and self._root(named.path) == self._root(parts.path):
                return True
        is_vendors = re.fullmatch(self.service.hosts, parts.hostname or "")
        return parts.scheme == "https" and bool(is_vendors)

    def _root(self, path: str) -> str:
        """The path that the provider's own paths are added to."""
        path = path.rstrip("/")
        if self.provider == "anthropic":
            return path.removesuffix("/v1")
        if self.provider != "azure":
            return path
        if path not in ("", "/openai"):  # Azure's portal shows a deployment's whole address.
            return path.removesuffix("/chat/completions")
        dated = dict(parse_qsl(self.private_url.query)).get("api-version", "")[:1].isdigit()
        return f"/openai/deployments/{quote(self.model, safe='')}" if dated else "/openai/v1"

    @property
    def identity(self) -> list[Any]:
        return [self.provider, self.model, self.url, self.vertex]

    def key(self) -> str | None:
        """Raises if the server needs one, and none is set."""
        if self.project:
            return None
        for name in self.key_envs:
            if key := os.environ.get(name, "").strip():
                if not (key.isascii() and key.isprintable()):
                    raise JaxfidError(f"{name} holds a character that no key has. Set it again.")
                return key
        if self.loopback or not self.key_envs:
            return None
        other = ", or set GOOGLE_CLOUD_PROJECT and log in with gcloud" if self.vertex else ""
        raise JaxfidError(
            f"{self.name} needs a key for {self.url}. Set {' or '.join(self.key_envs)}, or name "
            f"another variable in api.key_env{other}."
        )


def require_keys_apart(models: Iterable[tuple[ModelSettings, ApiSettings]]) -> None:
    """Raises if an `api.key_env` that API models share would send one key to two hosts."""
    addresses = (
        Address(model, api) for model, api in models if api.key_env and "key_env" not in model.api
    )
    by_host = {urlsplit(address.url).hostname: address for address in addresses}
    if len(by_host) > 1:
        first, second, *_ = by_host.values()
        raise JaxfidError(
            f"api.key_env holds for both {first.name} and {second.name}, and would send "
            f"{first.key_envs[0]} to both {first.url} and {second.url}. Set it for one model "
            "alone, as in {id:NAME,api:{key_env:...}}."
        )


def _origin(url: SplitResult) -> tuple[object, ...]:
    return url.scheme, url.hostname, url.port or {"http": 80, "https": 443}[url.scheme]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
