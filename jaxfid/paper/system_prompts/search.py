"""Finds the experiment's prompts: a GEPA run for each model, on the store and the budget."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from importlib.util import find_spec

import numpy as np
import pandas as pd

from jaxfid.config.api import API_PROVIDERS
from jaxfid.config.settings import TaskSettings
from jaxfid.core import SPELLINGS, Job, Prompt, Readout, label_totals
from jaxfid.core.errors import JaxfidError, unknown
from jaxfid.core.scorer import ServerFailure
from jaxfid.data.tasks import readout_of
from jaxfid.paper.system_prompts.development import Example, load_development
from jaxfid.paper.system_prompts.lineage import Node, best_node, diverse_nodes
from jaxfid.paper.system_prompts.prompts import SystemPrompts
from jaxfid.runtime import devices
from jaxfid.scorers.remote import ChatModel
from jaxfid.signals.outputs import LOG_PROBS
from jaxfid.signals.sampled import LABEL_COUNTS
from jaxfid.study import versions
from jaxfid.study.scoring import keys_of, pending
from jaxfid.study.sources import ScorerSource
from jaxfid.study.workspace import Workspace

_OR_GIVE = "Or skip the optimisation, and give prompts with system_prompts.path=FILE."


class StoredAnswers:
    """A model's likeliest labels, scored once and then read from the store."""

    def __init__(self, workspace: Workspace, name: str, readout: Readout) -> None:
        if not isinstance(source := workspace.sources[name], ScorerSource):
            raise JaxfidError(f"No prompt can be optimised for {name}. {_OR_GIVE}")
        self.workspace, self.source, self.readout = workspace, source, readout
        self.cache = source.cache([], readout)
        self._keys: set[str] = set()

    def __call__(self, system: str, examples: Sequence[Example]) -> list[str | None]:
        jobs, labels = [Job(Prompt(system, one.user)) for one in examples], self.readout.labels
        # GEPA pads an epoch's last minibatch with repeats.
        scorer, distinct = self.source.scorer, list(dict.fromkeys(jobs))
        if left := pending(scorer, self.cache, distinct, self.readout):
            try:
                scorer.prepare(left, self.readout)
                self.source.fill(self.cache, left, self.readout, quiet=True)
            except ServerFailure as error:
                self.workspace.give_up(self.source, error)
                raise
        self._keys.update(keys_of(jobs))
        values = self.cache.read(keys_of(jobs), (), [LOG_PROBS.name, LABEL_COUNTS.name]).values
        if LABEL_COUNTS.name in values:
            counts = np.nan_to_num(values[LABEL_COUNTS.name])
            return [labels[row.argmax()] if row.any() else None for row in counts]
        if LOG_PROBS.name not in values:
            return [None] * len(jobs)
        totals = label_totals(
            values[LOG_PROBS.name].reshape(len(jobs), -1, SPELLINGS).astype(float)
        )
        return [None if np.isnan(row).all() else labels[np.nanargmax(row)] for row in totals]

    def notes(self) -> list[str]:
        if mixture := versions.mixture(self.cache.read(list(self._keys))):
            return [
                f"{self.source.name}: the search compared prompts on replies from {mixture}, so "
                "its accuracies pool them. To search on the newest alone, use a new store."
            ]
        return []


def reflector_of(workspace: Workspace) -> ChatModel:
    own = workspace.settings.system_prompts
    model = workspace.presets.model(own.reflector) if own.reflector else None
    if model is None or model.provider not in API_PROVIDERS:
        raise JaxfidError(
            "Set system_prompts.reflector to a chat model behind an API, such as gpt-5.2, "
            f"openai:NAME or gemini:NAME. {_OR_GIVE}"
        )
    workspace.require_keys_apart(model)
    api = workspace.shared.api_of(model)
    return ChatModel(model, api, workspace.store, workspace.budget, own.reflector_max_tokens)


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
    _check_possible()
    from jaxfid.paper.system_prompts.evolution import evolve

    development, trees = load_development(task, settings), {}
    notes = list(development.notes)
    with closing(reflector_of(workspace)) as reflector:
        try:
            reflector.require_key()
        except JaxfidError as error:
            raise JaxfidError(f"The reflector cannot be called. {error} {_OR_GIVE}") from None
        readout = readout_of(task)
        models = {name: StoredAnswers(workspace, name, readout) for name in workspace.sources}
        for name, answers in models.items():
            with closing(answers.source):  # The weights stay loaded for the whole of a model's run.
                try:
                    trees[name], remarks = evolve(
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
        notes.append(
            f"The run for {source} gave only {len(chosen)} of the {settings.candidates} candidates "
            "asked for. Raise system_prompts.steps for more."
        )
    if rejected := sum(not trees[source][index].accepted for index in chosen):
        notes.append(
            f"GEPA accepted too few prompts for {source}, so the last {rejected} of the "
            f"{len(chosen)} candidates are proposals that it rejected."
        )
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


def _check_possible() -> None:
    if devices.several_hosts():
        raise JaxfidError(
            "An optimisation runs on one host. Run it there, then give its system_prompts.yaml "
            "to the other hosts as system_prompts.path."
        )
    if find_spec("gepa") is None:
        raise JaxfidError(f"Optimising needs an extra: pip install '.[gepa]'. {_OR_GIVE}")


def _summary(name: str, nodes: Sequence[Node]) -> str:
    best, accepted = best_node(nodes), sum(node.accepted for node in nodes) - 1
    outcome = (
        f"validation accuracy rose from {nodes[0].accuracy:.1%} to {nodes[best].accuracy:.1%}"
        if best
        else f"none beat the baseline ({nodes[0].accuracy:.1%}), which stays its best prompt"
    )
    return f"{name}: GEPA accepted {accepted} of {len(nodes) - 1} new prompts; {outcome}."
