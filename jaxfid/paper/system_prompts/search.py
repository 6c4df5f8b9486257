"""Finds the experiment's prompts: a GEPA run for each model, on the store and the budget.

GEPA's own checkpoint is a pickle that omits its random state, so it is not used. The loop is
seeded and every score and reflection is in the store, so a repeated run retraces its steps
for free and carries on. GEPA is an extra, and is imported where it is used.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from jaxfid.config.api import API_PROVIDERS
from jaxfid.config.presets import Presets
from jaxfid.config.settings import SystemPromptSettings, TaskSettings
from jaxfid.core import SPELLINGS, Job, Note, Prompt, Readout, label_totals
from jaxfid.core.errors import JaxfidError, listed, unknown, visible
from jaxfid.core.scorer import ServerFailure, score_keys
from jaxfid.data.files import in_data_folder, preset_named
from jaxfid.data.tasks import Task, load_task, task_readout
from jaxfid.paper.system_prompts.conditions import SystemPrompts
from jaxfid.runtime import devices
from jaxfid.scorers.remote.writing import ChatModel
from jaxfid.signals.outputs import LABEL_COUNTS, LOG_PROBS
from jaxfid.study import versions
from jaxfid.study.planning import beyond_one_prompt
from jaxfid.study.sources import ScorerSource
from jaxfid.study.workspace import Workspace

_PART = "system"
_OR_GIVE = "Or skip the optimisation, and give prompts with system_prompts.path=FILE."


# The rows that a search may see. No test row is among them.


@dataclass(frozen=True)
class Example:
    user: str
    answer: str
    reason: str


@dataclass(frozen=True)
class Development:
    """Minibatches come from `training`; `validation` ranks the prompts."""

    training: list[Example]
    validation: list[Example]
    notes: list[Note]


def load_development(task: TaskSettings, settings: SystemPromptSettings) -> Development:
    if keys := beyond_one_prompt(task):
        raise JaxfidError(
            f"A system prompt is optimised for one user message and fixed labels, which rules out "
            f"{listed(keys)}. Give prompts with system_prompts.path."
        )
    if not (task.system and task.answer and task.readout != "last_word"):
        raise JaxfidError(
            "Optimising a system prompt needs task.system to start from, and task.labels and "
            "task.answer to score by. Set them, or give prompts with system_prompts.path."
        )
    rows = _rows(task, settings)
    reasons = rows.column(settings.feedback).to_dict() if settings.feedback else {}
    # The whole test split is held out, whatever task.limit takes of it.
    tested = {prompt.user for prompt in load_task(replace(task, limit=None)).prompts.values()}
    examples: dict[str, Example] = {}
    left_out: dict[str, list[int]] = {}
    for row, why in rows.skipped.items():
        left_out.setdefault(why, []).append(row)
    for row, prompt in rows.prompts.items():
        if prompt.user in tested:
            left_out.setdefault("also in the test split", []).append(row)
        elif prompt.user in examples:
            left_out.setdefault("repeats an earlier row", []).append(row)
        elif (answer := rows.answers[row]) is None:
            left_out.setdefault("no answer", []).append(row)
        else:
            examples[prompt.user] = Example(prompt.user, answer, reasons.get(row, "").strip())
    notes = [
        Note("development_rows_left_out", f"Development rows left out ({why}): {listed(numbers)}.")
        for why, numbers in left_out.items()
    ]

    # The limit takes a sample, since a file's first rows may all have one answer, as ANLI's do.
    every = list(examples.values())
    order = np.random.default_rng(settings.seed).permutation(len(every))
    usable = [every[index] for index in order[: settings.dev_limit]]
    held = min(settings.validation, len(usable) // 2)
    if not held or len(usable) - held < settings.minibatch:
        raise JaxfidError(
            f"{len(usable):,} development rows of {rows.table.source} are usable, which is too few "
            f"for validation and minibatches of {settings.minibatch}. Give more rows "
            "(system_prompts.dev_path, dev_limit), or lower system_prompts.minibatch. "
            + " ".join(notes)
        )
    text = (
        f"Optimised on {rows.table.source}: {len(usable) - held:,} rows for minibatches and "
        f"{held:,} for validation."
    )
    notes.append(Note("development_rows", text, "info"))
    return Development(usable[held:], usable[:held], notes)


def _rows(task: TaskSettings, settings: SystemPromptSettings) -> Task:
    split = settings.dev_split or task.split.replace("test", "dev")
    if not settings.dev_path and (not task.dataset or split == task.split):
        raise JaxfidError(
            f"The task {task.name!r} has no development split apart from its test rows. Set "
            "system_prompts.dev_path to a file, or system_prompts.dev_split to a split on the hub."
        )
    name = f"{task.name}_{settings.dev_split or 'dev'}"
    # <task>_dev.jsonl belongs to the preset's own split, and <task>_<split>.jsonl to its data.
    preset, path = preset_named(task.name, Presets()) or task, settings.dev_path
    same_data = (preset.dataset, preset.subset) == (task.dataset, task.subset)
    if not path and same_data and (settings.dev_split or preset.split == task.split):
        path = in_data_folder(name)
    development = replace(task, name=name, path=path, split=split, sheet=None, limit=None)
    try:
        return load_task(development, columns=[settings.feedback] if settings.feedback else [])
    except JaxfidError as error:
        raise JaxfidError(
            f"Cannot read the development rows. {error} For these rows the settings are "
            "system_prompts.dev_path, dev_split and feedback (a column, or null)."
        ) from None


# The tree of prompts that a search grew


@dataclass(frozen=True)
class Node:
    """Node 0 is the seed. A rejected proposal is a leaf with no validation `accuracy`."""

    text: str
    parent: int | None
    accuracy: float | None = None

    @property
    def accepted(self) -> bool:
        return self.accuracy is not None


def best_node(nodes: Sequence[Node]) -> int:
    """A tie goes to the earlier prompt, so the seed stays unless it is beaten."""
    return max(range(len(nodes)), key=lambda index: nodes[index].accuracy or 0)


def diverse_nodes(nodes: Sequence[Node], count: int) -> list[int]:
    """Up to `count` distinct prompts, other than the seed, whose paths cover the most edges.

    On a tree, taking the greatest gain each time is optimal. Ties go to the node
    furthest from those chosen. Rejected proposals only fill places that are left.
    """
    paths: list[set[int]] = []
    for index, node in enumerate(nodes):
        paths.append(set() if node.parent is None else paths[node.parent] | {index})
    chosen: list[int] = []

    def merit(index: int) -> tuple[bool, int, int]:
        path, others = paths[index], [paths[other] for other in chosen]
        distance = sum(len(path ^ other) for other in others)
        return nodes[index].accepted, len(path.difference(*others)), distance

    while len(chosen) < count:
        taken = {nodes[index].text for index in (0, *chosen)}
        left = [index for index, node in enumerate(nodes) if node.text not in taken]
        if not left:
            break
        chosen.append(max(left, key=merit))
    return chosen


# One GEPA run for one model


#: A model's label for each example under a system prompt; None where it gives none.
Answerer = Callable[[str, Sequence[Example]], list[str | None]]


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
    ) -> Any:
        from gepa import EvaluationBatch

        labels = self.answer(candidate[_PART], batch)
        self.unanswered += labels.count(None)
        traces = list(zip(batch, labels, strict=True))
        scores = [float(label == example.answer) for example, label in traces]
        return EvaluationBatch(labels, scores, traces if capture_traces else None)

    def make_reflective_dataset(
        self, candidate: dict[str, str], eval_batch: Any, components_to_update: list[str]
    ) -> dict[str, list[dict[str, str]]]:
        return {_PART: [_record(*trace) for trace in eval_batch.trajectories]}

    def propose_new_texts(
        self, candidate: dict[str, str], dataset: Mapping[str, Any], components: list[str]
    ) -> dict[str, str]:
        from gepa.strategies.instruction_proposal import InstructionProposalSignature as Signature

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


def _evolve(
    name: str,
    seed: str,
    answer: Answerer,
    reflect: Callable[[str], str],
    development: Development,
    settings: SystemPromptSettings,
) -> tuple[list[Node], list[Note]]:
    """The run's tree, and notes on it."""
    import gepa
    from gepa.utils import MaxCandidateProposalsStopper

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
    unusable, unanswered = len(adapter.unusable), adapter.unanswered
    skipped = settings.steps - len(adapter.proposals) - unusable
    counts = [
        ("nothing_to_reflect_on", skipped, "steps had no wrong answer to reflect on"),
        ("unusable_reflections", unusable, "reflections held no new prompt between ``` marks"),
        (
            "unanswered_development_rows",
            unanswered,
            "development answers had no label, and counted as wrong",
        ),
    ]
    notes = [Note(code, f"{count:,} {what}").about(name) for code, count, what in counts if count]
    return _tree(result, adapter.proposals), notes


def _tree(result: Any, proposals: Sequence[tuple[str, str]]) -> list[Node]:
    """GEPA's result holds the accepted prompts only; the other proposals follow them."""
    accepted = zip(result.candidates, result.parents, result.val_aggregate_scores, strict=True)
    nodes = [Node(candidate[_PART], parents[0], score) for candidate, parents, score in accepted]
    for parent, text in proposals:
        if text not in (texts := [node.text for node in nodes]):
            nodes.append(Node(text, texts.index(parent)))
    return nodes


# All models' runs


class StoredAnswers:
    """A model's likeliest labels, scored once and then read from the store."""

    def __init__(self, workspace: Workspace, name: str, readout: Readout) -> None:
        if not isinstance(source := workspace.sources[name], ScorerSource):
            raise JaxfidError(f"No prompt can be optimised for {name}. {_OR_GIVE}")
        self.workspace, self.source, self.readout = workspace, source, readout
        self.cache = source.cache([], readout)
        self._keys: set[str] = set()

    def __call__(self, system: str, examples: Sequence[Example]) -> list[str | None]:
        jobs = [Job(Prompt(system, example.user)) for example in examples]
        distinct = list(dict.fromkeys(jobs))  # GEPA pads an epoch's last minibatch with repeats.
        try:
            self.source.prepare(self.cache, distinct, self.readout)
            self.source.fill(self.cache, distinct, self.readout, quiet=True)
        except ServerFailure as error:
            self.workspace.give_up(self.source, error)
            raise
        self._keys.update(score_keys(jobs))
        values = self.cache.read(score_keys(jobs), (), [LOG_PROBS.name, LABEL_COUNTS.name]).values
        if LABEL_COUNTS.name in values:
            totals = np.where(values[LABEL_COUNTS.name] > 0, values[LABEL_COUNTS.name], np.nan)
        elif LOG_PROBS.name in values:
            totals = label_totals(
                values[LOG_PROBS.name].reshape(len(jobs), -1, SPELLINGS).astype(float)
            )
        else:
            return [None] * len(jobs)
        labels = self.readout.labels
        return [None if np.isnan(row).all() else labels[np.nanargmax(row)] for row in totals]

    def notes(self) -> list[Note]:
        if mixture := versions.mixture(self.cache.read(list(self._keys))):
            text = (
                f"the search compared prompts on replies from {mixture}, so its accuracies pool "
                "them. To search on the newest alone, use a new store"
            )
            return [Note("search_pooled_versions", text).about(self.source.name)]
        return []


def reflector_of(workspace: Workspace) -> ChatModel:
    settings = workspace.settings.system_prompts
    model = workspace.presets.model(settings.reflector) if settings.reflector else None
    if model is None or model.provider not in API_PROVIDERS:
        raise JaxfidError(
            "Set system_prompts.reflector to a chat model behind an API, such as gpt-5.2, "
            f"openai:NAME or gemini:NAME. {_OR_GIVE}"
        )
    workspace.require_keys_apart(model)
    api = workspace.shared.api_of(model)
    return ChatModel(model, api, workspace.store, workspace.budget, settings.reflector_max_tokens)


def source_of(workspace: Workspace) -> str:
    """The model whose run supplies the shared candidates."""
    names = workspace.names
    source = workspace.settings.system_prompts.source or workspace.settings.target or names[0]
    if source not in names:
        raise unknown("system_prompts.source", source, names)
    return source


def optimise(workspace: Workspace, task: TaskSettings) -> tuple[SystemPrompts, pd.DataFrame]:
    """The prompts, and a table of every run's tree."""
    settings, source = workspace.settings.system_prompts, source_of(workspace)
    if devices.several_hosts():
        raise JaxfidError(
            "An optimisation runs on one host. Run it there, then give its system_prompts.yaml "
            "to the other hosts as system_prompts.path."
        )
    if find_spec("gepa") is None:
        raise JaxfidError(f"Optimising needs an extra: pip install '.[gepa]'. {_OR_GIVE}")

    development, trees = load_development(task, settings), {}
    notes = list(development.notes)
    with closing(reflector_of(workspace)) as reflector:
        try:
            reflector.require_key()
        except JaxfidError as error:
            raise JaxfidError(f"The reflector cannot be called. {error} {_OR_GIVE}") from None
        readout = task_readout(task)
        models = {name: StoredAnswers(workspace, name, readout) for name in workspace.sources}
        for name, answers in models.items():
            with closing(answers.source):  # The weights stay loaded for the whole of a model's run.
                try:
                    trees[name], remarks = _evolve(
                        name, task.system or "", answers, reflector, development, settings
                    )
                except JaxfidError:
                    # The others need the reflector and the source's candidates, and no more.
                    if name == source or name not in workspace.failures:
                        raise
                    continue
            notes += [_summary(name, trees[name]), *remarks, *answers.notes()]

    chosen = diverse_nodes(trees[source], settings.candidates)
    if len(chosen) < settings.candidates:
        text = (
            f"The run for {source} gave only {len(chosen)} of the {settings.candidates} candidates "
            "asked for. Raise system_prompts.steps for more."
        )
        notes.append(Note("few_candidates", text))
    if rejected := sum(not trees[source][index].accepted for index in chosen):
        text = (
            f"GEPA accepted too few prompts for {source}, so the last {rejected} of the "
            f"{len(chosen)} candidates are proposals that it rejected."
        )
        notes.append(Note("rejected_candidates", text))
    best = {name: nodes[best_node(nodes)].text for name, nodes in trees.items()}
    prompts = SystemPrompts([trees[source][index].text for index in chosen], best, tuple(notes))
    numbers = {(source, index): number for number, index in enumerate(chosen, 1)}
    lines = [
        {"model": name, "node": index, "accepted": node.accepted, "best": index == best_node(nodes)}
        | {"candidate": numbers.get((name, index)), **asdict(node)}
        for name, nodes in trees.items()
        for index, node in enumerate(nodes)
    ]
    return prompts, pd.DataFrame(lines).astype({"parent": "Int64", "candidate": "Int64"})


def _summary(name: str, nodes: Sequence[Node]) -> Note:
    best, accepted = best_node(nodes), sum(node.accepted for node in nodes) - 1
    outcome = (
        f"validation accuracy rose from {nodes[0].accuracy:.1%} to {nodes[best].accuracy:.1%}"
        if best
        else f"none beat the baseline ({nodes[0].accuracy:.1%}), which stays its best prompt"
    )
    text = f"GEPA accepted {accepted} of {len(nodes) - 1} new prompts; {outcome}"
    return Note("search_outcome", text, "info").about(name)
