"""What importing jaxfid does, and what the tests hold its code to."""

import pkgutil
import subprocess
import sys
import warnings
from graphlib import TopologicalSorter

import grimp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

import jaxfid
from jaxfid.stats.bootstrap import resample, weighted_mean

IMPORTS_CHANGE_NOTHING = """
import csv, importlib, logging, os, pkgutil
import hydra, jax, matplotlib, omegaconf, pandas, yaml
import jaxfid

def state():
    patchable = [omegaconf._utils, yaml, hydra, pandas, jax]
    return [
        dict(os.environ),
        {key: value for key, value in jax.config.values.items() if key in known},
        {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"},
        [logging.root.handlers[:], logging.root.level, csv.field_size_limit()],
        [{k: v for k, v in vars(one).items() if callable(v)} for one in patchable],
    ]

import flax.nnx, jax.experimental.multihost_utils, orbax.checkpoint, threadpoolctl
known = set(jax.config.values)
before = state()
for module in pkgutil.walk_packages(jaxfid.__path__, "jaxfid."):
    needs_torch = ("with_transformers", "hf.network", "hf.walk", "hf.scoring_pass")
    if not module.name.endswith(("__main__", *needs_torch)):
        importlib.import_module(module.name)
for old, new in zip(before, state()):
    assert old == new, (old, new)

import numpy
from jaxfid.stats import agreement, bootstrap
series = numpy.arange(4.0)
agreement.agree([(series, series)], numpy.arange(4), bootstrap.resample(4, 20, 0))
assert state() == before
"""


@pytest.mark.slow
def test_no_import_and_no_statistic_changes_the_process():
    done = subprocess.run([sys.executable, "-c", IMPORTS_CHANGE_NOTHING], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@pytest.mark.slow
def test_a_run_with_no_local_model_and_no_figure_waits_for_no_large_import(published_dir, tmp_path):
    script = "import sys; from jaxfid.cli import main; main(); print('\\n', *sys.modules)"
    models = "models=[published:gpt-4o,published:gpt-4-1]"
    command = [sys.executable, "-c", script, "task=boolq", models, "task.limit=20", "analyses=[]"]
    done = subprocess.run(
        [*command, f"published.path={published_dir}"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    imported = set(done.stdout.splitlines()[-1].split())
    assert "pandas" in imported
    assert not imported & {"jax", "matplotlib", "scipy", "transformers", "openai", "datasets"}
    assert not imported & {"jaxfid.scorers.remote.scorer", "jaxfid.paper.system_prompts"}


def test_no_files_import_each_other():
    """Imports inside functions, and those for the type checker alone, count too."""
    graph = grimp.build_graph("jaxfid", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_no_module_takes_the_name_of_an_export():
    """Importing `jaxfid.audit` as a module would replace the function of that name."""
    assert not {module.name for module in pkgutil.iter_modules(jaxfid.__path__)} & {*jaxfid.__all__}


def test_a_wrong_shape_fails_the_tests():
    with pytest.raises(TypeCheckError):
        weighted_mean(np.zeros(3), np.zeros(4, int), resample(1, 20, 0))


def test_a_warning_of_ours_fails_the_tests():
    with pytest.raises(RuntimeWarning):
        warnings.warn_explicit("overflow", RuntimeWarning, "any.py", 1, module="jaxfid.study")
