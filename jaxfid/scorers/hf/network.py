"""A torch model's forward pass, with what it shows of its inside."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int

from jaxfid.scorers.hf.kernels import no_hub_kernels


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
        #: The module before the head, once `exposure` has found it.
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
            normalised, stream = (_watch(one, stack) for one in (self.head, self.final_norm))
            if self.is_rough and _is_plain(self.head):
                stack.enter_context(self.head.register_forward_hook(self._in_float32))
            output = self.model(input_ids=ids, **options)
        return Pass(
            output.logits[:, -keep:],
            output.get("cache"),
            last_state(normalised[-1]) if normalised else None,
            last_state(stream[-1]) if stream else None,
            _stacked((output.get("hidden_states") or ())[:-1]),
            [one[0] for one in output.get("attentions") or () if one is not None],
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
        getattr(one, "__name__", "") != "_in_float32" for one in head._forward_hooks.values()
    )
    return head.weight.is_floating_point() and not head.weight.is_meta and not hooked
