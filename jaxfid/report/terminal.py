"""The summary at the end of a run."""

import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from jaxfid.core.errors import counted, listed, visible
from jaxfid.core.notes import as_note
from jaxfid.report.grids import Grid, make_grid, percent
from jaxfid.report.results import Results, extent, model_grid, statistics_grid
from jaxfid.report.text import fidelity
from jaxfid.report.wording import AuditView
from jaxfid.signals import added_among
from jaxfid.signals.internals import MEAN
from jaxfid.signals.outputs import ATTR, PRED
from jaxfid.study.study import Study

_MOST_LINES = 30
_WIDEST_TEXT = 100
#: Of an audit. With its progress lines and its pages' names, it then fits one screen.
_MOST_WORDS = 145


def print_table(title: str, lines: Sequence[Mapping[str, object]], texts: int = 1) -> None:
    """Cells are keyed by their heading. The first `texts` are text, and the rest figures."""
    _print_grid(make_grid(title, lines, texts))


def print_results(result: Results, noted: set[str] | None = None) -> None:
    """`noted` gathers the notes of a run's tasks, so that each is printed once."""
    title = f"{result.study.task.name}: {extent(result.study)}"
    if result.audit:
        _print_audit(title, result.audit, bool(result.stand_in and result.stand_in.sentences))
    else:
        _print_comparison(title, result, set() if noted is None else noted)
    for summary in result.summaries:
        _print_grid(statistics_grid(*summary, {}))


def print_pages(folder: Path) -> None:
    print(f"\nEvery prompt: {folder / 'explore.html'}\nReport: {folder / 'report.html'}")


def _console() -> Console:
    """Prints users' text as it is, with no markup."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 160
    # Its part styles must get past the command line's escaping.
    file = getattr(sys.stdout, "unescaped", sys.stdout)
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


def _say(text: str, style: str | None = None) -> None:
    """On a screen, lines break between words; in a file, a paragraph stays one line."""
    screen = _console()
    width = min(screen.width, _WIDEST_TEXT)
    screen.print(visible(text), style=style, width=width, soft_wrap=not sys.stdout.isatty())


def _print_grid(grid: Grid) -> None:
    if not grid.lines:
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for at, heading in enumerate(map(visible, grid.headings)):
        table.add_column(heading, justify="left" if at < grid.texts else "right", overflow="fold")
    for line in grid.lines:
        table.add_row(*(visible(str(cell)) for cell in line))
    _say(f"\n{grid.title}", "bold")
    _console().print(table)


def _print_comparison(title: str, result: Results, noted: set[str]) -> None:
    study, comparison = result.study, result.comparison
    main, metrics = (MEAN, *added_among(study.signals)), comparison.metrics.items()
    shown = [name for name, metric in metrics if not metric.cross or metric.surrogate in main]
    figures, gaps = result.pair_figures[result.pair_figures["metric"].isin(shown)], []
    if figures.empty:
        _print_grid(model_grid(title, study).without("Scored by"))
    elif len(figures) > _MOST_LINES:
        _print_grid(_ranges(title, figures.assign(metric=comparison.pools(figures))))
    else:
        for (surrogate, target), part in figures.groupby(["surrogate", "target"], sort=False):
            pair = f"{study.names[surrogate]} → {study.names[target]} ({title})"
            _print_grid(statistics_grid(pair, part, ["metric"], {}))
        # The two main figures do not vanish from a table without a word.
        absent = comparison.headline["metric"].isin({PRED.name, ATTR.name} - {*figures["metric"]})
        reasons = comparison.headline[absent].drop_duplicates("metric").itertuples()
        gaps = [f"No {line.metric}: {line.note}." for line in reasons]
    notes = [f"Note: {note}" for note in study.notes if note not in noted]
    for sentence in [*gaps, *notes, *_left_out(study)]:
        _say(sentence)
    noted.update(study.notes)


def _ranges(title: str, figures: pd.DataFrame) -> Grid:
    lines = (
        {
            "Metric": metric,
            "Pairs": len(part),
            "Lowest": fidelity(part["value"].min(), 3),
            "Median": fidelity(part["value"].median(), 3),
            "Highest": fidelity(part["value"].max(), 3),
            "Least n": f"{part['n'].min():,}",
            "Least coverage": percent(part["coverage"].min()),
        }
        for metric, part in figures.groupby("metric", sort=False)
    )
    return make_grid(f"{title}; r² or RV over pairs", lines)


def _left_out(study: Study) -> list[str]:
    text = f"Left out for all models: {len(study.skipped):,}: {listed(study.skipped_rows, 3)}."
    return [text] if study.skipped else []


def _print_audit(title: str, audit: AuditView, has_stand_in: bool) -> None:
    advice, grid, study = audit.recommendation, audit.figure_grid, audit.comparison.study
    opening = f"{title}\nRecommendation: {advice.headline}"
    _say(f"\n{opening}", "bold")
    _print_grid(grid)
    closing = [advice.caution, advice.next_step and f"Next: {advice.next_step}", audit.gate]
    said = list(filter(None, closing))
    if has_stand_in:
        said.append("The report shows how to explain new prompts with a stand-in.")
    notes, edits = map(as_note, [*audit.cautions, *study.notes]), audit.levels["attribution"]
    remarks = [
        "" if edits.level.measured else edits.answer,
        *(audit.sections.sentences.get(name, [""])[0] for name in ("stopping", "change")),
        *_left_out(study),
        *(f"Caution: {note}" for note in notes if note.severity == "warning"),
    ]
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
