"""A study's scores in the TSV layout of the authors' release.

`seg_idx` counts the system prompt's segments and then the user's, for every column, as in
their API files. The added columns `role`, `ordinal` and `count` say so outright.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxfid.core import SPELLINGS, Readout
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.segments import segmenter_for
from jaxfid.data.tasks import task_readout
from jaxfid.paper.released.read import AGGREGATE, SYSTEM_SEGMENTS, token_name
from jaxfid.signals.internals import (
    ALIGNMENT,
    DELTA_NORM,
    DIRECTION_NORM,
    MAX,
    MEAN,
    PROJECTION,
    ROLLOUT,
)
from jaxfid.signals.outputs import LOG_PROBS
from jaxfid.study.study import Study, file_names

#: The release's names for labels, where they are not the task's.
_LABEL_NAMES = {"winogrande": {"1": "option 1", "2": "option 2"}}


def tables_of(study: Study) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each file's name and lines."""
    task = study.task
    if not task.labels and study.segments.empty:
        raise JaxfidError(
            "The authors' layout holds a completion's score only beside an ablation, and "
            f"{task.name} has none. Read prompts.parquet, or run with ablation.unit=word."
        )
    if sampled := [name for name, scores in study.models.items() if scores.sampled]:
        raise JaxfidError(
            f"The authors' layout holds log-probabilities, and {listed(sampled)} gave only sampled "
            "replies. Take that out of models, or read prompts.parquet and segments.parquet."
        )
    for name, stem in file_names(list(study.models)).items():
        lines = _segment_lines(study, name)
        yield f"{stem}_segment.tsv.gz", lines
        if task.labels:
            yield f"{stem}_tokens.tsv.gz", _token_lines(study, name, lines, task_readout(task))


def _segment_lines(study: Study, name: str) -> pd.DataFrame:
    scores, segments, owner = study.models[name], study.segments, study.owner
    if scores.final and not study.conversations:
        system = SYSTEM_SEGMENTS.get(study.task.name, {}).get(study.ablation.unit, 0)
    else:
        system = len(list(segmenter_for(study.ablation)(study.task.system or "")))
    applies = study.applies(name)
    in_user = segments["role"] == "user"
    user = segments["count"].where(in_user & applies).groupby(segments["row"]).transform("max")
    if study.conversations and user.isna().any():
        split = segmenter_for(study.ablation)
        counts = np.array([len(list(split(text))) for text in study.prompts["user"]])
        user = user.fillna(pd.Series(counts[owner]))
    lines = pd.DataFrame(
        {
            "prompt_idx": segments["row"],
            "answer": _answers(study)[owner],
            "seg_idx": segments["ordinal"] + np.where(in_user, system, 0),
            "n_segments": (system + user).astype("Int64"),
        }
    )
    if not study.task.labels:
        lines["orig_completion_logprob"] = scores.log_odds[owner]
        lines["ablated_completion_logprob"] = scores.by_segment(LOG_PROBS)[:, 0]
    if scores.has(DELTA_NORM):
        for signal in (MEAN, MAX, ROLLOUT):
            lines[signal.name] = scores.signal(signal)
        norm = scores.signal(DELTA_NORM)
        lines["w_norm"] = scores.signal(DIRECTION_NORM) if scores.has(DIRECTION_NORM) else 1.0
        lines["delta_norm_postnorm"] = norm
        along = np.where(norm == 0, 0, scores.signal(ALIGNMENT) * norm * lines["w_norm"])
        lines["w_dot_delta_z_postnorm"] = along
    if scores.has(PROJECTION):
        lines["w_dot_z_orig_postnorm"] = scores.by_prompt(PROJECTION)[owner, 0]
        lines["w_dot_z_pert_postnorm"] = scores.signal(PROJECTION)
    return pd.concat([lines, segments[["role", "ordinal", "count"]]], axis=1)[applies]


def _answers(study: Study) -> np.ndarray:
    """As the data set writes them, which is what the release holds."""
    task = study.task
    written = dict(zip(task.labels, task.answer_values, strict=False))
    if task.name == "boolq":
        written = {"true": "True", "false": "False"}
    return study.prompts["answer"].replace(written).to_numpy(object, na_value=None)


def _token_lines(study: Study, name: str, lines: pd.DataFrame, readout: Readout) -> pd.DataFrame:
    scores = study.models[name]
    log_probs = np.concatenate(
        [scores.by_prompt(LOG_PROBS), scores.by_segment(LOG_PROBS)[lines.index]]
    )
    keys = pd.concat(
        [
            pd.DataFrame({"prompt_idx": study.prompts["row"], "seg_idx": None, "kind": "orig"}),
            lines[["prompt_idx", "seg_idx"]].assign(kind="ablated"),
        ]
    ).astype({"seg_idx": "Int64"})
    variants, slots = np.nonzero(np.isfinite(log_probs))
    renamed = _LABEL_NAMES.get(study.task.name, {})
    labels = np.array([renamed.get(label, label) for label in readout.labels], object)
    whole = scores.info.facts.whole_names
    spellings = replace(readout, stems=()).spellings if whole else readout.spellings
    tokens = np.array([text and token_name(text) for label in spellings for text in label], object)
    if whole:
        tokens[::SPELLINGS] = readout.labels
    # Only released scores fill a slot that has no spelling, and those count for their label.
    tokens = np.where(pd.isna(tokens), np.repeat(readout.labels, SPELLINGS), tokens)
    table = keys.iloc[variants].assign(
        label=labels[slots // SPELLINGS], token=tokens[slots], logprob=log_probs[variants, slots]
    )
    if scores.info.facts.label_aggregates:
        table = table.assign(token=table["label"].str.replace(" ", "_"))
        table["logprob_granularity"] = AGGREGATE
    return table.sort_values("prompt_idx", kind="stable")
