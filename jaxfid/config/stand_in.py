"""The stand-in that an audit fits, and that `command=apply` uses."""

from dataclasses import dataclass, field

from jaxfid.core.errors import JaxfidError


@dataclass
class StandInSettings:
    enabled: bool = True
    models: list[str] = field(default_factory=list)
    coverage: float = 0.9
    precision: float = 0.85
    path: str | None = None

    def __post_init__(self) -> None:
        for key in ("coverage", "precision"):
            if not 0 < (share := getattr(self, key)) < 1:
                raise JaxfidError(f"stand_in.{key} is {share}; give a share, such as 0.9.")
