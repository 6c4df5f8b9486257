"""manifest.json: what is needed to trace and repeat a run."""

import logging
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from jaxfid.config.settings import Settings
from jaxfid.config.validation import public
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.report.folder import SPEND, OutputFolder
from jaxfid.report.results import Results
from jaxfid.scorers.remote.budget import Budget
from jaxfid.store.store import FORMAT_VERSION
from jaxfid.study.workspace import Workspace

log = logging.getLogger(__name__)

_PACKAGES = ("jaxfid", "jax", "flax", "transformers", "tokenizers", "numpy", "sentencex")


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


def config_of(settings: Settings) -> Any:
    return public(asdict(settings))


def build_manifest(
    workspace: Workspace, results: Sequence[Results], seconds: float
) -> dict[str, Any]:
    studies = [result.study for result in results]
    tasks = {
        study.task.name: {
            "data_hash": study.data_hash,
            "prompts": len(study.prompts),
            "segments": len(study.segments),
            "settings": asdict(study.task),
            "models": {
                name: {key: value for key, value in asdict(s.info).items() if key != "details"}
                | dict(s.info.details)
                for name, s in study.models.items()
            },
            "notes": study.notes,
            "unavailable_analyses": {
                f.analysis.name: f.reason for f in result.findings if f.reason
            },
        }
        for study, result in zip(studies, results, strict=True)
    }
    timings = {name: source.timing for name, source in workspace.sources.items() if source.timing}
    first = tasks[studies[0].task.name]
    return {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions(),
        "config": config_of(workspace.settings),
        "models": first["models"],
        "data_hash": first["data_hash"],
        "tasks": tasks,
        "skipped": [
            {"task": study.task.name, "row": row, "reason": reason, "id": study.ids.get(row)}
            for study in studies
            for row, reason in study.skipped.items()
        ],
        "failures": {name: str(error) for name, error in workspace.failures.items()},
        "timings": {"seconds": seconds, "models": timings},
        "api_spend": workspace.budget.spend(),
    }


@contextmanager
def recording_spend(budget: Budget, out: OutputFolder | None) -> Iterator[None]:
    """A run that ends early writes no manifest, and may still have paid for calls."""
    try:
        yield
    except BaseException:
        spend = budget.spend()
        if (total := spend["total"])["calls"]:
            price = "" if total["usd"] is None else f", for ${total['usd']:,.4f}"
            log.warning(
                f"This run made {counted(total['calls'], 'call')}, with {total['input_tokens']:,} "
                f"input and {total['output_tokens']:,} output tokens{price}."
            )
            if out:
                ended = datetime.now(UTC).isoformat(timespec="seconds")
                with suppress(JaxfidError):  # It must not hide why the run ended.
                    out.write(SPEND, {"created": ended, "api_spend": spend})
        raise
