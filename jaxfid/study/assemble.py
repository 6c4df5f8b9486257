"""Reads a plan's stored scores into a study."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxfid.config.settings import BootstrapSettings
from jaxfid.data.plan import Plan
from jaxfid.errors import JaxfidError, listed
from jaxfid.records import Readout
from jaxfid.store.parts import Records
from jaxfid.store.store import Shelf
from jaxfid.study.study import SEGMENT_SIGNALS, ModelScores, Study

_LOW_LABEL_MASS = 0.1
_BASE = (
    *("log_probs", "original_log_probs", "floor", "repeat_log_probs"),
    *("projection", "direction_norm", "direct", "indirect"),
    *SEGMENT_SIGNALS,
)
_EXTRA_COLUMNS = {
    "layers": (
        *("lens", "random_lens", "layer_delta_norm"),
        *("dla_embedding", "dla_attention", "dla_mlp"),
    ),
    "lens_kl": ("lens_kl",),
    "residuals": ("residual",),
}


def assemble(
    plan: Plan,
    shelves: Mapping[str, Shelf],
    readout: Readout,
    bootstrap: BootstrapSettings,
    group_by: Sequence[str] = (),
) -> Study:
    task, notes = plan.task, list(plan.task.notes)
    skipped = dict(task.skipped)
    for name, shelf in shelves.items():
        records = shelf.read([prompt.key() for prompt in task.prompts.values()])
        for row, status, note in zip(task.prompts, records.status, records.note, strict=True):
            if status == "too_long":
                skipped.setdefault(row, f"too long for {name}: {note}")
    kept = {row: prompt for row, prompt in task.prompts.items() if row not in skipped}
    if not kept:
        row = next(iter(task.prompts))
        raise JaxfidError(f"No prompt is left. Row {row} is {skipped[row]}. Shorten the prompts.")
    prompts = pd.DataFrame(
        {
            "row": list(kept),
            "system": pd.array([prompt.system for prompt in kept.values()], "string"),
            "user": pd.array([prompt.user for prompt in kept.values()], "string"),
            "answer": pd.array([task.answers[row] for row in kept], "string"),
        }
    )
    in_use = np.flatnonzero(plan.segments["row"].isin(list(kept)))
    segments = plan.segments.iloc[in_use].reset_index(drop=True)
    owner = pd.Index(prompts["row"]).get_indexer(segments["row"])
    rows = segments["row"].tolist()
    keys = [prompt.key() for prompt in kept.values()]
    keys += [kept[row].key(plan.edits[index]) for row, index in zip(rows, in_use, strict=True)]

    models = {}
    for name, shelf in shelves.items():
        records, info = _complete(name, shelf, keys, readout), shelf.read_info()
        if info is None:
            raise JaxfidError(f"The store's record of {name} is damaged. Use command=run.")
        values = {"log_probs": np.full((len(keys), readout.empty_log_probs().size), np.nan)}
        values |= records.values
        scores = models[name] = ModelScores(
            info,
            {key: block[: len(kept)] for key, block in values.items()},
            {key: block[len(kept) :] for key, block in values.items()},
            owner,
            shelf.read_arrays("unembedding") if "residual" in values else None,
        )
        own = [*info.notes, *_unanswered(records, [*kept, *rows])]
        own += _low_mass(scores, records) if readout.labels else []
        own += [f"the damaged part {path} was set aside" for path in shelf.damaged]
        notes += [f"{name}: {note}." for note in own]
    groups = pd.DataFrame({name: task.column(name)[list(kept)].to_numpy() for name in group_by})
    return Study(
        task.settings,
        plan.ablation,
        bootstrap,
        prompts,
        segments.astype({"role": "string", "text": "string", "start": "Int64", "end": "Int64"}),
        models,
        groups,
        dict(sorted(skipped.items())),
        notes,
        task.data_hash,
    )


def _complete(name: str, shelf: Shelf, keys: Sequence[str], readout: Readout) -> Records:
    """With the extras if every key has them, and otherwise without."""
    for extras in dict.fromkeys([readout.extras, frozenset()]):
        columns = [*_BASE, *(column for extra in extras for column in _EXTRA_COLUMNS[extra])]
        records = shelf.read(keys, extras, columns)
        if records.found.all():
            return records
    raise JaxfidError(
        f"{(~records.found).sum():,} of the {len(keys):,} scores of {name} are not in the store. "
        "Use command=run to score them, or the task and ablation settings of the earlier run."
    )


def _unanswered(records: Records, rows: Sequence[int]) -> list[str]:
    failed = np.flatnonzero(records.status != "ok").tolist()
    return [
        f"{count:,} variants have no score ({reason}), in rows "
        + listed(sorted({rows[index] for index in failed if records.note[index] == reason}))
        for reason, count in Counter(records.note[failed]).most_common()
    ]


def _low_mass(scores: ModelScores, records: Records) -> list[str]:
    answered = np.flatnonzero(records.status[: len(scores.label_mass)] == "ok")
    mass = np.nan_to_num(scores.label_mass[answered])
    if not answered.size or np.median(mass) >= _LOW_LABEL_MASS:
        return []
    top_tokens = records.note[answered[np.argsort(mass)[len(mass) // 2]]]
    return [
        f"the labels hold only {np.median(mass):.2%} of the probability (median), so the model "
        "mostly means to say something else"
        + (f"; on a typical prompt its top tokens are {top_tokens}" if top_tokens else "")
    ]
