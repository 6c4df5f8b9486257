"""The most that each setting may be, where it multiplies time, memory or calls.

They lie far above any use, and catch a slip before it is paid for.
"""

from functools import reduce

from jaxfid.core.errors import JaxfidError

_TOKENS = 2**20

LIMITS = {
    "task.max_tokens": _TOKENS,
    "ablation.subsets": 10_000,
    "ablation.budget": 100_000,
    "api.samples": 1_000,
    "api.samples_per_call": 1_000,
    "api.top_k": _TOKENS,
    "api.max_tokens": _TOKENS,
    "api.reply_tokens": _TOKENS,
    "api.concurrency": 1_024,
    "api.retries": 100,
    "api.timeout": 86_400,
    "bootstrap.resamples": 100_000,
    "integrated.max_steps": 10_000,
    "system_prompts.candidates": 1_000,
    "system_prompts.steps": 10_000,
    "system_prompts.minibatch": 10_000,
    "system_prompts.reflector_max_tokens": _TOKENS,
    "engine.chunk": _TOKENS,
    "bench.repeats": 1_000,
    "bench.sentence_prompts": 100_000,
    "bench.word_prompts": 100_000,
    "bench.document_prompts": 100_000,
    "bench.host_prompts": 1_000_000,
}


def require_limits(settings: object, prefix: str = "") -> None:
    """Of all settings, or of the section whose keys start with `prefix`."""
    for key, most in LIMITS.items():
        if key.startswith(prefix):
            value = reduce(getattr, key.removeprefix(prefix).split("."), settings)
            if isinstance(value, int | float) and value > most:
                raise JaxfidError(f"{key} is {value:,}; it must be at most {most:,}.")
