"""What the manifest and the report say of a model that transformers ran."""

from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING

from jaxfid.core import ModelInfo, Signal
from jaxfid.signals import attention, layers, residual

if TYPE_CHECKING:
    from jaxfid.scorers.hf.exposure import Exposure
    from jaxfid.scorers.hf.walk import Walk


def described(info: ModelInfo, walk: "Walk") -> ModelInfo:
    model, exposure = walk.network.inner, walk.exposure
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    dtype, notes = str(model.dtype).removeprefix("torch."), list(info.notes)
    details = {
        "transformers": version("transformers"),
        "layers": depth,
        "dtype": dtype,
        "device": str(model.device),
        "reuses_prefix": exposure.reuse_up_to > 0,
        "unexposed": sorted(signal.name for signal in _unexposed(exposure)),
    }
    if method := getattr(model, "quantization_method", None):
        details["quantisation"] = str(getattr(method, "value", method))
    if walk.network.is_rough:
        notes.append(
            "it is quantised or runs in less than float32, and how far that rounding moves its "
            "scores was not measured"
        )
    if not exposure.heads:
        notes.append("it gives no attention weights, so its attention signals are null")
    elif depth and exposure.attending_layers < depth:
        notes.append(
            f"its attention signals come from the {exposure.attending_layers} of its {depth} "
            "layers that attend"
        )
    if walk.skipped_attention:
        notes.append(
            "its longest prompts have too many attention weights to hold, so theirs are null"
        )
    if not exposure.has_states:
        notes.append("it does not show what its head reads, so its internal signals are null")
    elif not exposure.plain_logits:
        notes.append(
            "its logits are scaled or capped after the head, and the readout direction and the "
            "lens explain them before that"
        )
    return replace(
        info,
        parameters=model.num_parameters(),
        notes=tuple(notes),
        details={**info.details, **details},
    )


def _unexposed(exposure: "Exposure") -> set[Signal]:
    """transformers does not give the sublayers' outputs, so there is never any DLA."""
    absent = {layers.DLA_EMBEDDING, layers.DLA_ATTENTION, layers.DLA_MLP}
    for group, present in (
        (attention.SIGNALS, exposure.heads),
        (residual.SIGNALS, exposure.has_states),
        ((residual.DIRECT, residual.INDIRECT), exposure.norm),
        (layers.SIGNALS, exposure.layers),
        ((layers.LENS_KL,), exposure.plain_logits),
    ):
        if not present:
            absent.update(group)
    return absent
