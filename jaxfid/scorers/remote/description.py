"""What the manifest and the report are told of an API model."""

from jaxfid.config.api import ApiSettings
from jaxfid.config.model import ModelSettings
from jaxfid.core import ModelInfo, Readout
from jaxfid.scorers.remote.interview import Interview
from jaxfid.scorers.remote.methods import has_long_labels
from jaxfid.scorers.remote.truncation import CONTROL_TOKENS


def described(
    model: ModelSettings,
    api: ApiSettings,
    interview: Interview,
    readout: Readout,
    method: str,
    earlier: ModelInfo | None,
) -> ModelInfo:
    """`earlier` is what was stored, whose versions are carried on."""
    endpoint, given = interview.asker.endpoint, readout.options or readout.by_token
    address, raw = endpoint.address, endpoint.provider.raw
    continuation = None
    if given or not readout.labels:
        continuation = api.continuation if method == "first_token" else "top_k"
    plain = continuation == "echo" and not raw

    notes = (*interview.pins.notes(), *interview.probe.prefill.notes())
    if plain and given:
        notes += ("`echo` takes no chat template, so it is prompted in the plain format",)
    if api.readout == "auto" and method == "first_token" and has_long_labels(readout):
        notes += (
            "its stored replies hold one token each, so a label of several words is never "
            "listed; api.readout=path asks for new replies, and reads such labels",
        )

    def with_earlier(key: str, seen: set[str]) -> list[str]:
        return sorted({*seen, *(earlier.details.get(key, []) if earlier else [])} - {""})

    details = {
        "kind": "api",
        "provider": address.provider,
        "model": address.model,
        "base_url": address.url,
        "vertex": address.vertex,
        "readout": method,
        "samples": api.samples if method == "sample" else None,
        "period": interview.questions.period,
        "top_k": None if method == "sample" else api.top_k,
        "continuation": continuation,
        "format": "raw" if raw else "plain" if plain else "chat template",
        "pinned": list(interview.pins.names),
        CONTROL_TOKENS: interview.control_tokens,
        "system_fingerprints": with_earlier("system_fingerprints", interview.backends),
        "served_as": with_earlier("served_as", interview.versions),
    }
    return ModelInfo(
        family=model.family or address.model,
        open_weights=bool(model.open_weights),
        parameters=model.parameters,
        notes=notes,
        details=details,
    )
