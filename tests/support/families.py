"""Tiny checkpoints with the options of the released configs of each family."""

from support.reference import TINY, save_random, save_tiny

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_QWEN_3_5 = {
    "head_dim": 16,
    "layer_types": [_LINEAR, _LINEAR, _FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 0],
    },
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
}
_GEMMA_4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 37,
    "final_logit_softcapping": 3.0,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16}

#: Caps and limits are low, so that they matter with small weights.
CASES = {
    "qwen3_moe": {
        "num_hidden_layers": 2,
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
        "max_window_layers": 3,
        "qkv_bias": False,
        "shared_expert_intermediate_size": 0,
        "use_qk_norm": True,
    },
    "gpt_oss": {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 96,
        "head_dim": 16,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "experts_per_token": 2,
        "initial_context_length": 4096,
        "max_position_embeddings": 131072,
        "sliding_window": 37,
        "swiglu_limit": 1.5,
    },
    "qwen3_5": _QWEN_3_5 | {"tie_word_embeddings": True},
    # Its last layer is recurrent, which no released model's is.
    "qwen3_5_moe_text": _QWEN_3_5
    | {
        "layer_types": [_LINEAR, _FULL, _LINEAR],
        "intermediate_size": None,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 20,
    },
    "gemma2": {
        "num_hidden_layers": 2,
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 37,
        "sliding_window_size": 37,
        "hidden_act": "gelu_pytorch_tanh",
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    # As E2B.
    "gemma4": _GEMMA_4
    | {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 6,
    },
    # As 26B-A4B.
    "gemma4_text": _GEMMA_4
    | {
        "num_hidden_layers": 2,
        "layer_types": [_SLIDING, _FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
}
_MULTIMODAL = {
    "qwen3_5": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 48},
    "gemma4": _VISION | {"num_hidden_layers": 1, "head_dim": 8, "position_embedding_size": 4},
}


def save_case(folder, case, tokenizer, **changes):
    import transformers

    fields = CASES[case] | changes
    if case not in _MULTIMODAL:
        return save_tiny(folder, case, tokenizer=tokenizer, **fields)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    text = TINY | fields | {"vocab_size": len(tokenizer)}
    if case == "gemma4":
        text["vocab_size_per_layer_input"] = len(tokenizer)
    config = transformers.AutoConfig.for_model(
        case, text_config=text, vision_config=_MULTIMODAL[case], tie_word_embeddings=True
    )
    return save_random(folder, transformers.AutoModelForImageTextToText, config, tokenizer)
