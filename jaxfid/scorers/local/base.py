"""What scorers of open weights share, whether the engine or transformers runs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from jaxtyping import Float, Int

from jaxfid.config.model import ModelSettings
from jaxfid.core import (
    Ablations,
    Capabilities,
    Conversation,
    Edit,
    Extra,
    Generated,
    Job,
    ModelInfo,
    Note,
    Readout,
    Score,
    Variant,
    digest,
)
from jaxfid.core.errors import JaxfidError
from jaxfid.engine.tree import Tokens
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.local.fingerprint import METHOD, weights_fingerprint, weights_hash
from jaxfid.scorers.local.targets import Targets, TargetsOf, label_targets, wants_one_token
from jaxfid.scorers.local.tokens import PromptEncoder, reason_for
from jaxfid.scorers.local.variants import Limits
from jaxfid.signals.outputs import LOG_PROBS

if TYPE_CHECKING:  # `make accelerator` lacks its libraries.
    from jaxfid.store.store import Store

#: Gives each prompt's reply in turn, from the prompts, their limits and the end tokens.
Decode = Callable[[Sequence[Tokens], Sequence[int], Collection[int]], Iterator[list[int]]]

_UNEMBEDDING_ROWS = 8192

_NO_DIRECTION = Note(
    "no_direction", "two labels start with the same token, so it has no readout direction"
)
_SCORED_WHOLE = Note(
    "labels_scored_whole", "a label takes several tokens, so every spelling is scored whole", "info"
)


class WeightsScorer(ABC):
    """Turns text into tokens and back. A subclass runs the weights on those tokens."""

    name: str

    @property
    @abstractmethod
    def encoder(self) -> PromptEncoder: ...

    @property
    @abstractmethod
    def config(self) -> Limits: ...

    @abstractmethod
    def load(self) -> object:
        """Loads the weights, which stay until `close`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]: ...

    @abstractmethod
    def unembedding_rows(
        self, tokens: Int[np.ndarray, " tokens"]
    ) -> Float[np.ndarray, "tokens width"]: ...

    @abstractmethod
    def _activations(self, sequences: list[Tokens]) -> Sequence[np.ndarray]:
        """The logits, residuals and attention of `Ablations`."""

    @abstractmethod
    def _greedy(
        self, prompts: Sequence[Tokens], limits: Sequence[int], ends: Collection[int]
    ) -> Iterator[list[int]]: ...

    @abstractmethod
    def _generation_configs(self) -> list[dict[str, Any]]:
        """Those that may name end tokens."""

    @abstractmethod
    def _describe_weights(self, readout: Readout) -> ModelInfo:
        """The architecture, and how it is run."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            conversations=True,
            options=True,
            responses=True,
            events=frozenset({"calls"}),
            generate=self.generate,
            local=True,
            extras=frozenset(get_args(Extra)),
            internals=self,
            unembedding=self.unembedding_sample,
        )

    def prepare(self, jobs: Sequence[Job], readout: Readout) -> None:
        labels = self._label_targets(readout)
        if labels and labels.last_token >= self.config.vocabulary:
            raise JaxfidError(
                f"{self.name} has no embedding for {self.encoder.text_of(labels.last_token)!r}, "
                "which is in a label. Its tokenizer and weights are not from the same model."
            )

    def describe(self, readout: Readout) -> ModelInfo:
        info, chat = self._describe_weights(readout), self.encoder.format
        details = {"kind": "local", "method": METHOD, **info.details}
        details |= {"format": chat.title, "system_merged": chat.merges_system}
        labels = self._label_targets(readout)
        notes = chat.notes()
        if labels:
            spellings: dict[str, list[str]] = {label: [] for label in readout.labels}
            for tokens, (label, _) in labels.slots.items():
                spellings[readout.labels[label]].append("|".join(map(self.encoder.text_of, tokens)))
            whole = labels.rule == "whole"
            details |= {"label_rule": labels.rule, "whole_names": whole, "label_tokens": spellings}
            if not labels.direction[0]:
                notes.append(_NO_DIRECTION)
            if whole and wants_one_token(self.encoder, readout):
                notes.append(_SCORED_WHOLE)
        return replace(info, instruct=not chat.plain, notes=(*notes, *info.notes), details=details)

    def ablate(self, prompt: Conversation, edits: Sequence[Variant]) -> Ablations:
        edited = self.encoder.encode_many([prompt.edited(edit) for edit in edits])
        tokens = [self.encoder.encode(prompt).tokens, *edited]
        return Ablations((None, *edits), tokens, *self._activations(tokens))

    def generate(
        self, chats: Sequence[Conversation], max_tokens: int, decode: Decode | None = None
    ) -> Iterator[Generated]:
        """Greedily: a checkpoint's sampling options and penalties are not applied."""
        from jaxfid.engine.generation import BROKEN

        context = self.config.context
        prompts = self.encoder.encode_each([chat.with_completion(None) for chat in chats])
        fitting = [ids for ids in prompts if not isinstance(ids, str) and 0 < len(ids) < context]
        limits = [min(max_tokens, context - len(prompt)) for prompt in fitting]
        replies = (decode or self._greedy)(fitting, limits, self.end_tokens())
        for prompt in prompts:
            if isinstance(prompt, str):
                yield Generated(status="unanswered", note=prompt)
            elif not len(prompt):
                yield Generated(status="unanswered", note="the prompt has no tokens")
            elif len(prompt) >= context:
                note = f"leave no room for a reply in a context of {context:,}"
                yield Generated(status="too_long", note=f"its {len(prompt):,} tokens {note}")
            elif BROKEN in (tokens := next(replies)):
                yield Generated(status="unanswered", note="the model's logits are not finite")
            else:
                text = self.encoder.decode(tokens)
                cut_short = len(tokens) == min(max_tokens, context - len(prompt))
                # A cut can fall inside a character.
                yield Generated(text.rstrip("\ufffd") if cut_short else text, cut_short)

    def end_tokens(self) -> set[int]:
        """Those that the tokenizer and the configs name, and the one that ends a template's turn.

        A hub model's generation_config.json is not downloaded, so the others stand in for it.
        """
        tokens = {*self.encoder.end_tokens, self.encoder.end_of_turn()}
        for config in self._generation_configs():
            for part in (config, config.get("text_config") or {}):
                named = part.get("eos_token_id")
                tokens.update(named if isinstance(named, list) else [named])
        return {token for token in tokens if isinstance(token, int)}

    def lengths(self, jobs: Sequence[Job]) -> list[int]:
        """The token count of each job's prompt; 0 if the template or the tokenizer rejects it."""
        prompts = [job.prompt for job in jobs]
        batches = (prompts[start : start + 256] for start in range(0, len(prompts), 256))
        encoded = (tokens for batch in batches for tokens in self.encoder.encode_each(batch))
        return [0 if isinstance(tokens, str) else len(tokens) for tokens in encoded]

    def rejections(self, jobs: Sequence[Job], readout: Readout) -> Iterator[str | None]:
        """For each job, why the template or the tokenizer rejects it, if one does."""
        targets_of = TargetsOf(self.encoder, readout)
        for job in jobs:
            try:
                self.encoder.format.render(targets_of.asked(job.prompt))
                yield targets_of(job.prompt).problem
            except JaxfidError as error:
                yield reason_for(error)

    def tokens_of(self, prompt: Conversation, edits: Sequence[Edit]) -> list[slice]:
        encoded = self.encoder.encode(prompt)
        return [encoded.tokens_of(prompt, edit) for edit in edits]

    def unembedding_sample(self) -> dict[str, np.ndarray]:
        """Rows of the tokens whose text hashes lowest, so that other models pick the same."""
        backend = self.encoder.backend
        size = min(backend.get_vocab_size(), self.config.vocabulary)
        # As in `PromptEncoder.text_of`, for all tokens at once.
        anchor = int(self.encoder.encode_text("a")[0])
        texts = backend.decode_batch([[anchor, token] for token in range(size)])
        lead = len(backend.decode([anchor]))
        tokens = {text[lead:]: token for token, text in enumerate(texts) if "\ufffd" not in text}
        chosen = sorted(filter(None, tokens), key=digest)[:_UNEMBEDDING_ROWS]
        ids = np.array([tokens[text] for text in chosen], np.int32)
        return {"tokens": np.array(chosen), "rows": self.unembedding_rows(ids)}

    @property
    def _seed(self) -> int:
        """For the lens's random directions."""
        return int(digest(self.name)[:8], 16)

    def _fitting(self, encoder: PromptEncoder) -> PromptEncoder:
        if encoder.backend.get_vocab_size(with_added_tokens=False) > self.config.vocabulary:
            raise JaxfidError(
                f"The tokenizer of {self.name} has more tokens than its {self.config.vocabulary:,} "
                "embeddings. They are not from the same model."
            )
        return encoder

    def _label_targets(self, readout: Readout) -> Targets | None:
        """None if each prompt has targets of its own."""
        is_fixed = readout.labels and not (readout.options or readout.event)
        return label_targets(self.encoder, readout) if is_fixed else None


class CheckpointScorer(WeightsScorer):
    """Of weights in files, which an entry of `models` names."""

    def __init__(self, model: ModelSettings, dtype: str, store: "Store") -> None:
        self.name, self.model, self.dtype, self.store = model.name, model, dtype, store
        self.checkpoint = Checkpoint.of(model)

    @abstractmethod
    def _fetch_weights(self) -> None:
        """Refuses a model that cannot run before its weights are downloaded."""

    @cached_property
    def encoder(self) -> PromptEncoder:
        folder = self.checkpoint.tokenizer_folder
        return self._fitting(PromptEncoder(folder, self.name, self.model.template))

    @cached_property
    def weights_hash(self) -> str:
        self._fetch_weights()
        return weights_hash(self.checkpoint, self.store)

    def fingerprint(self) -> str:
        self._fetch_weights()
        return weights_fingerprint(self.checkpoint, self.store, self.model.template, self.dtype)

    def describe(self, readout: Readout) -> ModelInfo:
        info, checkpoint = super().describe(readout), self.checkpoint
        origins = {"id": self.model.id, "dtype": self.dtype, **checkpoint.origins()}
        return replace(
            info,
            family=self.model.family or info.family,
            open_weights=self.model.open_weights is not False,
            notes=(*info.notes, *checkpoint.notes()),
            details=origins | dict(info.details),
        )

    def _generation_configs(self) -> list[dict[str, Any]]:
        return self.checkpoint.generation_configs()

    @property
    def _seed(self) -> int:
        return int(self.weights_hash[:8], 16)


def direction_of(
    scorer: WeightsScorer, prompt: Conversation, readout: Readout
) -> Float[np.ndarray, " width"]:
    """The readout direction of one prompt, from the second label to the first."""
    targets = TargetsOf(scorer.encoder, readout)(prompt)
    if not targets.direction[0]:
        raise JaxfidError(
            f"{scorer.name} starts both labels with the same token, so they have no direction. "
            "Choose labels that differ from their start."
        )
    (score,) = scorer.score([Job(prompt)], readout)
    if score.status != "ok":
        raise JaxfidError(f"{scorer.name} cannot score this prompt: {score.note}.")
    table, slots = np.asarray(score.values[LOG_PROBS.name]), targets.slots
    # Each spelling gets back the shares that it gave up to longer ones.
    totals = {
        start: np.logaddexp.reduce(
            [table[slots[ids]] for ids in slots if ids[: len(start)] == start]
        )
        for start in slots
    }
    return targets.direction_vector(totals, scorer.unembedding_rows).astype(np.float32)
