"""What the calls return."""

from dataclasses import KW_ONLY, dataclass, field

import pandas as pd

from jaxfid.auditing.recommendation import Recommendation
from jaxfid.errors import JaxfidError
from jaxfid.records import Conversation
from jaxfid.report.examples import explanation_html
from jaxfid.report.formats import plain
from jaxfid.report.scripts import visible
from jaxfid.results import Results
from jaxfid.standin.trial import StandIn
from jaxfid.study.study import Study


@dataclass(frozen=True, eq=False)
class Scores:
    """The tables of prompts, segments and sources.parquet. `skipped` gives each row's reason."""

    prompts: pd.DataFrame
    segments: pd.DataFrame
    notes: list[str]
    skipped: dict[int, str]
    sources: pd.DataFrame = field(default_factory=pd.DataFrame, kw_only=True)


@dataclass(frozen=True, eq=False)
class Fidelity(Scores):
    """With the tables of fidelity.csv and fields.csv."""

    fidelity: pd.DataFrame
    fields: pd.DataFrame = field(default_factory=pd.DataFrame, kw_only=True)


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Fidelity):
    """With the tables of verdict.csv and breakdown.csv, and the verdict in words.

    The other tables are those of the files of their names, and are empty where they do not apply.
    `passed` says whether `audit.require` is met, and is None without it.
    """

    verdict: pd.DataFrame
    breakdown: pd.DataFrame
    summary: str
    _: KW_ONLY
    recommendation: Recommendation | None = None
    passed: bool | None = None
    top: pd.DataFrame = field(default_factory=pd.DataFrame)
    drivers: pd.DataFrame = field(default_factory=pd.DataFrame)
    confusion: pd.DataFrame = field(default_factory=pd.DataFrame)
    accuracy: pd.DataFrame = field(default_factory=pd.DataFrame)
    change: pd.DataFrame = field(default_factory=pd.DataFrame)
    stopping: pd.DataFrame = field(default_factory=pd.DataFrame)
    _results: Results | None = None

    @property
    def stand_in(self) -> StandIn:
        """Fitted when it is first asked for."""
        found = self._results.stand_in if self._results else None
        return found or StandIn(reason="No stand-in was fitted: stand_in.enabled is false.")

    def __repr__(self) -> str:
        return visible(self.summary)


@dataclass(frozen=True, eq=False)
class Explanation:
    """One prompt's attributions. A notebook shows them painted on the text.

    `sources` has those of each sentence of a response, and `fit_r2` judges a fit to subsets.
    """

    model: str
    prompt: Conversation
    labels: tuple[str, ...]
    log_odds: float
    label_mass: float
    segments: pd.DataFrame = field(repr=False)
    _: KW_ONLY
    chosen: str | None = None
    fit_r2: float | None = None
    sources: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    _html: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, study: Study) -> "Explanation":
        if not study.conversations:
            raise JaxfidError("Released scores cannot explain a new prompt. Name another model.")
        line, constant = study.prompt_table().iloc[0], ["model", "task", "row", "id"]
        prompt = study.conversations[line["row"]]
        return cls(
            model=line["model"],
            prompt=prompt,
            labels=prompt.options or tuple(study.task.labels),
            log_odds=float(line["log_odds"]),
            label_mass=float(line["label_mass"]),
            segments=study.segment_table().drop(columns=constant),
            chosen=plain(line["chosen"]),
            fit_r2=plain(line.get("fit_r2")),
            sources=study.source_table().drop(columns=constant),
            _html=str(explanation_html(study)),
        )

    def _repr_html_(self) -> str | None:
        return self._html
