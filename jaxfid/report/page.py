"""All that report.html shows, as plain values. What was not measured is None.

Models stand under their short names, except in `Model` and in `Plot.left_out`.
"""

from dataclasses import dataclass, field
from typing import Literal

from markupsafe import Markup

from jaxfid.report.grid import Grid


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
class FieldFigure(Estimate):
    surrogate: str
    target: str
    field: str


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
    #: What its figure is called.
    figure: str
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
class Readout:
    #: What a model's value for a prompt is called, and what it is of.
    quantity: str
    meaning: str
    kind: Literal["labels", "options", "choice", "expected", "response", "last_word"]
    #: What a reader of single prompts must know.
    caveat: str = ""


@dataclass(frozen=True)
class Side:
    model: str
    value: float | None
    #: Its likeliest label.
    chosen: str | None
    #: The held-out R², where the attributions come from a fit.
    fit: float | None
    scale: float | None
    #: Each message's speaker, and its painted text.
    messages: list[tuple[str, Markup]]


@dataclass(frozen=True)
class Source:
    attribution: float
    #: Its field, or else its role.
    place: str
    text: Markup


@dataclass(frozen=True)
class Sources:
    """One model's, for one sentence of a response."""

    model: str
    log_prob: float | None
    strongest: list[Source]
    #: Empty where the prompt is not painted for this sentence alone.
    messages: list[tuple[str, Markup]]


@dataclass(frozen=True)
class Sentence:
    text: str
    sides: list[Sources]


@dataclass(frozen=True)
class Example:
    row: int
    #: The row's id, or else its number.
    name: str
    answer: str | None
    #: The label that is set against the rest.
    explained: str | None
    options: list[str]
    cut_short: bool
    sides: list[Side]
    sentences: list[Sentence]


@dataclass(frozen=True)
class Section:
    title: str
    sentences: list[str]
    grids: list[Grid]
    #: How to read the tables.
    key: str = ""
    #: What to type next.
    command: str = ""
    #: A shorter title, for the contents.
    name: str = ""
    #: Tables that few readers need.
    folded: list[Grid] = field(default_factory=list)
    folded_title: str = ""


@dataclass(frozen=True)
class Recommendation:
    outcome: str
    headline: str
    how_often: str | None
    caution: str | None


@dataclass(frozen=True)
class Gate:
    passed: bool
    sentence: str


@dataclass(frozen=True)
class Audit:
    target: str
    #: The candidate that is recommended, or else comes nearest.
    leader: str | None
    recommendation: Recommendation
    gate: Gate | None
    levels: list[Level]
    cautions: list[str]
    has_ceiling: bool
    target_label_mass: float | None
    groupings: list[Grouping]


@dataclass(frozen=True)
class Model:
    name: str
    short: str
    scored_by: str
    prompts: float | None
    segments: float | None
    label_mass: float | None
    fit: float | None


@dataclass(frozen=True)
class Plot:
    title: str
    section: int
    caption: str
    #: Why there is none.
    reason: str | None
    #: Its files, by their endings.
    files: dict[str, str]
    #: The picture as a data URL, unless the page has no room for it.
    source: str | None
    #: Models, by the reason.
    left_out: dict[str, list[str]]

    @property
    def lacks(self) -> str:
        said = [f"Not available: {self.reason}."] if self.reason else []
        said += [f"Left out, since {why}: {', '.join(who)}." for why, who in self.left_out.items()]
        return " ".join(said)


@dataclass(frozen=True)
class Task:
    name: str
    readout: Readout
    prompts: int
    edits: int
    #: What was done to the text, such as "sentence" and "deleted".
    unit: str
    action: str
    #: Whether subsets were edited, and not one segment at a time.
    fitted: bool
    #: None where there are only released scores.
    data_hash: str | None
    models: list[Model]
    #: Whether some model gave only text.
    sampled: bool
    notes: list[str]
    skipped: list[tuple[str, str]]
    pairs: list[PairFigure]
    fields: list[FieldFigure]
    sections: list[Section]
    #: The file in which all its prompts can be searched.
    explorer: str
    #: What the examples are painted for.
    painted: Readout
    examples: list[Example]
    figures: list[Plot]
    #: How the figures spell the names that their font lacks.
    spelled: dict[str, str]
    audit: Audit | None


@dataclass(frozen=True)
class Page:
    tasks: list[Task]
    #: What stands before the contents.
    overview: list[Section]
    #: Those beside the page, apart from the figures'.
    files: list[str]
    failures: dict[str, str]
    resamples: int
    created: str
    versions: dict[str, str]
    #: The names of the caller's own segmenter and intervention.
    plugged_in: dict[str, str]
    revisions: dict[str, str]
    config: str
