"""The summary at the end of a run."""

import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from jaxfid.core.digits import share, with_interval
from jaxfid.core.errors import counted, listed, visible
from jaxfid.core.notes import as_note
from jaxfid.report.estimates import StandIn
from jaxfid.report.page import EXPLORER
from jaxfid.report.results import Results, Summary
from jaxfid.report.text import MISSING, fidelity, number
from jaxfid.report.wording import AuditView
from jaxfid.signals import added_among
from jaxfid.signals.internals import MEAN
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.study.study import Study

_MOST_LINES = 30
_WIDEST_TEXT = 100
#: Of an audit. With its progress lines and its pages' names, it then fits one screen.
_MOST_WORDS = 145


def console() -> Console:
    """Prints users' text as it is, with no markup."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 160
    # Its part styles must get past the command line's escaping.
    file = getattr(sys.stdout, "unescaped", sys.stdout)
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


def print_table(title: str, lines: Sequence[Mapping[str, object]], texts: int = 1) -> None:
    """Cells are keyed by their heading. The first `texts` are text, and the rest figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(lines[0]):
        justify: JustifyMethod = "left" if index < texts else "right"
        table.add_column(visible(heading), justify=justify, overflow="fold")
    for line in lines:
        table.add_row(*(visible(str(line[heading])) for heading in lines[0]))
    console().print(f"\n{visible(title)}", style="bold")
    console().print(table)


def print_results(result: Results, noted: set[str] | None = None) -> None:
    """`noted` gathers the notes of a run's tasks, so that each is printed once."""
    study = result.study
    sizes = counted(len(study.prompts), "prompt"), counted(len(study.segments), "segment")
    title = f"{study.task.name}: {', '.join(sizes)}"
    if result.audit:
        _print_audit(title, result.audit, result.stand_in)
    else:
        _print_comparison(title, result, set() if noted is None else noted)
    for summary in result.summaries:
        _print_summary(summary)


def print_pages(folder: Path) -> None:
    print(f"\nEvery prompt: {folder / EXPLORER}\nReport: {folder / 'report.html'}")


def _print_comparison(title: str, result: Results, noted: set[str]) -> None:
    study, metrics = result.study, result.comparison.metrics.items()
    main = (MEAN, *added_among(study.signals))
    shown = [name for name, metric in metrics if not metric.cross or metric.surrogate in main]
    figures = result.pair_figures[result.pair_figures["metric"].isin(shown)]
    if figures.empty:
        _print_models(title, study)
    elif len(figures) > _MOST_LINES:
        _print_ranges(title, figures.assign(metric=result.comparison.pools(figures)))
    else:
        _print_pairs(title, figures, study.names)
        _print_gaps(result.comparison.headline, figures)
    for note in study.notes:
        if note not in noted:
            _say(f"Note: {note}")
    noted.update(study.notes)
    for sentence in _left_out(study):
        _say(sentence)


def _left_out(study: Study) -> list[str]:
    text = f"Left out for all models: {len(study.skipped):,}: {listed(study.skipped_rows, 3)}."
    return [text] if study.skipped else []


def _say(text: str, style: str | None = None) -> None:
    """On a screen, lines break between words; in a file, a paragraph stays one line."""
    screen = console()
    width = min(screen.width, _WIDEST_TEXT)
    screen.print(visible(text), style=style, width=width, soft_wrap=not sys.stdout.isatty())


def _print_audit(title: str, audit: AuditView, stand_in: StandIn | None) -> None:
    advice, grid, study = audit.recommendation, audit.figure_grid, audit.comparison.study
    opening = f"{title}\nRecommendation: {advice.headline}"
    _say(f"\n{opening}", "bold")
    lines = [dict(zip(grid.headings, map(str, line), strict=True)) for line in grid.lines]
    if lines:
        print_table(grid.title, lines, texts=grid.texts)
    closing = [advice.caution, advice.next_step and f"Next: {advice.next_step}", audit.gate]
    said = list(filter(None, closing))

    notes = map(as_note, [*audit.cautions, *study.notes])
    edits = audit.levels["attribution"]
    remarks = [
        "" if edits.level.measured else edits.answer,
        *(audit.sections.sentences.get(name, [""])[0] for name in ("stopping", "change")),
        *_left_out(study),
        *(f"Caution: {note}" for note in notes if note.severity == "warning"),
    ]
    if stand_in and stand_in.sentences:
        said.append("The report shows how to explain new prompts with a stand-in.")
    used = _words([opening, grid.title, *grid.headings, *map(str, chain(*grid.lines)), *said])
    for sentence in [*said, *_within(_MOST_WORDS - used, list(filter(None, remarks)))]:
        _say(sentence)


def _within(words: int, remarks: list[str]) -> list[str]:
    """All of them, or else the first sentence of those that have room. None goes uncounted."""
    if _words(remarks) <= words:
        return remarks
    shown: list[str] = []
    for remark in remarks:
        first = re.split(r"(?<=\.) (?=[A-Z])", remark)[0]
        if _words([*shown, first]) <= words:
            shown.append(first)
    rest = len(remarks) - len(shown)
    more = f"{counted(rest, 'more caution')}." if rest else "the rest."
    return [*shown, f"The report has {more}"]


def _words(texts: Iterable[str]) -> int:
    return sum(len(text.split()) for text in texts)


def _estimate(heading: str, value: float, low: float, high: float) -> dict[str, str]:
    figure, lo, hi = with_interval(value, low, high, least=3)
    return {heading: figure, "95% interval": f"{lo} to {hi}" if lo else MISSING}


def _print_models(title: str, study: Study) -> None:
    lines, mean = [], f"mean {study.objective.unit}"
    for name, line in study.overview.iterrows():
        lines.append({"model": study.names[name], mean: number(line["log_odds"], ".3f")})
        if not study.objective.by_sentence:
            lines[-1]["median label probability"] = number(line["label_mass"], ".1%")
    print_table(title, lines)


def _print_pairs(title: str, figures: pd.DataFrame, names: Mapping[str, str]) -> None:
    statistic = "r²" if (figures["statistic"] == "r2").all() else "r² or RV"
    for (surrogate, target), part in figures.groupby(["surrogate", "target"], sort=False):
        lines = []
        for line in part.itertuples():
            cells = {
                "metric": line.metric,
                **_estimate(statistic, line.value, line.lo, line.hi),
                "r": fidelity(line.r, 3, "+"),
                "n": f"{line.n:,}",
                "coverage": share(line.coverage),
            }
            if figures["bounded"].notna().any():
                cells["bounded"] = fidelity(line.bounded, 3)
            lines.append(cells)
        print_table(f"{names[surrogate]} → {names[target]} ({title})", lines)


def _print_gaps(headline: pd.DataFrame, figures: pd.DataFrame) -> None:
    """The two main figures do not vanish from a table without a word."""
    main = headline["metric"].isin({PRED.name, ATTR.name} - {*figures["metric"]})
    for metric, notes in headline[main].groupby("metric", sort=False)["note"]:
        _say(f"No {metric}: {notes.iloc[0]}.")


def _print_ranges(title: str, figures: pd.DataFrame) -> None:
    lines = [
        {
            "metric": metric,
            "pairs": len(part),
            "lowest": fidelity(part["value"].min(), 3),
            "median": fidelity(part["value"].median(), 3),
            "highest": fidelity(part["value"].max(), 3),
            "least n": f"{part['n'].min():,}",
            "least coverage": share(part["coverage"].min()),
        }
        for metric, part in figures.groupby("metric", sort=False)
    ]
    print_table(f"{title}; r² or RV over pairs", lines)


def _print_summary(summary: Summary) -> None:
    lines = [
        {
            **{key: line[key] for key in summary.keys},
            **_estimate("value", line["value"], line["lo"], line["hi"]),
            "n": f"{line['n']:,}",
            "coverage": share(line["coverage"]),
        }
        for line in summary.table.dropna(subset="value").to_dict("records")
    ]
    if lines:
        print_table(summary.title, lines, texts=len(summary.keys))
