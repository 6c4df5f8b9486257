"""From the arguments, through Hydra, to a command; and from an error to its message."""

import gc
import importlib
import logging
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import hydra
import omegaconf
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jaxfid.cli.overrides import as_typed, explained, holds_credentials
from jaxfid.config.presets import CONF, Presets, keeping_labels_text
from jaxfid.config.settings import Settings
from jaxfid.config.validation import validated
from jaxfid.errors import JaxfidError

log = logging.getLogger("jaxfid")

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}

# OmegaConf would read `labels: [yes, no]` as booleans, and offers no hook. This runs on import,
# since a launcher's worker composes its config again without passing through `main`.
_omegaconf_loader = omegaconf._utils.get_yaml_loader
omegaconf._utils.get_yaml_loader = lambda: keeping_labels_text(_omegaconf_loader())


class JobFailed(Exception):
    """The job has said why. It carries nothing, so a sweep keeps no device memory alive."""


def main() -> None:
    for variable, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(variable, value)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the messages are ours.
    ConfigStore.instance().store("defaults", asdict(Settings()))
    if any(map(holds_credentials, sys.argv)):
        sys.exit(
            "Error: Hydra would log that credential. api.key_env takes the upper-case name of a "
            "variable that holds the key; a base_url with a password goes in OPENAI_BASE_URL."
        )
    sys.argv[1:] = map(as_typed, sys.argv[1:])
    try:
        hydra.main(str(CONF), "config", version_base="1.3")(job)()
    except JobFailed:
        sys.exit(1)
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes where this one stopped.", file=sys.stderr)
        sys.exit(130)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        sys.exit(f"Error: {explained(error)}")


def job(config: DictConfig) -> None:
    """One run, or one job of a sweep."""
    try:
        _execute(config)
        return
    except JaxfidError as error:
        log.error("Error: %s", error)
    except OmegaConfBaseException as error:
        log.error("Error: %s", explained(error))
    except OSError as error:
        log.error("Error: %s. Check the path and the free space, then repeat the command.", error)
    except Exception as error:
        if "Could not determine home directory" in str(error):
            log.error("Error: A path starts with ~NAME, and there is no such user. Write ~/NAME.")
        else:
            log.error("This is a fault in jaxfid; please report it.\n%s", traceback.format_exc())
    # Raised outside the handlers, so that it does not chain to their frames.
    gc.collect()
    raise JobFailed if _in_sweep() else SystemExit(1)


def _in_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def _execute(config: DictConfig) -> None:
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    settings, context = validated(Settings, values), HydraConfig.get()
    out = Path(settings.out or context.runtime.output_dir).expanduser()
    if settings.out and _in_sweep():
        out /= str(context.job.num)
    out.mkdir(parents=True, exist_ok=True)
    sources = context.runtime.config_sources
    presets = Presets([Path(source.path) for source in sources if source.schema == "file"])

    from jaxfid import devices
    from jaxfid.workspace import Workspace

    if settings.command in ("run", "bench", "convert"):
        devices.join_cluster(settings.distributed)
    command = "run" if settings.command == "compare" else settings.command
    if settings.system_prompts.enabled and command == "run":
        command = "system_prompts"
    importlib.import_module(f"jaxfid.cli.commands.{command}").main(
        Workspace(settings, presets), out
    )
