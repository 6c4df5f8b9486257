"""The stand-in and its estimates as users get them: in tables, and in words."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from jaxfid.auditing.stand_in.applying import Estimated
from jaxfid.auditing.stand_in.predictor import FILE, Predictor, file_at
from jaxfid.auditing.stand_in.training import Declined, HeldOut, Performance, Trained, Trusted
from jaxfid.core import Note
from jaxfid.core.digits import decimals, share, with_interval
from jaxfid.core.errors import JaxfidError, counted, listed
from jaxfid.core.notes import as_note
from jaxfid.core.views import plain_view
from jaxfid.report.grids import Section, estimate, make_grid, percent
from jaxfid.report.sections import kind_name
from jaxfid.report.text import MISSING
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


@dataclass(frozen=True, eq=False, repr=False)
class StandIn:
    """Estimates the target's attributions on new rows, through `jaxfid.apply`.

    `table` and `figures` are those of stand_in.parquet and stand_in.csv. Where none could be
    fitted they are empty, and `reason` says why.
    """

    reason: str | None = None
    sentences: list[str] = field(default_factory=list)
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    figures: pd.DataFrame = field(default_factory=pd.DataFrame)
    _trained: Trained | None = None

    @classmethod
    def of(cls, result: Trained | Declined, study: Study) -> "StandIn":
        if isinstance(result, Declined):
            why = _DECLINED[result.code].format(counted(result.prompts, "prompt"))
            return cls(reason=Note(result.code, f"No stand-in was fitted: {why}."))
        figures = pd.DataFrame(_lines(result), columns=_COLUMNS)
        figures = figures.astype({"trusted_judged": "Int64", "trusted_overall_judged": "Int64"})
        sentences = [*_performance(result, study), *_cautions(result, study)]
        return cls(None, sentences, result.estimates, figures, result)

    def __repr__(self) -> str:
        return self.reason or " ".join(self.sentences)

    def _repr_html_(self) -> str:
        return plain_view(
            "Stand-in", [self.reason] if self.reason else self.sentences, self.figures
        )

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

    def section(self, study: Study, prefix: str) -> Section:
        """`prefix` starts the names of this task's files."""
        title, name = "Explain new prompts with a stand-in", "Stand-in"
        if self._trained is None:
            return Section(title, [self.reason or ""], [], name=name)
        grids = []
        for calls, held_out in self._trained.held_out.items():
            (single,), trusted = held_out.single_model.models, held_out.trusted
            fits = {
                "Stand-in": held_out.stand_in,
                f"{study.names[single]} alone": held_out.single_model,
                "No model": held_out.no_model,
            }
            promises = {
                "Its intervals hold": percent(held_out.covered),
                "Prompts trusted": percent(trusted.share),
                "Right when trusted": percent(
                    trusted.right.value, trusted.right.lo, trusted.right.hi
                ),
            }
            lines = (
                {"Fit": label, "Held-out R²": estimate(fit.r2.value, fit.r2.lo, fit.r2.hi)}
                | (promises if fit is held_out.stand_in else dict.fromkeys(promises, MISSING))
                for label, fit in fits.items()
            )
            cost = "one call to the target for each prompt" if calls else "no call to the target"
            grids.append(make_grid(f"With {cost}", lines))
        return Section(
            title=title,
            name=name,
            sentences=self.sentences,
            grids=grids,
            key="Every figure is of prompts that the fit had not seen, and brackets hold 95% "
            "intervals. To use it on rows of your own, where FOLDER is this page’s:",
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
        every = [*_unfamiliar(estimated), *notes, *doubts, *(called.notes if called else ())]
        return cls(
            estimated.segments, list(dict.fromkeys([*every, *_gaps(estimated)])), study.skipped
        )

    def _repr_html_(self) -> str:
        skipped = [f"Row {row} is left out: {reason}." for row, reason in self.skipped.items()]
        shown = self.segments.filter(["row", "id", "text", "predicted", "lo", "hi", "trusted"])
        title = f"Estimated attributions of {counted(len(shown), 'segment')}"
        return plain_view(title, [*self.notes, *skipped], shown)


def _lines(trained: Trained) -> Iterator[dict[str, object]]:
    """Of stand_in.csv."""
    for calls, held_out in trained.held_out.items():
        fits = {
            "stand-in": held_out.stand_in,
            "best single model": held_out.single_model,
            "no model": held_out.no_model,
        }
        promises = {
            **trained.predictor.promises,
            "covered": held_out.covered,
            "half_width": held_out.half_width,
            "dominant": _dominant(held_out),
            **_trusted_columns("trusted", held_out.trusted),
            **_trusted_columns("trusted_overall", held_out.trusted_overall),
        }
        for name, fit in fits.items():
            yield {
                "predictor": name,
                "calls": calls,
                "models": ", ".join(fit.models) or None,
                **fit.r2.columns("r2"),
                "n": held_out.n,
                "prompts": held_out.prompts,
                **(promises if fit is held_out.stand_in else fit.lead.columns("lead")),
            }


def _trusted_columns(mark: str, trusted: Trusted) -> dict[str, float]:
    counts = {f"{mark}_share": trusted.share, f"{mark}_judged": trusted.right.prompts}
    return counts | trusted.right.columns(f"{mark}_right")


def _dominant(held_out: HeldOut) -> str | None:
    named = " or ".join(sorted(kind_name(kind) for kind in held_out.dominant if kind))
    return (named + (" (in some folds)" if None in held_out.dominant else "")) if named else None


def _performance(trained: Trained, study: Study) -> Iterator[str]:
    """Of the fit with one call. The fit with none gets a sentence of its own."""
    called, names, promises = trained.held_out[1], study.names, trained.predictor.promises
    (models, r2, _), single = called.stand_in, called.single_model
    alone = f"{names[single.models[0]]} alone reaches {_r2(single)}, and " if models[1:] else ""
    value, low, high = with_interval(r2.value, r2.lo, r2.hi)
    text = (
        "With one call to the target a prompt, a fit estimates the attributions of "
        f"{names[trained.predictor.target]} from {listed([names[name] for name in models], 4)} "
        f"with an R² of {value} ({low} to {high}) on held-out prompts. For comparison, {alone}a "
        f"fit with no model reaches {_r2(called.no_model)}."
    )
    if called.no_model.lead.lo > 0:
        yield text
    else:
        yield Note("not_above_baseline", f"{text} This stand-in is not surely better than that.")
    yield (
        f"Its {100 * promises['coverage']:g}% intervals hold {share(called.covered)} of the true "
        f"values, and typically reach {called.half_width:.2g} to each side."
    )
    text = f"At a precision of {100 * promises['precision']:g}%, the top segment"
    if dominant := _dominant(called):
        text += f" apart from {dominant} {_trusted(called.trusted)}. The top one of all"
    text += f" {_trusted(called.trusted_overall)}."
    marks = (
        mark for fit in trained.held_out.values() for mark in (fit.trusted, fit.trusted_overall)
    )
    if any(mark.right.value < promises["precision"] for mark in marks):
        short = "Some marks fell short of that precision, so audit more prompts to rely on them."
        yield Note("imprecise", f"{text} {short}")
    else:
        yield text
    if free := trained.held_out.get(0):
        yield (
            f"With no call to the target, R² is {_r2(free.stand_in)} against {_r2(free.no_model)} "
            f"with no model, and {share(free.trusted.share)} of prompts are trusted."
        )


def _r2(fit: Performance) -> str:
    return f"{fit.r2.value:z.{decimals(max(fit.r2.value, 0))}f}"


def _trusted(trusted: Trusted) -> str:
    if not trusted.share:
        return "is trusted on no prompt"
    often = share(trusted.share) if trusted.share >= 0.01 else f"{trusted.share:.2%}"
    text, right = f"is trusted on {often} of prompts", trusted.right
    if right.prompts:
        text += f", and is the target's on {share(right.value)} of the {right.prompts:,}"
        text += " that can be checked"
    return text


def _cautions(trained: Trained, study: Study) -> Iterator[Note]:
    if 0 not in trained.held_out:
        yield Note(
            "needs_call",
            "It explains the label that the target chose, against the rest, so it always needs "
            "that one call.",
            "info",
        )
    if study.ablation.sample:
        text = "Under ablation.sample no prompt has all its segments, so none is trusted."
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


def _unfamiliar(estimated: Estimated) -> Iterator[Note]:
    """How the new rows, and the models, differ from the audited ones."""
    study, (familiar, shifted, telling_words, outlying) = estimated.study, estimated.resemblance
    traits = [f"{name} (median {now:.3g}, not {then:.3g})" for name, (now, then) in shifted.items()]
    if telling_words:
        traits.append(f"{telling_words} words that are far commoner in one set than in the other")
    if traits:
        yield Note(
            "shifted_rows",
            f"These rows do not resemble the audited ones. They differ in: {listed(traits)}. "
            "The intervals may not hold, and no prompt is trusted. Audit some of these rows.",
        )
    elif rows := _rows(study, study.prompts["row"][~familiar].tolist()):
        yield Note(
            "unfamiliar_rows",
            f"Some rows do not resemble the audited ones: {rows}, by: {listed(outlying)}. Their "
            "intervals may not hold, and they are not trusted.",
        )
    if keys := [f"task.{key}" for key in estimated.reworded]:
        yield Note(
            "reworded",
            f"The audit had another {listed(keys)}. If the prompts read differently, the "
            "intervals and the marks of trust may not hold.",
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
