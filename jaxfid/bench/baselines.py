"""Starts the baselines, each library in a process of its own, and puts a workload to them."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfid.bench import with_llama_cpp, with_openvino
from jaxfid.bench.children import NEW_TOKENS, Baseline, Child, Query, python
from jaxfid.bench.synthetic import RandomScorer
from jaxfid.bench.workloads import Workload
from jaxfid.core import Job, digest, label_totals, log_odds_of
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.models.sharding import count_parameters
from jaxfid.runtime import devices
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.scorers.local.targets import label_targets

#: Each has a process of its own, and the other baselines share that of transformers.
_SERVERS = ("llama_cpp", "openvino")
_TORCH = ("torch", "transformers")
_PACKAGES = {"captum": (*_TORCH, "captum"), "llama_cpp": ("gguf",), "openvino": ()}
#: glibc keeps freed scratch memory, as it does for jaxfid.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def absent_packages(names: Sequence[str]) -> list[str]:
    needed = dict.fromkeys(package for name in names for package in _PACKAGES.get(name, _TORCH))
    return [package for package in needed if not find_spec(package)]


def require(names: Sequence[str]) -> None:
    if absent := absent_packages(names):
        raise JaxfidError(
            f"The baselines need {listed(absent)}. Install jaxfid's `bench` extra, or set "
            "bench.baselines=[]."
        )
    if "llama_cpp" in names:
        with_llama_cpp.binary()
    if "openvino" in names:
        _openvino_python()


def precision(scorer: LocalScorer) -> str:
    """The baselines' precision. Where jaxfid may choose bfloat16, so do they."""
    return "float32" if scorer.dtype == "float32" else "bfloat16"


def fit_beside_jaxfid(scorer: LocalScorer, names: Sequence[str]) -> bool:
    """Whether there is memory for each process's weights, and as much again for the work."""
    weights = count_parameters(scorer.config) * jax.numpy.dtype(precision(scorer)).itemsize
    others = len({name if name in _SERVERS else "transformers" for name in names})
    return not others or (others + 2) * weights <= devices.free_bytes(scorer.mesh)


@contextmanager
def running(
    scorer: LocalScorer, names: Sequence[str], longest: int
) -> Iterator[dict[str, Baseline]]:
    """The baselines by name, for prompts of up to `longest` tokens."""
    if not names:
        yield {}
        return
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if isinstance(scorer, RandomScorer):
            scorer.save(folder := scratch)
        else:
            folder = scorer.checkpoint.weight_files()[0].parent
        baselines, dtype = dict[str, Baseline](), precision(scorer)
        try:
            if "llama_cpp" in names:
                server = with_llama_cpp.served(scorer.config, dtype, folder, scratch, longest)
                baselines["llama_cpp"] = stack.enter_context(server)
            if "openvino" in names:
                baselines["openvino"] = stack.enter_context(_openvino(scorer, folder, scratch))
            if methods := [name for name in names if name not in baselines]:
                device = "cpu" if jax.default_backend() == "cpu" else "cuda"
                arguments = ["-m", "jaxfid.bench.with_transformers", str(folder), dtype, device]
                child = stack.enter_context(python(arguments, _KEEP_MEMORY))
                child.ask("answer", "kv_reuse", [])  # It has loaded once it answers.
                baselines |= {n: Baseline(partial(child.ask, "answer", n)) for n in methods}
            yield {name: baselines[name] for name in names}
        except ChildProcessError as error:
            raise JaxfidError(
                f"A baseline failed: {error}. To go without them, set bench.baselines=[]."
            ) from None


@contextmanager
def _openvino(scorer: LocalScorer, folder: Path, scratch: Path) -> Iterator[Baseline]:
    if jax.default_backend() != "cpu":
        raise JaxfidError("The baseline openvino runs on a CPU. Take it out of bench.baselines.")
    # Random weights have no hash of their own, so their export is not kept.
    exports = (scratch if folder == scratch else devices.cache_folder()) / "openvino"
    export = exports / digest([scorer.weights_hash, (folder / "config.json").read_text()])
    command = [_openvino_python(), with_openvino.__file__, str(export), precision(scorer)]
    environment = _KEEP_MEMORY | os.environ | {"PYTHONPATH": ""}
    if not export.exists():
        # Its own process, which takes torch's copy of the weights with it.
        with Child(command, env=environment) as child:
            child.ask("export", str(folder))

    def put(method: str, queries: Sequence[Query]) -> Any:
        return child.ask(method, [[ids.tolist() for ids in query.sequences] for query in queries])

    with Child(command, env=environment) as child:
        yield Baseline(partial(put, "answer"), partial(put, "prepare"))


def _openvino_python() -> str:
    if path := shutil.which(os.environ.get("JAXFID_OPENVINO_PYTHON", "")):
        return path
    raise JaxfidError(
        "The baseline openvino needs an environment of its own, with optimum-intel and "
        "openvino-genai. Name its Python in JAXFID_OPENVINO_PYTHON."
    )


class Requests:
    """A workload for the baselines. As for jaxfid, a turn runs from text to numbers."""

    def __init__(self, scorer: LocalScorer, workload: Workload) -> None:
        self.scorer, self.encoder = scorer, scorer.encoder
        self.jobs, self.readout = workload.jobs, workload.readout
        self.labels = label_targets(self.encoder, self.readout) if self.readout.labels else None
        if not self.readout.by_token and (self.labels is None or self.labels.longest > 1):
            raise JaxfidError(
                "The baselines read one-token labels only. Set task.label_rule=one_token, "
                "or bench.baselines=[]."
            )

    def prepare(self, baseline: Baseline) -> None:
        if baseline.prepare:
            baseline.prepare([self._query(job) for job in self.jobs])
            return
        query = self._query(self.jobs[0])
        ends = [tokens[-len(query.wanted) - 256 :] for tokens in query.sequences[:2]]
        baseline.answer([Query(ends, query.wanted)])

    def put_to(self, name: str, baseline: Baseline) -> np.ndarray:
        """As `Workload.answers` gives them; from OpenVINO, the likeliest tokens' alone."""
        if name == "generate":
            return self._replies(baseline)
        answers = baseline.answer([self._query(job) for job in self.jobs])
        if self.labels is None or name in ("openvino", "autograd"):
            return np.concatenate([np.ravel(answer) for answer in answers])
        tables = self.labels.log_probs(np.concatenate(answers)[:, 0], self.readout)
        return log_odds_of(label_totals(tables))

    def _replies(self, baseline: Baseline) -> np.ndarray:
        def decode(prompts: Sequence[Any], _: object, ends: Collection[int]) -> Iterator[list[int]]:
            (replies,) = baseline.answer([Query(list(prompts), np.array([list(ends)], int))])
            return (reply[reply >= 0].tolist() for reply in replies)

        replies = self.scorer.generate([job.prompt for job in self.jobs], NEW_TOKENS, decode)
        return np.array([reply.text for reply in replies])

    def _query(self, job: Job) -> Query:
        prompt = job.prompt.with_completion(None) if self.labels is None else job.prompt
        sequences = self.encoder.encode_many([prompt.edited(edit) for edit in job.variants])
        if self.labels is not None:
            return Query(sequences, np.concatenate(self.labels.sequences)[None])
        (written,) = self.encoder.replies(prompt, [job.prompt.completion or ""])
        response = np.array(written.tokens, np.int32)
        return Query([np.append(tokens, response[:-1]) for tokens in sequences], response[:, None])
