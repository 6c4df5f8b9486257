"""What the calls return."""

from dataclasses import dataclass, field

import pandas as pd
from markupsafe import Markup

from jaxfid.errors import JaxfidError
from jaxfid.records import Conversation
from jaxfid.report.formats import number
from jaxfid.report.painting import painted
from jaxfid.report.scripts import as_html, visible
from jaxfid.study.study import Study


@dataclass(frozen=True, eq=False)
class Scores:
    """The tables of prompts.parquet and segments.parquet. `skipped` gives each row's reason."""

    prompts: pd.DataFrame
    segments: pd.DataFrame
    notes: list[str]
    skipped: dict[int, str]


@dataclass(frozen=True, eq=False)
class Fidelity(Scores):
    """With the table of fidelity.csv."""

    fidelity: pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Fidelity):
    """With the tables of verdict.csv and breakdown.csv, and the verdict in words."""

    verdict: pd.DataFrame
    breakdown: pd.DataFrame
    summary: str

    def __repr__(self) -> str:
        return visible(self.summary)


@dataclass(frozen=True, eq=False)
class Explanation:
    """One prompt's attributions. A notebook shows them painted on the text."""

    model: str
    prompt: Conversation
    labels: tuple[str, ...]
    log_odds: float
    label_mass: float
    segments: pd.DataFrame = field(repr=False)

    @classmethod
    def of(cls, study: Study) -> "Explanation":
        if not study.conversations:
            raise JaxfidError("Released scores cannot explain a new prompt. Name another model.")
        line = study.prompt_table().iloc[0]
        return cls(
            model=line["model"],
            prompt=study.conversations[line["row"]],
            labels=tuple(study.task.labels),
            log_odds=float(line["log_odds"]),
            label_mass=float(line["label_mass"]),
            segments=study.segment_table().drop(columns=["model", "task", "row"]),
        )

    def _repr_html_(self) -> str:
        segments, scale = self.segments, self.segments["attribution"].abs().max()
        what = (
            f"log-odds of “{self.labels[0]}” over “{self.labels[1]}”"
            if self.labels
            else f"log-probability of “{self.prompt.completion}”"
        )
        caption = Markup("<p><b>{}</b>: {} {}. Blue text raises that, and orange lowers it.</p>")
        page = caption.format(as_html(self.model), as_html(what), number(self.log_odds, "+.2f"))
        for role, text in self.prompt.messages:
            if text:
                page += painted(text, segments[segments["role"] == role], scale, whole=True)
        return str(page)
