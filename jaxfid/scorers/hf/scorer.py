"""What the two scorers through transformers share. torch is imported only where there is work."""

import importlib.util
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import (
    Ablations,
    Capabilities,
    Conversation,
    Generated,
    Job,
    ModelInfo,
    Readout,
    Score,
    Variant,
)
from jaxfid.core.errors import JaxfidError, first_line
from jaxfid.engine.tree import Tokens, require_readable
from jaxfid.scorers.hf.description import described
from jaxfid.scorers.local.base import WeightsScorer
from jaxfid.scorers.local.fingerprint import METHOD
from jaxfid.scorers.local.variants import Variants

if TYPE_CHECKING:
    from jaxfid.scorers.hf.walk import Walk

_TRIAL = "The harbour froze in 1912, and the ferry stayed at its quay for 41 days. Did it run?"
_TRIAL_TOKENS = 24
#: The context of a model whose config sets none, such as a recurrent one.
_ANY_LENGTH = 1 << 30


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
    _walk: "Walk | None" = None

    @property
    @abstractmethod
    def config(self) -> Shape: ...

    @abstractmethod
    def _model(self) -> Any:
        """The torch model, loaded if need be."""

    @abstractmethod
    def _seed(self) -> int:
        """For the lens's random directions."""

    @abstractmethod
    def _end_tokens(self) -> set[int]: ...

    @property
    def capabilities(self) -> Capabilities:
        if self._walk is not None and not self._walk.exposure.has_states:
            return replace(super().capabilities, unembedding=None)
        return super().capabilities

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        self._check_labels(readout)

    def load(self) -> "Walk":
        if self._walk is None:
            require_package("torch", self.name)
            from jaxfid.scorers.hf.exposure import exposure_of
            from jaxfid.scorers.hf.network import Network
            from jaxfid.scorers.hf.walk import Walk

            network, tokens = Network(self._model()), self._trial_tokens()
            refuse_virtual_tokens(network.model, self.name)
            with self._failures_named(), network.running():
                exposure = exposure_of(network, tokens, self.name, self._may_reuse(network.model))
            self._walk = Walk(network, exposure)
        return self._walk

    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]:
        self.load()
        from jaxfid.scorers.hf.sweep import scores_of_tree

        variants = Variants(self.encoder, readout, self.config)
        text_of, seed = cache(self.encoder.text_of), self._seed()
        with closing(variants.trees(jobs)) as trees:
            for tree in trees:
                with self._running() as walk:
                    scores = scores_of_tree(walk, tree, readout, text_of, seed)
                yield from scores
        yield from variants.refused

    def ablate(self, prompt: Conversation, edits: Sequence[Variant]) -> Ablations:
        variants = (None, *edits)
        tokens = self.encoder.encode_many([prompt.edited(variant) for variant in variants])
        require_readable(tokens, self.config.context, self.config.vocabulary)
        with self._running() as walk:
            from jaxfid.scorers.hf.sweep import ablations

            return ablations(walk, variants, tokens)

    def generate(self, prompts: Sequence[Conversation], max_tokens: int) -> Iterator[Generated]:
        from jaxfid.scorers.local.replies import greedy_replies

        def decode(
            sequences: Sequence[Tokens], limits: Sequence[int], ends: Collection[int]
        ) -> Iterator[list[int]]:
            for tokens, limit in zip(sequences, limits, strict=True):
                with self._running() as walk:
                    reply = walk.greedy(tokens, limit, ends)
                yield reply

        context, ends = self.config.context, self._end_tokens()
        yield from greedy_replies(decode, context, ends, self.encoder, prompts, max_tokens)

    def unembedding_rows(
        self, tokens: Int[np.ndarray, " tokens"]
    ) -> Float[np.ndarray, "tokens width"]:
        with self._running() as walk:
            return walk.network.unembedding_rows(tokens)

    def describe(self, readout: Readout) -> ModelInfo:
        read, notes = self._how_it_is_read(readout)
        details = {"kind": "local", "engine": "transformers", "method": METHOD, **read}
        info = ModelInfo(
            family=self.config.architecture,
            open_weights=True,
            instruct=not self.encoder.format.plain,
            notes=tuple(notes),
            details=details | {"architecture": self.config.architecture},
        )
        return described(info, self._walk) if self._walk else info

    def close(self) -> None:
        self._walk = None

    def _may_reuse(self, model: Any) -> bool:
        """An activated LoRA looks for its trigger in the tokens that a pass is given."""
        adapters = getattr(model, "peft_config", {}).values()
        return not any(getattr(one, "alora_invocation_tokens", None) for one in adapters)

    def _trial_tokens(self) -> Tokens:
        return np.resize(self.encoder.encode_text(_TRIAL), _TRIAL_TOKENS) % self.config.vocabulary

    @contextmanager
    def _running(self) -> Iterator["Walk"]:
        walk = self.load()
        try:
            with self._failures_named(), walk.network.running():
                yield walk
        except BaseException:
            walk.forget()
            raise

    @contextmanager
    def _failures_named(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError, ImportError, ValueError) as error:
            raise JaxfidError(
                f"{self.name} failed in transformers: {first_line(error)} If a GPU's memory ran "
                "out, set XLA_PYTHON_CLIENT_PREALLOCATE=false, so that JAX leaves room for torch."
            ) from error


def refuse_virtual_tokens(model: Any, name: str) -> None:
    adapters = getattr(model, "peft_config", {}).values()
    if any(one.is_prompt_learning or one.is_adaption_prompt for one in adapters):
        raise JaxfidError(
            f"The adapter of {name} adds virtual tokens, which no segment or signal can account "
            "for. Use an adapter that changes the weights, such as a LoRA."
        )


def require_package(package: str, name: str) -> None:
    try:
        found = importlib.util.find_spec(package)
    except ImportError:
        found = None
    if found is None:
        raise JaxfidError(
            f"{name} runs through transformers, which needs {package}. Install it with "
            "`pip install 'jaxfid[hf]'`."
        )
