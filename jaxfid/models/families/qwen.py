"""Qwen2 has biases on its queries, keys and values. Qwen3 normalises its queries and keys."""

from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.families import llama
from jaxfid.models.family import Family, Fields, with_attention


def qwen2(fields: Fields) -> DecoderConfig:
    return with_attention(llama.architecture(fields), qkv_bias=True)


def qwen3(fields: Fields) -> DecoderConfig:
    return with_attention(llama.architecture(fields), qk_norm="head")


FAMILIES = [
    Family("qwen2", ("qwen2",), qwen2, llama.NAMES),
    Family("qwen3", ("qwen3",), qwen3, llama.NAMES),
]
