"""Scorers: every source of label log-probabilities. Each is imported only when it is used."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from jaxfid.config.settings import ApiSettings, ModelSettings, Settings
from jaxfid.config.validation import validated
from jaxfid.errors import unknown
from jaxfid.records import Scorer
from jaxfid.store.store import Store

if TYPE_CHECKING:
    from jaxfid.scorers.remote import Budget

_PROVIDERS = ("openai", "gemini", "published")


def provider_of(model: ModelSettings) -> str:
    """`openai`, `gemini`, `published` or `local`."""
    prefix, colon, _ = model.id.partition(":")
    if not (colon and prefix.isalpha() and len(prefix) > 1):
        return "local"
    if prefix not in _PROVIDERS:
        raise unknown("provider", prefix, _PROVIDERS)
    return prefix


def api_of(model: ModelSettings, settings: Settings) -> ApiSettings:
    return validated(ApiSettings, asdict(settings.api) | model.api, "api.")


def make_scorer(model: ModelSettings, settings: Settings, store: Store, budget: "Budget") -> Scorer:
    if provider_of(model) == "local":
        from jaxfid.scorers.local.scorer import LocalScorer

        return LocalScorer(model, settings, store)
    from jaxfid.scorers.remote import RemoteScorer

    return RemoteScorer(model, api_of(model, settings), store, budget)
