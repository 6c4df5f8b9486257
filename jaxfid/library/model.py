"""The engine itself: all ablations of a prompt in one pass, with the model's internals out."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings
from jaxfid.data.plan import roles_in
from jaxfid.data.segmenters import segmenter_for
from jaxfid.errors import JaxfidError
from jaxfid.library.options import PathLike, Scope, Unit, settings_of
from jaxfid.records import ROLES, Edit, Prompt
from jaxfid.scorers import provider_of
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class Ablations:
    """At the readout position of each variant. Variant 0 is the original, whose edit is None.

    `residuals` are after the final norm, the embedding's first. `attention[v]` runs over
    `tokens[v]`, and is zero beyond them.
    """

    edits: tuple[Edit | None, ...]
    tokens: list[Int[np.ndarray, " length"]]
    logits: Float[np.ndarray, "variants vocabulary"]
    residuals: Float[np.ndarray, "variants layers+1 width"]
    attention: Float[np.ndarray, "variants layers heads longest"]


class Model:
    """Open weights on the device. Made by `load`."""

    def __init__(self, scorer: LocalScorer) -> None:
        self.name, self._scorer = scorer.name, scorer
        scorer.engine()

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's `transformers` tokenizer."""
        return self._scorer.encoder.tokenizer

    def ablate(
        self,
        prompt: str | Prompt,
        edits: Iterable[Edit] | None = None,
        *,
        unit: Unit = "sentence",
        scope: Scope = "user",
    ) -> Ablations:
        """Runs the prompt as it stands and under each edit; by default, each segment's deletion."""
        prompt = Prompt(None, prompt) if isinstance(prompt, str) else prompt
        if edits is None:
            split = segmenter_for(AblationSettings(unit, scope))
            edits = [Edit(r, *span) for r in roles_in(scope) for span in split(prompt.message(r))]
        variants = (None, *edits)
        for edit in filter(None, variants):
            length = len(prompt.message(edit.role))
            if edit.role not in ROLES or not 0 <= edit.start <= edit.end <= length:
                raise JaxfidError(f"{edit} lies outside the system and user messages. Correct it.")
        encoder = self._scorer.encoder
        encoder.format.verify(prompt)
        tokens = encoder.encode_many([prompt.edited(edit) for edit in variants])
        return Ablations(variants, tokens, *self._scorer.engine()([t.tolist() for t in tokens]))

    def close(self) -> None:
        """Frees the weights. A later call loads them again."""
        self._scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    model: PathLike | Mapping[str, Any], *, settings: Mapping[str, Any] | None = None
) -> Model:
    """Loads a preset, a hub id or a folder. `settings` takes such keys as dtype and mesh.model."""
    chosen = settings_of(settings or {})
    entry = Presets().model(os.fspath(model) if isinstance(model, os.PathLike) else model)
    if provider_of(entry) != "local":
        raise JaxfidError(f"{entry.name} has no weights to load. Use explain or score with it.")
    return Model(LocalScorer(entry, chosen, Store(chosen.store)))
