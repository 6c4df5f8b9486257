"""jaxfid's files in a folder that has no record of them, such as one of version 1.0.0.

A file counts if its content shows it, or if a file that does show it was written along with it.
"""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from jaxfid.models.checkpoint import ORBAX_FOLDER, ORBAX_MARKER, Checkpoint
from jaxfid.store.atomic import read_json

#: Named here so that they can be reserved before they are made, and known again afterwards.
FIGURES_OF_SYSTEM_PROMPTS = (
    "condition_fidelity",
    "condition_pairs",
    "transfer_accuracy",
    "transfer_agreement",
    "voice_transplant",
    "voice_transplant_control",
    "susceptibility",
)
#: Columns that mark each table as jaxfid's.
_COLUMNS = {
    "prompts.parquet": {"task", "model", "row", "log_odds"},
    "segments.parquet": {"task", "model", "row", "attribution"},
    "conditions.parquet": {"condition", "model", "row"},
    "fidelity.csv": {"surrogate", "target", "metric", "statistic"},
    "verdict.csv": {"level", "candidate", "outcome"},
    "breakdown.csv": {"by", "group", "candidate", "outcome"},
    "optimisation.csv": {"model", "parent", "candidate"},
    "bench.csv": {"unit", "method", "jaxfid_speedup"},
}
_EXPORTED = {"prompt_idx", "seg_idx", "role", "ordinal", "count"}
_OWN_PLACE = re.compile(r"(figures/)?[^/\\]+")
#: Seconds. A copy gives files new times, in any order; a run writes its manifest after them.
_COPYING, _MOMENT = 60.0, 0.25


def written_without_record(folder: Path) -> list[str]:
    paths = {*_of_a_run(folder), *_of_exports(folder), *_of_conversions(folder)}
    own = [path for path in paths if path.is_file() and not path.is_symlink()]
    return sorted(path.relative_to(folder).as_posix() for path in own)


def files_under(root: Path, folder: str) -> list[str]:
    paths = (path for path in (root / folder).rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(root).as_posix() for path in paths)


def _of_a_run(folder: Path) -> Iterator[Path]:
    manifest, page = _manifest(folder / "manifest.json"), _page(folder / "report.html")
    slack = _MOMENT if _keeps_its_times(folder, manifest) else _COPYING
    tables = [folder / name for name in _COLUMNS if _is_table(folder / name, name)]
    if manifest:
        yield folder / "manifest.json"
    if folder / "optimisation.csv" in tables:
        yield from _along_with(folder / "optimisation.csv", [folder / "system_prompts.yaml"], slack)
    yield from (path for path in tables if path.name in ("optimisation.csv", "bench.csv"))

    stems = {*re.findall(r": figures/([^<>/]+)\.(?:csv|\*)<", page), *_figures_in(manifest)}
    if folder / "conditions.parquet" in tables:
        stems |= set(FIGURES_OF_SYSTEM_PROMPTS)
    figures = [folder / f"figures/{stem}.{end}" for stem in stems for end in ("csv", "png", "pdf")]
    links = re.findall(r'<a class="file" href="([^"]+)"', page)
    named = [*manifest.get("files", ()), *map(unquote, links)]
    files = [*tables, *figures, *_verdicts(folder)]
    files += [folder / name for name in named if _OWN_PLACE.fullmatch(name)]
    if "format_version" in manifest:
        yield from _along_with(folder / "manifest.json", files, slack)
    elif page:
        yield from _along_with(folder / "report.html", files)
    if page:
        yield folder / "report.html"


def _manifest(path: Path) -> dict[str, Any]:
    """Empty unless the file is jaxfid's."""
    content: Any = read_json(path) if path.is_file() else None
    match content:
        case {"versions": {"jaxfid": _}, "config": dict()}:
            return dict(content)
    return {}


def _page(path: Path) -> str:
    """Empty unless the file is jaxfid's."""
    page = path.read_text(errors="replace") if path.is_file() else ""
    return page if re.search(r"jaxfid \d\S*, jax \d", page) else ""


def _figures_in(manifest: dict[str, Any]) -> Iterator[str]:
    """The analyses that were asked for by name, and that were available."""
    asked = manifest.get("config", {}).get("analyses", [])
    for index, (task, facts) in enumerate(manifest.get("tasks", {}).items()):
        for name in set(asked) - {"all", *facts.get("unavailable_analyses", ())}:
            yield f"{task}_{name}" if index else name


def _verdicts(folder: Path) -> Iterator[Path]:
    for path in folder.glob("*verdict.csv"):
        if _is_table(path, "verdict.csv"):
            yield from (path, path.with_suffix(".json"))
    yield from (path for path in folder.glob("*breakdown.csv") if _is_table(path, "breakdown.csv"))


def _of_exports(folder: Path) -> Iterator[Path]:
    """The authors' own files have no `role`."""
    for path in folder.glob("*/*/*_segment.tsv.gz"):
        if _columns_of(path) >= _EXPORTED:
            yield path
            tokens = path.with_name(path.name.removesuffix("segment.tsv.gz") + "tokens.tsv.gz")
            yield from _along_with(path, [tokens])


def _of_conversions(folder: Path) -> Iterator[Path]:
    for marker in folder.glob(f"*/{ORBAX_MARKER}"):
        match read_json(marker) if marker.is_file() else None:
            case {"source": _, "weights": _, "dtype": _}:
                yield marker
                yield from _along_with(marker, (marker.parent / ORBAX_FOLDER).rglob("*"))
                if (marker.parent / "config.json").is_file():
                    yield from _along_with(marker, Checkpoint(str(marker.parent)).small_files())


def _along_with(witness: Path, paths: Iterable[Path], slack: float = _COPYING) -> list[Path]:
    """Those that have not changed since `witness` was written."""
    latest = witness.stat().st_mtime + slack
    return [path for path in paths if path.is_file() and path.stat().st_mtime <= latest]


def _keeps_its_times(folder: Path, manifest: dict[str, Any]) -> bool:
    """Whether the files' times are those of the run, and not of a later copy."""
    if "created" not in manifest:
        return False
    created = datetime.fromisoformat(manifest["created"]).timestamp()
    return abs((folder / "manifest.json").stat().st_mtime - created) < _COPYING


def _is_table(path: Path, kind: str) -> bool:
    return path.is_file() and _columns_of(path) >= _COLUMNS[kind]


def _columns_of(path: Path) -> set[str]:
    try:
        if path.suffix == ".parquet":
            return set(pq.read_schema(path).names)
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            return set(re.split(r"[,\t]", file.readline(4096).decode().strip()))
    except (pa.ArrowException, OSError, EOFError, ValueError, zlib.error):
        return set()
