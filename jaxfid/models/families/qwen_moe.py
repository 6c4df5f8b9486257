"""Qwen3 with experts in place of its MLPs."""

from dataclasses import replace

from jaxfid.models.architecture import DecoderConfig, Experts
from jaxfid.models.families import llama, qwen
from jaxfid.models.family import Family, Fields, Names, require

#: Checkpoints have tensors for each expert, or else for all of a layer's at once.
NAMES: Names = {
    **llama.NAMES,
    "router": "mlp.gate",
    "experts.gate.weight": ("mlp.experts.{}.gate_proj.weight", "mlp.experts.gate_up_proj"),
    "experts.up.weight": ("mlp.experts.{}.up_proj.weight", "mlp.experts.gate_up_proj"),
    "experts.down.weight": ("mlp.experts.{}.down_proj.weight", "mlp.experts.down_proj"),
}
#: In Qwen3-Coder's config. transformers does not read them, and builds what these values say.
_ASSUMED = {"qkv_bias": False, "shared_expert_intermediate_size": 0, "use_qk_norm": True}


def architecture(fields: Fields) -> DecoderConfig:
    require(fields, _ASSUMED)
    config = qwen.qwen3(fields)
    experts = Experts(
        llama.dense(fields, "moe_intermediate_size"),
        count=fields.get("num_local_experts") or fields.get("num_experts") or 0,
        active=fields["num_experts_per_tok"],
        renormalised=fields["norm_topk_prob"],
    )

    def is_sparse(at: int) -> bool:
        in_step = (at + 1) % fields["decoder_sparse_step"] == 0
        return in_step and experts.count > 0 and at not in fields["mlp_only_layers"]

    layers = enumerate(config.layers)
    sparse = (replace(layer, mlp=experts) if is_sparse(at) else layer for at, layer in layers)
    return replace(config, layers=tuple(sparse))


#: The released configs have these. transformers reads the first, and ignores the second.
_ACCEPTS = frozenset({"head_dim", "max_window_layers", *_ASSUMED})

FAMILIES = [Family("qwen3_moe", ("qwen3_moe",), architecture, NAMES, _ACCEPTS)]
