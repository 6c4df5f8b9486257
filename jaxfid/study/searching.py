"""`ablation.method=search`: takes each prompt's `Search` through its rounds on one model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Float

from jaxfid.core import Edit, Job, Note, Readout, capabilities_of
from jaxfid.core.errors import JaxfidError, counted, listed, visible
from jaxfid.core.objective import traced_objective
from jaxfid.data.plan import Plan
from jaxfid.data.variants import Group, in_groups, only_searched
from jaxfid.runtime import devices
from jaxfid.signals.gradients import ATTENTION_GRADIENT
from jaxfid.signals.outputs import SENTENCE_LOG_PROBS
from jaxfid.store.store import ScoreCache
from jaxfid.study import scoring
from jaxfid.study.assemble import read_variants
from jaxfid.study.scores import ModelScores
from jaxfid.study.search import Search
from jaxfid.study.sources import ScorerSource, Source, WeightsSource

log = logging.getLogger(__name__)

#: A change in a share of replies is more than chance at this many standard errors.
_STANDARD_ERRORS = 3
#: In nats. Deleting most of a prompt moves a model this far with no one segment to blame. Where
#: its own gradients point elsewhere, that is not worth rounds that each run the prompt again.
_DIFFUSE = 3.0
_QUOTED_CHARACTERS = 80


@dataclass(frozen=True)
class Searcher:
    """With `stored_only` it retraces an earlier search, and raises where the store lacks a step."""

    explained: ScorerSource
    #: The model whose gradients rank the segments. It may be the explained one.
    proposer: ScorerSource | None
    readout: Readout
    stored_only: bool = False

    @classmethod
    def among(cls, sources: Sequence[Source], readout: Readout, stored_only: bool) -> "Searcher":
        """Explains the model whose weights are out of reach, or else the first."""
        if devices.several_hosts():
            raise JaxfidError("ablation.method=search runs on one host. Use leave_one_out.")
        explained, *others = sorted(sources, key=lambda source: source.local)
        if len(others) > 1 or not all(map(_has_gradients, others)):
            raise JaxfidError(
                "ablation.method=search explains one model, for which one local model may propose "
                f"segments. Search {listed([source.name for source in sources])} in runs of their "
                "own, or compare them with ablation.method=leave_one_out."
            )
        if not isinstance(explained, ScorerSource):
            raise JaxfidError(f"{explained.name} cannot be searched. Use leave_one_out.")
        proposer = next(iter(others), explained)
        objective = traced_objective(readout)
        follows = objective.traceable and not (objective.pairwise or readout.event)
        if follows and isinstance(proposer, ScorerSource) and _has_gradients(proposer):
            return cls(explained, proposer, readout, stored_only)
        if others:
            raise JaxfidError(
                f"{proposer.name} cannot propose segments, since no gradient follows an event or "
                f"a chosen label. Leave it out of models, and {explained.name} is searched alone."
            )
        return cls(explained, None, readout, stored_only)

    def run(self, plan: Plan) -> tuple[Plan, ScoreCache, list[Note]]:
        """The plan is then of the segments that were deleted alone, and the cache holds those."""
        source, budget = self.explained, plan.ablation.budget
        unedited = _deleting(plan, {})
        with source.kept_loaded():
            cache = self._cache(source, unedited.jobs)
            counts = plan.segments["row"].value_counts(sort=False).to_dict()
            rows, scores = self._scored(unedited, cache)
            answered = _with_a_value(rows, scores)
            counts = {row: counts[row] for row in answered if row in counts}
            proposals = self._proposals(plan, [row for row in counts if counts[row] >= budget])
            faint = _DIFFUSE if self.proposer is source else 0.0
            searches = {
                row: Search.start(counts[row], budget, proposals.get(row), faint) for row in counts
            }
            self._rounds(plan, cache, searches)
            deleted = {row: search.drops.keys() for row, search in searches.items()}
            searched = replace(plan, method=partial(only_searched, groups=deleted))
            if not self.stored_only:
                source.measure(cache, searched.jobs, self.readout)
        notes = [*self._summary(searched, searches), *_findings(plan, searches, scores)]
        return searched, cache, notes

    def _rounds(self, plan: Plan, cache: ScoreCache, searches: Mapping[int, Search]) -> None:
        name, most = self.explained.name, plan.ablation.budget * len(searches)
        work = f"searching up to {most:,} variants"
        with scoring.progress_bar(name, work, most, quiet=self.stored_only) as bar:
            while groups := {row: s for row in searches if (s := searches[row].next_round())}:
                round_ = _deleting(plan, groups, only_those=True)
                rows, scores = self._scored(round_, cache)
                drops, noise = _drops(scores)
                for at, row in enumerate(rows):
                    columns = drops[scores.owner == at][:, _columns(scores, at)]
                    searches[row].drops.update(zip(groups[row], columns, strict=True))
                    searches[row].noise = max(searches[row].noise, noise)
                bar.update(len(drops))
            bar.update(most - bar.n)

    def _scored(self, plan: Plan, cache: ScoreCache) -> tuple[list[int], ModelScores]:
        source = self.explained
        if not self.stored_only:
            source.prepare(cache, plan.jobs, self.readout)
            source.fill(cache, plan.jobs, self.readout, quiet=True)
        settings = source.shared.settings
        return read_variants(plan, source.name, cache, self.readout, settings, source.version)

    def _cache(self, source: ScorerSource, jobs: Sequence[Job]) -> ScoreCache:
        return (source.stored if self.stored_only else source.cache)(jobs, self.readout)

    def _proposals(self, plan: Plan, rows: Sequence[int]) -> dict[int, Float[np.ndarray, " _"]]:
        """They are read from the store even when new, so that a rerun ranks ties alike."""
        if (source := self.proposer) is None or not rows:
            return {}
        edits: dict[int, list[Edit]] = {row: [] for row in rows}
        for row, edit in zip(plan.segments["row"], plan.edits, strict=True):
            if row in edits:
                edits[row].append(edit)
        jobs = {row: Job(plan.task.prompts[row], tuple(edits[row])) for row in rows}
        unedited = [Job(job.prompt) for job in jobs.values()]
        cache = self._cache(source, unedited)
        if not self.stored_only:
            with source.kept_loaded():
                source.prepare(cache, unedited, self.readout)
                source.fill(cache, unedited, self.readout, quiet=True)
                try:
                    source.measure(cache, list(jobs.values()), self.readout, [ATTENTION_GRADIENT])
                except JaxfidError as error:  # A gradient needs more memory than a score.
                    log.warning("Search goes on without gradients: %s", error)
        name, parts = ATTENTION_GRADIENT.name, cache.parts_of(ATTENTION_GRADIENT, self.readout)
        keys = [job.prompt.key(edit) for job in jobs.values() for edit in job.edits]
        values = parts.read(keys, columns=[name]).values.get(name)
        if values is None:
            return {}
        ends = np.cumsum([len(job.edits) for job in jobs.values()])
        return dict(zip(jobs, np.split(values[:, 0], ends[:-1]), strict=True))

    def _summary(self, plan: Plan, searches: Mapping[int, Search]) -> Iterator[Note]:
        variants = len(plan.task.prompts) + sum(len(search.drops) for search in searches.values())
        alone = len(plan.segments) - len(plan.design.left_out)
        text = (
            f"a search of {counted(variants, 'variant')} deleted {alone:,} of "
            f"{counted(len(plan.segments), 'segment')} alone, and only those have an attribution"
        )
        if self.proposer and any(0 < s.proposed < len(s.segments) for s in searches.values()):
            text += f". The gradients of {self.proposer.name} proposed where to look"
        yield Note("searched", text, "info")


def _has_gradients(source: Source) -> bool:
    if isinstance(source, WeightsSource):
        return source.entry.provider == "local"
    return isinstance(source, ScorerSource) and capabilities_of(source.scorer).tracer is not None


def _deleting(plan: Plan, groups: Mapping[int, Sequence[Group]], only_those: bool = False) -> Plan:
    if only_those:
        plan = plan.without({row: "" for row in plan.task.prompts if row not in groups})
    return replace(plan, method=partial(in_groups, groups=groups))


def _with_a_value(rows: Sequence[int], scores: ModelScores) -> list[int]:
    """Deletions from the other prompts could have no attribution."""
    if scores.sampled:
        known = scores.counts.labelled[: len(rows)] > 0
    else:
        known = np.isfinite(scores.value("bounded"))
    return [row for row, flag in zip(rows, known, strict=True) if flag]


def _drops(scores: ModelScores) -> tuple[Float[np.ndarray, "variants columns"], float]:
    """And how large a drop chance alone may give."""
    if not scores.sampled:
        by_sentence = [scores.sources()] if scores.has(SENTENCE_LOG_PROBS) else []
        return np.column_stack([scores.effect("bounded"), *by_sentence]), 0.0
    # Of all replies, so that one that does something else entirely counts as a change.
    objective = scores.objective
    replies = scores.counts.compared(objective)
    shares = replies.counts / np.where(replies.replies, replies.replies, np.nan)[:, None]
    before, after = np.split(shares, [replies.prompts])
    changes = before[scores.owner] - after
    if (worth := objective.worth) is None:
        drops = changes[np.arange(len(changes)), replies.explained(objective)[scores.owner]]
    else:
        drops = changes @ worth / np.ptp(worth)
    return drops[:, None], _STANDARD_ERRORS / (2 * max(scores.replies, 1)) ** 0.5


def _columns(scores: ModelScores, prompt: int) -> list[int]:
    """The objective's, and those of the sentences that this prompt's response has."""
    if scores.sampled or not scores.has(SENTENCE_LOG_PROBS):
        return [0]
    return [0, *(1 + np.flatnonzero(np.isfinite(scores.by_prompt(SENTENCE_LOG_PROBS)[prompt])))]


def _findings(plan: Plan, searches: Mapping[int, Search], scores: ModelScores) -> Iterator[Note]:
    task = plan.task
    for row, search in searches.items():
        texts = plan.segments["text"][plan.segments["row"] == row].str.strip()
        for copies in search.copies:
            quoted = " and ".join(_quoted(texts.iloc[segment]) for segment in copies.segments)
            what = "the share of its answer" if scores.sampled else scores.objective.meaning
            what = "a sentence’s log-probability" if copies.column else what
            yield Note(
                "redundant_segments",
                f"in row {task.row_name(row)}, {quoted} stand in for each other. Deleted together "
                f"they move {what} by {abs(copies.together):.2f}, and alone by "
                f"{copies.alone:.2f} at most",
            )
    if rows := [task.row_name(row) for row, search in searches.items() if search.unfinished]:
        yield Note(
            "unfinished_search",
            f"in {counted(len(rows), 'row')} ({listed(rows)}), ablation.budget="
            f"{plan.ablation.budget} ran out while a group of segments mattered more than any "
            "single one that was found. Raise it to look further",
        )


def _quoted(text: str) -> str:
    ending = "…" if len(text) > _QUOTED_CHARACTERS else ""
    return f"“{visible(' '.join(text[:_QUOTED_CHARACTERS].split()))}{ending}”"
