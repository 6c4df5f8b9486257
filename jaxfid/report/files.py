"""Writes a run's output folder."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from jaxfid.analyses import catalogue
from jaxfid.report.figures import render
from jaxfid.report.html import report_page
from jaxfid.results import Results
from jaxfid.store.atomic import read_json, write_bytes, write_json
from jaxfid.study.names import short_names

_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?\Z)\s*[=+\-@]|[\t\r]")


def inert(table: pd.DataFrame) -> pd.DataFrame:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def quoted(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    texts = table.select_dtypes(exclude=["number", "bool"]).columns
    return table.assign(**{name: table[name].map(quoted) for name in texts})


def write_table(path: Path, table: pd.DataFrame) -> None:
    if path.suffix == ".parquet":
        write_bytes(path, table.to_parquet(index=False))
    else:
        write_bytes(path, inert(table).to_csv(index=False).encode())


def write_results(out: Path, results: Sequence[Results], manifest: Mapping[str, Any]) -> None:
    """The first task's figures and verdict have plain names; later tasks' start with theirs."""
    tables = {
        "prompts.parquet": [result.study.prompt_table() for result in results],
        "segments.parquet": [result.study.segment_table() for result in results],
        "fidelity.csv": [result.comparison.table for result in results],
    }
    _remove_earlier_run(out)
    for name, parts in tables.items():
        write_table(out / name, pd.concat(parts, ignore_index=True))
    pictures = {}
    for result in results:
        task, verdict = result.study.task.name, result.verdict
        prefix = "" if result is results[0] else f"{task}_"
        names = short_names(list(result.study.models))
        for finding in result.findings:
            if finding.table is None:
                continue
            name = prefix + finding.analysis.name
            write_table(out / "figures" / f"{name}.csv", finding.table)
            files = render(finding.table, finding.analysis.chart, names, finding.coverage)
            for ending, content in files.items():
                write_bytes(out / "figures" / f"{name}.{ending}", content)
            pictures[task, finding.analysis.name] = (name, files["png"])
        if verdict:
            write_json(out / f"{prefix}verdict.json", verdict.to_json())
            write_table(out / f"{prefix}verdict.csv", verdict.table)
            write_table(out / f"{prefix}breakdown.csv", verdict.breakdown)
    write_json(out / "manifest.json", manifest)
    write_bytes(out / "report.html", report_page(results, pictures, manifest).encode())


def _remove_earlier_run(out: Path) -> None:
    """An old verdict or figure beside a new report would pass for part of it."""
    earlier = read_json(out / "manifest.json")
    if not isinstance(earlier, dict) or "format_version" not in earlier:
        return
    for prefix in ["", *(f"{task}_" for task in earlier.get("tasks", ()))]:
        for name in ("verdict.json", "verdict.csv", "breakdown.csv"):
            (out / f"{prefix}{name}").unlink(missing_ok=True)
        for name, ending in product(catalogue(), ("png", "pdf", "csv")):
            (out / "figures" / f"{prefix}{name}.{ending}").unlink(missing_ok=True)
