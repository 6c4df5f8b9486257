"""The summary at the end of a run."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from jaxfid.errors import listed
from jaxfid.results import Results
from jaxfid.study.names import short_names

_SHOWN = ["pred", "attr", "mag", "align", "attn_mean", "attn_max", "attn_rollout"]
_SHOWN += ["cross_attn_mean", "cross_attn_mean_abs"]
_MOST_LINES = 30


def number(value: Any, form: str = ".2f") -> str:
    """What was not measured shows as a dash."""
    return "–" if pd.isna(value) else format(value, form)


def console() -> Console:
    """Prints users' text as it is, with no markup."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 160
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_table(
    title: str, header: Sequence[str], lines: Iterable[Sequence[object]], texts: int = 1
) -> None:
    """The first `texts` columns are text, and the rest figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < texts else "right", overflow="fold")
    for line in lines:
        table.add_row(*map(str, line))
    console().print(f"\n{title}", style="bold")
    console().print(table)


def print_results(result: Results) -> None:
    study, out = result.study, console()
    names = short_names(list(study.models))
    title = f"{study.task.name}: {len(study.prompts):,} prompts, {len(study.segments):,} segments"
    figures = result.pair_figures[result.pair_figures["metric"].isin(_SHOWN)]
    if figures.empty:
        lines = [
            (
                names[name],
                number(pd.Series(s.log_odds).mean(), ".3f"),
                number(pd.Series(s.label_mass).median(), ".1%"),
            )
            for name, s in study.models.items()
        ]
        print_table(title, ["model", "mean log-odds", "median label probability"], lines)
    elif len(figures) > _MOST_LINES:
        _print_summary(title, figures)
    else:
        _print_pairs(title, figures, names)
    for note in study.notes:
        out.print(f"Note: {note}", soft_wrap=True)
    if study.skipped:
        rows = [f"row {row} ({reason})" for row, reason in study.skipped.items()]
        out.print(f"Left out for all models: {len(rows):,}: {listed(rows, 5)}.", soft_wrap=True)
    if result.verdict:
        out.print(f"\n{result.verdict}", soft_wrap=True)


def _print_pairs(title: str, figures: pd.DataFrame, names: dict[str, str]) -> None:
    header = [
        "metric",
        "r²" if (figures["statistic"] == "r2").all() else "r² or RV",
        "95% interval",
        "r",
        "n",
        "coverage",
    ]
    gaps = figures["bounded"].notna().any()
    for (surrogate, target), own in figures.groupby(["surrogate", "target"], sort=False):
        lines = [
            (
                *(line.metric, f"{line.value:.3f}"),
                "–" if pd.isna(line.lo) else f"{line.lo:.3f} to {line.hi:.3f}",
                *(f"{line.r:+.3f}", f"{line.n:,}", f"{line.coverage:.0%}"),
                *[number(line.bounded, ".3f")] * int(gaps),
            )
            for line in own.itertuples()
        ]
        pair = f"{names[surrogate]} → {names[target]}"
        print_table(f"{pair} ({title})", header + ["bounded"] * int(gaps), lines)


def _print_summary(title: str, figures: pd.DataFrame) -> None:
    lines = [
        (
            *(metric, len(own)),
            *(f"{value:.3f}" for value in own["value"].quantile([0, 0.5, 1])),
            *(f"{own['n'].min():,}", f"{own['coverage'].min():.0%}"),
        )
        for metric, own in figures.groupby("metric", sort=False)
    ]
    header = ["metric", "pairs", "lowest", "median", "highest", "least n", "least coverage"]
    print_table(f"{title}; r² or RV over pairs", header, lines)
