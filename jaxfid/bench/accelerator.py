"""`make accelerator`: parity, the choice of attention and the benchmark, on a new machine.

Each step runs in a process of its own. This one imports no JAX, so it holds no device memory, and
outlives a crash or a hang.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from jaxfid.bench.children import last_words, python_for, started

#: For all steps together.
SECONDS = 900
WORKER = "jaxfid.bench.accelerator_steps"

Record = dict[str, Any]


@dataclass(frozen=True)
class Step:
    kind: Literal["device", "parity", "alone", "split", "baselines"]
    seconds: float
    shape: str | None = None

    @property
    def name(self) -> str:
        return f"{self.shape} {self.kind}" if self.shape else self.kind


def steps(small: bool) -> list[Step]:
    """Their limits add up to more than `SECONDS`, so the last ones get what the others leave."""
    shapes = ("small",) if small else ("qwen2.5-7b", "qwen2.5-0.5b")
    return [
        Step("device", 60),
        Step("parity", 110),
        *(Step("alone", 160, shape) for shape in shapes),
        *(Step("split", 160, shape) for shape in shapes if not small),
        *(Step("baselines", 300, shape) for shape in shapes),
    ]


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
    deadline, date = time.monotonic() + seconds, datetime.now(UTC).isoformat(timespec="seconds")
    records: dict[str, Record] = {step.name: {"status": "not run"} for step in steps(small)}
    _write(results, date, small, records)
    for step in steps(small):
        if (left := deadline - time.monotonic()) <= 0:
            break
        # With more time in all, each step gets more too.
        limit = min(step.seconds * max(seconds / SECONDS, 1), left)
        records[step.name] = record = _take(step, limit, small)
        _write(results, date, small, records)
        print(_told(step, record), flush=True)
        if record["status"] == "interrupted" or records["device"]["status"] != "ok":
            break
    return _passed(records)


def _take(step: Step, limit: float, small: bool) -> Record:
    """A step's status, with the findings that it had made by its end."""
    begun = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        log, sink = Path(scratch, "log"), Path(scratch, "found.jsonl")
        sink.touch()
        command, environment = python_for(WORKER)
        command += [step.name, str(sink), *(["--small"] if small else [])]
        # Its own temporary files go with this folder, even if it is killed.
        environment |= {"TMPDIR": scratch, "HF_HUB_OFFLINE": "1"}
        with started(command, log, env=environment, process_group=0) as process:
            record = _waited(process, limit, log)
        # A line with no end was cut short.
        findings = [json.loads(line) for line in sink.read_text().split("\n")[:-1]]
    if record["status"] == "ok":
        if any(finding.get("agrees") is False or "error" in finding for finding in findings):
            record = {"status": "failed", "reason": "a result is wrong or missing"}
        elif findings and "skipped" in findings[0]:
            record = {"status": "skipped", "reason": findings.pop(0)["skipped"]}
    return record | {"seconds": round(time.monotonic() - begun, 1), "findings": findings}


def _waited(process: subprocess.Popen[bytes], limit: float, log: Path) -> Record:
    try:
        if process.wait(limit):
            return {"status": "failed", "reason": last_words(process, log)}
        return {"status": "ok"}
    except subprocess.TimeoutExpired:
        return {"status": "out of time"}
    except KeyboardInterrupt:
        return {"status": "interrupted"}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The step, and any baseline that it started.


def _passed(records: dict[str, Record]) -> bool:
    return all(record["status"] in ("ok", "skipped") for record in records.values())


def _write(results: Path, date: str, small: bool, records: dict[str, Record]) -> None:
    shares = {
        step.shape: _share(records[step.name]) for step in steps(small) if step.kind == "alone"
    }
    content = {"date": date, "small": small, "passed": _passed(records)}
    content |= {"share_of_matmul_rate": shares, "steps": records}
    results.parent.mkdir(parents=True, exist_ok=True)
    draft = results.with_name(f"{results.name}.part")
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(results)


def _share(record: Record) -> float | None:
    lines = (line for line in record.get("findings", []) if line.get("workload") == "sentence")
    return next((line["share_of_ceiling"] for line in lines), None)


def _told(step: Step, record: Record) -> str:
    text = f"{step.name}: {record['status']} after {record['seconds']:.0f} s"
    if "reason" in record:
        text += f": {record['reason']}"
    if step.kind in ("alone", "split") and (share := _share(record)) is not None:
        text += f"; {share:.0%} of the bfloat16 matmul rate"
    return text


if __name__ == "__main__":
    main()
