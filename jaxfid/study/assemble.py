"""Reads a plan's stored scores into a study."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxfid.config.settings import Settings, TaskSettings
from jaxfid.core import Conversation, ModelInfo, Readout, Signal
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.plan import Plan
from jaxfid.data.tasks import Task
from jaxfid.scorers.remote.truncation import CONTROL_TOKENS, cut_prompts
from jaxfid.signals import chosen, layers, residual
from jaxfid.signals.outputs import LOG_PROBS, ORIGINAL_LOG_PROBS, PROMPT_TOKENS, REPEAT_LOG_PROBS
from jaxfid.signals.residual import DELTA_NORM, RESIDUAL
from jaxfid.signals.response import REPEAT_TOKEN_LOG_PROBS, TOKEN_ENDS, TOKEN_LOG_PROBS
from jaxfid.signals.sampled import LABEL_COUNTS
from jaxfid.store.parts import Records
from jaxfid.store.store import Shelf, Store
from jaxfid.study import versions
from jaxfid.study.cautions import cautions, never_listed, notes_on_method, unlisted_options
from jaxfid.study.contrast import contrast_of, contrasts_two_labels
from jaxfid.study.paths import notes_on_paths
from jaxfid.study.responses import (
    REPEAT_SENTENCE_LOG_PROBS,
    SENTENCE_LOG_PROBS,
    sentence_log_probs,
    sentence_of_characters,
)
from jaxfid.study.scores import ModelScores, Values
from jaxfid.study.scoring import keys_of
from jaxfid.study.study import Study
from jaxfid.study.tally import unlabelled_notes
from jaxfid.study.traced import notes_on_traces, untraceable

_ALONG_THE_DIRECTION = (
    *(residual.ALIGNMENT, residual.PROJECTION, residual.DIRECTION_NORM),
    *(residual.DIRECT, residual.INDIRECT, layers.LENS, layers.RANDOM_LENS),
    *(layers.DLA_EMBEDDING, layers.DLA_ATTENTION, layers.DLA_MLP),
)
_BY_LABEL = (LOG_PROBS, ORIGINAL_LOG_PROBS, REPEAT_LOG_PROBS)
_BY_SENTENCE = {
    SENTENCE_LOG_PROBS: TOKEN_LOG_PROBS,
    REPEAT_SENTENCE_LOG_PROBS: REPEAT_TOKEN_LOG_PROBS,
}


def assemble(
    whole: Plan,
    shelves: Mapping[str, Shelf],
    readout: Readout,
    settings: Settings,
    own_versions: Mapping[str, str | None] | None = None,
) -> Study:
    """`own_versions` holds `api.version` for the models that have an `api` section."""
    plan, signals = _without_long_rows(whole, shelves), chosen(settings)
    task, design, notes = plan.task, plan.design, list(plan.task.notes)
    rows = list(task.prompts)
    keys = [prompt.key() for prompt in task.prompts.values()]
    keys += [task.prompts[r].key(one) for r, one in zip(design.rows, design.variants, strict=True)]

    owner = pd.Index(rows).get_indexer(design.rows)
    data_rows = [task.ids.get(row, row) for row in [*rows, *design.rows]]
    originals = np.concatenate([np.arange(len(rows)), owner])

    models, prompts = {}, list(task.prompts.values())
    for name, shelf in shelves.items():
        records, info = _complete(name, shelf, keys, readout, signals), shelf.read_info()
        if info is None:
            raise JaxfidError(f"The store's record of {name} is damaged. Use command=run.")
        asked = (own_versions or {}).get(name, settings.api.version)
        if versions.are_recorded(records):
            versions.choose(shelf, keys, originals, asked)
            records = _complete(name, shelf, keys, readout, signals)
        selection = versions.select(records, shelf.preferred, data_rows, asked)
        info = replace(info, details={**info.details, **selection.details})
        own = [*info.notes, *selection.notes, *_unanswered(records, data_rows, info)]
        own += versions.unsorted_versions(info, records, Store(settings.store))
        records = records.without(selection.left_out)
        values = {LOG_PROBS.name: np.full((len(keys), readout.empty_log_probs().size), np.nan)}
        values |= records.values
        if readout.options:
            values |= _with_places(values, readout)
        for signal in signals:
            if signal.measure:
                parts = shelf.parts_of(signal, readout)
                values |= parts.read(keys, columns=[signal.name]).values
        if TOKEN_ENDS.name in values:
            values |= _by_sentence(task, values, originals)
        withheld = _withheld(task.settings, values) | untraceable(info, signals)
        values = {key: block for key, block in values.items() if key not in withheld}
        scores = models[name] = ModelScores(
            info,
            original={key: block[: len(rows)] for key, block in values.items()},
            edited={key: block[len(rows) :] for key, block in values.items()},
            owner=owner,
            unembedding=shelf.read_arrays("unembedding") if RESIDUAL.name in values else None,
            estimator=design.estimator,
            contrast=contrast_of(task.settings, prompts, {}, None),
            withheld=withheld,
        )
        if scores.sampled:
            own += unlabelled_notes(scores.tally, records.note.tolist(), data_rows)
        else:
            own += cautions(scores, records, readout)
            own += never_listed(scores, task.settings)
            own += notes_on_paths(scores, task.settings)
            own += unlisted_options(scores, records, data_rows)
            own += notes_on_traces(scores, signals, plan.segments)
        own += [f"the damaged part {path} was set aside" for path in shelf.damaged]
        notes += [f"{name}: {note}." for note in own]
    choices = {name: scores.choice for name, scores in models.items()}
    contrast = contrast_of(task.settings, prompts, choices, settings.target)
    study = Study(
        task=task.settings,
        ablation=plan.ablation,
        bootstrap=settings.bootstrap,
        answers={row: task.answers[row] for row in rows},
        conversations=task.prompts,
        segments=plan.segments,
        models={name: replace(one, contrast=contrast) for name, one in models.items()},
        signals=signals,
        groups=pd.DataFrame({name: task.column(name).to_numpy() for name in settings.audit.by}),
        skipped=task.skipped,
        notes=notes,
        data_hash=whole.task.data_hash,
        ids=task.ids,
        response_spans=task.response_spans,
        cut_short=task.cut_short,
    )
    study.notes.extend(notes_on_method(study, settings.target))
    return study


def _with_places(values: Values, readout: Readout) -> Values:
    """A row was stored with as many places for options as the longest row of that run had."""
    width, fitted = readout.empty_log_probs().size, {}
    for name in {signal.name for signal in _BY_LABEL} & values.keys():
        block = values[name][:, :width]
        fitted[name] = np.pad(block, [(0, 0), (0, width - block.shape[1])], constant_values=np.nan)
    if LABEL_COUNTS.name in values:
        block = values[LABEL_COUNTS.name][:, : len(readout.labels)]
        fitted[LABEL_COUNTS.name] = np.pad(
            block, [(0, 0), (0, len(readout.labels) - block.shape[1])]
        )
    return fitted


def _by_sentence(task: Task, values: Values, prompts: Int[np.ndarray, " keys"]) -> Values:
    spans = [task.response_spans[row] for row in task.prompts]
    responses = [prompt.completion or "" for prompt in task.prompts.values()]
    sentences = list(map(sentence_of_characters, responses, spans))
    ends, own, most = (
        values[TOKEN_ENDS.name],
        [sentences[at] for at in prompts],
        max(map(len, spans)),
    )
    return {
        summed.name: sentence_log_probs(values[by_token.name], ends, own, most)
        for summed, by_token in _BY_SENTENCE.items()
        if by_token.name in values
    }


def _withheld(task: TaskSettings, values: Values) -> dict[str, str]:
    """The readout direction is of two fixed labels, or of one word. Of any other readout it
    would give figures that look like answers, and are about something else."""
    if contrasts_two_labels(task) or task.readout == "last_word" or DELTA_NORM.name not in values:
        return {}
    reason = "it is read along the direction between two fixed labels, and this readout has none"
    return {signal.name: reason for signal in _ALONG_THE_DIRECTION}


def _without_long_rows(plan: Plan, shelves: Mapping[str, Shelf]) -> Plan:
    """A row that is too long for one model is left out for all."""
    prompts, skipped = plan.task.prompts, dict(plan.task.skipped)
    for name, shelf in shelves.items():
        keys = [prompt.key() for prompt in prompts.values()]
        records = shelf.read(keys, columns=[PROMPT_TOKENS.name])
        cut = _cut_by_server(plan, shelf) if PROMPT_TOKENS.name in records.cells else {}
        for row, status, note in zip(prompts, records.status, records.note, strict=True):
            if status == "too_long":
                skipped.setdefault(row, f"too long for {name}: {note}")
            elif prompts[row] in cut:
                skipped.setdefault(
                    row,
                    f"too long for {name}: its server read {cut[prompts[row]]:,} tokens and "
                    "dropped the rest; raise its context, then set api.retry_unanswered=true",
                )
    if prompts.keys() <= skipped.keys():
        row = next(iter(prompts))
        name = plan.task.ids.get(row, str(row))
        raise JaxfidError(f"No prompt is left. Row {name} is {skipped[row]}. Shorten the prompts.")
    return plan.without(skipped)


def _cut_by_server(plan: Plan, shelf: Shelf) -> dict[Conversation, int]:
    keys, info = keys_of(plan.jobs), shelf.read_info()
    found = shelf.read(keys, columns=[PROMPT_TOKENS.name]).values[PROMPT_TOKENS.name][:, 0]
    counts = {key: int(count) for key, count in zip(keys, found, strict=True) if count > 0}
    return cut_prompts(plan.jobs, counts, info.details.get(CONTROL_TOKENS) if info else None)


def _complete(
    name: str, shelf: Shelf, keys: Sequence[str], readout: Readout, signals: Sequence[Signal]
) -> Records:
    """With the extras if every key has them, and otherwise without."""
    for extras in dict.fromkeys([readout.extras, frozenset()]):
        supplied = {"outputs", "repeat", "weights", *extras}
        records = shelf.read(keys, extras, [one.name for one in signals if one.needs in supplied])
        if records.found.all():
            return records
    raise JaxfidError(
        f"{(~records.found).sum():,} of the {len(keys):,} scores of {name} are not in the store. "
        "Use command=run to score them, or the task and ablation settings of the earlier run."
    )


def _unanswered(records: Records, rows: Sequence[int | str], info: ModelInfo) -> list[str]:
    by_cause: dict[tuple[str, str], list[int | str]] = {}
    for index in np.flatnonzero(records.status != "ok").tolist():
        by_cause.setdefault((records.status[index], records.note[index]), []).append(rows[index])
    notes = []
    for (status, reason), own in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        note = f"{len(own):,} variants have no score ({reason}), in rows {listed(sorted(set(own)))}"
        if status == "failed":
            note += ". The next run asks for them again"
        elif info.details.get("kind") == "api" and "api." not in (reason or ""):
            note += ". api.retry_unanswered=true asks for them again"
        notes.append(note)
    return notes
