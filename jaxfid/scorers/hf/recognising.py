"""Tells a loaded transformers model from other things, without importing torch."""

from typing import Any, Protocol, TypeGuard


class LoadedModel(Protocol):
    """A model of transformers, or of PEFT."""

    config: Any

    def state_dict(self) -> Any: ...


def is_loaded_model(model: object) -> TypeGuard[LoadedModel]:
    return any(one.__name__ in ("PreTrainedModel", "PeftModel") for one in type(model).__mro__)
