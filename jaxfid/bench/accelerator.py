"""`make accelerator`: parity, the choice of attention and the benchmark, on a new machine.

Each step runs in a process of its own. This one imports no JAX, so it holds no device memory, and
outlives a crash or a hang.
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jaxfid.bench.children import python

WORKER = "jaxfid.bench.accelerator_steps"
#: For all steps together. Their own limits add up to more, so the last get what the others leave.
SECONDS = 900
_LIMITS = {"device": 60, "parity": 110, "alone": 160, "split": 160, "baselines": 300}
_TIMED = [
    f"qwen2.5-{size} {kind}" for kind in ("alone", "split", "baselines") for size in ("7b", "0.5b")
]

Record = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m jaxfid.bench.accelerator",
        description="Checks and times jaxfid on this machine's accelerator, with no network.",
    )
    parser.add_argument("--results", type=Path, default=Path("outputs/accelerator.json"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for all steps")
    parser.add_argument(
        "--small", action="store_true", help="a trial at a tiny shape, which a CPU may run"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        passed = run(options.results, options.seconds, options.small)
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path of the results and the free space.")
    print(f"Results: {options.results}")
    sys.exit(0 if passed else 1)


def run(results: Path, seconds: float, small: bool) -> bool:
    """Whether no step failed or went unfinished."""
    deadline = time.monotonic() + seconds
    steps = ["device", "parity", *(["small alone", "small baselines"] if small else _TIMED)]
    records: dict[str, Record] = {step: {"status": "not run"} for step in steps}
    heading = {"date": datetime.now(UTC).isoformat(timespec="seconds"), "small": small}
    _write(results, heading, records)
    for step in steps:
        if (left := deadline - time.monotonic()) <= 0:
            break
        # With more time in all, each step gets more too.
        limit = _LIMITS[step.split()[-1]] * max(seconds / SECONDS, 1)
        records[step] = record = _take(step, min(limit, left), small)
        _write(results, heading, records)
        reason = f": {record['reason']}" if "reason" in record else ""
        rate = f"; {share:.0%} of the bfloat16 matmul rate" if (share := _share(record)) else ""
        print(
            f"{step}: {record['status']} after {record['seconds']:.0f} s{reason}{rate}", flush=True
        )
        if record["status"] == "interrupted" or records["device"]["status"] != "ok":
            break
    return _passed(records)


def _take(step: str, limit: float, small: bool) -> Record:
    """A step's status, with the findings that it had made by its end."""
    begun, findings, record = time.monotonic(), [], {"status": "ok"}
    with tempfile.TemporaryDirectory() as scratch:
        # Its own temporary files go with this folder, even if it is killed.
        variables = {"TMPDIR": scratch, "HF_HUB_OFFLINE": "1"}
        size = "small" if small else "full"
        with python(["-m", WORKER, step, size], variables, process_group=0) as worker:
            try:
                while finding := worker.ask("__next__", deadline=begun + limit):
                    findings.append(_rounded(finding))
            except ChildProcessError as error:
                record = {"status": "failed", "reason": str(error)}
            except TimeoutError:
                record = {"status": "out of time"}
            except KeyboardInterrupt:
                record = {"status": "interrupted"}
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # The step, and any baseline that it started.
    if record["status"] == "ok":
        if any(finding.get("agrees") is False or "error" in finding for finding in findings):
            record = {"status": "failed", "reason": "a result is wrong or missing"}
        elif findings and "skipped" in findings[0]:
            record = {"status": "skipped", "reason": findings.pop(0)["skipped"]}
    return {**record, "seconds": round(time.monotonic() - begun, 1), "findings": findings}


def _rounded(value: Any) -> Any:
    """Four digits are plenty, and JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value


def _passed(records: dict[str, Record]) -> bool:
    return all(record["status"] in ("ok", "skipped") for record in records.values())


def _share(record: Record) -> float | None:
    """That of the first workload, on jaxfid's own line."""
    shares = (finding.get("share_of_ceiling") for finding in record.get("findings", []))
    return next(filter(None, shares), None)


def _write(results: Path, heading: Record, records: dict[str, Record]) -> None:
    shares = {step.split()[0]: _share(records[step]) for step in records if step.endswith("alone")}
    summary = {"passed": _passed(records), "share_of_matmul_rate": shares}
    results.parent.mkdir(parents=True, exist_ok=True)
    draft = results.with_name(f"{results.name}.part")
    draft.write_text(json.dumps({**heading, **summary, "steps": records}, indent=1) + "\n")
    draft.replace(results)


if __name__ == "__main__":
    main()
