"""Scorers through transformers: of a checkpoint, and of a model that the caller has loaded.

torch is imported only where there is work.
"""

import copy
import hashlib
import json
import sys
import uuid
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Capabilities, Job, ModelInfo, Note, Readout, Score, digest
from jaxfid.core.errors import JaxfidError, first_line, listed, one_of
from jaxfid.engine.tree import Tokens, require_readable
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.runtime import host
from jaxfid.scorers.hf import hub_kernels_allowed, is_loaded_model, no_hub_kernels
from jaxfid.scorers.local.base import CheckpointScorer, WeightsScorer
from jaxfid.scorers.local.fingerprint import METHOD, corrected_signals, through_transformers
from jaxfid.scorers.local.tokenizer import prepared
from jaxfid.scorers.local.tokens import PromptEncoder
from jaxfid.scorers.local.variants import Variants

if TYPE_CHECKING:
    from jaxfid.scorers.hf.network import Network
    from jaxfid.scorers.hf.walk import Walk
    from jaxfid.store.store import Store

_TRIAL = "The harbour froze in 1912, and the ferry stayed at its quay for 41 days. Did it run?"
_TRIAL_TOKENS = 24
#: The context of a model whose config sets none, such as a recurrent one.
_ANY_LENGTH = 1 << 30
#: These run on kernels from the hub, unless they are unpacked on loading.
_UNPACKED = ("mxfp4", "fp8")


class Shape(NamedTuple):
    architecture: str
    context: int
    vocabulary: int

    @classmethod
    def of(cls, config: Any) -> "Shape":
        text = config.get_text_config()
        names = ("max_position_embeddings", "max_seq_len")
        limits = (getattr(text, name, None) or 0 for name in names)
        context = next((limit for limit in limits if limit > 0), _ANY_LENGTH)
        return cls(config.model_type.removesuffix("_text"), context, text.vocab_size)


class TorchScorer(WeightsScorer):
    """What the two share."""

    _walk: "Walk | None" = None

    @property
    @abstractmethod
    def config(self) -> Shape: ...

    @abstractmethod
    def _network(self) -> "Network":
        """Around the torch model, which is loaded if need be."""

    @property
    def capabilities(self) -> Capabilities:
        if self._walk is not None and not self._walk.network.has_states:
            return replace(super().capabilities, unembedding=None)
        return super().capabilities

    def load(self) -> "Walk":
        if self._walk is None:
            network = self._network()
            from jaxfid.scorers.hf.walk import Walk

            with network.running():
                network.try_out(self._trial_tokens())
            self._walk = Walk(network)
        return self._walk

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        walk = self.load()
        from jaxfid.scorers.hf.scoring_pass import tree_scores

        variants = Variants(self.encoder, readout, self.config)
        text_of = cache(self.encoder.text_of)
        with closing(variants.trees(jobs)) as trees:
            for tree in trees:
                with walk.network.running():
                    scores = tree_scores(walk, tree, readout, text_of, self._seed)
                yield from scores
        yield from variants.refused

    def unembedding_rows(
        self, tokens: Int[np.ndarray, " tokens"]
    ) -> Float[np.ndarray, "tokens width"]:
        with (network := self.load().network).running():
            return network.unembedding_rows(tokens)

    def close(self) -> None:
        self._walk = None

    def _activations(self, sequences: list[Tokens]) -> Sequence[np.ndarray]:
        require_readable(sequences, self.config.context, self.config.vocabulary)
        with (walk := self.load()).network.running():
            from jaxfid.scorers.hf.scoring_pass import activations

            return activations(walk, sequences)

    def _greedy(
        self, prompts: Sequence[Tokens], limits: Sequence[int], ends: Collection[int]
    ) -> Iterator[list[int]]:
        walk = self.load()
        for tokens, limit in zip(prompts, limits, strict=True):
            with walk.network.running():
                reply = walk.greedy(tokens, limit, ends)
            yield reply

    def _describe_weights(self, readout: Readout) -> ModelInfo:
        architecture = self.config.architecture
        details: dict[str, Any] = {"engine": "transformers", "architecture": architecture}
        if (walk := self._walk) is None:
            return ModelInfo(architecture, open_weights=True, details=details)
        network, model = walk.network, walk.network.inner
        details |= {
            "transformers": self._release,
            "layers": network.depth,
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": str(model.device),
            "reuses_prefix": network.reuse_up_to > 0,
            "unexposed": sorted(signal.name for signal in network.unexposed()),
        }
        if method := getattr(model, "quantization_method", None):
            details["quantisation"] = str(getattr(method, "value", method))
        parameters, notes = model.num_parameters(), tuple(_caveats(walk))
        return ModelInfo(architecture, True, parameters, notes=notes, details=details)

    @property
    def _release(self) -> str:
        return version("transformers")

    def _trial_tokens(self) -> Tokens:
        return np.resize(self.encoder.encode_text(_TRIAL), _TRIAL_TOKENS) % self.config.vocabulary


class HfScorer(CheckpointScorer, TorchScorer):
    """`hf:ID`: a checkpoint that transformers loads. None of the checkpoint's own code is run."""

    def __init__(self, model: ModelSettings, settings: Settings, store: "Store") -> None:
        # No trial is made through transformers, so `auto` is exact.
        dtype = "bfloat16" if (model.dtype or settings.dtype) == "bfloat16" else "float32"
        super().__init__(model, dtype, store)

    @cached_property
    def config(self) -> Shape:
        shape, adapter = Shape.of(self._read_config()), self.checkpoint.adapter
        return shape._replace(vocabulary=(adapter and adapter.vocabulary) or shape.vocabulary)

    def fingerprint(self) -> str:
        return through_transformers(super().fingerprint(), self._release)

    def check(self) -> None:
        """Refuses what can be refused without the weights."""
        adapter = self.checkpoint.adapter
        for package in ("torch", "peft") if adapter else ("torch",):
            if find_spec(package) is None:
                raise JaxfidError(
                    f"{self.name} runs through transformers, which needs {package}. Install it "
                    "with `pip install 'jaxfid[hf]'`."
                )
        if adapter:
            _ = adapter.weights  # Without them, transformers would fall back on a pickle.
        config = self._read_config()
        if other := getattr(config, "transformers_weights", None):
            raise JaxfidError(
                f"The config.json of {self.name} takes its weights from {other}, and jaxfid reads "
                "only model.safetensors or its shards. Remove the field transformers_weights."
            )
        self._loader(config)

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        self.check()
        super().prepare(jobs, readout)

    def describe(self, readout: Readout) -> ModelInfo:
        info = super().describe(readout)
        if not getattr(self._read_config(), "auto_map", None):
            return info
        text = "its config names code of its own, and transformers' own is run instead"
        return replace(info, notes=(*info.notes, Note("remote_code_ignored", text)))

    def close(self) -> None:
        if self._walk is not None:
            super().close()
            host.release_memory()
            if (accelerator := sys.modules["torch"].accelerator).is_available():
                accelerator.empty_cache()

    @property
    def _release(self) -> str:
        """The hub's kernels round activations too, so their scores are stored apart."""
        return version("transformers") + ("+kernels" if hub_kernels_allowed() else "")

    def _fetch_weights(self) -> None:
        if not self.checkpoint.at_hand:
            self.check()

    def _read_config(self) -> Any:
        import transformers

        if self.checkpoint.is_orbax:
            raise JaxfidError(f"command=convert wrote {self.model.source}. Name it without `hf:`.")
        folder = self.checkpoint.folder
        try:
            fields, _ = transformers.PreTrainedConfig.get_config_dict(folder)
            if (kind := fields.get("model_type")) in transformers.CONFIG_MAPPING:
                return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers validates configs with many error types.
            raise JaxfidError(
                f"Cannot read {folder / 'config.json'}: {first_line(error)}"
            ) from None
        own_code = (
            " It asks for remote code, which jaxfid never runs. If you trust that code, load the "
            "model yourself and pass it to the Python API."
        )
        raise JaxfidError(
            f"transformers {transformers.__version__} does not know the model_type {kind!r} of "
            f"{self.name}. A newer one may.{own_code if fields.get('auto_map') else ''}"
        )

    def _loader(self, config: Any) -> Any:
        """A model that reads images too keeps the class, and the names, that it was saved with."""
        import transformers

        saved_as = getattr(config, "architectures", None) or []
        multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not config.is_encoder_decoder:
            if multimodal and (multimodal.__name__ in saved_as or not causal):
                return transformers.AutoModelForImageTextToText
            if causal:
                return transformers.AutoModelForCausalLM
        raise JaxfidError(
            f"{self.name} is a {config.model_type} model, and not a causal language model. Choose "
            "one that writes text on from a prompt."
        )

    def _network(self) -> "Network":
        self.check()
        from jaxfid.scorers.hf.network import Network

        self.checkpoint.weight_files()
        try:
            with no_hub_kernels():
                return Network(self._with_adapter(self._base_model()), self.name)
        except JaxfidError:
            raise
        except Exception as error:  # Each quantiser, and PEFT, fail in their own ways.
            raise JaxfidError(
                f"transformers cannot load {self.name}: {first_line(error)}"
            ) from None

    def _base_model(self) -> Any:
        config = self._read_config()
        quantisation = getattr(config, "quantization_config", None) or {}
        if quantisation.get("quant_method") in _UNPACKED and not hub_kernels_allowed():
            quantisation["dequantize"] = True
        model, report = self._loader(config).from_pretrained(
            self.checkpoint.folder,
            config=config,
            dtype=self.dtype,
            device_map="auto" if sys.modules["torch"].accelerator.is_available() else None,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        # transformers only warns of these, and fills what is missing with random numbers.
        for key, problem in (
            ("missing_keys", "lacks the tensors"),
            ("mismatched_keys", "has other shapes than its config implies for"),
            ("unexpected_keys", "has tensors that its architecture does not use:"),
        ):
            if names := sorted(name if isinstance(name, str) else name[0] for name in report[key]):
                raise JaxfidError(
                    f"{self.name} {problem} {listed(names, 4)}. Its weights and its config.json "
                    "are not from the same language model."
                )
        return model

    def _with_adapter(self, model: Any) -> Any:
        """transformers has itself applied an adapter that lies beside the weights."""
        adapter = self.checkpoint.adapter
        if adapter is None or adapter.folder == self.checkpoint.folder:
            return model
        import peft

        if self.config.vocabulary != Shape.of(model.config).vocabulary:
            model.resize_token_embeddings(self.config.vocabulary, mean_resizing=False)
        folder = adapter.weights.parent
        return peft.PeftModel.from_pretrained(model, folder, strict_adapter_check="error")


class TransformersScorer(TorchScorer):
    """Scores a loaded model, on its own devices and in its own precision. It is left as it was.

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
        base = self._source or model.config.model_type
        self.name = name or (f"{base}+{adapters}" if adapters else base)
        self._nonce, self._tried = uuid.uuid4().hex, ("", False)
        self._network()  # Refuses what it cannot run.

    @property
    def config(self) -> Shape:
        return Shape.of(self.model.config)

    @cached_property
    def encoder(self) -> PromptEncoder:
        if self._tokenizer is not None:
            tokenizer = prepared(copy.deepcopy(self._tokenizer), self.name)
            return self._fitting(PromptEncoder(Path(), self.name, self._template, tokenizer))
        if not self._source:
            raise JaxfidError(
                f"{self.name} came from no checkpoint, so its tokenizer is unknown. Give both, as "
                "TransformersScorer(model, tokenizer)."
            )
        folder = Checkpoint(self._source, tokenizer_id=self._source).tokenizer_folder
        return self._fitting(PromptEncoder(folder, self.name, self._template))

    def load(self) -> "Walk":
        """Nothing that came of the model is kept if it has changed since the last call."""
        if self._tried != (state := (self._behaviour(), _has_hooks(self.model))):
            self._walk, self._tried = None, state
        walk = super().load()
        walk.forget()  # The trial's tokens do not show a change to another token's embedding.
        return walk

    def fingerprint(self) -> str:
        """Taken anew each time, since the model may have been trained since."""
        tokenizer = self.encoder.tokenizer
        weights = None if _has_hooks(self.model) else _hash_of_tensors(self.model)
        settings = self.model.config.to_dict(), tokenizer.special_tokens_map
        return digest(
            [
                *("transformers", METHOD, *corrected_signals()),
                *(weights or self._nonce, self._behaviour()),
                *(self.encoder.backend.to_str(), tokenizer.chat_template, self._template),
                json.dumps(settings, default=str),
            ]
        )

    def describe(self, readout: Readout) -> ModelInfo:
        info = super().describe(readout)
        return replace(info, details={"id": self._source, **info.details})

    def _network(self) -> "Network":
        from jaxfid.scorers.hf.network import Network

        network = Network(self.model, self.name)
        if _has_hooks(self.model):
            network.reuse_up_to = 0  # A hook may count positions, from the start of each pass.
        return network

    def _behaviour(self) -> str:
        """What it does shows changes that no tensor holds too, such as a disabled adapter."""
        with (network := self._network()).running():
            logits = network.run(self._trial_tokens()[None]).logits
        return hashlib.sha256(logits.float().cpu().numpy().tobytes()).hexdigest()

    def _generation_configs(self) -> list[dict[str, Any]]:
        return [self.model.config.to_dict(), self.model.generation_config.to_dict()]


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


def _caveats(walk: "Walk") -> Iterator[Note]:
    network = walk.network
    if network.is_rough:
        yield Note(
            "rounding_unmeasured",
            "it is quantised or runs in less than float32, and how far that rounding moves its "
            "scores was not measured",
        )
    if not network.heads:
        yield Note(
            "no_attention", "it gives no attention weights, so its attention signals are null"
        )
    elif network.attending_layers < (depth := network.depth or 0):
        yield Note(
            "partial_attention",
            f"its attention signals come from the {network.attending_layers} of its {depth} "
            "layers that attend",
        )
    if walk.skipped_attention:
        yield Note(
            "attention_too_large",
            "its longest prompts have too many attention weights to hold, so theirs are null",
        )
    if not network.has_states:
        yield Note(
            "no_states", "it does not show what its head reads, so its internal signals are null"
        )
    elif not network.plain_logits:
        yield Note(
            "capped_logits",
            "its logits are scaled or capped after the head, and the readout direction and the "
            "lens explain them before that",
        )
