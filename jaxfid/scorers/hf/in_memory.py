"""A transformers or PEFT model that the caller has loaded. It is left as it was found."""

import copy
import hashlib
import json
import uuid
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxfid.core import ModelInfo, Readout, digest
from jaxfid.core.errors import JaxfidError, one_of
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.hf.recognising import is_loaded_model
from jaxfid.scorers.hf.scorer import Shape, TorchScorer, refuse_virtual_tokens
from jaxfid.scorers.local.fingerprint import METHOD, corrected_signals
from jaxfid.scorers.local.tokenizer_files import prepared
from jaxfid.scorers.local.tokens import PromptEncoder


class TransformersScorer(TorchScorer):
    """Scores a loaded model, on its own devices and in its own precision.

    Without a `tokenizer`, that of the checkpoint that the model came from is used.
    """

    def __init__(
        self, model: Any, tokenizer: Any = None, *, name: str | None = None, template: str = "auto"
    ) -> None:
        one_of("template", template, "auto", "plain", "raw")
        if not is_loaded_model(model):
            raise JaxfidError(f"{model!r:.80} is no transformers model. Give a loaded one.")
        if model.config.is_encoder_decoder or not model.can_generate():
            raise JaxfidError(
                f"A {type(model).__name__} is not a causal language model. Load it with "
                "AutoModelForCausalLM."
            )
        self.model, self._tokenizer, self._template = model, tokenizer, template
        self._source = model.config.name_or_path
        adapters = "+".join(getattr(model, "peft_config", ()))
        own = self._source or model.config.model_type
        self.name = name or (f"{own}+{adapters}" if adapters else own)
        refuse_virtual_tokens(model, self.name)
        self._nonce = uuid.uuid4().hex

    @property
    def config(self) -> Shape:
        return Shape.of(self.model.config)

    @cached_property
    def encoder(self) -> PromptEncoder:
        if self._tokenizer is not None:
            own = prepared(copy.deepcopy(self._tokenizer), self.name)
            return self._fitting(PromptEncoder(Path(), self.name, self._template, own))
        if not self._source:
            raise JaxfidError(
                f"{self.name} came from no checkpoint, so its tokenizer is unknown. Give both, as "
                "TransformersScorer(model, tokenizer)."
            )
        folder = Checkpoint(self._source, tokenizer_id=self._source).tokenizer_folder
        return self._fitting(PromptEncoder(folder, self.name, self._template))

    def fingerprint(self) -> str:
        """Taken anew each time, since the model may have been trained since."""
        from jaxfid.scorers.hf.network import Network, as_array

        network, tokenizer = Network(self.model), self.encoder.tokenizer
        with self._failures_named(), network.running():
            # What it does shows changes that no tensor holds, such as a disabled adapter.
            behaviour = as_array(network.run(self._trial_tokens()[None]).logits).tobytes()
        weights = None if _has_hooks(self.model) else _hash_of_tensors(self.model)
        settings = self.model.config.to_dict(), tokenizer.special_tokens_map
        return digest(
            [
                *("transformers", METHOD, *corrected_signals()),
                *(weights or self._nonce, hashlib.sha256(behaviour).hexdigest()),
                *(self.encoder.backend.to_str(), tokenizer.chat_template, self._template),
                json.dumps(settings, default=str),
            ]
        )

    def describe(self, readout: Readout) -> ModelInfo:
        info = super().describe(readout)
        return replace(info, details={"id": self._source, **info.details})

    def _model(self) -> Any:
        return self.model

    def _may_reuse(self, model: Any) -> bool:
        """A hook may count positions, which a resumed pass would count from its own start."""
        return super()._may_reuse(model) and not _has_hooks(model)

    def _seed(self) -> int:
        return int(digest(self.name)[:8], 16)

    def _end_tokens(self) -> set[int]:
        from jaxfid.scorers.local.replies import end_tokens_in

        configs = (self.model.config, self.model.generation_config)
        return end_tokens_in(self.encoder, [one.to_dict() for one in configs])


def _has_hooks(model: Any) -> bool:
    """Those that transformers and PEFT install change no result."""
    return any(
        not str(getattr(hook, "__module__", "")).startswith(("transformers.", "peft."))
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


def _hash_of_tensors(model: Any) -> str | None:
    """None if a tensor's bytes cannot be read, as when it was offloaded."""
    import torch

    hashed = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.is_quantized:
            return None
        hashed.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        hashed.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()
