"""What users wait for besides deletions: each feature as a workload, and whole commands."""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np

from jaxfid.bench import workloads
from jaxfid.bench.children import last_words, python_for, started
from jaxfid.bench.lines import Line
from jaxfid.bench.queries import NEW_TOKENS
from jaxfid.bench.synthetic import WORDS
from jaxfid.bench.timing import answers_of
from jaxfid.bench.workloads import Call, Workload
from jaxfid.config.settings import BenchSettings
from jaxfid.core import Job, Prompt, log_odds_of
from jaxfid.core.errors import JaxfidError
from jaxfid.data.variants import subsets
from jaxfid.scorers.hf.from_files import HfScorer
from jaxfid.scorers.local.scorer import LocalScorer

#: These run on random weights of this shape, unless `bench.shape` names another.
SHAPES = {"experts": "qwen3-moe-small", "experts_2k": "qwen3-moe-small", "gradients_20k": "tiny"}

_LABELS, _SUBSETS = 77, 16


def workload(name: str, scorer: LocalScorer, bench: BenchSettings) -> Workload:
    """A feature on passages or, where its name ends in a size, on documents."""
    feature, _, size = name.partition("_")
    if size:
        tokens = workloads.DOCUMENT_TOKENS[f"document_{size}"]
        prompts = workloads.documents(name, scorer, bench.document_prompts, tokens)
    else:
        prompts = workloads.passages(bench.sentence_prompts)
    return _FEATURES[feature](replace(prompts, name=name))


def _gradients(work: Workload) -> Workload:
    def call(scorer: LocalScorer) -> Call:
        tracer = scorer.tracer(readout, log_odds_of)
        return lambda: [tracer(job.prompt).first_order.embedding for job in work.jobs]

    # With one spelling of each label, the log-odds are a difference of two logits.
    readout, jobs = replace(work.readout, variants=False), [Job(job.prompt) for job in work.jobs]
    return replace(work, jobs=jobs, readout=readout, set_up=call, baselines=("autograd",))


def _patching(work: Workload) -> Workload:
    def call(scorer: LocalScorer) -> Call:
        tracer = scorer.tracer(work.readout, log_odds_of)
        return lambda: [tracer(job.prompt).restored(job.edits) for job in work.jobs]

    return replace(work, set_up=call, baselines=())


def _generation(work: Workload) -> Workload:
    def call(scorer: LocalScorer) -> Call:
        return lambda: [reply.text for reply in scorer.generate(prompts, NEW_TOKENS)]

    # An answer to the question would end after a word.
    prompts = [Prompt(None, f"{job.prompt.user}\n\nNow tell a long story.") for job in work.jobs]
    return replace(work, jobs=list(map(Job, prompts)), set_up=call, baselines=("generate",))


def _labels(work: Workload) -> Workload:
    names = tuple(map(" ".join, permutations(WORDS[-10:], 2)))[:_LABELS]
    return replace(work, readout=replace(work.readout, labels=names, rule="whole"), baselines=())


def _subsets(work: Workload) -> Workload:
    def drawn(job: Job) -> Job:
        edits: list = list(job.edits)
        return Job(job.prompt, tuple(subsets([0] * len(edits), edits, _SUBSETS, 0).variants))

    return replace(work, unit="subset", jobs=list(map(drawn, work.jobs)))


def _hf(work: Workload) -> Workload:
    def call(scorer: LocalScorer) -> Call:
        model = replace(scorer.model, id=f"hf:{scorer.model.id}")
        (hf := HfScorer(model, scorer.settings, scorer.store)).load()
        return lambda: [answers_of(work, list(hf.score(work.jobs, work.readout)))]

    return replace(work, set_up=call)


_FEATURES: dict[str, Callable[[Workload], Workload]] = {
    "gradients": _gradients,
    "patching": _patching,
    "generation": _generation,
    "labels": _labels,
    "subsets": _subsets,
    "hf": _hf,
    "experts": lambda work: replace(work, baselines=("kv_reuse",)),
}

_OVERRIDES = {
    "check": ["command=check"],
    "rerun": [],
    "rerun_subsets": ["ablation.method=subsets", "ablation.unit=word", "task.limit=10"],
}
_EXPLAIN = """
import sys, tempfile, jaxfid
text = "The soup was cold. The staff were kind. Was it a good meal?"
jaxfid.explain(sys.argv[1], text, labels=["yes", "no"], store=tempfile.mkdtemp(dir="."))
"""


def command(name: str, models: Iterable[str], repeats: int) -> Line:
    """A whole process, after one run that fills the store and the cache of compiled programs."""
    ids = [str(Path(one).resolve()) if Path(one).is_dir() else one for one in models]
    arguments, environment = python_for("jaxfid")
    if name == "explain":
        ids = ids[:1]
        arguments = [sys.executable, "-c", _EXPLAIN, *ids]
    else:
        arguments += [f"models={json.dumps(ids)}", *_OVERRIDES[name]]
    with tempfile.TemporaryDirectory() as folder:
        _, *rounds = (_seconds(arguments, Path(folder), environment) for _ in range(1 + repeats))
    clock, cpu = np.median(rounds, axis=0)
    return Line(
        workload=name, method="jaxfid", model=", ".join(ids), seconds=clock, cpu_seconds=cpu
    )


def _seconds(arguments: Sequence[str], folder: Path, environment: dict[str, str]) -> np.ndarray:
    """On the clock, and of the CPU."""

    def now() -> np.ndarray:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), used.ru_utime + used.ru_stime])

    before = now()
    with started(arguments, folder / "log", cwd=folder, env=environment) as process:
        if process.wait():
            raise JaxfidError(f"A timed command failed: {last_words(process, folder / 'log')}.")
    return now() - before
