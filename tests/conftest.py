import gc
import importlib
import itertools
import logging
import os
import sys
import tempfile
from pathlib import Path

import absl.logging
import hypothesis
import pytest
from support.composing import shipped_configs_read_once
from support.economy import economise
from support.outcome import Outcome
from support.without_torch import hide_torch

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
economise()
# jaxtyping imports NumPy, which reads its number of threads at once.
importlib.import_module("support.shapes").check_shapes()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


#: A test that uses one of these needs a download, torch or outside data.
SLOW_FIXTURES = {
    "small_tokenizer",
    "data_dir",
    "published_dir",
    "model_configs",
    "browser",
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")


def pytest_configure(config):
    for variable in ("JAXFID_DATA", "JAXFID_PUBLISHED", "JAXFID_MODEL_CONFIGS"):
        if os.environ.get(variable):  # Many tests change folder.
            os.environ[variable] = str(Path(os.environ[variable]).resolve())
    if config.getoption("quick"):
        # A quick test that reaches for torch or a model fails, even where they are at hand.
        hide_torch()
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.devnull}


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = [
            i for i in items if i.get_closest_marker("slow") or SLOW_FIXTURES & {*i.fixturenames}
        ]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(autouse=True, scope="session")
def children_without_torch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support/children"), os.pathsep)
        yield


@pytest.fixture(autouse=True)
def spare_the_collector():
    """Closing a model collects garbage, which would go through all that earlier tests left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    """What a test works out with patched code must reach no other test, and no real run."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr("jaxfid.runtime.remembered.folder", lambda: Path(folder))
        yield


def folder_in(variable, what):
    path = os.environ.get(variable)
    if not path or not Path(path).is_dir():
        pytest.skip(f"set {variable} to a folder with {what}")
    return Path(path).resolve()


@pytest.fixture(scope="session")
def data_dir():
    return folder_in("JAXFID_DATA", "the benchmark splits")


@pytest.fixture(scope="session")
def published_dir():
    return folder_in("JAXFID_PUBLISHED", "the authors' released scores")


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    from support.pruning import save_pruned

    return save_pruned(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory, small_tokenizer):
    """Two small random chat models of different depths, as folders."""
    from support.reference import save_tiny

    root = tmp_path_factory.mktemp("models")
    return (
        save_tiny(root / "tiny-a", tokenizer=small_tokenizer),
        save_tiny(root / "tiny-b", seed=1, tokenizer=small_tokenizer, num_hidden_layers=2),
    )


@pytest.fixture(autouse=True)
def one_chunk_size(request, monkeypatch):
    """Outside the engine's own tests, a tiny model runs as if with `engine.chunk=448`.

    A run's last chunk is cut to whole quarters of whole tiles, and each size is compiled anew.
    That of 448 cannot be cut, and a tiny model runs its padding in no time.
    """
    if "tiny_models" not in request.fixturenames or request.path.parent.name == "engine":
        return
    from support.reference import TINY

    from jaxfid.engine import sizing

    def choose(config, dtype, mesh, platform, *room, usual=sizing.choose_geometry):
        if config.width == TINY["hidden_size"]:
            return sizing.chunk_geometry(448, platform, mesh)
        return usual(config, dtype, mesh, platform, *room)

    monkeypatch.setattr(sizing, "choose_geometry", choose)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs the command line in this process, in a scratch folder with a store of its own."""
    from jaxfid.cli import main

    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def run(*arguments, fails=False):
        out = tmp_path / f"out{next(numbers)}"
        flags = [a for a in map(str, arguments) if a.startswith("-")]
        overrides = [a for a in map(str, arguments) if not a.startswith("-")]
        monkeypatch.setattr(sys, "argv", ["jaxfid", *flags, f"out={out}", *overrides])
        # Hydra closes all log handlers, and absl's would take pytest's captured stream with it.
        absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__
        capfd.readouterr()
        code, handlers = 0, logging.root.handlers[:]
        try:
            with shipped_configs_read_once(sys.argv):
                main()
        except SystemExit as stop:
            code = stop.code or 0
        finally:
            logging.root.handlers[:] = handlers
        text = "".join(capfd.readouterr()) + (code if isinstance(code, str) else "")
        assert "Traceback" not in text, text
        assert bool(code) == fails, text
        return Outcome(1 if isinstance(code, str) else code, text, out)

    return run


@pytest.fixture(scope="session")
def model_configs():
    return folder_in("JAXFID_MODEL_CONFIGS", "the configs and tokenizers of Qwen2.5 and Llama 3.1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI has everything, so a skip there means that its set-up is broken."""
    report = yield
    if report.skipped and os.environ.get("JAXFID_NO_SKIPS"):
        report.outcome = "failed"
    return report
