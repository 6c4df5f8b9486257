"""What scorers of open weights share, whatever runs the weights: the text, and its tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, get_args

import numpy as np
from jaxtyping import Float, Int

from jaxfid.core import (
    Ablations,
    Capabilities,
    Conversation,
    Edit,
    Extra,
    Generated,
    Job,
    Readout,
    Score,
    Variant,
    digest,
)
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.local.targets import label_targets, wants_one_token
from jaxfid.scorers.local.tokens import PromptEncoder

_UNEMBEDDING_ROWS = 8192


class Limits(Protocol):
    """The most tokens that a model reads, and how many it has embeddings for."""

    @property
    def context(self) -> int: ...

    @property
    def vocabulary(self) -> int: ...


class WeightsScorer(ABC):
    name: str

    @property
    @abstractmethod
    def config(self) -> Limits: ...

    @property
    @abstractmethod
    def encoder(self) -> PromptEncoder: ...

    @abstractmethod
    def load(self) -> object:
        """Loads the weights, which stay until `close`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def ablate(self, prompt: Conversation, edits: Sequence[Variant]) -> Ablations: ...

    @abstractmethod
    def score(self, jobs: Sequence[Job], readout: Readout) -> Iterator[Score]: ...

    @abstractmethod
    def generate(self, prompts: Sequence[Conversation], max_tokens: int) -> Iterator[Generated]: ...

    @abstractmethod
    def unembedding_rows(
        self, tokens: Int[np.ndarray, " tokens"]
    ) -> Float[np.ndarray, "tokens width"]: ...

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            conversations=True,
            options=True,
            responses=True,
            generate=self.generate,
            local=True,
            extras=frozenset(get_args(Extra)),
            internals=self,
            unembedding=self.unembedding_sample,
        )

    def lengths(self, jobs: Sequence[Job]) -> list[int]:
        """The token count of each job's prompt."""
        prompts = [job.prompt for job in jobs]
        batches = (prompts[start : start + 256] for start in range(0, len(prompts), 256))
        return [len(tokens) for batch in batches for tokens in self.encoder.encode_many(batch)]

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

    def _fitting(self, encoder: PromptEncoder) -> PromptEncoder:
        if encoder.backend.get_vocab_size(with_added_tokens=False) > self.config.vocabulary:
            raise JaxfidError(
                f"The tokenizer of {self.name} has more tokens than its {self.config.vocabulary:,} "
                "embeddings. They are not from the same model."
            )
        return encoder

    def _check_labels(self, readout: Readout) -> None:
        if readout.labels and not readout.options:
            targets = label_targets(self.encoder, readout)
            if targets.last_token >= self.config.vocabulary:
                raise JaxfidError(
                    f"{self.name} has no embedding for {self.encoder.text_of(targets.last_token)!r}"
                    ", which is in a label. Its tokenizer and weights are not from the same model."
                )

    def _how_it_is_read(self, readout: Readout) -> tuple[dict[str, Any], list[str]]:
        """The details and the notes on its prompts' format and its labels' tokens."""
        chat, notes = self.encoder.format, self.encoder.format.notes()
        details: dict[str, Any] = {"format": chat.title, "system_merged": chat.merges_system}
        if not readout.labels or readout.options:
            return details, notes
        targets = label_targets(self.encoder, readout)
        details["label_rule"], details["whole_names"] = targets.rule, targets.rule == "whole"
        details["label_tokens"] = {label: [] for label in readout.labels}
        for tokens, (label, _) in targets.slots.items():
            text = "|".join(map(self.encoder.text_of, tokens))
            details["label_tokens"][readout.labels[label]].append(text)
        if not targets.direction[0]:
            notes.append("two labels start with the same token, so it has no readout direction")
        if targets.rule == "whole" and wants_one_token(self.encoder, readout):
            notes.append("a label takes several tokens, so every spelling is scored whole")
        return details, notes
