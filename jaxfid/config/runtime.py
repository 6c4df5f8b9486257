"""The settings of the devices and the engine."""

from dataclasses import dataclass

from jaxfid.config.choices import at_least, one_of


@dataclass
class MeshSettings:
    data: int | None = None
    model: int = 1

    def __post_init__(self) -> None:
        at_least("mesh.data", self.data, 1)
        at_least("mesh.model", self.model, 1)


@dataclass
class DistributedSettings:
    enabled: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


@dataclass
class EngineSettings:
    chunk: int | None = None
    attention: str = "auto"

    def __post_init__(self) -> None:
        one_of("engine.attention", self.attention, "auto", "kernel", "blocks", "plain")
        at_least("engine.chunk", self.chunk, 32)
