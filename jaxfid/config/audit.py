"""What an audit asks of a candidate."""

from dataclasses import dataclass, field

from jaxfid.config.choices import at_least
from jaxfid.errors import JaxfidError


@dataclass
class AuditSettings:
    bar: float = 0.5
    pred_bar: float | None = None
    attr_bar: float | None = None
    cross_bar: float | None = None
    cross_metric: str = "cross_attn_mean_abs"
    by: list[str] = field(default_factory=list)
    examples: int = 8

    def __post_init__(self) -> None:
        at_least("audit.examples", self.examples, 0)
        for key in ("bar", "pred_bar", "attr_bar", "cross_bar"):
            if (bar := getattr(self, key)) is not None and not 0 < bar < 1:
                raise JaxfidError(f"audit.{key} is {bar}; a bar is an r² between 0 and 1.")
