"""What the calls return: tables, and the analyses with their figures."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from jaxfid.core import Conversation
from jaxfid.core.errors import JaxfidError, unknown, visible
from jaxfid.paper.analyses import chosen
from jaxfid.paper.analyses.base import Finding
from jaxfid.report.estimates import StandIn
from jaxfid.report.explanation import ExplanationView, explained_tables
from jaxfid.report.page import explanation_view, finding_view
from jaxfid.report.results import Results
from jaxfid.report.text import plain
from jaxfid.report.wording import Recommendation
from jaxfid.study.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class AnalysisResult:
    """`table` is that of figures/NAME.csv. Where there is none, it is empty and `reason` says why.

    `left_out` gives the reason for each model that could not supply it.
    """

    def __init__(self, finding: Finding, names: Mapping[str, str]) -> None:
        self._finding, self._names = finding, names
        self.name, self.title = finding.analysis.name, finding.analysis.title
        self.caption, self.reason = finding.analysis.caption, finding.reason
        self.table = pd.DataFrame() if finding.table is None else finding.table.copy()
        self.left_out = dict(finding.left_out)

    @cached_property
    def figure(self) -> "Figure":
        """A matplotlib figure, drawn when it is first asked for."""
        from jaxfid.report.plots.drawing import draw

        finding = self._finding
        if finding.table is None:
            raise JaxfidError(f"The analysis {self.name} has no figure: {self.reason}.")
        return draw(finding.table, finding.analysis.chart, self._names, finding.coverage)

    def __repr__(self) -> str:
        return f"AnalysisResult({self.name}: {self.reason or f'{len(self.table):,} lines'})"

    def _repr_html_(self) -> str:
        return finding_view(self._finding, self._names)


class Analyses(Mapping[str, AnalysisResult]):
    """By name. Those of `later` cost nothing until they are read."""

    def __init__(self, results: Results, later: Sequence[str] = ()) -> None:
        self._comparison, self._names = results.comparison, results.study.names
        self._made = {
            finding.analysis.name: AnalysisResult(finding, self._names)
            for finding in results.findings
        }
        self._all = list(dict.fromkeys([*later, *self._made]))

    def __getitem__(self, name: str) -> AnalysisResult:
        if name not in self:
            raise KeyError(f"{unknown('analysis', name, self._all)} Others need analyses=[...].")
        if name not in self._made:
            (analysis,) = chosen([name])
            self._made[name] = AnalysisResult(analysis.run(self._comparison), self._names)
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __repr__(self) -> str:
        return f"Analyses({', '.join(self._all)})"

    def _repr_html_(self) -> str | None:
        return "".join(analysis._repr_html_() for analysis in self.values()) or None


@dataclass(frozen=True, eq=False)
class Scores:
    """The tables of prompts, segments and sources.parquet. `skipped` gives each row's reason."""

    prompts: pd.DataFrame
    segments: pd.DataFrame
    notes: list[str]
    skipped: dict[int, str]
    sources: pd.DataFrame = field(default_factory=pd.DataFrame, kw_only=True)
    analyses: Mapping[str, AnalysisResult] = field(default_factory=dict, kw_only=True)
    _view: Callable[[], str] | None = field(default=None, repr=False, kw_only=True)

    def _repr_html_(self) -> str | None:
        return self._view() if self._view else None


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
        """Fitted when it is first asked for, unless a model's folder could change before."""
        fitted = self._results.stand_in if self._results else None
        return fitted or StandIn(reason="No stand-in was fitted: stand_in.enabled is false.")

    def __repr__(self) -> str:
        return visible(self.summary)


@dataclass(frozen=True, eq=False, repr=False)
class Explained(Scores):
    """A file's rows, with the table of recurring.csv, and in `summary` what the command prints."""

    recurring: pd.DataFrame
    summary: str

    @classmethod
    def of(cls, view: ExplanationView) -> "Explained":
        tables = explained_tables(view.studies)
        return cls(
            prompts=tables["prompts"],
            segments=tables["segments"],
            sources=tables["sources"],
            notes=view.notes,
            skipped={row: why for study in view.studies for row, why in study.skipped.items()},
            recurring=view.recurring,
            summary=str(view),
            _view=view.fragment,
        )

    def __repr__(self) -> str:
        return self.summary


@dataclass(frozen=True, eq=False)
class Explanation:
    """One prompt's attributions. It prints as its strongest sources, and a notebook paints it.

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
    _view: ExplanationView | None = field(default=None, repr=False)
    _is_reply: bool = field(default=False, repr=False)

    @classmethod
    def of(cls, study: Study, view: ExplanationView | None = None) -> "Explanation":
        """It has a `view` if it is of a reply."""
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
            _view=view or ExplanationView([study]),
            _is_reply=view is not None,
        )

    def __str__(self) -> str:
        return str(self._view) if self._view else repr(self)

    def _repr_html_(self) -> str | None:
        return _painted(self._view, self._is_reply) if self._view else None


class Explanations:
    """One prompt's `Explanation` by each of several models, which a notebook shows side by side.

    They come in the order given, and by index or by name. `segments` has all models' lines.
    """

    def __init__(self, study: Study, view: ExplanationView | None = None) -> None:
        self._view, self._is_reply = view or ExplanationView([study]), view is not None
        alone = {name: replace(study, models={name: s}) for name, s in study.models.items()}
        self._each = {
            name: Explanation.of(part, view and replace(view, studies=[part]))
            for name, part in alone.items()
        }
        self.models = list(self._each)
        self.segments = study.segment_table().drop(columns=["task", "row", "id"])

    def __getitem__(self, model: int | str) -> Explanation:
        if isinstance(model, str) and model not in self._each:
            raise KeyError(str(unknown("model", model, self.models)))
        return self._each[model if isinstance(model, str) else self.models[model]]

    def __iter__(self) -> Iterator[Explanation]:
        return iter(self._each.values())

    def __len__(self) -> int:
        return len(self._each)

    def __repr__(self) -> str:
        return f"Explanations({list(self)})"

    def __str__(self) -> str:
        return str(self._view)

    def _repr_html_(self) -> str:
        return _painted(self._view, self._is_reply)


def _painted(view: ExplanationView, is_reply: bool) -> str:
    """A reply with its sources, or else every attribution, however small."""
    return view.fragment() if is_reply else explanation_view(*view.studies)
