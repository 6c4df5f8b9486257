"""What the benchmark scores. Documents are made up, since speed depends on lengths alone."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, permutations
from typing import Any, get_args

import numpy as np

from jaxfid.bench.children import NEW_TOKENS
from jaxfid.bench.synthetic import WORDS, Writer
from jaxfid.config.settings import BenchSettings
from jaxfid.core import Edit, Extra, Job, Prompt, Readout, label_totals, log_odds_of
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.hf.scorer import HfScorer
from jaxfid.scorers.local.scorer import LocalScorer
from jaxfid.signals.outputs import LOG_PROBS, TOKEN_LOG_PROBS

EVERY_EXTRA = frozenset(get_args(Extra))
DOCUMENT_TOKENS = {"document_2k": 2000, "document_8k": 8000, "document_20k": 20000}
#: These run on random weights of this shape, unless `bench.shape` names another.
SHAPES = {"experts": "qwen3-moe-small", "experts_2k": "qwen3-moe-small", "gradients_20k": "tiny"}

_LABELS, _SUBSETS = 77, 16
_DELETIONS, _DOCUMENTS = 8, 10
_DOCUMENT_SENTENCES, _RESPONSE_SENTENCES = 5, 4
_SYSTEM = (
    "You answer questions. You will be shown a context, and then a question about it. Base your "
    "answer on the context alone, and say no more than the question asks for. If the question "
    "can be answered with 'true' or 'false', respond with just that word."
)
_TRUE_OR_FALSE = Readout(("true", "false"), extras=EVERY_EXTRA, rule="one_token")
_REUSING = ("kv_reuse", "llama_cpp", "openvino")

#: Does a workload once, and gives its answers in parts.
Call = Callable[[], list[Any]]


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    task: str
    jobs: Sequence[Job]
    readout: Readout
    #: Attention counts in its ceiling.
    long: bool = False
    #: Those that can take part.
    baselines: tuple[str, ...] = ("padded", "captum", *_REUSING)
    #: For work other than the engine's scoring: what to time, made anew for each round.
    set_up: Callable[[LocalScorer], Call] | None = None

    @property
    def ablations(self) -> int:
        return sum(len(job.edits) for job in self.jobs)

    def answers(self, scores: Sequence[Any]) -> np.ndarray:
        """Each variant's log-odds, its response's log-probabilities, or what `set_up` gave."""
        if self.set_up:
            return np.concatenate(list(map(np.ravel, scores)))
        by_key = {score.prompt.key(score.edit): score.values for score in scores}
        ordered = [by_key[job.prompt.key(edit)] for job in self.jobs for edit in job.variants]
        if self.readout.by_token:
            return np.concatenate([values[TOKEN_LOG_PROBS.name] for values in ordered])
        return log_odds_of(label_totals(np.array([values[LOG_PROBS.name] for values in ordered])))


def passages(count: int) -> Workload:
    """Prompts of about BoolQ's lengths, with each sentence deleted. It needs no segmenter."""
    writer, jobs = Writer(), []
    for _ in range(count):
        sentences = writer.passage()
        jobs.append(_job(sentences, range(len(sentences)), writer.words(9)))
    return Workload("sentence", "sentence", "made-up", jobs, _TRUE_OR_FALSE)


def documents(name: str, scorer: LocalScorer, count: int, tokens: int | None = None) -> Workload:
    """Prompts of as many sentences as fit, with deletions spread evenly over them."""
    most, writer = tokens or DOCUMENT_TOKENS[name], Writer()
    if most > scorer.config.context:
        raise JaxfidError(
            f"The workload {name} needs a context of {most:,} tokens, and {scorer.name} holds "
            f"{scorer.config.context:,}. Choose another model or workload."
        )

    def document() -> Job:
        sentences, question = writer.sentences(most // 15), writer.words(9)

        def length(last: int) -> int:
            return scorer.lengths([_job(sentences[: last + 1], [], question)])[0]

        kept = bisect_right(range(len(sentences)), most, key=length)
        ends = list(accumulate(map(len, sentences[:kept])))
        places = ((index + 0.5) * ends[-1] / _DELETIONS for index in range(_DELETIONS))
        deleted = {bisect_right(ends, place) for place in places}
        return _job(sentences[:kept], sorted(deleted), question)

    jobs = [document() for _ in range(count)]
    return Workload(
        name, "sentence", "made-up", jobs, _TRUE_OR_FALSE, long=True, baselines=_REUSING
    )


def responses(count: int) -> Workload:
    """A response of about 100 tokens to ten documents, with each document deleted."""
    writer, jobs = Writer(), []

    def text(sentences: int) -> str:
        return "".join(writer.sentences(sentences)).strip()

    for _ in range(count):
        items = [f"{text(_DOCUMENT_SENTENCES)}\n\n" for _ in range(_DOCUMENTS)]
        jobs.append(_job(items, range(_DOCUMENTS), writer.words(9), text(_RESPONSE_SENTENCES)))
    readout = Readout(by_token=True)
    return Workload(
        "response", "item", "made-up", jobs, readout, long=True, baselines=("kv_reuse",)
    )


def _job(
    parts: Sequence[str], deleted: Iterable[int], question: str, response: str | None = None
) -> Job:
    opening = "Context:\n"
    starts = list(accumulate(map(len, parts), initial=len(opening)))
    prompt = Prompt(_SYSTEM, f"{opening}{''.join(parts)}\nQuestion:\n{question}?", response)
    return Job(prompt, tuple(Edit("user", starts[index], starts[index + 1]) for index in deleted))


def feature(name: str, scorer: LocalScorer, bench: BenchSettings) -> Workload:
    """A feature on passages or, where its name ends in a size, on documents."""
    kind, _, size = name.partition("_")
    if size:
        tokens = DOCUMENT_TOKENS[f"document_{size}"]
        prompts = documents(name, scorer, bench.document_prompts, tokens)
    else:
        prompts = passages(bench.sentence_prompts)
    return _FEATURES[kind](replace(prompts, name=name))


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
    from jaxfid.data.variants import subsets  # `make accelerator` lacks its libraries.

    def drawn(job: Job) -> Job:
        edits: list = list(job.edits)
        return Job(job.prompt, tuple(subsets([0] * len(edits), edits, _SUBSETS, 0).variants))

    return replace(work, unit="subset", jobs=list(map(drawn, work.jobs)))


def _hf(work: Workload) -> Workload:
    def call(scorer: LocalScorer) -> Call:
        model = replace(scorer.model, id=f"hf:{scorer.model.id}")
        (hf := HfScorer(model, scorer.settings, scorer.store)).load()
        return lambda: [work.answers(list(hf.score(work.jobs, work.readout)))]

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
