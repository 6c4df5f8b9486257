"""Adds the authors' released scores to a study.

They carry no text, so they are joined by row, role and ordinal, and only where the message has
the same number of segments on both sides.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings, Settings, TaskSettings
from jaxfid.data.plan import Plan, roles_in, sampled
from jaxfid.data.tasks import label_of
from jaxfid.errors import JaxfidError, listed
from jaxfid.released.read import SEGMENT_KEY, SYSTEM_SEGMENTS, Released
from jaxfid.study.study import ModelScores, Study, Values

#: Real rows match the release on nearly all segment counts; other text does not.
_LEAST_MATCH = 0.9


def mismatch(task: TaskSettings, ablation: AblationSettings) -> str | None:
    """Why jaxfid's own prompts and segments are not those of the release."""
    if task.name != "boolq":
        return f"the authors' {task.name} instruction is not known; only BoolQ can be recreated"
    paper = Presets().task("boolq")
    for key in ("system", "template"):
        if getattr(task, key) != getattr(paper, key):
            return f"task.{key} differs from the authors'; leave it as it is"
    if ablation.replacement:
        return "the authors deleted segments; unset ablation.replacement"
    if ablation.unit != "none" and ablation.rules != "published":
        return "the authors cut segments by other rules; set ablation.rules=published"
    return None


def check_rows(plan: Plan, releases: Mapping[str, Released]) -> None:
    """Refuse rows that are not the ones that the authors scored."""
    task = plan.task
    own = plan.segments.query("role == 'user'").groupby("row")["count"].first()
    for name, released in releases.items():
        wrong = [
            row
            for row, answer in zip(released.rows, released.answers, strict=True)
            if answer and task.answers.get(row) not in (None, label_of(answer, task.settings, row))
        ]
        theirs = released.segments.query("role == 'user'").groupby("row")["count"].first()
        both = own.index.intersection(theirs.index)
        differing = both[own[both] != theirs[both]].tolist()
        # The local runs read passages with titles, so their counts may well differ.
        allowed = len(both) * (1 - _LEAST_MATCH if released.info.details["run"] == "api" else 1)
        if len(differing) > allowed:
            wrong = wrong or differing
        if wrong:
            raise JaxfidError(
                f"Cannot compare with {name}: the rows {listed(wrong)} of {task.table.source} "
                "differ from the released ones in their answers or segments. Use BoolQ's "
                "validation split, in its own order."
            )


def bare_study(settings: Settings, task: TaskSettings, releases: Mapping[str, Released]) -> Study:
    """The rows of the release itself, for a run that needs no data set."""
    answers: dict[int, str | None] = {}
    for released in releases.values():
        for row, answer in zip(released.rows.tolist(), released.answers, strict=True):
            if answers.get(row) is None and row < (task.limit or np.inf):
                answers[row] = label_of(answer, task, row) if task.labels else answer
    if not answers:
        raise JaxfidError(f"No released scores lie within task.limit={task.limit}. Raise it.")
    rows = sorted(answers)
    prompts = pd.DataFrame(
        {"row": rows, "system": None, "user": None, "answer": [answers[row] for row in rows]}
    ).astype(dict.fromkeys(("system", "user", "answer"), "string"))
    types = {"row": "int64", "role": "string", "ordinal": "int64", "count": "int64"}
    types |= {"start": "Int64", "end": "Int64", "text": "string"}
    segments = pd.DataFrame(columns=list(types)).astype(types)
    ablation = replace(settings.ablation, rules="published")
    return Study(
        task, ablation, settings.bootstrap, prompts, segments, {}, pd.DataFrame(), {}, [], None
    )


def with_released(study: Study, releases: Mapping[str, Released]) -> Study:
    roles = [] if study.ablation.unit == "none" else roles_in(study.ablation.scope)
    theirs = pd.concat([released.segments for released in releases.values()]).drop_duplicates()
    theirs = theirs[theirs["role"].isin(roles) & theirs["row"].isin(study.prompts["row"])]
    theirs = theirs.astype({"role": "string"}).sort_values(SEGMENT_KEY)
    if study.data_hash is None:
        theirs = theirs.iloc[sampled(len(theirs), study.ablation)]
    elif study.ablation.sample:
        theirs = theirs.iloc[:0]
    segments = study.segments.merge(theirs, how="outer", on=SEGMENT_KEY, sort=True)
    joined = replace(study, segments=segments, notes=study.notes + _notes(study, releases))

    def aligned(values: Values, source: pd.Index, wanted: pd.Index) -> Values:
        places = source.get_indexer(wanted)
        return {
            name: np.concatenate([block, np.full((1, block.shape[1]), np.nan, block.dtype)])[places]
            for name, block in values.items()
        }

    def keys(table: pd.DataFrame) -> pd.MultiIndex:
        return pd.MultiIndex.from_frame(table[SEGMENT_KEY].astype({"role": object}))

    wanted, rows = keys(segments), pd.Index(joined.prompts["row"])
    models = {
        name: ModelScores(
            scores.info,
            scores.original,
            aligned(scores.edited, keys(study.segments), wanted),
            joined.owner,
            scores.unembedding,
        )
        for name, scores in study.models.items()
    }
    for name, released in releases.items():
        edited = released.edited | {"released": np.ones((len(released.segments), 1))}
        models[name] = ModelScores(
            released.info,
            aligned(released.original, pd.Index(released.rows), rows),
            aligned(edited, keys(released.segments), wanted),
            joined.owner,
        )
    return replace(joined, models=models)


def _notes(study: Study, releases: Mapping[str, Released]) -> list[str]:
    notes = [
        "Released scores carry no text. They are joined by row, role and ordinal, only where the "
        "message has the same number of segments on both sides. Their K-th log-probability was "
        "not released, so their bounded figures use a looser bound."
    ]
    if study.task.name == "lambada":
        notes.append(
            "The authors' LAMBADA instruction is not known. That its first "
            f"{SYSTEM_SEGMENTS['lambada']['word']} words are the system prompt's is inferred from "
            "the segment counts; ablation.scope=all does not depend on it."
        )
    if local := [name for name, one in releases.items() if one.info.details["run"] == "local"]:
        titles = " Their BoolQ passages also had titles." * (study.task.name == "boolq")
        notes.append(
            f"The released runs of {listed(local)} ablated only the system prompt, and measured "
            "attention only on the user's message. They have no attributions under "
            f"ablation.scope=user, and under scope=all theirs are of the system prompt.{titles}"
        )
    return notes
