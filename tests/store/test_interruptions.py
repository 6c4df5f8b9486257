"""Kills, Ctrl-C, a full disk and rival jobs all end in the result of an undisturbed run."""

import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from support.forks import Fork

#: The real command line, slower and saving more often, so that it has many moments to die in.
EAGER = """
import os, resource, signal, time
from jaxfid.cli import main
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.store import parts

def slowly(*arguments, score=LocalScorer.score):
    for one in score(*arguments):
        yield one
        time.sleep(0.004)

LocalScorer.score = slowly
parts.SAVE_SECONDS = 0.05
signal.signal(signal.SIGINT, signal.default_int_handler)
if "FULL_DISK" in os.environ:
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
main()
"""

#: The real scoring loop and store around a made-up model, in twenty children that are each
#: killed at a seeded random moment. Forking spares them the start-up.
TWENTY_KILLS = """
import os, random, signal, sys, time
import pandas
from jaxfid.core import Edit, Job, Prompt, Readout, label_totals
from jaxfid.scorers.function import FunctionScorer
from jaxfid.store import parts
from jaxfid.config.settings import Settings
from jaxfid.core.scorer import score_keys
from jaxfid.study.workspace import Workspace

readout = Readout(("a", "b"))
jobs = [Job(Prompt(None, f"{n:04}0"), (Edit("user", 4, 5),)) for n in range(1000)]
started, announce = os.pipe()
first_call = []

def model(prompt):
    if first_call:
        os.write(announce, first_call.pop())
    time.sleep(0.0005)
    return {"a": -float(prompt.user), "b": -1.0}

def fill():
    scorer = FunctionScorer("made-up", model, "1")
    source = Workspace(Settings(store=sys.argv[1]), models=[scorer]).sources["made-up"]
    source.fill(cache := source.cache(jobs, readout), jobs, readout)
    return cache, source.timing["scored"]

random.seed(0)
for _ in range(20):
    if not (child := os.fork()):
        parts.SAVE_SECONDS = 0.001
        first_call.append(b"!")
        try:
            fill()
        finally:
            os.write(announce, b"".join(first_call))
            os._exit(0)
    os.read(started, 1)
    time.sleep(random.uniform(0, 0.06))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
cache, scored = fill()
values = cache.read(score_keys(jobs), columns=["log_probs"]).values["log_probs"]
print([scored, len(cache.damaged), values[:, 0].tolist()])
"""


def arguments(tiny_models):
    study = ["ablation.unit=word", "task.limit=20", "task.label_rule=one_token"]
    return [f"models=[{tiny_models[0]}]", *study, "engine.chunk=448", "analyses=[]"]


def start(folder, tiny_models, *more, **variables):
    return Fork(EAGER, [*arguments(tiny_models), *more], folder, os.environ | variables)


def start_afresh(folder, tiny_models):
    """A fork would skip the interpreter's own shutdown, which must be clean after a Ctrl-C."""
    command = [sys.executable, "-c", EAGER, *arguments(tiny_models)]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_a_part(process, folder):
    known = len(list(folder.rglob("scores/*/*.parquet")))
    while len(list(folder.rglob("scores/*/*.parquet"))) <= known:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def assert_same(first, second):
    for name in ("prompts.parquet", "segments.parquet"):
        tables = [pd.read_parquet(out / name) for out in (first, second)]
        pd.testing.assert_frame_equal(*tables, atol=1e-4, rtol=0)


@pytest.fixture
def undisturbed(cli, tiny_models):
    return cli(*arguments(tiny_models), "store=elsewhere")


def test_ctrl_c_then_a_kill_then_a_full_disk(cli, tiny_models, tmp_path, undisturbed):
    store = tmp_path / "outputs"
    for begin, sent, code in ((start_afresh, signal.SIGINT, 130), (start, signal.SIGKILL, -9)):
        process = begin(tmp_path, tiny_models)
        wait_for_a_part(process, store)
        process.send_signal(sent)
        assert "Traceback" not in process.communicate()[0]
        assert process.returncode == code

    process = start(tmp_path, tiny_models, FULL_DISK="1")
    text = process.communicate()[0]
    assert process.returncode == 1
    assert "Cannot write" in text
    assert "Traceback" not in text

    resumed = cli(*arguments(tiny_models))
    assert_same(resumed.out, undisturbed.out)
    redone, everything = (
        o.json()["timings"]["models"][tiny_models[0]]["scored"] for o in (resumed, undisturbed)
    )
    assert 0 < redone < everything
    assert not list(store.rglob("*.damaged"))


def test_two_jobs_on_one_store(tiny_models, tmp_path, undisturbed):
    jobs = [start(tmp_path, tiny_models, f"out=job{number}") for number in (0, 1)]
    for number, job in enumerate(jobs):
        text = job.communicate()[0]
        assert job.returncode == 0, text
        assert_same(tmp_path / f"job{number}", undisturbed.out)


@pytest.mark.slow
def test_twenty_kills_at_random_moments(tmp_path):
    done = subprocess.run([sys.executable, "-c", TWENTY_KILLS, tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    redone, damaged, values = json.loads(done.stdout)
    assert values == [-value for n in range(1000) for value in (10 * n, n)]
    assert redone < 2000
    assert not damaged


def test_a_ctrl_c_inside_a_callback_of_the_collector_is_not_lost(cli, monkeypatch, request):
    # A shell starts its background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def command(*_):
        Interrupted()
        for _ in range(3000):
            time.sleep(0.01)

    monkeypatch.setattr("jaxfid.cli.commands.execute", command)
    assert cli(fails=True).code == 130
