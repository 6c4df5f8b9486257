"""Tells a loaded transformers model from other things, without importing torch."""

from typing import Any, Protocol


class LoadedModel(Protocol):
    """A model of transformers, or of PEFT."""

    config: Any

    def state_dict(self) -> Any: ...


def is_loaded_model(model: object) -> bool:
    return any(one.__name__ in ("PreTrainedModel", "PeftModel") for one in type(model).__mro__)
