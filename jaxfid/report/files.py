"""The files of a run's results."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from jaxfid.analyses import catalogue
from jaxfid.report.content import Picture, page_of
from jaxfid.report.figures import render
from jaxfid.report.folder import OutputFolder
from jaxfid.report.html import html_of
from jaxfid.results import Results
from jaxfid.store.atomic import read_json
from jaxfid.study.names import short_names


def write_results(
    out: OutputFolder, results: Sequence[Results], manifest: Mapping[str, Any]
) -> None:
    """The first task's figures and verdict have plain names; later tasks' start with theirs."""
    tables = {
        "prompts.parquet": [result.study.prompt_table() for result in results],
        "segments.parquet": [result.study.segment_table() for result in results],
        "fidelity.csv": [result.comparison.table for result in results],
    }
    _remove_earlier_run(out.path)
    for name, parts in tables.items():
        out.write_table(name, pd.concat(parts, ignore_index=True))
    pictures = {}
    for result in results:
        task, verdict = result.study.task.name, result.verdict
        prefix = "" if result is results[0] else f"{task}_"
        names = short_names(list(result.study.models))
        for name, table in result.tables.items():
            out.write_table(name, table)
        for finding in result.findings:
            if finding.table is None:
                continue
            stem = f"figures/{prefix}{finding.analysis.name}"
            out.write_table(f"{stem}.csv", finding.table)
            files = render(finding.table, finding.analysis.chart, names, finding.coverage)
            for ending, content in files.items():
                out.write(f"{stem}.{ending}", content)
            pictures[task, finding.analysis.name] = Picture(stem, files["png"])
        if verdict:
            out.write_json(f"{prefix}verdict.json", verdict.to_json())
            out.write_table(f"{prefix}verdict.csv", verdict.table)
            out.write_table(f"{prefix}breakdown.csv", verdict.breakdown)
    out.write_json("manifest.json", manifest)
    out.write("report.html", html_of(page_of(results, pictures, manifest)).encode())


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
