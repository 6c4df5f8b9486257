"""What an audit asks of a candidate."""

from dataclasses import dataclass, field

from jaxfid.config.choices import at_least, one_of
from jaxfid.core.errors import JaxfidError

LEVELS = ("prediction", "attribution", "cross-level")


@dataclass
class AuditSettings:
    bar: float = 0.5
    pred_bar: float | None = None
    attr_bar: float | None = None
    cross_bar: float | None = None
    cross_metric: str = "cross_attn_mean_abs"
    by: list[str] = field(default_factory=list)
    examples: int = 8
    same_label_bar: float | None = None
    require: list[str] = field(default_factory=list)
    until: str = "all"
    seed: int = 0
    earlier: str | None = None

    def __post_init__(self) -> None:
        at_least("audit.examples", self.examples, 0)
        at_least("audit.seed", self.seed, 0)
        one_of("audit.until", self.until, "all", "settled")
        for level in self.require:
            one_of("level in audit.require", level, *LEVELS)
        for key in ("bar", "pred_bar", "attr_bar", "cross_bar"):
            if (bar := getattr(self, key)) is not None and not 0 < bar < 1:
                raise JaxfidError(f"audit.{key} is {bar}; a bar is an r² between 0 and 1.")
        if (bar := self.same_label_bar) is not None and not 0 < bar < 1:
            raise JaxfidError(f"audit.same_label_bar is {bar}; it is a share between 0 and 1.")
        if bar is not None and self.require and "prediction" not in self.require:
            raise JaxfidError(
                "audit.same_label_bar belongs to the prediction level, which audit.require leaves "
                "out. Add prediction to audit.require, or the bar could not close the gate."
            )

    @property
    def needing_a_target(self) -> list[str]:
        """The keys in use that a run with no verdict would silently ignore."""
        used = {
            "require": self.require,
            "until": self.until != "all",
            "earlier": self.earlier,
            "same_label_bar": self.same_label_bar,
        }
        return [f"audit.{key}" for key, value in used.items() if value]
