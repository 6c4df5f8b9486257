"""The steps, the most telling first, and the time that each may take."""

from dataclasses import dataclass
from typing import Literal

#: For all steps together.
SECONDS = 900


@dataclass(frozen=True)
class Step:
    kind: Literal["device", "parity", "alone", "split", "baselines"]
    seconds: float
    shape: str | None = None

    @property
    def name(self) -> str:
        return f"{self.shape} {self.kind}" if self.shape else self.kind


def steps(small: bool) -> list[Step]:
    """Their limits add up to more than `SECONDS`, so the last ones get what the others leave."""
    shapes = ("small",) if small else ("qwen2.5-7b", "qwen2.5-0.5b")
    return [
        Step("device", 60),
        Step("parity", 110),
        *(Step("alone", 160, shape) for shape in shapes),
        *(Step("split", 160, shape) for shape in shapes if not small),
        *(Step("baselines", 300, shape) for shape in shapes),
    ]
