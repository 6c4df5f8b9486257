"""Reads the decoder's architecture from a checkpoint's config.json.

A field that could change the maths is either implemented by its family or refused by name.
"""

from dataclasses import replace
from pathlib import Path

from jaxfid.core.errors import JaxfidError, first_line, listed
from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.family import USE_TRANSFORMERS, Family, Fields, all_families, family_of, require
from jaxfid.runtime.remembered import remembered

#: Fields that must be absent or have this value, unless the family accepts them.
_FIXED = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_causal": True,
    "use_mrope": False,
}

#: Fields outside transformers' config classes that are known to leave the maths alone.
_INERT = {
    "auto_map",
    "cache_implementation",
    "gradient_checkpointing",
    "is_llama_config",
    "n_ctx",
    "n_special",
    "predict_special_tokens",
    "pretraining_tp",
    "sliding_window_pattern",
    "task_specific_params",
    "transformers.js_config",
}
#: Those that training tools add: names, and settings for training, tokenising or sampling.
_OF_TOOLS = {
    *("model_name", "name_or_path", "finetuning_task", "max_seq_length", "neftune_noise_alpha"),
    *("gradient_checkpointing_kwargs", "use_liger_kernel", "keys_to_ignore_at_inference"),
    *("attn_implementation", "use_flash_attention_2", "use_flash_attn", "use_cache"),
    *("tokenizer_class", "tokenizer_padding_side", "padding_side", "pad_token", "eos_token"),
    *("bos_token", "do_sample", "temperature", "top_p", "repetition_penalty", "max_new_tokens"),
}
_INERT_ENDINGS = ("_token_id", "_version", "_dropout", "_dropout_prob", "_pdrop")


def read_config(folder: Path) -> DecoderConfig:
    return remembered(_read, folder, files=folder.glob("config*.json"))


def _read(folder: Path) -> DecoderConfig:
    """transformers' configs import torch wherever that is installed."""
    import transformers

    try:
        written, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        _refuse_remote_code(written)
        family_of(written.get("model_type"))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        whole, fields = config.to_dict(), text.to_dict()
        family = family_of(fields["model_type"])
        standard = {*type(config)().to_dict(), *type(text)().to_dict()}
        _refuse_unknown(whole | fields, standard, family)
        return _checked(family.architecture(fields), family, whole)
    except JaxfidError as error:
        raise JaxfidError(
            f"Cannot use the checkpoint {folder}: {error} {USE_TRANSFORMERS}"
        ) from None
    except Exception as error:  # transformers validates configs with many error types.
        raise JaxfidError(f"Cannot read {folder / 'config.json'}: {first_line(error)}") from None


def _checked(config: DecoderConfig, family: Family, whole: Fields) -> DecoderConfig:
    if not config.attentions:
        raise JaxfidError("a model with no attention layer is not implemented.")
    shares = {one.rope.partial_rotary_factor for one in config.attentions if one.rope}
    if shares - {1} and "partial_rotary_factor" not in family.accepts:
        raise JaxfidError(f"partial_rotary_factor is not implemented for {family.name}.")
    # A multimodal config may tie the head outside its text part.
    tied = config.tied or bool(whole.get("tie_word_embeddings"))
    limits = [one.rope.longest for one in config.attentions if one.rope and one.rope.longest]
    return replace(config, family=family.name, tied=tied, context=min([config.context, *limits]))


def _refuse_remote_code(written: Fields) -> None:
    """Phi's configs still name the copy of transformers' own classes that they first came with."""
    import transformers

    named = [one for key, one in (written.get("auto_map") or {}).items() if key != "AutoTokenizer"]
    built_in = all(str(one).rpartition(".")[2] in dir(transformers) for one in named)
    families = [one for one in all_families().values() if "auto_map" in one.accepts]
    accepted = any(written.get("model_type") in one.model_types for one in families)
    if written.get("auto_map") and not (accepted and built_in):
        raise JaxfidError(
            "it asks for remote code (auto_map in config.json), which jaxfid never runs."
        )


def _refuse_unknown(fields: Fields, standard: set[str], family: Family) -> None:
    fields = {name: value for name, value in fields.items() if name not in family.accepts}
    if quantisation := fields.get("quantization_config"):
        method = quantisation.get("quant_method", "an unnamed method")
        raise JaxfidError(f"its quantization_config says that it is quantised, by {method}.")
    require(fields, _FIXED)
    known = standard | _INERT | _OF_TOOLS | _FIXED.keys()
    strange = [
        name
        for name, value in fields.items()
        if name not in known
        and value is not None
        and not name.startswith(("_", "unsloth_"))
        and not name.endswith(_INERT_ENDINGS)
    ]
    if strange:
        raise JaxfidError(
            f"config.json has the unknown field {listed(strange)}. If it does not change what "
            "the model computes, remove it from a copy of the checkpoint."
        )
