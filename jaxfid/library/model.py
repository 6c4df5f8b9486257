"""The engine itself: all ablations of a prompt in one pass, with the model's internals out."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, cast

from jaxfid.config.presets import Presets
from jaxfid.config.task import AblationSettings
from jaxfid.data.segmenters import segmenter_for
from jaxfid.data.segments import turns_in
from jaxfid.errors import JaxfidError
from jaxfid.library.options import PathLike, Scope, Unit, entry_of, settings_of
from jaxfid.records import Ablations, Conversation, Edit, Prompt, Segment
from jaxfid.scorers.hf.from_files import HfScorer
from jaxfid.scorers.hf.in_memory import TransformersScorer
from jaxfid.scorers.hf.recognising import LoadedModel, is_loaded_model
from jaxfid.scorers.local.base import WeightsScorer
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store.store import Store


class Model:
    """Open weights on the device. Made by `load`."""

    def __init__(self, scorer: WeightsScorer) -> None:
        self.name, self._scorer = scorer.name, scorer
        scorer.load()

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's `transformers` tokenizer."""
        return self._scorer.encoder.tokenizer

    def ablate(
        self,
        prompt: str | Conversation,
        edits: Iterable[Edit] | None = None,
        *,
        unit: Unit = "sentence",
        scope: Scope = "user",
    ) -> Ablations:
        """Runs the prompt as it stands and under each edit; by default, each segment's deletion."""
        prompt = Prompt(None, prompt) if isinstance(prompt, str) else prompt
        if edits is None:
            split = segmenter_for(AblationSettings(unit, scope))
            edits = [
                prompt.edit(Segment(turn, start, end))
                for turn in turns_in(prompt, scope)
                for start, end in split(prompt.turns[turn].text)
            ]
        edits = list(edits)
        for edit in filter(None, edits):
            turn = prompt.turn_of(edit)
            length = 0 if turn is None else len(prompt.turns[turn].text)
            if not 0 <= edit.start <= edit.end <= length:
                raise JaxfidError(f"{edit} lies outside the conversation's messages. Correct it.")
        return self._scorer.ablate(prompt, edits)

    def close(self) -> None:
        """Frees the weights. A later call loads them again."""
        self._scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    model: PathLike | Mapping[str, Any] | TransformersScorer | LoadedModel,
    *,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Loads a preset, a hub id or a folder. `settings` takes such keys as dtype and mesh.model."""
    if is_loaded_model(model):
        model = TransformersScorer(model)
    if isinstance(model, TransformersScorer):
        if settings:
            raise JaxfidError(f"{model.name} is loaded already, so no settings apply to it.")
        return Model(model)
    chosen = settings_of(settings or {})
    entry = Presets().model(cast(str | Mapping[str, Any], entry_of(model)))
    if entry.revisions:
        raise JaxfidError(f"{entry.name} has several `revisions`. Load one, with `revision`.")
    if entry.provider == "hf":
        return Model(HfScorer(entry, chosen, Store(chosen.store)))
    if entry.provider != "local":
        raise JaxfidError(f"{entry.name} has no weights to load. Use explain or score with it.")
    return Model(LocalScorer(entry, chosen, Store(chosen.store)))
