"""From the arguments, through Hydra, to a command; and from an error to its message."""

import _thread
import atexit
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Collection
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TextIO, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jaxfid.cli.composing import (
    as_typed,
    composing,
    explained,
    job_values,
    long_form,
    out_or,
    withheld,
)
from jaxfid.cli.sweep import gathering, recorded
from jaxfid.config.presets import CONF, Presets
from jaxfid.config.settings import Settings, TaskSettings, for_explaining
from jaxfid.config.validation import validated
from jaxfid.core.errors import JaxfidError, NotQualified, visible, with_public_urls

log = logging.getLogger("jaxfid")

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
#: The exit status of a run whose verdict does not meet `audit.require`.
_NOT_QUALIFIED = 3
_DEFAULT_TASK_KEYS = ("name", "system", "template", "labels", "answer")


class JobFailed(Exception):
    """The job has said why. It carries its exit status alone, so a sweep keeps no device memory
    alive."""


def main() -> None:
    for variable, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(variable, value)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the messages are ours.
    ConfigStore.instance().store("defaults", asdict(Settings()))
    OmegaConf.register_new_resolver("out_or", out_or, replace=True)
    # Imports make objects that last, which Python would search for garbage again and again.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    hook, sys.unraisablehook = sys.unraisablehook, _interrupt_again
    try:
        with composing(), gathering():
            sys.argv[1:] = [withheld(as_typed(argument)) for argument in long_form(sys.argv[1:])]
            hydra.main(str(CONF), "config", version_base="1.3")(job)()
    except JobFailed as failed:
        sys.exit(failed.args[0])
    except NotQualified:
        sys.exit(_NOT_QUALIFIED)
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes where this one stopped.", file=sys.stderr)
        sys.exit(130)
    except JaxfidError as error:
        sys.exit(f"Error: {error}")
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        sys.exit(f"Error: {visible(explained(error))}")
    finally:
        sys.unraisablehook = hook


def _interrupt_again(ignored: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a callback of the collector, and JAX has one."""
    if ignored.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(ignored)


def job(config: DictConfig) -> None:
    """One run, or one job of a sweep."""
    status = 1
    try:
        with redirect_stdout(cast(TextIO, _Output(sys.stdout))), recorded():
            _execute(config)
        return
    except NotQualified:
        status = _NOT_QUALIFIED
    except JaxfidError as error:
        log.error("Error: %s", error)
    except OmegaConfBaseException as error:
        log.error("Error: %s", explained(error))
    except MemoryError:
        log.error("Error: Memory ran out. Raise its limit, or lower task.limit or engine.chunk.")
    except OSError as error:
        log.error("Error: %s. Check the path and the free space, then repeat the command.", error)
    except Exception as error:
        if "Could not determine home directory" in str(error):
            log.error("Error: A path starts with ~NAME, and there is no such user. Write ~/NAME.")
        else:
            trace = with_public_urls(traceback.format_exc())
            log.error("This is a fault in jaxfid; please report it.\n%s", trace)
    finally:
        for key in list(config):  # A launcher's worker saves it along with the job's result.
            config[key] = None
    # Raised outside the handlers, so that it does not chain to their frames.
    gc.collect()
    raise JobFailed(status) if _in_sweep() else SystemExit(status)


def _in_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def _execute(config: DictConfig) -> None:
    settings, context = validated(Settings, job_values(config)), HydraConfig.get()
    out = Path(settings.out or context.runtime.output_dir).expanduser()
    if settings.out and _in_sweep():
        out /= str(context.job.num)
    out.mkdir(parents=True, exist_ok=True)
    sources = context.runtime.config_sources
    presets = Presets([Path(source.path) for source in sources if source.schema == "file"])
    given = {override.partition("=")[0].lstrip("+") for override in context.overrides.task}
    settings.task = _own_task(settings, presets, given)
    if settings.command == "explain":
        settings = for_explaining(settings, given)

    # JAX and pandas load only now, so that --help and a misspelt key answer at once.
    from jaxfid.cli import commands
    from jaxfid.report.folder import output_folder
    from jaxfid.runtime import devices
    from jaxfid.study.workspace import Workspace

    if not (settings.check or settings.command in ("compare", "export")):
        devices.join_cluster(settings.distributed)
    commands.execute(Workspace(settings, presets), output_folder(out))


def _own_task(settings: Settings, presets: Presets, given: Collection[str]) -> TaskSettings:
    """Logs, and rows to explain, inherit nothing from the default task. Other rows must not
    inherit its prompt alone."""
    task, default, explains = settings.task, presets.task("reviews"), settings.command == "explain"
    is_default = "task" not in given and (task.name == default.name or "task.name" in given)
    if explains and is_default and not (task.path or task.dataset or settings.tasks):
        raise JaxfidError("Name the log to explain: jaxfid explain log.jsonl")
    if not (task.path or (explains and task.dataset)):
        return task
    from jaxfid.data.tasks import holds_logs

    if is_default and (explains or task.messages or holds_logs(task, None, presets)):
        keys = (key for key in _DEFAULT_TASK_KEYS if f"task.{key}" not in given)
        inherited = (key for key in keys if getattr(task, key) == getattr(default, key))
        return replace(task, **{key: getattr(TaskSettings(), key) for key in inherited})
    own_form = task.messages or task.options or task.has_response or task.event
    if task.system == default.system and (own_form or task.labels != default.labels):
        raise JaxfidError(
            "Your rows would get the default task's system prompt, which asks for a review's "
            "sentiment. Add task=custom."
        )
    return task


# Whatever a command prints or logs may hold text from a file or a server, so all is escaped


class Escaping(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


class _Output:
    def __init__(self, stream: TextIO) -> None:
        self.unescaped = stream

    def write(self, text: str) -> int:
        return self.unescaped.write(visible(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped, name)
