"""One task's results, and the views of them that the terminal, the pages and notebooks share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from jaxfid.auditing.breakdown import Case
from jaxfid.auditing.stand_in.training import Declined, Trained
from jaxfid.auditing.verdict import Verdict
from jaxfid.core.errors import counted
from jaxfid.paper.analyses.base import Finding
from jaxfid.report.estimates import StandIn
from jaxfid.report.grids import Grid, estimate, make_grid, percent
from jaxfid.report.painting import Painting
from jaxfid.report.tables import audit_tables
from jaxfid.report.text import MISSING, fidelity, number
from jaxfid.report.wording import AuditView
from jaxfid.signals.outputs import ATTR
from jaxfid.study.fidelity import Comparison, by_field
from jaxfid.study.study import Study


@dataclass(frozen=True)
class Results:
    """One task's. An experiment adds `tables`, by the names of their files, and `summaries`."""

    comparison: Comparison
    findings: list[Finding]
    verdict: Verdict | None
    #: The prompts that the report paints.
    cases: Sequence[Case] = ()
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    #: For the terminal: the title, table and keys of each `statistics_grid`.
    summaries: Sequence[tuple[str, pd.DataFrame, tuple[str, ...]]] = ()
    #: Called only if the stand-in is asked for.
    fit_stand_in: Callable[[], Trained | Declined] | None = None

    @property
    def study(self) -> Study:
        return self.comparison.study

    @cached_property
    def painting(self) -> Painting:
        """An audit marks no fixed text as the top."""
        eligible = self.comparison.varying(ATTR) if self.verdict else True
        return Painting(self.study, self.comparison.target, eligible)

    @cached_property
    def audit(self) -> AuditView | None:
        return AuditView(self.verdict, self.comparison) if self.verdict else None

    @cached_property
    def audit_tables(self) -> dict[str, pd.DataFrame]:
        return audit_tables(self.verdict) if self.verdict else {}

    @cached_property
    def stand_in(self) -> StandIn | None:
        return StandIn.of(self.fit_stand_in(), self.study) if self.fit_stand_in else None

    @cached_property
    def by_field(self) -> pd.DataFrame:
        return by_field(self.comparison)

    @cached_property
    def pair_figures(self) -> pd.DataFrame:
        """Each measured r² or RV, once, with its signed r."""
        keys, table = ["surrogate", "target", "metric"], self.comparison.table
        signs = table[table["statistic"] == "r"].rename(columns={"value": "r"})[[*keys, "r"]]
        figures = self.comparison.headline.dropna(subset="value").merge(signs, on=keys)
        return self.comparison.once_per_pair(figures) if len(figures) else figures


def statistics_grid(
    title: str, table: pd.DataFrame, keys: Sequence[str], names: Mapping[str, str]
) -> Grid:
    """Lines such as those of fidelity.csv, told apart by their `keys`. `names` are the models'."""
    kinds, lines = set(table.get("statistic", ())), []
    heading = "r²" if kinds == {"r2"} else "r² or RV" if "rv" in kinds else "Value"
    for line in table.dropna(subset="value").to_dict("records"):
        line |= {key: names[line[key]] for key in ("surrogate", "target") if key in keys}
        lines.append(
            {
                **{key.capitalize().replace("_", " "): line[key] for key in keys},
                f"{heading} [95% interval]": estimate(line["value"], line["lo"], line["hi"], 3),
                "r": fidelity(line.get("r"), 3, "+"),
                "n": number(line["n"], ","),
                "Coverage": percent(line["coverage"]),
                "With gaps filled": fidelity(line.get("bounded"), 3),
            }
        )
    return make_grid(title, lines, texts=len(keys))


def model_grid(title: str, study: Study) -> Grid:
    lines, has_labels = [], not study.objective.by_sentence
    for name, line in study.overview.to_dict("index").items():
        facts = study.models[str(name)].info.facts
        lines.append(
            {
                "Model": name,
                "Scored by": " ".join(filter(None, [facts.kind, facts.dtype])) or MISSING,
                "Prompts scored": percent(line["prompts"]),
                "Segments scored": percent(line["segments"]),
                f"Mean {study.objective.unit}": number(line["log_odds"], "+.3f"),
                "Median label probability": number(
                    line["label_mass"] if has_labels else None, ".1%"
                ),
                "Median held-out R²": number(line["fit"]),
            }
        )
    return make_grid(title, lines, texts=2)


def extent(study: Study) -> str:
    return f"{counted(len(study.prompts), 'prompt')}, {counted(len(study.segments), 'segment')}"
