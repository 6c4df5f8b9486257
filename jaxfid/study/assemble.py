"""Reads a plan's stored scores into a study."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfid.config.settings import Settings
from jaxfid.core import Conversation, ModelInfo, Note, Readout
from jaxfid.core.errors import JaxfidError
from jaxfid.core.notes import as_note
from jaxfid.core.objective import Choice, Objective
from jaxfid.core.scorer import score_keys
from jaxfid.data.plan import Plan
from jaxfid.data.tasks import Task
from jaxfid.scorers.remote.truncation import cut_prompts
from jaxfid.signals import chosen, internals
from jaxfid.signals.internals import DELTA_NORM, RESIDUAL
from jaxfid.signals.outputs import (
    LABEL_COUNTS,
    LOG_PROBS,
    ORIGINAL_LOG_PROBS,
    PROMPT_TOKENS,
    REPEAT_LOG_PROBS,
    REPEAT_SENTENCE_LOG_PROBS,
    REPEAT_TOKEN_LOG_PROBS,
    SENTENCE_LOG_PROBS,
    TOKEN_ENDS,
    TOKEN_LOG_PROBS,
)
from jaxfid.store.parts import Records
from jaxfid.store.store import ScoreCache
from jaxfid.study import versions
from jaxfid.study.notes import method_notes, model_notes, unanswered, untraceable
from jaxfid.study.planning import Work, require_countable
from jaxfid.study.scores import ModelScores, Values
from jaxfid.study.study import Study
from jaxfid.study.workspace import Workspace

_ALONG_THE_DIRECTION = (
    *(internals.ALIGNMENT, internals.PROJECTION, internals.DIRECTION_NORM),
    *(internals.DIRECT, internals.INDIRECT, internals.LENS, internals.RANDOM_LENS),
    *(internals.DLA_EMBEDDING, internals.DLA_ATTENTION, internals.DLA_MLP),
)
#: No score has it.
_NO_KEY = ""
_BY_LABEL = (LOG_PROBS, ORIGINAL_LOG_PROBS, REPEAT_LOG_PROBS)
_BY_SENTENCE = {
    SENTENCE_LOG_PROBS: TOKEN_LOG_PROBS,
    REPEAT_SENTENCE_LOG_PROBS: REPEAT_TOKEN_LOG_PROBS,
}


def assemble(
    work: Work, caches: Mapping[str, ScoreCache], workspace: Workspace, stored_only: bool
) -> Study:
    """With all that there is to say of the scores."""
    assert work.plan is not None
    reader, settings = (
        Reader(work.plan, caches, work.readout, workspace.settings),
        workspace.settings,
    )
    study, rows = reader.study, reader.rows
    models, notes = {}, list(work.plan.task.notes)
    for name, cache in caches.items():
        source = workspace.sources[name]
        scores, records, selection = reader.read(name, source.version)
        remarks = [
            *map(as_note, (*scores.info.notes, *selection.notes)),
            *unanswered(records, rows, scores.info),
            *model_notes(study, scores, records.without(selection.left_out), rows),
            *(Note("damaged_part", f"the damaged part {p} was set aside") for p in cache.damaged),
            *source.notes(cache, work, stored_only),
        ]
        models[name] = scores
        notes += [note.about(name) for note in remarks]
    infos = workspace.restated({name: scores.info for name, scores in models.items()})
    study = replace(
        study, models={name: replace(models[name], info=infos[name]) for name in models}
    )
    if models and isinstance(study.objective, Choice):
        study = study.on_labels(models[study.chooser(settings.target)].choice)
    return replace(study, notes=[*notes, *method_notes(study, settings.target)])


class Reader:
    """Reads each model's scores in one order: the prompts, and then their variants."""

    def __init__(
        self, whole: Plan, caches: Mapping[str, ScoreCache], readout: Readout, settings: Settings
    ) -> None:
        self.plan = plan = _without_long_rows(whole, caches)
        self.caches, self.readout, task, design = caches, readout, plan.task, plan.design
        #: With no models yet.
        self.study = Study(
            task=task.settings,
            ablation=plan.ablation,
            bootstrap=settings.bootstrap,
            answers={row: task.answers[row] for row in task.prompts},
            conversations=task.prompts,
            segments=plan.segments,
            signals=chosen(settings),
            groups=pd.DataFrame({name: task.column(name).to_numpy() for name in settings.audit.by}),
            skipped=task.skipped,
            data_hash=whole.task.data_hash,
            ids=task.ids,
            response_spans=task.response_spans,
            cut_short=task.cut_short,
        )
        edited = zip(design.rows, design.variants, strict=True)
        self.keys = [prompt.key() for prompt in task.prompts.values()]
        self.keys += [task.prompts[row].key(variant) for row, variant in edited]
        for place in design.left_out:  # Even if another run has scored it.
            self.keys[len(task.prompts) + place] = _NO_KEY
        self.rows = [task.ids.get(row, row) for row in [*task.prompts, *design.rows]]
        self.owner = pd.Index(list(task.prompts)).get_indexer(design.rows)
        self.originals = np.r_[np.arange(len(task.prompts)), self.owner]

    def read(
        self, name: str, version: str | None
    ) -> tuple[ModelScores, Records, versions.Selection]:
        cache, study = self.caches[name], self.study
        records, info = self._records(name, cache), cache.read_info()
        if info is None:
            raise JaxfidError(f"The store's record of {name} is damaged. Use command=run.")
        if versions.choose(cache, records, self.keys, self.originals, version):
            records = self._records(name, cache)
        selection = versions.select(records, cache.preferred, self.rows, version)
        info = replace(info, details={**info.details, **selection.details})
        info = versions.with_last_check(info, self.keys, self.rows)
        scores = self._scores(info, cache, records.without(selection.left_out))
        if scores.sampled and not study.objective.takes_counts:
            raise JaxfidError(
                f"task.readout={study.task.readout} needs log-probabilities, and {name} gave only "
                "text. Unset it, or leave that model out."
            )
        if scores.sampled and study.fitted:
            require_countable(name, study.ablation)
        return scores, records, selection

    def _records(self, name: str, cache: ScoreCache) -> Records:
        """With the extras if every key has them, and otherwise without."""
        wanted = np.array([key != _NO_KEY for key in self.keys])
        for extras in dict.fromkeys([self.readout.extras, frozenset()]):
            supplied = {"outputs", "repeat", "weights", *extras}
            columns = [signal.name for signal in self.study.signals if signal.needs in supplied]
            records = cache.read(self.keys, extras, columns)
            if not (missing := (wanted & ~records.found).sum()):
                return records
        raise JaxfidError(
            f"{missing:,} of the {wanted.sum():,} scores of {name} are not in the "
            "store. Use command=run to score them, or the task and ablation settings of the "
            "earlier run."
        )

    def _scores(self, info: ModelInfo, cache: ScoreCache, records: Records) -> ModelScores:
        study, readout, prompts = self.study, self.readout, len(self.study.answers)
        values = {LOG_PROBS.name: np.full((len(self.keys), readout.empty_log_probs().size), np.nan)}
        values |= records.values
        if readout.options:
            values |= _with_places(values, readout)
        for signal in study.signals:
            if signal.measure:
                parts = cache.parts_of(signal, readout)
                values |= parts.read(self.keys, columns=[signal.name]).values
        if TOKEN_ENDS.name in values:
            values |= _by_sentence(self.plan.task, values, self.originals)
        withheld = _withheld(study.objective, values) | untraceable(info, study.signals)
        values = {name: block for name, block in values.items() if name not in withheld}
        return ModelScores(
            info,
            original={name: block[:prompts] for name, block in values.items()},
            edited={name: block[prompts:] for name, block in values.items()},
            owner=self.owner,
            unembedding=cache.read_arrays("unembedding") if RESIDUAL.name in values else None,
            estimator=self.plan.design.estimator,
            objective=study.objective,
            withheld=withheld,
        )


def _with_places(values: Values, readout: Readout) -> Values:
    """A row was stored with as many places for options as the longest row of that run had."""
    width = readout.empty_log_probs().size
    shapes = {signal.name: (width, np.nan) for signal in _BY_LABEL}
    shapes[LABEL_COUNTS.name] = len(readout.labels), 0
    return {
        name: np.pad(values[name], [(0, 0), (0, columns)], constant_values=empty)[:, :columns]
        for name, (columns, empty) in shapes.items()
        if name in values
    }


def _withheld(objective: Objective, values: Values) -> dict[str, str]:
    """Read along a direction that is not the objective's, these would look like answers, and be
    about something else."""
    if objective.has_direction or DELTA_NORM.name not in values:
        return {}
    reason = "it is read along the direction between two fixed labels, and this readout has none"
    return {signal.name: reason for signal in _ALONG_THE_DIRECTION}


def _by_sentence(task: Task, values: Values, prompts: Int[np.ndarray, " keys"]) -> Values:
    spans = [task.response_spans[row] for row in task.prompts]
    responses = [prompt.completion or "" for prompt in task.prompts.values()]
    by_prompt = list(map(sentence_of_characters, responses, spans))
    sentences, most = [by_prompt[at] for at in prompts], max(map(len, spans))
    ends = values[TOKEN_ENDS.name]
    return {
        summed.name: sentence_log_probs(values[by_token.name], ends, sentences, most)
        for summed, by_token in _BY_SENTENCE.items()
        if by_token.name in values
    }


def sentence_of_characters(
    response: str, spans: Sequence[tuple[int, int]]
) -> Int[np.ndarray, " characters"]:
    """Whitespace counts toward the sentence that follows it, as tokenizers have it."""
    ends = [start + len(response[start:end].rstrip()) for start, end in spans[:-1]]
    return np.searchsorted(ends, np.arange(len(response)), side="right")


def sentence_log_probs(
    log_probs: Float[np.ndarray, "rows tokens"],
    ends: Float[np.ndarray, "rows tokens"],
    sentences: Sequence[Int[np.ndarray, " _characters"]],
    most: int,
) -> Float[np.ndarray, "rows most"]:
    """A token counts toward the sentence in which it starts. NaN beyond a response's last
    sentence, and for one in which no token starts."""
    sums = np.full((len(ends), most), np.nan)
    for row, sentence_at in enumerate(sentences):
        stops = np.minimum(ends[row, np.isfinite(ends[row])], len(sentence_at)).astype(int)
        # The later parts of a split character start where it does.
        starts = np.minimum(np.append(0, stops)[:-1], stops - 1).clip(min=0)
        places = sentence_at[starts]
        totals = np.bincount(places, log_probs[row, : len(stops)], most)
        sums[row] = np.where(np.bincount(places, minlength=most) > 0, totals, np.nan)
    return sums


def _without_long_rows(plan: Plan, caches: Mapping[str, ScoreCache]) -> Plan:
    """A row that is too long for one model is left out for all."""
    prompts, skipped = plan.task.prompts, dict(plan.task.skipped)
    for name, cache in caches.items():
        keys = [prompt.key() for prompt in prompts.values()]
        records = cache.read(keys, columns=[PROMPT_TOKENS.name])
        cut = _cut_by_server(plan, cache) if PROMPT_TOKENS.name in records.cells else {}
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
        raise JaxfidError(
            f"No prompt is left. Row {name} is {skipped[row]}. Shorten the prompts, or name a "
            "model with a longer context in models."
        )
    return plan.without(skipped)


def _cut_by_server(plan: Plan, cache: ScoreCache) -> dict[Conversation, int]:
    keys, info = score_keys(plan.jobs), cache.read_info()
    tokens = cache.read(keys, columns=[PROMPT_TOKENS.name]).values[PROMPT_TOKENS.name][:, 0]
    counts = {key: int(count) for key, count in zip(keys, tokens, strict=True) if count > 0}
    return cut_prompts(plan.jobs, counts, info.facts.control_prompt_tokens if info else None)
