"""The stand-in and its estimates as users get them: in tables, and in words."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from jaxfid.auditing.stand_in.applying import Estimated
from jaxfid.auditing.stand_in.predictor import FILE, Predictor, file_at
from jaxfid.auditing.stand_in.training import NO_MODEL, SINGLE_MODEL, STAND_IN, Declined, Trained
from jaxfid.core import Note
from jaxfid.core.digits import decimals, share, with_interval
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.core.notes import as_note, plain_view
from jaxfid.report.grids import Section, estimate, make_grid, percent
from jaxfid.report.sections import kind_name
from jaxfid.stats.bootstrap import FEWEST_PROMPTS
from jaxfid.store.atomic import write_json
from jaxfid.study.study import Study

STAND_IN_FILES = ("stand_in.parquet", "stand_in.csv", FILE)
_COLUMNS = [
    *("predictor", "calls", "models", "r2", "r2_lo", "r2_hi", "n", "prompts"),
    *("lead", "lead_lo", "lead_hi", "coverage", "covered", "half_width", "precision"),
    *("trusted_share", "trusted_right", "trusted_right_lo", "trusted_right_hi"),
    *("trusted_judged", "dominant"),
    *("trusted_overall_share", "trusted_overall_right"),
    *("trusted_overall_right_lo", "trusted_overall_right_hi", "trusted_overall_judged"),
    *("covered_prompts", "covered_prompts_wrong", "top1", "top1_wrong"),
]
#: Below this share of the target's attributions, the statistics get a caution.
_LOW_COVERAGE = 0.95
_DECLINED = {
    "no_ablations": "it needs ablations, and there are none",
    "sampled": "the target's probabilities come from sampled replies, in which even a large "
    "attribution often reads as zero, so there are no true values to fit",
    "few_prompts": f"it needs attributions on {FEWEST_PROMPTS} distinct prompts, "
    "and has them on {}",
    "no_signal": "no candidate has a signal for half of the target's segments",
    "constant": "the target's attributions are all the same",
}
#: By the outcome of a stand-in's audit.
_UNQUALIFIED = {
    "fails": (
        "failed_audit",
        "This stand-in is from a failed audit: its models do not explain {}, or audit.require was "
        "not met. Do not take its estimates for that model's explanations. To measure those, run "
        "that model on the rows.",
    ),
    "undecided": (
        "undecided_audit",
        "This stand-in is from an audit that could not decide whether its models explain {}. "
        "Settle that before you rely on its estimates; the audit's report says how.",
    ),
    None: (
        "earlier_stand_in",
        "This stand-in is from an earlier version. It does not say whether its models qualified "
        "to explain {}, and its intervals may be too narrow on the top segments. Repeat the audit "
        "with command=compare, which scores nothing.",
    ),
}


@dataclass(frozen=True, eq=False, repr=False)
class StandIn:
    """Estimates the target's attributions on new rows, through `jaxfid.apply`.

    `table` and `figures` are those of stand_in.parquet and stand_in.csv. Where none could be
    fitted they are empty, and `reason` says why.
    """

    reason: str | None = None
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    figures: pd.DataFrame = field(default_factory=pd.DataFrame)
    _trained: Trained | None = None
    _description: Sequence[str] = ()

    @classmethod
    def of(cls, result: Trained | Declined, study: Study) -> "StandIn":
        if isinstance(result, Declined):
            why = _DECLINED[result.code].format(counted(result.prompts, "prompt"))
            return cls(reason=Note(result.code, f"No stand-in was fitted: {why}."))
        figures = result.figures.assign(dominant=None).reindex(columns=_COLUMNS)
        kind = kind_name(result.dominant) if result.dominant else None
        unmeasured = ["trusted_share", "trusted_overall_share", "dominant"]
        figures.loc[figures["predictor"] == STAND_IN, unmeasured] = 0.0, 0.0, kind
        description = [*_performance(result, study), *_cautions(result, study)]
        return cls(None, result.estimates, figures, result, description)

    @property
    def sentences(self) -> list[str]:
        """What an audit's pages say of it: nothing, unless its models qualified."""
        offered = self._trained and self._trained.predictor.outcome == "qualifies"
        return list(self._description) if offered else []

    def __repr__(self) -> str:
        return " ".join(self._summary)

    def _repr_html_(self) -> str:
        return plain_view("Stand-in", self._summary, self.figures)

    @property
    def _summary(self) -> list[str]:
        if self._trained is None:
            return [self.reason or ""]
        return [*audit_notes(self._trained.predictor), *self._description]

    def predictor(self) -> Predictor:
        if self._trained is None:
            raise JaxfidError(self.reason)
        return self._trained.predictor

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As one JSON file, or as stand_in.json in a folder that exists."""
        write_json(file := file_at(path), self.predictor().to_json())
        return file

    def files(self) -> dict[str, Any]:
        if self._trained is None:
            return {}
        contents = self.table, self.figures, self.predictor().to_json()
        return dict(zip(STAND_IN_FILES, contents, strict=True))

    def section(self, study: Study, prefix: str) -> Section | None:
        """`prefix` starts the names of this task's files."""
        if self._trained is None or not self.sentences:
            return None
        grids = []
        for calls, fits in self.figures.groupby("calls", sort=False):
            single = fits.set_index("predictor")["models"][SINGLE_MODEL]
            lines = (
                {
                    "Fit": label,
                    "Held-out R²": estimate(fit.r2, fit.r2_lo, fit.r2_hi),
                    "Prompts within its intervals": percent(fit.covered_prompts),
                    "The same top segment": percent(fit.top1),
                }
                for label, fit in zip(
                    ("Stand-in", f"{study.names[single]} alone", "No model"),
                    fits.itertuples(),
                    strict=True,
                )
            )
            cost = "one call to the target for each prompt" if calls else "no call to the target"
            grids.append(make_grid(f"With {cost}", lines))
        return Section(
            title="Explain new prompts with a stand-in",
            name="Stand-in",
            sentences=self.sentences,
            grids=[],
            folded=grids,
            folded_title="Its figures, with 95% intervals, on prompts that the fit had not seen",
            key="To use it on rows of your own, where FOLDER is this page’s:",
            command=f"jaxfid command=apply stand_in.path=FOLDER/{prefix}{FILE} task.path=NEW_ROWS",
        )


@dataclass(frozen=True, eq=False)
class Estimates:
    """`segments` is the table of estimates.parquet. `skipped` gives each row's reason."""

    segments: pd.DataFrame
    notes: list[str]
    skipped: dict[int, str]

    @classmethod
    def of(cls, estimated: Estimated, notes: Iterable[str] = ()) -> "Estimates":
        """`notes` are any from before the scoring."""
        study, called = estimated.study, estimated.called
        doubts = (note for note in study.notes if as_note(note).severity != "info")
        every = [*audit_notes(estimated.predictor), *_changes(estimated), *notes, *doubts]
        every += [*(called.notes if called else ()), *_gaps(estimated)]
        return cls(estimated.segments, list(dict.fromkeys(every)), study.skipped)

    def _repr_html_(self) -> str:
        skipped = [f"Row {row} is left out: {reason}." for row, reason in self.skipped.items()]
        shown = self.segments.filter(["row", "id", "text", "predicted", "lo", "hi", "top"])
        title = f"Estimated attributions of {counted(len(shown), 'segment')}"
        return plain_view(title, [*self.notes, *skipped], shown)


def audit_notes(predictor: Predictor) -> list[Note]:
    """What to know before using it at all."""
    if predictor.outcome == "qualifies":
        return []
    code, text = _UNQUALIFIED[predictor.outcome]
    return [Note(code, text.format(predictor.target))]


def _performance(trained: Trained, study: Study) -> Iterator[str]:
    fits = trained.figures.set_index(["predictor", "calls"]).to_dict("index")
    called, no_model, names = fits[STAND_IN, 1], fits[NO_MODEL, 1], study.names
    models = listed([names[name] for name in trained.predictor.layout.signals], 4)
    value, low, high = with_interval(called["r2"], called["r2_lo"], called["r2_hi"])
    text = (
        f"A stand-in estimates the attributions of {names[trained.predictor.target]} from "
        f"{models} and one call a prompt, with a held-out R² of {value} ({low} to {high}) "
        f"against {_written(no_model['r2'])} with no model."
    )
    if no_model["lead_lo"] > 0:
        yield text
    else:
        yield Note("not_above_baseline", f"{text} It is not surely better than that.")
    if free := fits.get((STAND_IN, 0)):
        yield f"With no call, its R² is {_written(free['r2'])}."
    yield (
        f"Its intervals typically reach {called['half_width']:.2g} to each side, and hold all of a "
        f"prompt's values on {share(called['covered_prompts'])} of these prompts. On rows of "
        "another kind they may not hold."
    )


def _written(r2: float) -> str:
    return f"{r2:z.{decimals(max(r2, 0))}f}"


def _cautions(trained: Trained, study: Study) -> Iterator[Note]:
    if 0 not in trained.predictor.fits:
        yield Note(
            "needs_call",
            "It explains the label that the target chose, against the rest, so it always needs "
            "that one call.",
            "info",
        )
    if study.ablation.sample:
        text = "Under ablation.sample that is of the segments drawn, and not of whole prompts."
        yield Note("sampled_segments", text)
    if study.fitted:
        text = "The true values here are themselves fitted, to the target's subsets."
        yield Note("fitted_truth", text)
    if trained.learnt_share < _LOW_COVERAGE:
        yield Note(
            "low_coverage",
            f"These figures rest on the {trained.learnt_share:.0%} of segments that have a true "
            "value and a candidate's signal. The others, on which a label was often too unlikely "
            "to be listed, may behave otherwise.",
        )
    if trained.left_out:
        yield Note(
            "closed_left_out",
            f"It leaves out {listed([study.names[name] for name in trained.left_out])}, whose "
            "weights are not known to be open; stand_in.models chooses otherwise.",
            "info",
        )


def _changes(estimated: Estimated) -> Iterator[Note]:
    """In the wording and the models, since the audit."""
    if keys := [f"task.{key}" for key in estimated.reworded]:
        yield Note(
            "reworded",
            f"The audit had another {listed(keys)}. If the prompts read differently, the "
            "intervals may not hold.",
        )
    for name, (then, now) in estimated.versions.items():
        text = f"{name} is now {now}, and was {then} in the audit, so the estimates may not hold."
        yield Note("other_version", text)


def _gaps(estimated: Estimated) -> Iterator[Note]:
    study, table = estimated.study, estimated.segments
    if rows := _rows(study, table["row"][table["predicted"].isna()].unique().tolist()):
        yield Note(
            "no_estimate", f"Some segments have no estimate, for want of a score, in {rows}."
        )
    uncalled = table["row"][table["calls"].eq(0).fillna(False)].unique().tolist()
    if estimated.called and (rows := _rows(study, uncalled)):
        text = f"The target gave no log-odds in {rows}, so the fit with no call was used there."
        yield Note("no_log_odds", text)


def _rows(study: Study, rows: Sequence[int]) -> str | None:
    names = [study.row_name(row) for row in rows]
    return f"{counted(len(names), 'row')} ({listed(names)})" if names else None
