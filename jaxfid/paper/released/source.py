"""The authors' released scores as a source of a run.

They are joined to a study by row, role and ordinal, and only where the message has the same
number of segments on both sides.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings, TaskSettings
from jaxfid.core import Note
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.plan import Plan, segment_table
from jaxfid.data.segments import sampled
from jaxfid.data.tasks import answer_label, task_readout
from jaxfid.paper.released.prompts import edited_roles, rebuilt_plan, true_answers
from jaxfid.paper.released.read import PREFIX, SEGMENT_KEY, SYSTEM_SEGMENTS, Released, read_release
from jaxfid.signals import chosen
from jaxfid.signals.outputs import FLOOR
from jaxfid.study.planning import Planner, Work, beyond_the_release
from jaxfid.study.scores import CoverageMask, ModelScores, Values
from jaxfid.study.sources import Source
from jaxfid.study.study import Study
from jaxfid.study.workspace import Workspace

#: Real rows match the release on nearly all segment counts; other text does not.
_LEAST_MATCH = 0.9


class ReleasedSource(Source):
    """Of all `published:` entries at once, since they share their prompts and segments."""

    name = PREFIX

    def __init__(self, workspace: Workspace) -> None:
        self._settings, self._entries = workspace.settings, workspace.published
        #: Whether other models have to score the same prompts.
        self._to_score = bool(workspace.sources)
        self._by_task: dict[str, dict[str, Released]] = {}

    def plan(self, task: TaskSettings, planner: Planner) -> Work:
        settings, ablation = self._settings, self._settings.ablation
        if keys := beyond_the_release(task, ablation):
            raise JaxfidError(
                f"The released scores have nothing like {listed(keys)}. Leave that out, or "
                "take the published models out of models."
            )
        ids, readout = (
            {entry.name: entry.id for entry in self._entries.values()},
            task_readout(task),
        )
        releases = read_release(settings.published.path, task.name, ablation.unit, ids, readout)
        self._by_task[task.name] = releases
        prescored = {name: len(run.answers) for name, run in releases.items()}
        if plan := self._plan(task, releases, planner):
            _check_rows(plan, releases)
            return replace(Work.planned(plan), prescored=prescored)
        # The release's own rows will do, and no data set is needed.
        study = Study(
            task=task,
            ablation=replace(ablation, rules="published"),
            bootstrap=settings.bootstrap,
            answers=true_answers(task, (run.answers for run in releases.values())),
            conversations={},
            segments=segment_table(),
            signals=chosen(settings),
        )
        return Work(task, readout, None, study, prescored=prescored)

    def joined(self, study: Study) -> Study:
        return _joined(study, self._by_task[study.task.name])

    def _plan(
        self, task: TaskSettings, releases: Mapping[str, Released], planner: Planner
    ) -> Plan | None:
        """From the release's own text, or else from the data set."""
        if any(run.layout == "later" for run in releases.values()):
            if planner.records is not None or planner.plugged_in:
                raise JaxfidError(
                    "This release holds its own prompts and segments. Pass no data, segmenter or "
                    "intervention, or take the published models out of models."
                )
            return rebuilt_plan(self._settings, task, releases, self._to_score)
        reason = _mismatch(task, self._settings.ablation)
        if planner.plugged_in:
            reason = "the authors' segments were cut and deleted by their own rules"
        if not self._to_score and (reason or self._settings.ablation.rules != "published"):
            return None
        if reason:
            raise JaxfidError(f"Cannot compare new scores with the released ones: {reason}.")
        return planner.read(task).plan


def _mismatch(task: TaskSettings, ablation: AblationSettings) -> str | None:
    """Why jaxfid's own prompts and segments are not those of a release that has no text."""
    if task.name != "boolq":
        return (
            "these files hold no text, and without it only BoolQ can be recreated; set "
            "published.path to a later commit of the authors', whose files hold the prompts"
        )
    paper = Presets().task("boolq")
    for key in ("system", "template"):
        if getattr(task, key) != getattr(paper, key):
            return f"task.{key} differs from the authors'; leave it as it is"
    if ablation.replacement:
        return "the authors deleted segments; unset ablation.replacement"
    if ablation.unit != "none" and ablation.rules != "published":
        return "the authors cut segments by other rules; set ablation.rules=published"
    return None


def _check_rows(plan: Plan, releases: Mapping[str, Released]) -> None:
    """Refuse rows that are not the ones that the authors scored."""
    task = plan.task
    ours = plan.segments.query("role == 'user'").groupby("row")["count"].first()
    for name, released in releases.items():
        if released.layout == "later":  # Its own text made the plan.
            continue
        wrong = [
            row
            for row, answer in released.answers.to_dict().items()
            if answer
            and task.answers.get(row) not in (None, answer_label(answer, task.settings, row))
        ]
        theirs = released.segments.query("role == 'user'").groupby("row")["count"].first()
        both = ours.index.intersection(theirs.index)
        differing = both[ours[both] != theirs[both]].tolist()
        # The local runs read passages with titles, so their counts may well differ.
        if not released.local and len(differing) > len(both) * (1 - _LEAST_MATCH):
            wrong = wrong or differing
        if wrong:
            raise JaxfidError(
                f"Cannot compare with {name}: the rows {listed(wrong)} of {task.table.source} "
                "differ from the released ones in their answers or segments. Use BoolQ's "
                "validation split, in its own order."
            )


def _joined(study: Study, releases: Mapping[str, Released]) -> Study:
    keys = {name: run.segments[SEGMENT_KEY] for name, run in releases.items()}
    # For each model, the first that has the same segments. Most runs share theirs.
    alike = {name: next(n for n in keys if keys[n].equals(keys[name])) for name in keys}
    theirs = pd.concat([keys[name] for name in dict.fromkeys(alike.values())]).drop_duplicates()
    theirs = theirs[theirs["role"].isin(edited_roles(study.ablation))]
    theirs = theirs[theirs["row"].isin(study.prompts["row"])]
    theirs = theirs.astype({"role": "string"}).sort_values(SEGMENT_KEY)
    if not study.conversations:
        theirs = theirs.iloc[sampled(len(theirs), study.ablation)]
    elif study.ablation.sample:
        theirs = theirs.iloc[:0]
    segments = study.segments.merge(theirs, how="outer", on=SEGMENT_KEY, sort=True)
    joined = replace(study, segments=segments, notes=[*study.notes, *_notes(study, releases)])

    wanted, rows = _keys(segments), pd.Index(joined.prompts["row"])
    by_first = {name: _keys(keys[name]).get_indexer(wanted) for name in {*alike.values()}}
    places = {name: by_first[first] for name, first in alike.items()}
    our_places = _keys(study.segments).get_indexer(wanted)
    ours = our_places >= 0

    models = {
        name: replace(
            scores,
            edited=_taken(scores.edited, our_places),
            owner=joined.owner,
            mask=CoverageMask(ours, ours, ours),
        )
        for name, scores in study.models.items()
    }
    held = ours.copy() if models else np.zeros_like(ours)
    for name, released in releases.items():
        if not released.local:
            held |= places[name] >= 0
    for name, released in releases.items():
        models[name] = ModelScores(
            released.info,
            original=_taken(released.original, released.answers.index.get_indexer(rows)),
            edited=_taken(released.edited, places[name]),
            owner=joined.owner,
            mask=_coverage(joined, released, places[name] >= 0, held),
        )
    return replace(joined, models=models)


def _keys(segments: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(segments[SEGMENT_KEY].astype({"role": object}))


def _taken(values: Values, places: Int[np.ndarray, " rows"]) -> Values:
    """The place -1 gives NaN."""
    taken = {}
    for name, block in values.items():
        some = block if len(block) else np.empty((1, block.shape[1]), block.dtype)
        taken[name] = some.take(places, axis=0)
        taken[name][places < 0] = np.nan
    return taken


def _coverage(
    study: Study,
    released: Released,
    scored: Bool[np.ndarray, " segments"],
    held: Bool[np.ndarray, " segments"],
) -> CoverageMask:
    """The release's quirks as masks. `held` are the segments that some full run has."""
    final = "jaxfid reads no such signal from the released scores"
    if released.local:
        in_user = (study.segments["role"] == "user").to_numpy(bool)
        return CoverageMask(
            scored, scored & ~in_user, scored & in_user, system_only=True, final=final
        )
    sent = scored
    if study.ablation.unit == "sentence":
        # An API run omits some prompts; the other runs show what those held.
        sent = scored | (held & ~np.isin(study.owner, study.owner[scored]))
    return CoverageMask(scored, sent, sent, final=final)


def _notes(study: Study, releases: Mapping[str, Released]) -> Iterator[Note]:
    layouts = {released.layout for released in releases.values()}
    if layouts != {"later"}:
        yield Note(
            "released_without_text",
            "These released scores carry no text. They are joined by row, role and ordinal, only "
            "where the message has the same number of segments on both sides.",
            "info",
        )
    elif not study.conversations:
        yield Note(
            "released_prompts_absent",
            "The prompts are not shown. Rebuilding them takes the release's folder of this task's "
            "sentences, with every row cut as ablation.rules=published cuts it.",
        )
    if any(FLOOR.name in released.original for released in releases.values()):
        yield Note(
            "released_loose_bound",
            "The K-th log-probability was not released, so the bounded figures of released scores "
            "use a looser bound.",
        )
    for name, released in releases.items():
        yield from released.info.notes_about(f"{name}, over all its released rows")
    if study.task.name == "lambada" and "first" in layouts:
        yield Note(
            "released_inferred_roles",
            "The first release does not hold the LAMBADA instruction. That its first "
            f"{SYSTEM_SEGMENTS['lambada']['word']} words are the system prompt's is inferred from "
            "the segment counts; ablation.scope=all does not depend on it.",
        )
    if local := [name for name, released in releases.items() if released.local]:
        titles = " Their BoolQ passages also had titles." if study.task.name == "boolq" else ""
        yield Note(
            "released_system_only",
            f"In the first release, the runs of {listed(local)} ablated only the system prompt, "
            "and measured attention only on the user's message. They have no attributions under "
            f"ablation.scope=user, and under scope=all theirs are of the system prompt.{titles} "
            "The authors' later commits mend this.",
        )
