"""What a model exposes, and whether it can resume from a prefix. Both are found by trying."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxfid.core.errors import JaxfidError
from jaxfid.engine.tree import Tokens
from jaxfid.scorers.hf.network import Network, Pass, as_array, last_state
from jaxfid.scorers.hf.states import FinalNorm

#: Two ways to one result may differ by this share of its spread: in float32, and in less.
_EXACT, _ROUGH = 1e-3, 5e-2
_TAIL = 6


@dataclass(frozen=True)
class Exposure:
    #: The longest sequence that may resume from a prefix's cache. With 0, each is run whole.
    reuse_up_to: float
    #: The layers that give attention weights, and their heads in all.
    attending_layers: int
    heads: int
    #: Whether the head's input is known, and whether the logits are just the head's output.
    has_states: bool
    plain_logits: bool
    norm: FinalNorm | None
    #: How many layers' inputs it gives; 0 if they are not a plain residual stream.
    layers: int


def exposure_of(network: Network, tokens: Tokens, name: str, may_reuse: bool) -> Exposure:
    """`tokens` are a few dozen of any text."""
    tolerance = _ROUGH if network.is_rough else _EXACT
    network.final_norm = _module_before_head(network, tokens)
    whole = _with_all_it_shows(network, tokens)
    _require_causal(network, tokens, whole, tolerance, name)
    square = (len(tokens), len(tokens))
    attends = all(one.ndim == 3 and one.shape[1:] == square for one in whole.attention)
    attention = whole.attention if attends else []
    reuses = may_reuse and _resumes(network, tokens, whole, tolerance, bool(attention))
    lens, norm = None, None
    if whole.normalised is not None and hasattr(network.head, "in_features"):
        lens, norm = network.lens(whole.normalised[None]), _final_norm(network, whole, tolerance)
    return Exposure(
        reuse_up_to=_rotation_holds_to(network.inner.config) if reuses else 0,
        attending_layers=len(attention),
        heads=sum(map(len, attention)),
        has_states=lens is not None,
        plain_logits=lens is not None and _alike(lens, _rows(whole)[-1:], tolerance),
        norm=norm,
        layers=_layers_in(whole) if norm else 0,
    )


def _with_all_it_shows(network: Network, tokens: Tokens) -> Pass:
    try:
        return network.run(tokens[None], keep=len(tokens), layers=True, attention=True)
    except (TypeError, ValueError, NotImplementedError):
        return network.run(tokens[None], keep=len(tokens))


def _require_causal(
    network: Network, tokens: Tokens, whole: Pass, tolerance: float, name: str
) -> None:
    changed = np.concatenate([tokens[:-_TAIL], tokens[:_TAIL]])
    other = network.run(changed[None], keep=len(tokens))
    before, after = _rows(whole)[:-_TAIL], _rows(other)[:-_TAIL]
    if np.isfinite(before).any() and not _alike(after, before, tolerance):
        raise JaxfidError(
            f"What {name} predicts at a token depends on the tokens after it, or on chance. Use a "
            "causal language model."
        )


def _resumes(
    network: Network, tokens: Tokens, whole: Pass, tolerance: float, attention: bool
) -> bool:
    """Tries every move of the walk: one more token, a copy, several more, and a batch."""
    start, rows = len(tokens) - _TAIL, tokens[None]
    try:
        if (cache := network.run(rows[:, :start], caching=True).cache) is None:
            return False
        one = network.run(rows[:, start : start + 1], cache)
        network.run(rows[:, :2], network.forked(cache))
        some = network.run(rows[:, start + 1 : -2], cache, keep=_TAIL - 3, attention=attention)
        batch = network.run(np.stack([tokens[-2:], tokens[:2]]), network.forked(cache, 2), keep=2)
    except Exception:  # Each architecture refuses what it cannot do in its own way.
        return False
    resumed = np.concatenate([_rows(one), _rows(some), _rows(batch)])
    pairs = zip(resumed, _rows(whole)[start:], strict=False)
    if not all(_alike(found, wanted, tolerance) for found, wanted in pairs):
        return False
    return len(some.attention) == len(whole.attention) or not attention


def _rotation_holds_to(config: Any) -> float:
    """Beyond this length, LongRoPE turns every token anew, so a shorter prefix's keys are stale."""
    ropes = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return min(
        (
            rope["original_max_position_embeddings"]
            for rope in (ropes, *ropes.values())
            if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
        ),
        default=math.inf,
    )


def _module_before_head(network: Network, tokens: Tokens) -> Any:
    """The last norm whose output is what the head reads."""
    outputs: list[tuple[Any, Any]] = []

    def note(module: Any, _: Any, output: Any) -> None:
        outputs.append((module, last_state(output)))

    with ExitStack() as stack:
        for module in network.inner.modules():
            if "norm" in type(module).__name__.lower():
                stack.enter_context(module.register_forward_hook(note))
        normalised = network.run(tokens[None]).normalised
    if normalised is None or not outputs or not np.array_equal(outputs[-1][1], normalised):
        return None
    return outputs[-1][0]


def _final_norm(network: Network, whole: Pass, tolerance: float) -> FinalNorm | None:
    """Its parts, from its outputs for three vectors. They must then give the real one's."""
    module, stream = network.final_norm, whole.stream
    epsilons = (getattr(module, name, None) for name in ("eps", "variance_epsilon", "epsilon"))
    epsilon = next((one for one in epsilons if isinstance(one, float)), None)
    if stream is None or whole.normalised is None or epsilon is None:
        return None
    ones, signs = np.ones_like(stream), np.resize(np.array([1, -1], np.float32), len(stream))
    bias, level, varied = network.through(module, np.stack([0 * ones, ones, signs]))
    centres = bool(np.abs(level - bias).max() < 0.01 * np.abs(varied - bias).max())
    unit = FinalNorm(ones, 0 * ones, epsilon, centres)
    norm = FinalNorm((varied - bias) / unit(signs), bias, epsilon, centres)
    return norm if _alike(norm(stream), whole.normalised, tolerance) else None


def _layers_in(whole: Pass) -> int:
    hidden, stream = whole.hidden, whole.stream
    if hidden is None or stream is None or hidden.shape[1:] != stream.shape:
        return 0
    # Some models list each layer's output instead, and so lack the embedding.
    return 0 if np.array_equal(hidden[-1], stream) else len(hidden)


def _rows(one: Pass) -> Float[np.ndarray, "tokens vocabulary"]:
    return as_array(one.log_probs()[0])


def _alike(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if found.shape != wanted.shape or not (finite := np.isfinite(wanted)).any():
        return False
    error = np.sqrt(np.square(found[finite] - wanted[finite]).mean())
    return bool(error <= tolerance * wanted[finite].std())
