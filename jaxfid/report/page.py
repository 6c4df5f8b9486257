"""All that report.html shows, as plain values. What was not measured is None.

Models stand under their short names, except in `Model` and in `Figure.left_out`.
"""

from dataclasses import dataclass

from markupsafe import Markup


@dataclass(frozen=True)
class Estimate:
    value: float | None
    lo: float | None
    hi: float | None
    r: float | None
    n: int


@dataclass(frozen=True)
class PairFigure(Estimate):
    surrogate: str
    target: str
    metric: str
    coverage: float | None
    bounded: float | None


@dataclass(frozen=True)
class GroupFigure(Estimate):
    outcome: str
    inverted: bool


@dataclass(frozen=True)
class Candidate(GroupFigure):
    candidate: str
    bar: float
    rank: int | None
    same_label: float | None
    floor_shuffled: float | None
    floor_surface: float | None
    surface: str | None
    ceiling: float | None
    coverage: float | None
    bounded: float | None
    label_mass: float | None
    beyond_floor: float | None
    #: Whom it was ranked against, and both figures on the cases that the two share.
    rival: str | None
    shared_value: float | None
    rival_value: float | None
    shared_n: int | None


@dataclass(frozen=True)
class Level:
    name: str
    question: str
    answer: str
    details: list[str]
    outcome: str
    compared: str
    candidates: list[Candidate]
    #: The candidates that have no figure, by the reason.
    unmeasured: dict[str, list[str]]

    def has(self, column: str) -> bool:
        return any(getattr(line, column) is not None for line in self.candidates)

    @property
    def ranked_on_fewer(self) -> list[Candidate]:
        """Those with a rival, if any two were ranked on fewer cases than one of them has."""
        ranked = [line for line in self.candidates if line.rival is not None]
        return ranked if any(line.shared_n != line.n for line in ranked) else []

    @property
    def features(self) -> list[str]:
        """What the floors were fitted from."""
        known = (line.surface.split(", ") for line in self.candidates if line.surface)
        return list(dict.fromkeys(name for names in known for name in names))


@dataclass(frozen=True)
class Grouping:
    level: str
    by: str
    #: The prompts in each group.
    groups: dict[str, int]
    candidates: dict[str, list[GroupFigure]]


@dataclass(frozen=True)
class Side:
    model: str
    log_odds: float | None
    scale: float | None
    #: Each message's role, and its painted text.
    messages: list[tuple[str, Markup]]


@dataclass(frozen=True)
class Example:
    row: int
    answer: str | None
    sides: list[Side]


@dataclass(frozen=True)
class Audit:
    target: str
    levels: list[Level]
    cautions: list[str]
    has_ceiling: bool
    target_label_mass: float | None
    groupings: list[Grouping]
    examples: list[Example]


@dataclass(frozen=True)
class Model:
    name: str
    scored_by: str
    prompts: float | None
    segments: float | None
    label_mass: float | None


@dataclass(frozen=True)
class Figure:
    title: str
    section: int
    caption: str
    #: Why there is none.
    reason: str | None
    #: Its files, less the ending.
    stem: str | None
    #: The picture as a data URL, unless the page has no room for it.
    source: str | None
    #: Models, by the reason.
    left_out: dict[str, list[str]]


@dataclass(frozen=True)
class Task:
    name: str
    labels: list[str]
    prompts: int
    edits: int
    #: What was done to the text, such as "sentence" and "deleted".
    unit: str
    action: str
    sampled: bool
    #: None where there are only released scores.
    data_hash: str | None
    models: list[Model]
    notes: list[str]
    skipped: list[tuple[int, str]]
    pairs: list[PairFigure]
    figures: list[Figure]
    #: How the figures spell the names that their font lacks.
    spelled: dict[str, str]
    audit: Audit | None


@dataclass(frozen=True)
class Page:
    tasks: list[Task]
    failures: dict[str, str]
    resamples: int
    created: str
    versions: dict[str, str]
    #: The names of the caller's own segmenter and intervention.
    plugged_in: dict[str, str]
    revisions: dict[str, str]
    config: str
