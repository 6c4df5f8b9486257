"""What the benchmark scores. Documents are made up, since speed depends on lengths alone."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, get_args

from jaxfid.bench.synthetic import Writer
from jaxfid.core import Edit, Extra, Job, Prompt, Readout
from jaxfid.core.errors import JaxfidError
from jaxfid.scorers.local.scorer import LocalScorer

EVERY_EXTRA = frozenset(get_args(Extra))
DOCUMENT_TOKENS = {"document_2k": 2000, "document_8k": 8000, "document_20k": 20000}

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
