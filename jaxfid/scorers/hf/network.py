"""A torch model's forward pass, and what it shows of its inside, which is found by trying."""

import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int

from jaxfid.core import Signal
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.engine.tree import Tokens
from jaxfid.scorers.hf import no_hub_kernels
from jaxfid.signals import internals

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


class Network:
    def __init__(self, model: Any, name: str) -> None:
        adapters = getattr(model, "peft_config", {}).values()
        if any(adapter.is_prompt_learning or adapter.is_adaption_prompt for adapter in adapters):
            raise JaxfidError(
                f"The adapter of {name} adds virtual tokens, which no segment or signal can "
                "account for. Use an adapter that changes the weights, such as a LoRA."
            )
        self.model, self.name = model, name
        self.inner = inner = model.get_base_model() if hasattr(model, "peft_type") else model
        self.head = inner.get_output_embeddings()
        self.depth = getattr(inner.config.get_text_config(), "num_hidden_layers", None)
        #: Whether its arithmetic is coarser than float32.
        self.is_rough = getattr(inner, "is_quantized", False) or inner.dtype.itemsize < 4
        self._takes_logits_to_keep = "logits_to_keep" in inspect.signature(inner.forward).parameters
        #: The longest sequence that may resume from a prefix's cache. With 0, each is run whole.
        self.reuse_up_to = _rotation_holds_to(inner.config)
        # An activated LoRA looks for its trigger in the tokens that a pass is given.
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            self.reuse_up_to = 0
        # `try_out` finds the rest.
        #: The layers that give attention weights, and their heads in all.
        self.attending_layers = self.heads = 0
        #: Whether the head's input is known, and whether the logits are just the head's output.
        self.has_states = self.plain_logits = False
        #: Whether it gives each layer's input, as a plain residual stream.
        self.has_layers = False
        self.norm: FinalNorm | None = None
        self._norm_module: Any = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """No dropout, no gradients, and attention that shows its weights. All is then put back."""
        config, training = self.inner.config, [m for m in self.model.modules() if m.training]
        attention = {"": config._attn_implementation} | {
            key: part._attn_implementation
            for key in config.sub_configs
            if (part := getattr(config, key, None)) is not None
        }
        try:
            with no_hub_kernels(), torch.no_grad(), ExitStack() as stack:
                if attention[""] != "eager":
                    self.inner.set_attn_implementation("eager")
                    stack.callback(self.inner.set_attn_implementation, attention)
                for module in training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
                yield
        except (RuntimeError, MemoryError, ImportError, ValueError) as error:
            raise JaxfidError(
                f"{self.name} failed in transformers: {first_line(error)} If a GPU's memory ran "
                "out, set XLA_PYTHON_CLIENT_PREALLOCATE=false, so that JAX leaves room for torch."
            ) from error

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
            if self.is_rough and _is_plain(self.head):
                in_float32 = partial(_head_in_float32, self._affine[0])
                stack.enter_context(self.head.register_forward_hook(in_float32))
            normalised, stream = (_watch(part, stack) for part in (self.head, self._norm_module))
            output = self.model(input_ids=ids, **options)
        return Pass(
            output.logits[:, -keep:],
            output.get("cache"),
            _last_state(normalised[-1]),
            _last_state(stream[-1]),
            _stacked((output.get("hidden_states") or ())[:-1]),
            [layer[0] for layer in output.get("attentions") or () if layer is not None],
        )

    def unembedding_rows(self, tokens: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n width"]:
        return as_array(self._affine[0][torch.tensor(tokens, dtype=torch.long)])

    def lens(self, normalised: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows _"]:
        """The log-probabilities that the head gives for these states."""
        table, bias = self._affine
        states = torch.tensor(normalised, dtype=torch.float32, device=table.device)
        return as_array((states @ table.T + bias).log_softmax(-1))

    def try_out(self, tokens: Tokens) -> None:
        """Finds what it shows, and whether it can resume. `tokens` are a few dozen of any text."""
        self._norm_module = self._norm_before_head(tokens)
        try:
            whole = self.run(tokens[None], keep=len(tokens), layers=True, attention=True)
        except (TypeError, ValueError, NotImplementedError):
            whole = self.run(tokens[None], keep=len(tokens))
        changed = np.concatenate([tokens[:-_TAIL], tokens[:_TAIL]])
        log_probs, others = _rows(whole), _rows(self.run(changed[None], keep=len(tokens)))
        before, after = log_probs[:-_TAIL], others[:-_TAIL]
        if np.isfinite(before).any() and not self._alike(after, before):
            raise JaxfidError(
                f"What {self.name} predicts at a token depends on the tokens after it, or on "
                "chance. Use a causal language model."
            )
        if all(layer.shape[1:] == (len(tokens), len(tokens)) for layer in whole.attention):
            self.attending_layers, self.heads = len(whole.attention), sum(map(len, whole.attention))
        if self.reuse_up_to and not self._resumes(tokens, log_probs):
            self.reuse_up_to = 0
        if whole.normalised is None or not hasattr(self.head, "in_features"):
            return
        self.has_states = True
        self.plain_logits = self._alike(self.lens(whole.normalised[None]), log_probs[-1:])
        if (stream := whole.stream) is not None:
            self.norm = self._final_norm(stream, whole.normalised)
            if self.norm and whole.hidden is not None and whole.hidden[-1].shape == stream.shape:
                # Some models list each layer's output instead, and so lack the embedding.
                self.has_layers = not np.array_equal(whole.hidden[-1], stream)

    def unexposed(self) -> set[Signal]:
        """transformers does not give the sublayers' outputs, so there is never any DLA."""
        groups = (
            ((internals.DLA_EMBEDDING, internals.DLA_ATTENTION, internals.DLA_MLP), False),
            (internals.OF_ATTENTION, self.heads),
            (internals.OF_THE_RESIDUAL, self.has_states),
            ((internals.DIRECT, internals.INDIRECT), self.norm),
            (internals.OF_LAYERS, self.has_layers),
            ((internals.LENS_KL,), self.plain_logits),
        )
        return {signal for group, is_shown in groups if not is_shown for signal in group}

    @cached_property
    def _affine(self) -> tuple[Any, Any]:
        """The head's matrix and bias. One that is quantised or adapted is asked for each column."""
        width = self.head.in_features
        (bias,) = self._through(self.head, np.zeros((1, width), np.float32))
        if _is_plain(self.head):
            return self.head.weight.detach().float(), bias.to(self.head.weight.device)
        columns = self._through(self.head, np.eye(width, dtype=np.float32))
        return columns.T - bias[:, None], bias

    def _through(self, module: Any, x: Float[np.ndarray, "rows width"]) -> Any:
        """What one of the model's modules makes of `x`."""
        inputs = torch.tensor(x[None], dtype=self.inner.dtype, device=self.inner.device)
        weight = getattr(module, "weight", None)
        if isinstance(weight, torch.Tensor) and not weight.is_meta:
            inputs = inputs.to(weight.device)
        return module(inputs)[0].float().cpu()

    def _resumes(self, tokens: Tokens, log_probs: Float[np.ndarray, "tokens vocabulary"]) -> bool:
        """Tries every move of the walk: one more token, a copy, several more, and a batch."""
        start, rows, attends = len(tokens) - _TAIL, tokens[None], bool(self.heads)
        try:
            if (cache := self.run(rows[:, :start], caching=True).cache) is None:
                return False
            single = self.run(rows[:, start : start + 1], cache)
            self.run(rows[:, :2], forked(cache))
            some = self.run(rows[:, start + 1 : -2], cache, keep=_TAIL - 3, attention=attends)
            batch = self.run(np.stack([tokens[-2:], tokens[:2]]), forked(cache, 2), keep=2)
        except Exception:  # Each architecture refuses what it cannot do in its own way.
            return False
        resumed = np.concatenate([_rows(single), _rows(some), _rows(batch)])
        is_exact = all(map(self._alike, resumed, log_probs[start:]))
        return is_exact and (not attends or len(some.attention) == self.attending_layers)

    def _norm_before_head(self, tokens: Tokens) -> Any:
        """The last norm to run, if its output is what the head reads."""
        outputs: list[tuple[Any, Any]] = [(None, None)]

        def note(module: Any, _: Any, output: Any) -> None:
            outputs.append((module, _last_state(output)))

        with ExitStack() as stack:
            for module in self.inner.modules():
                if "norm" in type(module).__name__.lower():
                    stack.enter_context(module.register_forward_hook(note))
            normalised = self.run(tokens[None]).normalised
        module, output = outputs[-1]
        return module if normalised is not None and np.array_equal(output, normalised) else None

    def _final_norm(self, stream: Vector, normalised: Vector) -> FinalNorm | None:
        """Its parts, from its outputs for three vectors. They must then give the real one's."""
        module = self._norm_module
        epsilons = (getattr(module, name, None) for name in ("eps", "variance_epsilon", "epsilon"))
        if (epsilon := next((eps for eps in epsilons if isinstance(eps, float)), None)) is None:
            return None
        ones, signs = np.ones_like(stream), np.resize(np.array([1, -1], np.float32), len(stream))
        bias, level, varied = as_array(self._through(module, np.stack([0 * ones, ones, signs])))
        centres = bool(np.abs(level - bias).max() < 0.01 * np.abs(varied - bias).max())
        unit = FinalNorm(ones, 0 * ones, epsilon, centres)
        norm = FinalNorm((varied - bias) / unit(signs), bias, epsilon, centres)
        return norm if self._alike(norm(stream), normalised) else None

    def _alike(self, given: np.ndarray, wanted: np.ndarray) -> bool:
        if given.shape != wanted.shape or not (finite := np.isfinite(wanted)).any():
            return False
        error = np.sqrt(np.square(given[finite] - wanted[finite]).mean())
        return bool(error <= (_ROUGH if self.is_rough else _EXACT) * wanted[finite].std())


def forked(cache: Any, rows: int = 1) -> Any:
    """A copy to go on from. Copying serves recurrent states too, which cannot be cut back."""
    cache = copy.deepcopy(cache)
    if rows > 1:
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
    return cache


def as_array(tensor: Any) -> Float[np.ndarray, "..."]:
    return tensor.detach().float().cpu().numpy()


def _last_state(states: Any) -> Float[np.ndarray, " width"] | None:
    is_stream = isinstance(states, torch.Tensor) and states.ndim == 3
    return as_array(states[0, -1]).copy() if is_stream else None


def _stacked(layers: Sequence[Any]) -> Float[np.ndarray, "layers width"] | None:
    states = [state for layer in layers if (state := _last_state(layer)) is not None]
    is_stream = len(states) == len(layers) and len({state.shape for state in states}) == 1
    return np.stack(states) if is_stream else None


def _watch(module: Any, stack: ExitStack) -> list[Any]:
    """A list that gets the module's inputs, until `stack` closes."""
    seen: list[Any] = [None]
    if module is not None:
        stack.enter_context(module.register_forward_pre_hook(lambda _, x: seen.extend(x[:1])))
    return seen


def _is_plain(head: Any) -> bool:
    """A hook may change what the head gives, so then only its output counts."""
    if type(head) is not torch.nn.Linear or type(head.weight) is not torch.nn.Parameter:
        return False
    return head.weight.is_floating_point() and not (head.weight.is_meta or head._forward_hooks)


def _head_in_float32(table: Any, head: Any, inputs: tuple[Any, ...], output: Any) -> Any:
    """In bfloat16, logits near 20 are multiples of 1/8, which hides small attributions."""
    logits = inputs[0].to(table) @ table.T
    return (logits if head.bias is None else logits + head.bias).to(output.device)


def _rows(result: Pass) -> Float[np.ndarray, "tokens vocabulary"]:
    return as_array(result.log_probs()[0])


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
