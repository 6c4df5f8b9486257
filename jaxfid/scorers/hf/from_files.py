"""`hf:ID`: a checkpoint that transformers loads. None of the checkpoint's own code is run."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from jaxfid.config.model import ModelSettings
from jaxfid.config.settings import Settings
from jaxfid.core import Job, ModelInfo, Readout
from jaxfid.core.errors import JaxfidError, first_line, listed
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.runtime import devices
from jaxfid.scorers.hf.kernels import hub_kernels_allowed, no_hub_kernels
from jaxfid.scorers.hf.scorer import Shape, TorchScorer, require_package
from jaxfid.scorers.local.fingerprint import fingerprint_of, through_transformers, weights_hash
from jaxfid.scorers.local.tokens import PromptEncoder

if TYPE_CHECKING:
    from jaxfid.store.store import Store

#: These run on kernels from the hub, unless they are unpacked on loading.
_UNPACKED = ("mxfp4", "fp8")


class HfScorer(TorchScorer):
    def __init__(self, model: ModelSettings, settings: Settings, store: "Store") -> None:
        self.name, self.model, self.store = model.name, model, store
        self.checkpoint = Checkpoint.of(model)
        # No trial is made through transformers, so `auto` is exact.
        self.dtype = "bfloat16" if (model.dtype or settings.dtype) == "bfloat16" else "float32"

    @cached_property
    def config(self) -> Shape:
        shape, adapter = Shape.of(self._read_config()), self.checkpoint.adapter
        return shape._replace(vocabulary=(adapter and adapter.vocabulary) or shape.vocabulary)

    @cached_property
    def encoder(self) -> PromptEncoder:
        folder = self.checkpoint.tokenizer_folder
        return self._fitting(PromptEncoder(folder, self.name, self.model.template))

    def fingerprint(self) -> str:
        if not self.checkpoint.at_hand:
            self.check()
        files = fingerprint_of(self.checkpoint, self.store, self.model.template, self.dtype)
        return through_transformers(files, self._runner)

    def check(self) -> None:
        """Refuses what can be refused without the weights."""
        require_package("torch", self.name)
        if adapter := self.checkpoint.adapter:
            require_package("peft", self.name)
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
        details = {"id": self.model.id, "dtype": self.dtype, **self.checkpoint.origins()}
        ran = {"transformers": self._runner} if "transformers" in info.details else {}
        notes = [*info.notes, *self.checkpoint.notes()]
        if getattr(self._read_config(), "auto_map", None):
            notes.append("its config names code of its own, and transformers' own is run instead")
        return replace(
            info,
            family=self.model.family or info.family,
            open_weights=self.model.open_weights is not False,
            notes=tuple(notes),
            details={**details, **info.details, **ran},
        )

    def close(self) -> None:
        if self._walk is not None:
            super().close()
            devices.release_host_memory()
            if self._accelerated:
                sys.modules["torch"].accelerator.empty_cache()

    @cached_property
    def _accelerated(self) -> bool:
        require_package("torch", self.name)
        import torch

        return torch.accelerator.is_available()

    @property
    def _runner(self) -> str:
        """The hub's kernels round activations too, so their scores are stored apart."""
        return version("transformers") + ("+kernels" if hub_kernels_allowed() else "")

    def _seed(self) -> int:
        return int(weights_hash(self.checkpoint, self.store)[:8], 16)

    def _end_tokens(self) -> set[int]:
        from jaxfid.scorers.local.replies import end_tokens

        return end_tokens(self.encoder, self.checkpoint.folder)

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

    def _model(self) -> Any:
        self.check()
        self.checkpoint.weight_files()
        config = self._read_config()
        quantisation = getattr(config, "quantization_config", None) or {}
        if quantisation.get("quant_method") in _UNPACKED and not hub_kernels_allowed():
            quantisation["dequantize"] = True
        try:
            with no_hub_kernels():
                return self._with_adapter(self._base_model(config))
        except JaxfidError:
            raise
        except Exception as error:  # Each quantiser, and PEFT, fail in their own ways.
            raise JaxfidError(
                f"transformers cannot load {self.name}: {first_line(error)}"
            ) from None

    def _base_model(self, config: Any) -> Any:
        model, report = self._loader(config).from_pretrained(
            self.checkpoint.folder,
            config=config,
            dtype=self.dtype,
            device_map="auto" if self._accelerated else None,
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
            if names := sorted(one if isinstance(one, str) else one[0] for one in report[key]):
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
