"""A torch model's forward pass, and what it shows of its inside, which is found by trying."""

import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int

from jaxfid.core.errors import JaxfidError
from jaxfid.engine.tree import Tokens
from jaxfid.scorers.hf import no_hub_kernels

#: Two ways to one result may differ by this share of its spread: in float32, and in less.
_EXACT, _ROUGH = 1e-3, 5e-2
_TAIL = 6

Vector = Float[np.ndarray, " _width"]


class Pass(NamedTuple):
    """The states are those of the first row's last token. What a model does not show is None."""

    #: A torch tensor of [rows, kept tokens, vocabulary].
    logits: Any
    cache: Any
    #: What the head reads, and what the final norm reads.
    normalised: Float[np.ndarray, " _width"] | None
    stream: Float[np.ndarray, " _width"] | None
    #: What each layer reads.
    hidden: Float[np.ndarray, "_layers _width"] | None
    #: For each layer that attends, a torch tensor of [heads, new tokens, the latest keys].
    attention: list[Any]

    def log_probs(self) -> Any:
        """As in the engine, one token's broken logit does not spoil the others."""
        logits = self.logits.float()
        return logits.masked_fill(~logits.isfinite(), -torch.inf).log_softmax(-1)


class Network:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.inner = model.get_base_model() if hasattr(model, "peft_type") else model
        self.head = self.inner.get_output_embeddings()
        #: The module before the head, once `try_out` has found it.
        self.final_norm: Any = None
        arguments = inspect.signature(self.inner.forward).parameters
        self._takes_logits_to_keep = "logits_to_keep" in arguments

    @property
    def is_rough(self) -> bool:
        """Whether its arithmetic is coarser than float32."""
        quantised = getattr(self.inner, "is_quantized", False)
        return quantised or self.inner.dtype not in (torch.float32, torch.float64)

    @contextmanager
    def running(self) -> Iterator[None]:
        """No dropout, no gradients, and attention that shows its weights. All is then put back."""
        config, training = self.inner.config, [m for m in self.model.modules() if m.training]
        attention = {"": config._attn_implementation} | {
            key: part._attn_implementation
            for key in config.sub_configs
            if (part := getattr(config, key, None)) is not None
        }
        with ExitStack() as stack:
            stack.enter_context(no_hub_kernels())
            stack.enter_context(torch.no_grad())
            if attention[""] != "eager":
                self.inner.set_attn_implementation("eager")
                stack.callback(self.inner.set_attn_implementation, attention)
            for module in training:
                module.training = False
                stack.callback(setattr, module, "training", True)
            yield

    def run(
        self,
        tokens: Int[np.ndarray, "rows length"],
        cache: Any = None,
        *,
        caching: bool = False,
        keep: int = 1,
        layers: bool = False,
        attention: bool = False,
    ) -> Pass:
        """`cache` is changed in place. With `caching` and none, the model makes its own."""
        options: dict[str, Any] = {"use_cache": caching or cache is not None, "return_dict": True}
        options |= {"output_hidden_states": layers, "output_attentions": attention}
        if cache is not None:
            options["cache"] = cache
        if self._takes_logits_to_keep:
            options["logits_to_keep"] = keep
        ids = torch.tensor(tokens, dtype=torch.long, device=self.inner.device)
        with ExitStack() as stack:
            normalised, stream = (_watch(part, stack) for part in (self.head, self.final_norm))
            if self.is_rough and _is_plain(self.head):
                stack.enter_context(self.head.register_forward_hook(self._in_float32))
            output = self.model(input_ids=ids, **options)
        return Pass(
            output.logits[:, -keep:],
            output.get("cache"),
            last_state(normalised[-1]) if normalised else None,
            last_state(stream[-1]) if stream else None,
            _stacked((output.get("hidden_states") or ())[:-1]),
            [layer[0] for layer in output.get("attentions") or () if layer is not None],
        )

    def forked(self, cache: Any, rows: int = 1) -> Any:
        """A copy to go on from. Copying serves recurrent states too, which cannot be cut back."""
        cache = copy.deepcopy(cache)
        if rows > 1:
            cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
        return cache

    def through(
        self, module: Any, x: Float[np.ndarray, "rows width"]
    ) -> Float[np.ndarray, "rows _"]:
        """What one of the model's modules makes of `x`."""
        inputs = torch.tensor(x[None], dtype=self.inner.dtype, device=self.inner.device)
        weight = getattr(module, "weight", None)
        if isinstance(weight, torch.Tensor) and not weight.is_meta:
            inputs = inputs.to(weight.device)
        return as_array(module(inputs)[0])

    def unembedding_rows(self, tokens: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n width"]:
        return as_array(self._table[torch.tensor(tokens, dtype=torch.long)])

    def lens(self, normalised: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows _"]:
        """The log-probabilities that the head gives for these states."""
        states = torch.tensor(normalised, dtype=torch.float32, device=self._table.device)
        return as_array((states @ self._table.T + self._bias).log_softmax(-1))

    @cached_property
    def _table(self) -> Any:
        """A head that is quantised or has an adapter is asked for its matrix, column by column."""
        if _is_plain(self.head):
            return self.head.weight.detach().float()
        columns = self.through(self.head, np.eye(self.head.in_features, dtype=np.float32))
        return torch.from_numpy(columns).T - self._bias[:, None]

    @cached_property
    def _bias(self) -> Any:
        bias = self.through(self.head, np.zeros((1, self.head.in_features), np.float32))[0]
        return torch.from_numpy(bias).to(self.head.weight.device if _is_plain(self.head) else "cpu")

    def _in_float32(self, head: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """In bfloat16, logits near 20 are multiples of 1/8, which hides small attributions."""
        logits = inputs[0].to(self._table) @ self._table.T
        return (logits if head.bias is None else logits + head.bias).to(output.device)


def as_array(tensor: Any) -> Float[np.ndarray, "..."]:
    return tensor.detach().float().cpu().numpy()


def last_state(states: Any) -> Float[np.ndarray, " width"] | None:
    is_stream = isinstance(states, torch.Tensor) and states.ndim == 3
    return as_array(states[0, -1]).copy() if is_stream else None


def _stacked(layers: Sequence[Any]) -> Float[np.ndarray, "layers width"] | None:
    states = [state for layer in layers if (state := last_state(layer)) is not None]
    is_stream = len(states) == len(layers) and len({state.shape for state in states}) == 1
    return np.stack(states) if is_stream else None


def _watch(module: Any, stack: ExitStack) -> list[Any]:
    """A list that gets the module's inputs, until `stack` closes."""
    seen: list[Any] = []
    if module is not None:
        stack.enter_context(module.register_forward_pre_hook(lambda _, x: seen.extend(x[:1])))
    return seen


def _is_plain(head: Any) -> bool:
    if type(head) is not torch.nn.Linear or type(head.weight) is not torch.nn.Parameter:
        return False
    # A hook may change what the head gives, so then only its output counts.
    hooked = any(
        getattr(hook, "__name__", "") != "_in_float32" for hook in head._forward_hooks.values()
    )
    return head.weight.is_floating_point() and not head.weight.is_meta and not hooked


@dataclass(frozen=True)
class FinalNorm:
    """RMSNorm or LayerNorm, in the parts that attribution needs: linear(x) / scale(x) + bias."""

    gain: Vector
    bias: Vector
    epsilon: float
    centres: bool

    def linear(self, x: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows width"]:
        return self._centred(x) * self.gain

    def scale(self, x: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows 1"]:
        return np.sqrt(np.square(self._centred(x)).mean(-1, keepdims=True) + self.epsilon)

    def __call__(self, x: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows width"]:
        return self.linear(x) / self.scale(x) + self.bias

    def _centred(self, x: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows width"]:
        return x - x.mean(-1, keepdims=True) if self.centres else x


@dataclass(frozen=True)
class Exposure:
    """What a model exposes, and whether it can resume from a prefix."""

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


def try_out(network: Network, tokens: Tokens, name: str, may_reuse: bool) -> Exposure:
    """`tokens` are a few dozen of any text."""
    tolerance = _ROUGH if network.is_rough else _EXACT
    network.final_norm = _module_before_head(network, tokens)
    whole = _with_all_it_shows(network, tokens)
    _require_causal(network, tokens, whole, tolerance, name)
    square = (len(tokens), len(tokens))
    attends = all(layer.ndim == 3 and layer.shape[1:] == square for layer in whole.attention)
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
        single = network.run(rows[:, start : start + 1], cache)
        network.run(rows[:, :2], network.forked(cache))
        some = network.run(rows[:, start + 1 : -2], cache, keep=_TAIL - 3, attention=attention)
        batch = network.run(np.stack([tokens[-2:], tokens[:2]]), network.forked(cache, 2), keep=2)
    except Exception:  # Each architecture refuses what it cannot do in its own way.
        return False
    resumed = np.concatenate([_rows(single), _rows(some), _rows(batch)])
    pairs = zip(resumed, _rows(whole)[start:], strict=False)
    if not all(_alike(given, wanted, tolerance) for given, wanted in pairs):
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
    epsilon = next((value for value in epsilons if isinstance(value, float)), None)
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


def _rows(result: Pass) -> Float[np.ndarray, "tokens vocabulary"]:
    return as_array(result.log_probs()[0])


def _alike(given: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if given.shape != wanted.shape or not (finite := np.isfinite(wanted)).any():
        return False
    error = np.sqrt(np.square(given[finite] - wanted[finite]).mean())
    return bool(error <= tolerance * wanted[finite].std())
