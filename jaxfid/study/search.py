"""`ablation.method=search`: finds each prompt's strongest segments, with few deletions.

A group of segments that matters is cut in three, and each part is deleted, down to single segments.
A proposer's favourites are deleted alone at once, and all the rest as one group. Each round follows
from the scores so far and from nothing else, so a second search asks for the same variants.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxfid.core import Edit, Job, Note, Readout
from jaxfid.core.errors import JaxfidError, counted, listed, visible
from jaxfid.data.plan import Plan
from jaxfid.data.variants import Group, in_groups, only_searched
from jaxfid.runtime import devices
from jaxfid.signals.gradients import ATTENTION_GRADIENT
from jaxfid.signals.outputs import SENTENCE_LOG_PROBS
from jaxfid.store.store import ScoreCache
from jaxfid.study.assemble import Reader
from jaxfid.study.scores import ModelScores
from jaxfid.study.sources import ScorerSource, Source, progress_bar
from jaxfid.study.workspace import WeightsSource

log = logging.getLogger(__name__)

#: How far a deletion lowers the objective, and then each sentence of a response. NaN where the
#: variant has no value.
Drop = Float[np.ndarray, " columns"]
#: Places among the prompt's segments, the likeliest sources first.
Segments = tuple[int, ...]

#: Two parts would take more variants, as well as more rounds.
_PARTS = 3
#: A sentence whose strongest source has less than this share of another's has none to speak of.
_NEGLIGIBLE = 0.1
_ROUNDING = 1e-6
#: A proposer's favourites get this share of the budget, or so many variants if that is more.
_PROPOSED_SHARE, _FEWEST_PROPOSED = 0.25, 8
#: The unedited prompt, and the deletions of the favourites, of the rest and of both.
_OVERHEAD = 4
_MOST_COPIES = 3
#: Deleting the last copy gives the whole effect at once, and nothing gives a share between these.
_NONE_OF_IT, _ALL_OF_IT = 0.3, 0.7
#: A change in a share of replies is more than chance at this many standard errors.
_STANDARD_ERRORS = 3
#: In nats. Deleting most of a prompt moves a model this far with no one segment to blame. Where
#: its own gradients point elsewhere, that is not worth rounds that each run the prompt again.
_DIFFUSE = 3.0
_QUOTED_CHARACTERS = 80


class Copies(NamedTuple):
    """Segments that stand in for each other: only deleting all of them has much effect."""

    segments: Segments
    column: int
    together: float
    #: The largest size of one's own effect.
    alone: float


class _Lead(NamedTuple):
    """Groups to delete next, for the sake of an effect that has been seen but not yet placed."""

    effect: Drop
    groups: list[Group]
    #: The most variants that it takes to follow it to a single segment.
    cost: int


class _Unmeasured(Exception):
    def __init__(self, group: Group, cost: int) -> None:
        self.group, self.cost = group, cost


class _Gradual(Exception):
    """An effect comes in small steps, and so from many segments."""


@dataclass
class Search:
    """Of one prompt. The caller scores each `next_round`, and adds it to `drops`."""

    segments: Segments
    #: In variants, with the unedited prompt.
    budget: int
    #: How many of the first `segments` are deleted alone, whatever their groups show.
    proposed: int = 0
    #: A group's drop of up to this size is not followed.
    faint: float = 0.0
    drops: dict[Group, Drop] = field(default_factory=dict)
    #: A drop of up to this size may be chance.
    noise: float = _ROUNDING

    @classmethod
    def start(
        cls,
        count: int,
        budget: int,
        proposal: Float[np.ndarray, " count"] | None = None,
        faint: float = 0.0,
    ) -> "Search":
        """`proposal` estimates each segment's effect."""
        if count < budget:
            return cls(tuple(range(count)), budget, count, faint)
        if proposal is None or np.isnan(proposal).all():
            return cls(tuple(range(count)), budget)
        order = np.argsort(-np.abs(np.nan_to_num(proposal)), kind="stable")
        proposed = max(int(_PROPOSED_SHARE * budget), min(_FEWEST_PROPOSED, budget - _OVERHEAD))
        return cls(tuple(order.tolist()), budget, proposed, faint)

    def next_round(self) -> list[Group]:
        """Empty once the budget is spent, or nothing more is worth it."""
        room = self.budget - 1 - len(self.drops)
        if not self.drops:
            favourites = [(segment,) for segment in self.segments[: self.proposed]]
            first = [*favourites, *self._parts(self.segments), self.segments]
            return list(dict.fromkeys(map(Group, filter(None, first))))[:room]
        # A proposer has shown the few strongest already, unless the rest could beat them.
        least = 1 if self.proposed else _ROUNDING
        groups: list[Group] = []
        for promise, lead in self._ranked_leads():
            if promise >= least and lead.cost <= room:
                groups += lead.groups
                room -= lead.cost
                least = max(least, promise / 2)  # Much weaker leads wait for what is left.
        return list(dict.fromkeys(groups))

    @property
    def unfinished(self) -> bool:
        """Whether a group that was not taken apart matters more than any single segment."""
        strongest = max(self._strongest().max(), self.noise)
        return any(np.abs(lead.effect).max() > strongest for _, lead in self._ranked_leads())

    @property
    def copies(self) -> list[Copies]:
        """Those that matter about as much as the strongest single segment, or more."""
        walked = (item for item in self._walk(self.segments) if isinstance(item, Copies))
        least = self._scale() / 2
        return [copies for copies in walked if abs(copies.together) > least[copies.column]]

    def _ranked_leads(self) -> list[tuple[float, _Lead]]:
        """Each with its effect, as a multiple of the strongest segment's on the same column."""
        scale = self._scale()
        leads = [item for item in self._walk(self.segments) if isinstance(item, _Lead)]
        leads = [lead for lead in leads if np.abs(lead.effect).max() > self.faint]
        promises = [float((np.abs(lead.effect) / scale).max()) for lead in leads]
        return sorted(zip(promises, leads, strict=True), key=lambda ranked: -ranked[0])

    def _strongest(self) -> Drop:
        alone = [drop * (len(group) == 1) for group, drop in self.drops.items()]
        return np.abs(np.nan_to_num(alone)).max(0)

    def _scale(self) -> Drop:
        """A sentence with no source must not draw the search to its noise."""
        strongest = self._strongest()
        return np.maximum(strongest, max(_NEGLIGIBLE * strongest.max(), _ROUNDING))

    def _parts(self, segments: Segments) -> list[Segments]:
        if segments == self.segments[: self.proposed]:
            return [(segment,) for segment in segments]
        if segments == self.segments and self.proposed:
            return [segments[: self.proposed], segments[self.proposed :]]
        count = min(_PARTS, len(segments))
        cuts = [len(segments) * part // count for part in range(count + 1)]
        return [segments[start:end] for start, end in pairwise(cuts)]

    def _walk(self, segments: Segments) -> Iterator[_Lead | Copies]:
        if len(segments) == 1:
            return
        parts, whole = self._parts(segments), self.drops.get(Group(segments))
        if missing := [group for group in map(Group, parts) if group not in self.drops]:
            assert whole is not None
            # A deletion that leaves no answer at all has an effect, and may hide others.
            yield _Lead(np.where(np.isnan(whole), np.inf, whole), missing, _cost(len(segments)))
            return
        for part in parts:
            yield from self._walk(part)
        if whole is not None:
            yield from self._shared_effect(whole, parts)

    def _shared_effect(self, whole: Drop, parts: Sequence[Segments]) -> Iterator[_Lead | Copies]:
        """Where a group matters far more than its parts, some of them may say the same."""
        drops = np.array([self.drops[Group(part)] for part in parts])
        excess = np.nan_to_num(whole - drops.sum(0))
        excess[excess * whole <= 0] = 0
        column = int(np.abs(excess).argmax())
        is_weak = np.abs(drops[:, column]) < abs(excess[column]) / 4
        if is_weak.sum() < 2 or abs(excess[column]) <= self.noise:
            return
        weak = (part for part, flag in zip(parts, is_weak, strict=True) if flag)
        try:
            yield from self._copies_among(tuple(chain(*weak)), column, excess[column])
        except _Unmeasured as unmeasured:
            yield _Lead(excess, [unmeasured.group], unmeasured.cost)
        except _Gradual:
            return

    def _copies_among(self, suspects: Segments, column: int, excess: float) -> Iterator[Copies]:
        """Each copy ends the shortest run of suspects that must go, beside the copies so far."""
        cost = 2 * len(suspects).bit_length() + 4  # For a pair.

        def drop(segments: Segments) -> float:
            nonlocal cost
            if (group := Group(segments)) not in self.drops:
                raise _Unmeasured(group, max(cost, 1))
            cost -= 1
            return float(self.drops[group][column])

        def suffices(segments: Segments) -> bool:
            if _NONE_OF_IT < (share := drop(segments) / excess) < _ALL_OF_IT:
                raise _Gradual
            return bool(share >= _ALL_OF_IT)

        if not suffices(suspects):
            return
        copies: Segments = ()
        while suspects and len(copies) < _MOST_COPIES:
            runs = [copies + suspects[:length] for length in range(1, len(suspects))]
            last = bisect_left(runs, True, key=suffices)
            copies, suspects = (*copies, suspects[last]), suspects[:last]
            if suffices(copies):
                together, alone = drop(copies), [abs(drop((copy,))) for copy in copies]
                if abs(together) > max(2 * sum(alone), self.noise):
                    yield Copies(tuple(sorted(copies)), column, together, max(alone))
                return


def _cost(size: int) -> int:
    return min(size, _PARTS) + _cost(math.ceil(size / _PARTS)) if size > 1 else 0


class Searcher:
    """Takes every prompt's search through its rounds, on the model whose weights are out of reach
    or else the first. With `stored_only` it retraces an earlier search."""

    def __init__(
        self, sources: Sequence[Source], plan: Plan, readout: Readout, stored_only: bool
    ) -> None:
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
        self.explained: ScorerSource = explained
        self.plan, self.readout, self.stored_only = plan, readout, stored_only
        objective, proposer = plan.task.settings.objective, next(iter(others), explained)
        follows = objective.traceable and not (objective.pairwise or readout.event)
        if others and not follows:
            raise JaxfidError(
                f"{proposer.name} cannot propose segments, since no gradient follows an event or "
                f"a chosen label. Leave it out of models, and {explained.name} is searched alone."
            )
        #: The model whose gradients rank the segments. It may be the explained one.
        self.proposer = proposer if follows and _has_gradients(proposer) else None

    def run(self) -> tuple[Plan, ScoreCache, list[Note]]:
        """The plan is then of the segments that were deleted alone, and the cache holds those."""
        source, plan, budget = self.explained, self.plan, self.plan.ablation.budget
        unedited = replace(plan, method=partial(in_groups, groups={}))
        with source.kept_loaded():
            cache = self._cache(source, unedited.jobs)
            rows, scores = self._scored(unedited, cache)
            edits: dict[int, list[Edit]] = {}
            for row, edit in zip(plan.segments["row"], plan.edits, strict=True):
                edits.setdefault(row, []).append(edit)
            jobs = {
                row: Job(plan.task.prompts[row], tuple(edits[row]))
                for row in compress(rows, _has_a_value(scores))
                if row in edits
            }
            proposals = self._proposals(
                {r: job for r, job in jobs.items() if len(job.edits) >= budget}
            )
            faint = _DIFFUSE if self.proposer is source else 0.0
            searches = {
                row: Search.start(len(job.edits), budget, proposals.get(row), faint)
                for row, job in jobs.items()
            }
            self._rounds(cache, searches)
            deleted = {row: search.drops.keys() for row, search in searches.items()}
            searched = replace(plan, method=partial(only_searched, groups=deleted))
            if not self.stored_only:
                source.measure(cache, searched.jobs, self.readout)
        return searched, cache, list(self._notes(searched, searches, scores))

    def _rounds(self, cache: ScoreCache, searches: Mapping[int, Search]) -> None:
        plan, most = self.plan, self.plan.ablation.budget * len(searches)
        title = f"searching up to {most:,} variants"
        with progress_bar(self.explained.name, title, most, quiet=self.stored_only) as bar:
            while groups := {row: s for row in searches if (s := searches[row].next_round())}:
                left = plan.without({row: "" for row in plan.task.prompts if row not in groups})
                round_ = replace(left, method=partial(in_groups, groups=groups))
                rows, scores = self._scored(round_, cache)
                drops, noise = _drops(scores)
                for at, row in enumerate(rows):
                    columns = drops[scores.owner == at][:, _columns(scores, at)]
                    searches[row].drops.update(zip(groups[row], columns, strict=True))
                    searches[row].noise = max(searches[row].noise, noise)
                bar.update(len(drops))
            bar.update(most - bar.n)

    def _cache(self, source: ScorerSource, jobs: Sequence[Job]) -> ScoreCache:
        return (source.stored if self.stored_only else source.cache)(jobs, self.readout)

    def _scored(self, plan: Plan, cache: ScoreCache) -> tuple[list[int], ModelScores]:
        """The rows that were not too long, and their scores on the label that the model chose."""
        source = self.explained
        if not self.stored_only:
            source.prepare(cache, plan.jobs, self.readout)
            source.fill(cache, plan.jobs, self.readout, quiet=True)
        reader = Reader(plan, {source.name: cache}, self.readout, source.shared.settings)
        scores, *_ = reader.read(source.name, source.version)
        if scores.objective.explains_choice and not scores.sampled:
            scores = replace(scores, objective=scores.objective.as_choice(scores.choice))
        return list(reader.study.answers), scores

    def _proposals(self, jobs: Mapping[int, Job]) -> dict[int, Float[np.ndarray, " _"]]:
        """They are read from the store even when new, so that a rerun ranks ties alike."""
        if not (isinstance(source := self.proposer, ScorerSource) and jobs):
            return {}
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

    def _notes(
        self, plan: Plan, searches: Mapping[int, Search], scores: ModelScores
    ) -> Iterator[Note]:
        variants = len(plan.task.prompts) + sum(len(search.drops) for search in searches.values())
        alone = len(plan.segments) - len(plan.design.left_out)
        text = (
            f"a search of {counted(variants, 'variant')} deleted {alone:,} of "
            f"{counted(len(plan.segments), 'segment')} alone, and only those have an attribution"
        )
        if self.proposer and any(0 < s.proposed < len(s.segments) for s in searches.values()):
            text += f". The gradients of {self.proposer.name} proposed where to look"
        yield Note("searched", text, "info")
        task = plan.task
        for row, search in searches.items():
            texts = plan.segments["text"][plan.segments["row"] == row].str.strip()
            for copies in search.copies:
                quoted = " and ".join(_quoted(texts.iloc[segment]) for segment in copies.segments)
                what = "the share of its answer" if scores.sampled else scores.objective.meaning
                what = "a sentence’s log-probability" if copies.column else what
                yield Note(
                    "redundant_segments",
                    f"in row {task.row_name(row)}, {quoted} stand in for each other. Deleted "
                    f"together they move {what} by {abs(copies.together):.2f}, and alone by "
                    f"{copies.alone:.2f} at most",
                )
        if rows := [task.row_name(row) for row, search in searches.items() if search.unfinished]:
            yield Note(
                "unfinished_search",
                f"in {counted(len(rows), 'row')} ({listed(rows)}), ablation.budget="
                f"{plan.ablation.budget} ran out while a group of segments mattered more than "
                "any single one that was found. Raise it to look further",
            )


def _has_gradients(source: Source) -> bool:
    if isinstance(source, WeightsSource):  # Its settings tell, with no model made.
        return source.entry.provider == "local"
    return isinstance(source, ScorerSource) and source.able.tracer is not None


def _has_a_value(scores: ModelScores) -> Bool[np.ndarray, " prompts"]:
    """Of the unedited prompts. Deletions from the others could have no attribution."""
    return scores.counts.labelled > 0 if scores.sampled else np.isfinite(scores.value("bounded"))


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


def _quoted(text: str) -> str:
    ending = "…" if len(text) > _QUOTED_CHARACTERS else ""
    return f"“{visible(' '.join(text[:_QUOTED_CHARACTERS].split()))}{ending}”"
