"""Gathers a sweep's jobs into one result.

A launcher may run them on other machines, and Hydra hands nothing back once one has failed. So each
job leaves a record in a folder that is made for this sweep alone, and no earlier job can get in.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from jaxfid.cli.composing import public_setting
from jaxfid.core.errors import JaxfidError, NotQualified, visible, with_public_urls
from jaxfid.store.atomic import read_json, write_json

if TYPE_CHECKING:  # They import pandas, for which a single run's --help must not wait.
    from jaxfid.report.results import Results
    from jaxfid.report.sweep import SweepJob

#: Names the folder of records. A launcher's workers inherit it.
_VARIABLE = "JAXFID_SWEEP"


@dataclass(frozen=True)
class _Sweep:
    records: Path
    #: For each swept setting, its choices as KEY=VALUE.
    choices: list[list[str]]

    def jobs(self) -> list["SweepJob"]:
        """They are told apart by their settings, since Hydra may shuffle them."""
        from jaxfid.report.sweep import JobResults, SweepJob

        paths = self.records.glob("*/overrides")
        started = {int(path.parent.name): set(read_json(path)) for path in sorted(paths)}
        unused = (number for number in count() if not (self.records / str(number)).exists())
        jobs = []
        for chosen in product(*self.choices):
            settings = dict(map(public_setting, chosen))
            number = next((n for n, given in started.items() if given.issuperset(chosen)), None)
            if number is None:
                jobs.append(SweepJob(next(unused), settings, "did not start"))
                continue
            del started[number]
            record = self.records / str(number)
            if (problem := read_json(record / "error") or read_json(record / "ended")) is None:
                jobs.append(SweepJob(number, settings, "did not finish"))
            else:
                jobs.append(SweepJob(number, settings, problem, JobResults.load(record)))
        return sorted(jobs, key=lambda job: job.number)


_begun: list[_Sweep] = []


class Begin(Callback):
    """conf/config.yaml names it."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        choices = _choices(config)
        is_swept = any(choice[0].startswith(("command=", "check=")) for choice in choices)
        if not (is_swept or (config.command in ("run", "compare") and not config.check)):
            return
        from jaxfid.report.folder import OutputFolder
        from jaxfid.report.sweep import reserve_sweep

        folder = Path(config.hydra.sweep.dir).absolute()
        try:
            reserve_sweep(OutputFolder(folder))
            os.environ[_VARIABLE] = tempfile.mkdtemp(prefix=".jobs-", dir=folder)
        except (JaxfidError, OSError) as error:  # Of an exception, Hydra would only warn.
            sys.exit(f"Error: {visible(str(error))}")
        _begun.append(_Sweep(Path(os.environ[_VARIABLE]), choices))


def _choices(config: DictConfig) -> list[list[str]]:
    """As Hydra's sweeper reads them: the command line's replace those of a file."""
    hydra: Any = OmegaConf.to_container(config.hydra)
    in_file = [f"{key}={value}" for key, value in (hydra["sweeper"].get("params") or {}).items()]
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    overrides = parser.parse_overrides([*in_file, *hydra["overrides"]["task"]])
    last = {override.get_key_element(): override for override in overrides}
    return [
        [f"{key}={value}" for value in override.sweep_string_iterator()]
        for key, override in last.items()
        if override.is_discrete_sweep()
    ]


@contextmanager
def gathering() -> Iterator[None]:
    """Around Hydra. However a sweep ends, its folder then says what came of each job."""
    try:
        yield
        if _begun and any(_begun[-1].records.glob("*/unqualified")):
            raise NotQualified
    except RuntimeError as error:
        if type(error).__module__.startswith("submitit"):  # As when Slurm has killed a job.
            raise JaxfidError(visible(with_public_urls(str(error)))) from None
        raise
    finally:
        if _begun:
            try:
                _conclude(_begun.pop())
            finally:
                shutil.rmtree(os.environ.pop(_VARIABLE), ignore_errors=True)


def _conclude(sweep: _Sweep) -> None:
    from jaxfid.report.folder import output_folder
    from jaxfid.report.sweep import PAGE, TABLE, scope, write_sweep

    jobs, folder = sweep.jobs(), sweep.records.parent
    if not (any(sweep.records.iterdir()) and any(job.results or job.problem for job in jobs)):
        return
    write_sweep(output_folder(folder), jobs)
    lines = ["", scope(jobs), *(job.shortfall for job in jobs if job.problem)]
    lines += [f"All jobs' figures: {folder / TABLE}", f"The sweep's report: {folder / PAGE}"]
    print(visible("\n".join(lines)))


# In a job


@contextmanager
def recorded() -> Iterator[None]:
    """Several hosts may run one job, so an error has a file of its own, which no success hides."""
    _note("overrides", OmegaConf.to_container(HydraConfig.get().overrides.task))
    try:
        yield
    except NotQualified:
        if not _record():
            raise
        _note("unqualified", "")  # Hydra would call it an error, and it is a result.
    except Exception as error:
        # Only jaxfid's own messages are known to hold no secret.
        why = error if isinstance(error, JaxfidError) else f"{type(error).__name__}; see its log."
        _note("error", f"failed: {why}")
        raise
    _note("ended", "")


def keep_for_sweep(results: Sequence["Results"], folder: Path) -> None:
    if record := _record():
        from jaxfid.report.sweep import JobResults

        JobResults.of(results, folder).save(record)


def _note(name: str, content: Any) -> None:
    if record := _record():
        write_json(record / name, content)


def _record() -> Path | None:
    """None outside a sweep, and for a job that has outlived its sweep."""
    records = os.environ.get(_VARIABLE)
    if not (records and Path(records).is_dir()):
        return None
    return Path(records, str(HydraConfig.get().job.num))
