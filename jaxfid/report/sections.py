"""The sections of an audit that are a few sentences above their tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from jaxfid.auditing.verdict import Verdict
from jaxfid.core import Metric
from jaxfid.report.formats import MISSING, number, shortened
from jaxfid.report.grid import Cell, Grid, estimate, grid_of, percent
from jaxfid.report.page import Section
from jaxfid.report.results import Results
from jaxfid.signals.sampled import is_sampled
from jaxfid.standin.predictor import FILE
from jaxfid.standin.trial import StandIn
from jaxfid.study import old as saturation

Names = Mapping[str, str]

#: With more labels than this, the commonest confusions are listed in place of a matrix.
_MOST_LABELS = 12
_MOST_LINES = 10
_LEAST_SHARE = 0.005
_FIGURES = {"fidelity": "fidelity", "top1": "same top", "same_label": "same label"}
_TONES = {"better": "qualifies", "worse": "fails", "unclear": "undecided"}


def sections_of(result: Results, short: Names, unit: str, prefix: str) -> list[Section]:
    """`prefix` starts the names of this task's files."""
    if (verdict := result.verdict) is None:
        return list(filter(None, [_sampling(result, short)]))
    sections = [
        _sampling(result, short),
        _change(verdict, short),
        _top(verdict, short, unit),
        _stand_in(result.stand_in, short, prefix),
        _drivers(verdict, short, unit),
        _labels(verdict, short, result.study.task.labels),
        _stopping(verdict),
    ]
    return [section for section in sections if section]


def figure_name(metric: Metric) -> str:
    return "Sampled fidelity" if is_sampled(metric) else "Fidelity"


def verdict_grids(verdict: Verdict, short: Names) -> Iterator[Grid]:
    """The main figures of each level, few enough for a paper's page."""
    for level in verdict.levels:
        lines = [
            {
                "Candidate": short[line["candidate"]],
                "Outcome": line["outcome"] + (", inverted" if line["inverted"] else ""),
                f"{figure_name(level.metric)} [95% interval]": estimate(
                    line["value"], line["lo"], line["hi"]
                ),
                "Fidelity with no model": estimate(line["floor_surface"]),
                "Same label": percent(line["same_label"]),
                "Same top": percent(line["top1"]),
                "Same top with no model": percent(line["top1_baseline"]),
                "n": number(line["n"], ","),
            }
            for line in _records(level.table.dropna(subset="value"))
        ]
        if lines:
            yield grid_of(f"{level.name.capitalize()}, for {short[verdict.target]}", lines, 2)


def _records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return list(table.to_dict("records"))


def _sampling(result: Results, short: Names) -> Section | None:
    sampling, lines = result.comparison.sampling, []
    for name in sampling.names:
        found = saturation.saturation(sampling, name)
        usable = found.variants - found.unusable_variants
        lines.append(
            {
                "Model": short[name],
                "Replies for each variant": f"{found.replies:,}",
                "Variants with a value": _share_of(usable, found.variants),
                "Saturated": _share_of(found.saturated_variants, usable),
                "Edits that show no change": _share_of(found.silent_edits, found.edits),
                "Variation from chance": percent(found.noise_share),
            }
        )
    key = (
        "A variant is a prompt with or without an edit. It is saturated when every reply gave the "
        "same label, which hides how sure the model was."
    )
    return Section("Sampled replies", [], [grid_of("", lines)], key) if lines else None


def _share_of(part: int, whole: int) -> Cell:
    return replace(percent(part / whole), aside=f"of {whole:,}") if whole else Cell(MISSING)


def _top(verdict: Verdict, short: Names, unit: str) -> Section | None:
    table, target = verdict.top.table.dropna(subset="top1"), short[verdict.target]
    if table.empty:
        return None
    grids: dict[bool, list[Grid]] = {True: [], False: []}
    for (level, without), own in table.groupby(["level", "without"], sort=False, dropna=False):
        title = f"All {unit}s" if pd.isna(without) else f"Without {without}"
        grids[level == "attribution"].append(
            grid_of(title, (_top_line(line, short) for line in _records(own)), texts=2)
        )
    return Section(
        title=f"How often the top {unit} is the same",
        name=f"Top {unit}",
        sentences=verdict.top.sentences,
        grids=grids[True],
        key=f"The top {unit} is the one whose edit moves a model most, in either direction. "
        f"Only prompts whose {unit}s all have values count. “No model” is the best rule from "
        "position, length and the words shared with the question, fitted on other prompts. "
        f"“In top three” is how often the top {unit} of {target} is among the candidate’s three "
        "strongest. “Within prompts” is the fidelity once each prompt’s mean is removed. "
        "Brackets hold 95% intervals.",
        folded=grids[False],
        folded_title="The same, by the candidates’ internal signals",
    )


def _top_line(line: Mapping[str, Any], short: Names) -> dict[str, Cell | str]:
    if pd.isna(beats := line["beats_baseline"]):
        outcome = Cell(MISSING)
    elif beats:
        outcome = Cell("yes", tone="qualifies")
    elif line["top1"] > line["top1_baseline"]:
        outcome = Cell("not clearly", tone="undecided")
    else:
        outcome = Cell("no", tone="fails")

    def beside_floor(cell: Cell, floor: Cell) -> Cell:
        return cell if floor.text == MISSING else replace(cell, aside=f"(no model {floor.text})")

    return {
        "Candidate": short[line["candidate"]],
        "Better than no model": outcome,
        "Same top": percent(line["top1"], line["top1_lo"], line["top1_hi"], bar=True),
        "No model": percent(line["top1_baseline"]),
        "Chance": percent(line["top1_chance"]),
        "In top three": beside_floor(percent(line["top3"]), percent(line["top3_baseline"])),
        "Fidelity": estimate(line["fidelity"]),
        "Within prompts": beside_floor(estimate(line["within"]), estimate(line["within_baseline"])),
        "Prompts": number(line["prompts"], ",.0f"),
    }


def _stand_in(stand_in: StandIn | None, short: Names, prefix: str) -> Section | None:
    if stand_in is None:
        return None
    title, name = "Explain new prompts with a stand-in", "Stand-in"
    if stand_in.reason:
        return Section(title, [stand_in.reason], [], name=name)

    def fit(line: Mapping[str, Any]) -> str:
        alone = line["predictor"] != "stand-in" and short.get(line["models"])
        return f"{alone} alone" if alone else line["predictor"].capitalize()

    grids = []
    for calls, own in stand_in.figures.groupby("calls", sort=False):
        lines = (
            {
                "Fit": fit(line),
                "Held-out R²": estimate(line["r2"], line["r2_lo"], line["r2_hi"]),
                "Its intervals hold": percent(line["covered"]),
                "Prompts trusted": percent(line["trusted_share"]),
                "Right when trusted": percent(
                    line["trusted_right"], line["trusted_right_lo"], line["trusted_right_hi"]
                ),
            }
            for line in _records(own)
        )
        cost = "one call to the target for each prompt" if calls else "no call to the target"
        grids.append(grid_of(f"With {cost}", lines))
    return Section(
        title=title,
        name=name,
        sentences=stand_in.sentences,
        grids=grids,
        key="Every figure is of prompts that the fit had not seen, and brackets hold 95% "
        "intervals. To use it on rows of your own, where FOLDER is this page’s:",
        command=f"jaxfid command=apply stand_in.path=FOLDER/{prefix}{FILE} task.path=NEW_ROWS",
    )


def _drivers(verdict: Verdict, short: Names, unit: str) -> Section | None:
    if verdict.drivers is None or verdict.drivers.table.empty:
        return None
    target = short[verdict.target]
    leader = short[verdict.leader] if verdict.leader else "the candidate"
    table = verdict.drivers.table
    notable = table[table["share"] >= _LEAST_SHARE].groupby("kind", sort=False).head(_MOST_LINES)
    lines = (
        {
            "Part of the prompt": shortened(line["name"], 160),
            "Kind": line["kind"].removeprefix("recurring "),
            "Share of the effect": percent(line["share"], bar=True),
            f"The same for {leader}": percent(line["candidate_share"]),
            f"Share of the {unit}s": percent(line["share_of_segments"]),
            f"Holds the top {unit}": percent(line["top_share"]),
            "Mean effect": number(line["mean_effect"], "+.2f"),
            "Prompts": number(line["prompts"], ",.0f"),
        }
        for line in _records(notable)
    )
    rest = " drivers.csv has the weaker ones too." if len(notable) < len(table) else ""
    return Section(
        title=f"What drives {target}",
        name="What drives the target",
        sentences=verdict.drivers.sentences,
        grids=[grid_of("", lines, texts=2)],
        key=f"“Share of the effect” is of all the attributions of {target}, added up without their "
        f"signs. Text matters more than most where that exceeds its share of the {unit}s.{rest}",
    )


def _labels(verdict: Verdict, short: Names, labels: Sequence[str]) -> Section | None:
    sentences: list[str] = []
    matrices, grids = [], []
    if verdict.confusion is not None:
        sentences += verdict.confusion.sentences
        tables = dict(iter(verdict.confusion.table.groupby("candidate", sort=False)))
        for name in sorted(tables, key=lambda name: name != verdict.leader):
            matrices.append(_confusion(tables[name], short[verdict.target], short[name], labels))
    if verdict.accuracy is not None:
        sentences += verdict.accuracy.sentences
        lines = (
            {
                "Model": short[line["model"]],
                "Right [95% interval]": percent(line["accuracy"], line["lo"], line["hi"], bar=True),
                "Prompts": number(line["n"], ",.0f"),
            }
            for line in _records(verdict.accuracy.table)
        )
        grids.append(grid_of("Against the true answers", lines))
    if not matrices and not grids:
        return None
    return Section(
        title="Which labels the models choose",
        name="Labels",
        sentences=sentences,
        grids=[*matrices[:1], *grids],
        folded=matrices[1:],
        folded_title="The other candidates’ labels against the target’s",
    )


def _confusion(table: pd.DataFrame, target: str, candidate: str, labels: Sequence[str]) -> Grid:
    seen = dict.fromkeys([*table["target_label"], *table["candidate_label"]])
    order = list(dict.fromkeys([*(label for label in labels if label in seen), *seen]))
    totals = table.groupby("target_label")["prompts"].sum()
    if len(order) > _MOST_LABELS:
        mixed = table[table["target_label"] != table["candidate_label"]]
        lines = (
            {
                "The target’s label": shortened(line["target_label"]),
                "The candidate’s": shortened(line["candidate_label"]),
                "Prompts": f"{line['prompts']:,}",
                "Of the target’s": percent(line["prompts"] / totals[line["target_label"]]),
            }
            for line in _records(mixed.nlargest(_MOST_LINES, "prompts"))
        )
        return grid_of(f"The commonest confusions of {candidate}", lines, texts=2)
    counts = table.set_index(["target_label", "candidate_label"])["prompts"].to_dict()

    def cell(row: str, column: str) -> Cell:
        count = counts.get((row, column), 0)
        tone = "qualifies" if row == column else "fails"
        return Cell(f"{count:,}", tone=tone, size=float(count / totals[row]) if count else 0)

    return Grid(
        f"Prompts by the label of {target} (down) and of {candidate} (across)",
        ["", *(shortened(label, 30) for label in order)],
        [[Cell(shortened(row, 30)), *(cell(row, column) for column in order)] for row in order],
        matrix=True,
    )


def _change(verdict: Verdict, short: Names) -> Section | None:
    if verdict.change is None:
        return None

    def figure(line: Mapping[str, Any], column: str) -> Cell:
        return (estimate if line["figure"] == "fidelity" else percent)(line[column])

    def difference(line: Mapping[str, Any]) -> Cell:
        form, times, unit = (
            ("+.3f", 1, "") if line["figure"] == "fidelity" else ("+.1f", 100, " points")
        )
        value, lo, hi = (number(times * line[one], form) for one in ("difference", "lo", "hi"))
        return Cell(value + unit, "" if lo == MISSING else f"[{lo}, {hi}]")

    lines = [
        {
            "Candidate": short.get(line["candidate"], line["candidate"]),
            "Figure": f"{line['level']}: {_FIGURES.get(line['figure'], line['figure'])}",
            "Change": Cell(line["change"], tone=_TONES.get(line["change"], "")),
            "Earlier": figure(line, "earlier"),
            "Now": figure(line, "now"),
            "Difference [95% interval]": difference(line),
            "Prompts": number(line["prompts"], ",.0f"),
        }
        for line in _records(verdict.change.table.dropna(subset="difference"))
    ]
    return Section(
        title="Since the earlier audit",
        sentences=verdict.change.sentences,
        grids=[],
        folded=[grid_of("", lines, texts=3)] if lines else [],
        folded_title="Every figure, on the prompts that the two audits share",
    )


def _stopping(verdict: Verdict) -> Section | None:
    if verdict.stopping is None:
        return None
    lines = (
        {
            "Round": str(line["round"]),
            "Prompts so far": number(line["prompts"], ","),
            "Outcomes still open": number(line["open"], ","),
        }
        for line in _records(verdict.stopping.table)
    )
    grids = [grid_of("", lines, texts=0)] if len(verdict.stopping.table) > 1 else []
    return Section("Stopping early", verdict.stopping.sentences, grids)
