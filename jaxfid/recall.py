"""Finds a model's stored scores from its settings alone: with no weights and no key."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jaxfid.config.model import WITH_WEIGHTS, ModelSettings
from jaxfid.core import Job, ModelInfo, Readout, digest
from jaxfid.core.errors import JaxfidError
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.local.fingerprint import METHOD, fingerprint_of, through_transformers
from jaxfid.store.store import Shelf
from jaxfid.study import periods
from jaxfid.study.scoring import keys_of
from jaxfid.workspace import Workspace

if TYPE_CHECKING:
    from jaxfid.scorers.remote import RemoteScorer


def remember(workspace: Workspace, shelves: Mapping[str, Shelf], readout: Readout) -> None:
    """Files each finished shelf under its model's settings, with and without the optional ones."""
    for name, shelf in shelves.items():
        aliases = [_alias(workspace, name, readout)]
        if scorer := workspace.with_weights.get(name):
            dtypes = dict.fromkeys([None, scorer.dtype, aliases[0]["dtype"]])
            aliases = [aliases[0] | {"dtype": one} for one in dtypes]
        elif name in workspace.remote:
            aliases.append(aliases[0] | _exactly(workspace.remote[name]))
        for alias in aliases:
            workspace.store.remember(alias, _any_rule(readout), shelf)


def recall(workspace: Workspace, jobs: Sequence[Job], readout: Readout) -> dict[str, Shelf]:
    """Of the shelves that fit a model's settings, the newest of those that hold the most."""
    periods.choose(workspace.remote.values(), jobs, readout, stored_only=True)
    shelves = {}
    for name in workspace.scorable:
        if not (found := fitting(workspace, name, readout)):
            raise JaxfidError(
                f"The store {workspace.store.root} has no scores of {name} with these labels and "
                "model settings. Score it with command=run, or check store=."
            )
        if len(found) > 1:
            found.sort(key=lambda shelf: -shelf.read(keys_of(jobs)).found.sum())
        shelves[name] = found[0]
    return shelves


def holds(workspace: Workspace, jobs: Sequence[Job], readout: Readout) -> bool:
    """Whether every score is there, apart from those of prompts that a model found too long."""
    shelves = recall(workspace, jobs, readout)
    for shelf in shelves.values():
        statuses = shelf.read([job.prompt.key() for job in jobs]).status
        jobs = [job for job, status in zip(jobs, statuses, strict=True) if status != "too_long"]
    keys = keys_of(jobs)
    return all(shelf.read(keys).found.all() for shelf in shelves.values())


def notes_on(workspace: Workspace, shelves: Mapping[str, Shelf], readout: Readout) -> list[str]:
    """Where stored scores are not what a run would give now."""
    notes = []
    for name, shelf in shelves.items():
        entry, info = workspace.entries.get(name), shelf.read_info()
        if entry is None or info is None:
            continue
        if entry.provider in WITH_WEIGHTS:
            own = _on_weights(workspace, entry, shelf, info, readout)
        elif (url := info.details.get("base_url")) != workspace.remote[name].address.url:
            own = [f"its stored scores are from {url}; api.base_url chooses another server"]
        else:
            own = []
        notes += [f"{name}: {note}." for note in own]
    return notes


def _on_weights(
    workspace: Workspace, entry: ModelSettings, shelf: Shelf, info: ModelInfo, readout: Readout
) -> list[str]:
    notes, method = [], info.details.get("method", 1)
    if method == 1 and readout.labels:
        notes.append(
            "its scores are from version 1.0.0, which read spellings of one token only, or else "
            "each label as given; command=run scores it by task.label_rule"
        )
    checkpoint, store = Checkpoint.of(entry), workspace.store
    if checkpoint.at_hand:
        now = None
        with suppress(JaxfidError):
            now = fingerprint_of(checkpoint, store, entry.template, info.details["dtype"], method)
            if version := info.details.get("transformers"):
                now = through_transformers(now, version)
        key = readout if method == METHOD else _any_rule(readout)
        if now is None or store.shelf(now, key).folder != shelf.folder:
            notes.append(
                f"the files of {entry.id} are no longer those that its stored scores came from; "
                "command=run scores the new ones"
            )
    return notes


def fitting(workspace: Workspace, name: str, readout: Readout) -> list[Shelf]:
    """The shelves that a model's settings may stand for, the newest first."""
    store, alias, key = workspace.store, _alias(workspace, name, readout), _any_rule(readout)
    shelves = [store.recall(alias, key)]
    if "rule" in alias:
        # Version 1.0.0 had one rule, and did not name it.
        shelves.append(store.recall({k: v for k, v in alias.items() if k != "rule"}, key))
    elif name in workspace.entries:
        scorer = workspace.remote[name]
        exact = [
            store.recall(alias | _exactly(scorer), key),
            store.shelf(scorer.fingerprint(), key),
            store.shelf(scorer.asking, key) if scorer.period == 1 else None,
        ]
        # The server that was last used will do, unless the settings name another.
        last = [
            one for one in shelves if one and (info := one.read_info()) and _may_be(scorer, info)
        ]
        shelves = [*exact, *last]
    found = {shelf.folder: shelf for shelf in shelves if shelf and shelf.folder.is_dir()}
    return list(found.values())


def _exactly(scorer: "RemoteScorer") -> dict[str, Any]:
    return {"asking": scorer.asking} | ({"period": scorer.period} if scorer.period > 1 else {})


def _may_be(scorer: "RemoteScorer", info: ModelInfo) -> bool:
    if info.details.get("base_url") != scorer.address.url:
        return not scorer.address.chosen
    return info.details.get("period", 1) == scorer.period


def _any_rule(readout: Readout) -> Readout:
    return replace(readout, rule=Readout.rule)


def _alias(workspace: Workspace, name: str, readout: Readout) -> dict[str, Any]:
    """The settings that change a model's numbers, and that are known without the model."""
    if name not in workspace.entries:
        return {"name": name}
    entry = workspace.entries[name]
    options: dict[str, Any]
    if entry.provider in WITH_WEIGHTS:
        options = {"revision": entry.revision, "template": entry.template, "rule": readout.rule}
        options["dtype"] = entry.dtype or workspace.settings.dtype
        options |= {key: own for key in ("adapter", "tokenizer") if (own := getattr(entry, key))}
    else:
        api = workspace.api_of(entry)
        options = {"top_k": api.top_k, "continuation": api.continuation, "extra": digest(api.extra)}
        # These count only where they are set, so that earlier stores keep their names.
        later = {
            "template": "raw" if entry.template == "raw" else None,
            "readout": None if api.readout == "auto" else api.readout,
            "samples": workspace.remote[name].samples,
            "tools": api.tools and digest([api.tools, api.tool_choice]),
            "reply_tokens": api.reply_tokens,
            "period": api.period,
        }
        options |= {key: value for key, value in later.items() if value}
    return {"name": name, "id": entry.id, **options}
