"""The summary at the end of a run."""

import shutil
import sys
from collections.abc import Mapping, Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from jaxfid.errors import listed
from jaxfid.report.formats import number
from jaxfid.results import Results, Summary
from jaxfid.signals.attention import MEAN
from jaxfid.study.names import short_names

_MOST_LINES = 30


def console() -> Console:
    """Prints users' text as it is, with no markup."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 160
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_table(title: str, lines: Sequence[Mapping[str, object]], texts: int = 1) -> None:
    """Cells are keyed by their heading. The first `texts` are text, and the rest figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(lines[0]):
        table.add_column(heading, justify="left" if index < texts else "right", overflow="fold")
    for line in lines:
        table.add_row(*(str(line[heading]) for heading in lines[0]))
    console().print(f"\n{title}", style="bold")
    console().print(table)


def print_results(result: Results) -> None:
    study, out = result.study, console()
    names = short_names(list(study.models))
    title = f"{study.task.name}: {len(study.prompts):,} prompts, {len(study.segments):,} segments"
    metrics = result.comparison.metrics.items()
    shown = [name for name, metric in metrics if not metric.cross or metric.surrogate == MEAN]
    figures = result.pair_figures[result.pair_figures["metric"].isin(shown)]
    if figures.empty:
        _print_models(title, study.overview, names)
    elif len(figures) > _MOST_LINES:
        _print_ranges(title, figures)
    else:
        _print_pairs(title, figures, names)
    for note in study.notes:
        out.print(f"Note: {note}", soft_wrap=True)
    if study.skipped:
        rows = [f"row {row} ({reason})" for row, reason in study.skipped.items()]
        out.print(f"Left out for all models: {len(rows):,}: {listed(rows, 5)}.", soft_wrap=True)
    if result.verdict:
        out.print(f"\n{result.verdict}", soft_wrap=True)
    for summary in result.summaries:
        _print_summary(summary)


def _span(low: float, high: float) -> str:
    return "–" if pd.isna(low) else f"{low:.3f} to {high:.3f}"


def _print_models(title: str, overview: pd.DataFrame, names: Mapping[str, str]) -> None:
    lines = [
        {
            "model": names[name],
            "mean log-odds": number(line["log_odds"], ".3f"),
            "median label probability": number(line["label_mass"], ".1%"),
        }
        for name, line in overview.iterrows()
    ]
    print_table(title, lines)


def _print_pairs(title: str, figures: pd.DataFrame, names: Mapping[str, str]) -> None:
    statistic = "r²" if (figures["statistic"] == "r2").all() else "r² or RV"
    for (surrogate, target), own in figures.groupby(["surrogate", "target"], sort=False):
        lines = []
        for line in own.itertuples():
            cells = {
                "metric": line.metric,
                statistic: f"{line.value:.3f}",
                "95% interval": _span(line.lo, line.hi),
                "r": f"{line.r:+.3f}",
                "n": f"{line.n:,}",
                "coverage": f"{line.coverage:.0%}",
            }
            if figures["bounded"].notna().any():
                cells["bounded"] = number(line.bounded, ".3f")
            lines.append(cells)
        print_table(f"{names[surrogate]} → {names[target]} ({title})", lines)


def _print_ranges(title: str, figures: pd.DataFrame) -> None:
    lines = [
        {
            "metric": metric,
            "pairs": len(own),
            "lowest": f"{own['value'].min():.3f}",
            "median": f"{own['value'].median():.3f}",
            "highest": f"{own['value'].max():.3f}",
            "least n": f"{own['n'].min():,}",
            "least coverage": f"{own['coverage'].min():.0%}",
        }
        for metric, own in figures.groupby("metric", sort=False)
    ]
    print_table(f"{title}; r² or RV over pairs", lines)


def _print_summary(summary: Summary) -> None:
    lines = [
        {
            **{key: line[key] for key in summary.keys},
            "value": f"{line['value']:.3f}",
            "95% interval": _span(line["lo"], line["hi"]),
            "n": f"{line['n']:,}",
            "coverage": f"{line['coverage']:.0%}",
        }
        for line in summary.table.dropna(subset="value").to_dict("records")
    ]
    if lines:
        print_table(summary.title, lines, texts=len(summary.keys))
