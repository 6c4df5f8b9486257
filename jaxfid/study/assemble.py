"""Reads a plan's stored scores into a study."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxfid.config.settings import Settings
from jaxfid.data.plan import Plan
from jaxfid.errors import JaxfidError, listed
from jaxfid.records import Readout, Signal
from jaxfid.signals import chosen
from jaxfid.signals.outputs import LOG_PROBS
from jaxfid.signals.residual import RESIDUAL
from jaxfid.store.parts import Records
from jaxfid.store.store import Shelf
from jaxfid.study.cautions import cautions
from jaxfid.study.scores import ModelScores
from jaxfid.study.study import Study


def assemble(
    whole: Plan, shelves: Mapping[str, Shelf], readout: Readout, settings: Settings
) -> Study:
    plan, signals = _without_long_rows(whole, shelves), chosen(settings.signals)
    task, design, notes = plan.task, plan.design, list(plan.task.notes)
    rows = list(task.prompts)
    keys = [prompt.key() for prompt in task.prompts.values()]
    keys += [task.prompts[r].key(one) for r, one in zip(design.rows, design.variants, strict=True)]

    models = {}
    for name, shelf in shelves.items():
        records, info = _complete(name, shelf, keys, readout, signals), shelf.read_info()
        if info is None:
            raise JaxfidError(f"The store's record of {name} is damaged. Use command=run.")
        values = {LOG_PROBS.name: np.full((len(keys), readout.empty_log_probs().size), np.nan)}
        values |= records.values
        for signal in signals:
            if signal.measure:
                values |= shelf.parts_of(signal).read(keys, columns=[signal.name]).values
        scores = models[name] = ModelScores(
            info,
            original={key: block[: len(rows)] for key, block in values.items()},
            edited={key: block[len(rows) :] for key, block in values.items()},
            owner=pd.Index(rows).get_indexer(design.rows),
            unembedding=shelf.read_arrays("unembedding") if RESIDUAL.name in values else None,
            estimator=design.estimator,
        )
        own = [*info.notes, *_unanswered(records, [*rows, *design.rows])]
        own += cautions(scores, records, readout)
        own += [f"the damaged part {path} was set aside" for path in shelf.damaged]
        notes += [f"{name}: {note}." for note in own]
    return Study(
        task=task.settings,
        ablation=plan.ablation,
        bootstrap=settings.bootstrap,
        answers={row: task.answers[row] for row in rows},
        conversations=task.prompts,
        segments=plan.segments,
        models=models,
        signals=signals,
        groups=pd.DataFrame({name: task.column(name).to_numpy() for name in settings.audit.by}),
        skipped=task.skipped,
        notes=notes,
        data_hash=whole.task.data_hash,
    )


def _without_long_rows(plan: Plan, shelves: Mapping[str, Shelf]) -> Plan:
    """A row that is too long for one model is left out for all."""
    prompts, skipped = plan.task.prompts, dict(plan.task.skipped)
    for name, shelf in shelves.items():
        records = shelf.read([prompt.key() for prompt in prompts.values()])
        for row, status, note in zip(prompts, records.status, records.note, strict=True):
            if status == "too_long":
                skipped.setdefault(row, f"too long for {name}: {note}")
    if prompts.keys() <= skipped.keys():
        row = next(iter(prompts))
        raise JaxfidError(f"No prompt is left. Row {row} is {skipped[row]}. Shorten the prompts.")
    return plan.without(skipped)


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


def _unanswered(records: Records, rows: Sequence[int]) -> list[str]:
    failed = np.flatnonzero(records.status != "ok").tolist()
    return [
        f"{count:,} variants have no score ({reason}), in rows "
        + listed(sorted({rows[index] for index in failed if records.note[index] == reason}))
        for reason, count in Counter(records.note[failed]).most_common()
    ]
