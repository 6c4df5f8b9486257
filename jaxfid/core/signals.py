"""What is measured, and which measurements are compared."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import ArrayLike

from jaxfid.core.conversation import Edit, Variant
from jaxfid.core.errors import JaxfidError
from jaxfid.core.hashing import digest
from jaxfid.core.readout import Extra
from jaxfid.core.scorer import Job, Score

#: A "variant" signal needs the edited text to be run. A "segment" signal is read off the
#: unedited conversation, and a "token" signal has a value for each of its tokens.
Level = Literal["prompt", "variant", "segment", "token"]
#: What a model must give: log-probabilities, a second call, its inside, a costly part of that,
#: or the gradients and patches of jaxfid's own engine.
Need = Literal["outputs", "repeat", "weights", Extra, "engine"]


@dataclass(frozen=True)
class Signal:
    """One measurement, stored under `name`."""

    name: str
    on: Level
    needs: Need = "weights"
    #: Its name in fidelity.csv. One number a segment with such a name is a column of
    #: segments.parquet, and is compared between models and with the target's attributions.
    metric: str | None = None
    #: What the report calls it.
    title: str = ""
    #: Raised when a correction changes its values, so that stored ones are measured again.
    version: int = 1
    #: For a signal that the scoring pass does not supply: gives a value for each of
    #: `variants_in(job)`. Such a signal is measured only when `signals` names it. It is given
    #: the model's `Internals`, or its `Tracer` if it needs the engine.
    measure: Callable[[Any, Job], Iterable[ArrayLike]] | None = field(default=None, compare=False)
    #: Whatever else decides the values of `measure`. With others, it is still the same signal.
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    #: Signals that are measured whenever this one is, to judge it by.
    brings: tuple["Signal", ...] = ()
    #: Whether it keeps its sign even against the size of an attribution.
    keeps_sign: bool = False
    #: A researcher's own, which needs a segment's text and not the model's run on it.
    is_own: bool = False

    @property
    def key(self) -> str:
        return f"{self.name}.{digest([self.version, dict(self.settings)])}"

    def variants_in(self, job: Job) -> tuple[Variant, ...]:
        """Those that its values are stored under. A segment's stands under the edit of it."""
        if self.on == "segment":
            return tuple(edit for edit in job.edits if isinstance(edit, Edit))
        return job.variants if self.on == "variant" else (None,)

    def scores(self, model: Any, job: Job, given: Job) -> list[Score]:
        """Measures `given`, which is the job as the model reads it."""
        assert self.measure is not None
        variants, values = self.variants_in(job), list(self.measure(model, given))
        if len(values) != len(variants):
            raise JaxfidError(
                f"The signal {self.name} must give {len(variants)} values for this prompt, "
                f"and gave {len(values)}."
            )
        pairs = zip(variants, values, strict=True)
        return [Score(job.prompt, variant, {self.name: value}) for variant, value in pairs]


@dataclass(frozen=True)
class Metric:
    """A surrogate's signal against a target's: as they are, or by their sizes alone."""

    surrogate: Signal
    target: Signal
    signed: bool = True

    @property
    def name(self) -> str:
        name = self.surrogate.metric or self.surrogate.name
        if not self.cross:
            return name
        return f"cross_{name}" if self.signed else f"cross_{name}_abs"

    @property
    def cross(self) -> bool:
        return self.surrogate != self.target

    @property
    def per_prompt(self) -> bool:
        return self.target.on == "prompt"

    @property
    def same_level(self) -> "Metric":
        """The surrogate's signal against itself."""
        return Metric(self.surrogate, self.surrogate)

    @property
    def surrogate_side(self) -> "Metric":
        """The metric whose target's values are this one's surrogate's."""
        return Metric(self.surrogate, self.surrogate, self.signed or self.surrogate.keeps_sign)

    @property
    def title(self) -> str:
        if not self.cross:
            return f"{self.surrogate.title} against {self.target.title}"
        whose = "the target’s" if self.signed else "the size of the target’s"
        return f"{self.surrogate.title or self.surrogate.name} against {whose} {self.target.title}"
