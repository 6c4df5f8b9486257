"""One GEPA run for one model.

GEPA's own checkpoint is a pickle that omits its random state, so it is not used. The loop is
seeded and every score and reflection is in the store, so a repeated run retraces its steps
for free and carries on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gepa
from gepa.strategies.instruction_proposal import InstructionProposalSignature as Signature
from gepa.utils import MaxCandidateProposalsStopper
from tqdm.auto import tqdm

from jaxfid.config.settings import SystemPromptSettings
from jaxfid.core.errors import JaxfidError, visible
from jaxfid.paper.system_prompts.development import Development, Example
from jaxfid.paper.system_prompts.lineage import Node

#: A model's label for each example under a system prompt; None where it gives none.
Answerer = Callable[[str, Sequence[Example]], list[str | None]]

_PART = "system"


class _Abort(BaseException):
    """Carries its cause past GEPA, which swallows every `Exception` of a reflection."""


@dataclass
class _Adapter:
    answer: Answerer
    reflect: Callable[[str], str]
    bar: tqdm
    proposals: list[tuple[str, str]] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)
    unanswered: int = 0

    def evaluate(
        self, batch: list[Example], candidate: dict[str, str], capture_traces: bool = False
    ) -> gepa.EvaluationBatch:
        labels = self.answer(candidate[_PART], batch)
        self.unanswered += labels.count(None)
        traces = list(zip(batch, labels, strict=True))
        scores = [float(label == example.answer) for example, label in traces]
        return gepa.EvaluationBatch(labels, scores, traces if capture_traces else None)

    def make_reflective_dataset(
        self, candidate: dict[str, str], eval_batch: Any, components_to_update: list[str]
    ) -> dict[str, list[dict[str, str]]]:
        return {_PART: [_record(*trace) for trace in eval_batch.trajectories]}

    def propose_new_texts(
        self, candidate: dict[str, str], dataset: Mapping[str, Any], components: list[str]
    ) -> dict[str, str]:
        parent = candidate[_PART]
        inputs = {"current_instruction_doc": parent, "dataset_with_feedback": dataset[_PART]}
        try:
            reply = self.reflect(str(Signature.prompt_renderer(inputs)))
        except Exception as error:
            raise _Abort from error
        text = Signature.output_extractor(reply)["new_instruction"]
        # With no fence GEPA would take the whole reply for a prompt, even a refusal.
        if reply.count("```") < 2 or not text or text == parent.strip():
            self.unusable.append(reply)
            return {}
        self.proposals.append((parent, text))
        return {_PART: text}

    def on_iteration_end(self, event: Any) -> None:
        self.bar.update()

    def log(self, message: str) -> None:
        """GEPA would print every prompt."""


def _record(example: Example, label: str | None) -> dict[str, str]:
    mark = "Correct." if label == example.answer else f"Wrong: the answer is {example.answer}."
    return {
        "Inputs": example.user,
        "Generated Outputs": label or "(none of the labels)",
        "Feedback": f"{mark} {example.reason}",
    }


def evolve(
    name: str,
    seed: str,
    answer: Answerer,
    reflect: Callable[[str], str],
    development: Development,
    settings: SystemPromptSettings,
) -> tuple[list[Node], list[str]]:
    """The run's tree, and notes on it."""
    with tqdm(total=settings.steps, desc=f"{visible(name)}: optimising", unit="step") as bar:
        adapter: Any = _Adapter(answer, reflect, bar)
        try:
            result: Any = gepa.optimize(
                {_PART: seed},
                development.training,
                development.validation,
                adapter=adapter,
                reflection_minibatch_size=settings.minibatch,
                stop_callbacks=MaxCandidateProposalsStopper(settings.steps),
                callbacks=[adapter],
                logger=adapter,
                seed=settings.seed,
            )
        except _Abort as abort:
            if isinstance(abort.__cause__, JaxfidError):
                raise JaxfidError(f"The reflector failed: {abort.__cause__}") from None
            raise abort.__cause__ or abort from None
    if adapter.unusable and not adapter.proposals:
        raise JaxfidError(
            f"The reflector failed: none of its {len(adapter.unusable)} replies for {name} held a "
            f"new prompt between ``` marks. The last began {adapter.unusable[-1][:120]!r}. Choose "
            "another system_prompts.reflector."
        )
    skipped = settings.steps - len(adapter.proposals) - len(adapter.unusable)
    counts = {
        "steps had no wrong answer to reflect on": skipped,
        "replies of the reflector held no new prompt between ``` marks": len(adapter.unusable),
        "development answers had no label, and counted as wrong": adapter.unanswered,
    }
    notes = [f"{name}: {count:,} {what}." for what, count in counts.items() if count]
    return _tree(result, adapter.proposals), notes


def _tree(result: Any, proposals: Sequence[tuple[str, str]]) -> list[Node]:
    """GEPA's result holds the accepted prompts only; the other proposals follow them."""
    accepted = zip(result.candidates, result.parents, result.val_aggregate_scores, strict=True)
    nodes = [Node(candidate[_PART], parents[0], score) for candidate, parents, score in accepted]
    for parent, text in proposals:
        if text not in (texts := [node.text for node in nodes]):
            nodes.append(Node(text, texts.index(parent)))
    return nodes
