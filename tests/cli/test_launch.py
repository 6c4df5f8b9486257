"""The scripts in launch/, with stand-ins for Python, JAX, gcloud and srun."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from jaxfid.cli.composing import as_typed

ROOT = Path(__file__).resolve().parents[2]

#: It notes each call, a line for each, with `|` between the arguments.
PYTHON = """
case "$1 $2" in
  "-c "*) exit {unsupported} ;;
  "-m venv") rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python ;;
  "-m jaxfid") echo "$JAX_PLATFORMS ${{HF_TOKEN:-}} ${{OTHER:-}}" >"$HOME/environment" ;;
  launch/*) PYTHONPATH="$HOME/site" exec "{real}" -S "$@" ;;
esac
(IFS='|'; echo "$(basename "$0")|$*") >>"$HOME/calls"
"""
#: A worker shares nothing with the caller but its disk.
GCLOUD = """
echo "$*" >>"$HOME/gcloud"
case "$4" in
  scp) cp "$5" "$HOME/${6#*:}"; ls -l "$HOME/${6#*:}" >"$HOME/mode" ;;
  ssh) env -i HOME="$HOME" PATH="$PATH" bash -c "${@: -1}" ;;
esac
"""


class Machine:
    def __init__(self, home):
        self.home, self.checkout = home, home / "jaxfid"
        shutil.copytree(ROOT / "launch", self.checkout / "launch")
        self.program("bin/gcloud", GCLOUD)
        self.program("bin/srun", 'exec "$@"')
        self.pythons("python3")
        self.backend("gpu")

    def program(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(f"#!/usr/bin/env bash\n{text}")
        (self.home / name).chmod(0o755)

    def pythons(self, *supported):
        for name in ("python3", "python3.11", "python3.12", "python3.13", "own-python"):
            text = PYTHON.format(unsupported=int(name not in supported), real=sys.executable)
            self.program(f"bin/{name}", text)

    def backend(self, name):
        (self.home / "site").mkdir(exist_ok=True)
        (self.home / "site/jax.py").write_text(f"def default_backend(): return {name!r}")

    def run(self, *command, **variables):
        path = f"{self.home / 'bin'}:{os.environ['PATH']}"
        environment = {"HOME": str(self.home), "PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        environment |= {"TPU_NAME": "mine", "ZONE": "z", "PARTITION": "p"} | variables
        return subprocess.run(
            command, cwd=self.checkout, env=environment, capture_output=True, text=True
        )

    def read(self, name):
        return (self.home / name).read_text() if (self.home / name).exists() else ""

    @property
    def calls(self):
        return self.read("calls").splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_the_gpu_script_runs_only_on_a_gpu(machine):
    machine.backend("cpu")
    refused = machine.run("launch/gpu.sh", "a=1")
    assert refused.returncode == 1 and "JAX found no GPU" in refused.stderr
    assert machine.calls[-1].endswith(
        "install|--quiet|--constraint|constraints.txt|--editable|.[cuda]"
    )

    machine.backend("gpu")
    assert machine.run("launch/gpu.sh", "a=b c", CUDA="cuda12").returncode == 0
    assert machine.calls[-2].endswith(".[cuda12]") and machine.calls[-1] == "python|-m|jaxfid|a=b c"
    assert sum("|venv|" in call for call in machine.calls) == 1


def test_a_slurm_job_stops_on_a_node_with_no_gpu(machine):
    machine.backend("cpu")  # The machine that submits needs none.
    assert machine.run("launch/slurm.sh", "a=1,2").returncode == 0
    setup = "hydra.launcher.setup=" + machine.calls[-1].split("setup=")[1].split("|hydra.")[0]
    job = "\n".join([*OverridesParser.create().parse_override(as_typed(setup)).value(), "echo ran"])
    stopped = machine.run("bash", "-c", job)
    assert (stopped.returncode, stopped.stdout) == (1, "") and "no GPU" in stopped.stderr
    machine.backend("gpu")
    assert machine.run("bash", "-c", job).stdout == "ran\n"


@pytest.mark.parametrize("arguments", [[], ["task.template=It's {a} $b;", "models=[x, y]"]])
def test_tpu_workers_get_the_arguments_as_typed(arguments, machine):
    assert machine.run("launch/tpu.sh", *arguments).returncode == 0
    expected = ["python", "-m", "jaxfid", "distributed.enabled=true", *arguments]
    assert machine.calls[-1].split("|") == expected
    assert machine.read("environment").split() == ["tpu,cpu"]


def test_tpu_workers_get_the_token_and_no_command_line_holds_it(machine):
    assert machine.run("launch/tpu.sh", HF_TOKEN="dummy$'1", OTHER="2").returncode == 0
    assert machine.read("environment").split() == ["tpu,cpu", "dummy$'1"]
    assert "dummy" not in machine.read("gcloud") + machine.read("calls")
    assert machine.read("mode").startswith("-rw-------") and not [*machine.home.glob(".jaxfid*")]
    machine.run("launch/tpu.sh", HF_TOKEN="dummy", OTHER="2", FORWARD="OTHER")
    assert machine.read("environment").split() == ["tpu,cpu", "2"]


@pytest.mark.parametrize(
    "broken", [None, "exit 1", '[ "$1" = -c ]'], ids=["empty", "old", "no pip"]
)
def test_a_broken_environment_is_made_anew_with_a_supported_python(broken, machine):
    (machine.checkout / ".venv").mkdir()
    if broken:
        machine.program("jaxfid/.venv/bin/python", broken)
    machine.pythons("python3.12")
    assert machine.run("launch/tpu.sh").returncode == 0
    assert machine.calls[0] == "python3.12|-m|venv|--clear|.venv"


def test_with_no_supported_python_the_user_names_one(machine):
    machine.pythons("own-python")
    refused = machine.run("launch/tpu.sh")
    assert refused.returncode == 1 and "Python 3.11 to 3.13" in refused.stderr and not machine.calls
    assert machine.run("launch/tpu.sh", PYTHON="own-python").returncode == 0
    assert machine.calls[0].startswith("own-python|-m|venv")


def test_the_released_extras_remain():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {"cuda", "tpu", "gepa", "slurm", "bench", "dev"} <= {*project["optional-dependencies"]}
