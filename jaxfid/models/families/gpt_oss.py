"""gpt-oss: attention with sinks, and experts with biases and a clipped gate, often in MXFP4."""

from dataclasses import replace

from jaxfid.core.errors import JaxfidError
from jaxfid.models.architecture import DecoderConfig, Dense, Experts, Layer
from jaxfid.models.families import llama
from jaxfid.models.family import Family, Fields, Names, Stored

_GATE_UP, _DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
_GATE_UP_WEIGHTS = (
    Stored(_GATE_UP, interleaved=True, inputs_first=True),
    Stored(f"{_GATE_UP}_blocks", interleaved=True),
)

NAMES: Names = {
    **llama.NAMES,
    "sinks": "self_attn.sinks",
    "router": "mlp.router",
    "experts.gate.weight": _GATE_UP_WEIGHTS,
    "experts.up.weight": _GATE_UP_WEIGHTS,
    "experts.gate.bias": Stored(f"{_GATE_UP}_bias", interleaved=True),
    "experts.up.bias": Stored(f"{_GATE_UP}_bias", interleaved=True),
    "experts.down.weight": (Stored(_DOWN, inputs_first=True), f"{_DOWN}_blocks"),
    "experts.down.bias": f"{_DOWN}_bias",
}


def architecture(fields: Fields) -> DecoderConfig:
    method = (fields.get("quantization_config") or {}).get("quant_method", "mxfp4")
    if method != "mxfp4":
        raise JaxfidError(f"quantization_config with the method {method!r} is not implemented.")
    # Older releases of transformers fix these two, and have no fields for them.
    limit, slope = fields.get("swiglu_limit", 7.0), fields.get("swiglu_alpha", 1.702)
    each = Dense(fields["intermediate_size"], "silu", bias=True, limit=limit, slope=slope)
    experts = Experts(each, fields["num_local_experts"], fields["num_experts_per_tok"])
    mixers = (replace(llama.attention(fields, kind), sinks=True) for kind in fields["layer_types"])
    return llama.around(fields, [Layer(mixer, experts) for mixer in mixers])


#: The released configs repeat two fields under these names, which transformers does not read.
_REPEATED = {"experts_per_token", "initial_context_length"}
_ACCEPTS = frozenset({"quantization_config", "swiglu_limit", *_REPEATED})

FAMILIES = [Family("gpt_oss", ("gpt_oss",), architecture, NAMES, _ACCEPTS)]
