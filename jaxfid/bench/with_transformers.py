"""The usual ways to score ablations with transformers, in a process of their own."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int

from jaxfid.bench.children import NEW_TOKENS, Query, serve

_CAPTUM_BATCH = 16

Answer = Float[np.ndarray, "sequences reads tokens"]


class Methods:
    def __init__(self, folder: str, dtype: str, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("torch cannot use this accelerator")
        transformers.logging.disable_progress_bar()
        # cuDNN would plan its attention anew for each length, and nearly every length is new.
        torch.backends.cuda.enable_cudnn_sdp(False)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=getattr(torch, dtype), use_safetensors=True
        )
        self.model, self.device = model.to(device).eval().requires_grad_(False), device
        # `make accelerator` takes any release, and older ones ignore the new name without a word.
        is_new = "cache" in inspect.signature(model.forward).parameters
        self.cache_name = "cache" if is_new else "past_key_values"

    def answer(self, name: str, queries: Sequence[Query]) -> list[np.ndarray]:
        return list(map(getattr(self, name), queries))

    @torch.inference_mode()
    def padded(self, query: Query) -> Answer:
        """One padded batch, with the last logits only."""
        return self._batch(query.sequences, query).cpu().numpy()

    @torch.inference_mode()
    def kv_reuse(self, query: Query) -> Answer:
        """Each variant resumes from the original's keys and values, at its first difference."""
        layer_types = getattr(self.model.config.get_text_config(), "layer_types", None)
        if "linear_attention" in (layer_types or ()):
            return self._state_reuse(query)
        cache, by_index = transformers.DynamicCache(), {}
        for index, start in query.forks():
            if not start:
                cache = transformers.DynamicCache()
            elif start < cache.get_seq_length():
                cache.crop(start - cache.get_seq_length())
            by_index[index] = self._resume(query.sequences[index][start:], cache, query)
        return torch.cat([by_index[index] for index in sorted(by_index)]).cpu().numpy()

    @torch.inference_mode()
    def captum(self, query: Query) -> Answer:
        """Captum's feature ablation over a mask of the segments."""
        from captum.attr import FeatureAblation

        originals: list[Any] = []

        def score(masks: Any) -> Any:
            indices = [0 if mask.all() else 1 + int(mask.argmin()) for mask in masks]
            values = self._batch([query.sequences[i] for i in indices], query).flatten(1).cpu()
            originals.extend(row for row, index in zip(values, indices, strict=True) if not index)
            return values

        present = torch.ones(1, len(query.sequences) - 1, dtype=torch.float64)
        drops = FeatureAblation(score).attribute(present, perturbations_per_eval=_CAPTUM_BATCH)
        values = torch.cat([originals[0][None], originals[0] - drops.T])
        return values.reshape(-1, *query.wanted.shape).numpy()

    def autograd(self, query: Query) -> Float[np.ndarray, " length"]:
        """Gradient times input, of the first wanted token's logit less the second's."""
        (tokens,), ((first, second),) = query.sequences, query.wanted
        inputs = self.model.get_input_embeddings()(self._row(tokens)).requires_grad_()
        logits = self.model(inputs_embeds=inputs, logits_to_keep=1, use_cache=False).logits[0, 0]
        (gradient,) = torch.autograd.grad(logits[first] - logits[second], inputs)
        return (gradient.float() * inputs.detach()).sum(-1)[0].cpu().numpy()

    @torch.inference_mode()
    def generate(self, query: Query) -> Int[np.ndarray, "sequences new"]:
        """Greedy replies in one batch. A wanted token ends one, and it is -1 from there on."""
        tokens, mask = self._padded(query.sequences)
        ends = query.wanted[0].tolist()
        self.model.generation_config = transformers.GenerationConfig(
            max_new_tokens=NEW_TOKENS, eos_token_id=ends or None, pad_token_id=0
        )
        replies = self.model.generate(tokens, attention_mask=mask)[:, tokens.shape[1] :].cpu()
        return np.where(np.isin(replies, ends).cumsum(1), -1, replies)

    def _state_reuse(self, query: Query) -> Answer:
        """A recurrent state cannot be cut shorter, so it is copied at each fork in turn."""
        cache, by_index = transformers.DynamicCache(config=self.model.config), {}
        original, done = query.sequences[0], 0
        for index, start in reversed(query.forks()[1:]):
            if start > done:
                self.model.base_model(self._row(original[done:start]), **{self.cache_name: cache})
                done = start
            by_index[index] = self._resume(
                query.sequences[index][start:], copy.deepcopy(cache), query
            )
        by_index[0] = self._resume(original[done:], cache, query)
        return torch.cat([by_index[index] for index in sorted(by_index)]).cpu().numpy()

    def _resume(self, tokens: np.ndarray, cache: Any, query: Query) -> Any:
        options = {self.cache_name: cache, "logits_to_keep": len(query.wanted)}
        output = self.model(self._row(tokens), **options)
        return self._read(output.logits, query)

    def _row(self, tokens: np.ndarray) -> Any:
        return torch.tensor(tokens[None], device=self.device).long()

    def _padded(self, sequences: Sequence[np.ndarray]) -> tuple[Any, Any]:
        """The tokens, padded on the left, and their mask."""
        longest = max(map(len, sequences))
        padded = [np.pad(ids, (longest - len(ids), 0), constant_values=-1) for ids in sequences]
        tokens = torch.tensor(np.stack(padded), device=self.device).long()
        return tokens.clamp(min=0), (tokens >= 0).long()

    def _batch(self, sequences: Sequence[np.ndarray], query: Query) -> Any:
        tokens, mask = self._padded(sequences)
        output = self.model(
            tokens,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=len(query.wanted),
            use_cache=False,
        )
        return self._read(output.logits, query)

    def _read(self, logits: Any, query: Query) -> Any:
        wanted = torch.tensor(query.wanted, device=self.device).long().expand(len(logits), -1, -1)
        return logits.float().log_softmax(-1).gather(-1, wanted).double()


if __name__ == "__main__":
    serve(Methods)
