"""The engine itself: all ablations of a prompt in one pass, with the model's internals out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, cast

import numpy as np
from jaxtyping import Float

from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core import (
    Ablations,
    Conversation,
    Edit,
    Prompt,
    Scorer,
    Variant,
    variant_edits,
)
from jaxfid.core.errors import JaxfidError
from jaxfid.data.labels import task_readout
from jaxfid.data.segments import prompt_segments
from jaxfid.scorers.local.base import CheckpointScorer, WeightsScorer, direction_of
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.tokens import Ownership
from jaxfid.study.workspace import Lent

Unit = Literal["sentence", "word", "line", "none"]
Scope = Literal["user", "last_user", "system", "assistant", "tool", "all"]


class Model:
    """Open weights on the device. Made by `load`."""

    def __init__(self, scorer: WeightsScorer) -> None:
        self.name, self._scorer = scorer.name, scorer
        scorer.load()
        self._stamps = _stamps_of(scorer)

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's `transformers` tokenizer."""
        return self._scorer.encoder.tokenizer

    def ablate(
        self,
        prompt: str | Conversation,
        edits: Iterable[Edit | Iterable[Edit]] | None = None,
        *,
        unit: Unit = "sentence",
        scope: Scope = "user",
    ) -> Ablations:
        """Runs the prompt as it stands, and under each edit or set of edits.

        By default, each segment is deleted alone.
        """
        prompt = _conversation(prompt)
        if edits is None:
            edits = map(prompt.edit, prompt_segments(prompt, AblationSettings(unit, scope)))
        variants = list(map(_variant, _listed(edits)))
        _require_inside(prompt, (edit for variant in variants for edit in variant_edits(variant)))
        return self._scorer.ablate(prompt, variants)

    def tokens(self, prompt: str | Conversation) -> list[int]:
        """The token ids that the model reads, with those of its chat template."""
        return list(self._scorer.encoder.encode(_conversation(prompt)).tokens.tolist())

    def residuals(
        self, prompt: str | Conversation, positions: Iterable[int] | None = None
    ) -> Float[np.ndarray, "depths positions width"]:
        """After the embedding and after each layer, with no norm; by default at every position.

        `positions` count `tokens`, and negative ones count from the end.
        """
        if not isinstance(scorer := self._scorer, LocalScorer):
            raise JaxfidError(
                f"{self.name} runs through transformers. Take its raw residuals there, with "
                "output_hidden_states=True."
            )
        from jaxfid.engine.patching import raw_residuals

        tokens = np.array(self.tokens(prompt), np.int32)
        try:
            chosen = np.arange(len(tokens))[slice(None) if positions is None else list(positions)]
        except (IndexError, TypeError):
            chosen = np.empty(0, int)
        if not chosen.size or chosen.ndim != 1:
            raise JaxfidError(
                f"positions must be a list of whole numbers from {-len(tokens):,} to "
                f"{len(tokens) - 1:,}, since the prompt has {len(tokens):,} tokens."
            )
        with scorer.running(len(tokens)) as engine:
            return raw_residuals(engine, tokens, chosen)

    def unembedding(self, tokens: Iterable[int] | None = None) -> Float[np.ndarray, "tokens width"]:
        """A row for each token id; by default, for the whole vocabulary."""
        size = self._scorer.config.vocabulary
        ids = np.arange(size) if tokens is None else np.array(list(tokens))
        if ids.dtype.kind not in "iu" or ids.ndim != 1 or not ((ids >= 0) & (ids < size)).all():
            raise JaxfidError(f"Give a list of token ids between 0 and {size - 1:,}.")
        return self._scorer.unembedding_rows(ids.astype(np.int32))

    def direction(
        self, prompt: str | Conversation, labels: Sequence[str], *, label_rule: str = "whole"
    ) -> Float[np.ndarray, " width"]:
        """The readout direction, from the second label to the first.

        Each spelling counts by its probability, so the direction depends on the prompt.
        """
        if isinstance(labels, str) or len(labels) != 2:
            raise JaxfidError('A direction needs two labels, such as ["yes", "no"].')
        readout = task_readout(TaskSettings(labels=list(labels), label_rule=label_rule))
        return direction_of(self._scorer, _conversation(prompt), readout)

    def tokens_of(self, prompt: str | Conversation, edits: Iterable[Edit]) -> list[slice]:
        """The positions of each edit's own tokens in the unedited prompt.

        As for the gradients, a token belongs to the span that holds its first letter or digit.
        """
        prompt, spans = _conversation(prompt), _listed(edits)
        _require_inside(prompt, spans)
        return list(map(Ownership(prompt, self._scorer.encoder.encode(prompt)).tokens_of, spans))

    def _lend(self) -> Lent:
        """For a run, which then neither loads nor closes it."""
        # Scores are stored by the files' content, so the old weights' would pass for the new.
        if _stamps_of(self._scorer) != self._stamps:
            raise JaxfidError(
                f"The weights' files of {self.name} have changed since it was loaded. Close it, "
                "and load it again."
            )
        if isinstance(scorer := self._scorer, CheckpointScorer):
            return Lent(scorer, replace(scorer.model, dtype=scorer.dtype))
        return Lent(cast(Scorer, scorer))

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def close(self) -> None:
        """Frees the weights. A later call loads them again."""
        self._scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _conversation(prompt: str | Conversation) -> Conversation:
    if not isinstance(prompt, str | Conversation):
        raise JaxfidError(
            f"{prompt!r:.80} is no prompt. Give a text, a jaxfid.Prompt(system, user), or a "
            "jaxfid.Conversation of (role, text) pairs."
        )
    return Prompt(None, prompt) if isinstance(prompt, str) else prompt


def _listed(edits: Iterable[Any]) -> list[Any]:
    if isinstance(edits, Edit):
        raise JaxfidError("edits must be a list. Put the edit in one.")
    return list(edits)


def _require_inside(prompt: Conversation, edits: Iterable[Edit]) -> None:
    for edit in edits:
        if not isinstance(edit, Edit):
            raise JaxfidError(f"{edit!r:.80} is no edit. Give a jaxfid.Edit.")
        turn = prompt.turn_of(edit)
        length = 0 if turn is None else len(prompt.turns[turn].text)
        if not 0 <= edit.start <= edit.end <= length:
            raise JaxfidError(f"{edit} lies outside the conversation's messages. Correct it.")


def _stamps_of(scorer: WeightsScorer) -> dict[Path, int]:
    return scorer.checkpoint.stamps() if isinstance(scorer, CheckpointScorer) else {}


def _variant(edits: Edit | Iterable[Edit] | None) -> Variant:
    if edits is None or isinstance(edits, Edit):
        return edits
    several = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    if not all(isinstance(edit, Edit) for edit in several):
        raise JaxfidError(f"{edits!r:.80} is no edit. Give a jaxfid.Edit, or a set of them.")
    return several
