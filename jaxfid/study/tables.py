"""A study's scores as tables. New columns go last, so that the old keep their places."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.api.extensions import ExtensionArray

from jaxfid.signals.gradients import CHANGE, GAP, INTEGRATED, STEPS
from jaxfid.signals.patching import PATCHING
from jaxfid.signals.sampled import ANSWERS, CHANGES, LABEL_COUNTS, UNLABELLED
from jaxfid.study.responses import SENTENCE_LOG_PROBS
from jaxfid.study.sampling import on_sampled_scale
from jaxfid.study.scores import ModelScores, Values

if TYPE_CHECKING:
    from jaxfid.study.study import Study


def prompt_table(study: "Study") -> pd.DataFrame:
    task, tables = study.task, []
    prompts, said = study.prompts.assign(answer=answers(study)), _what_was_said(study)
    ids = ids_of(study, study.answers)
    for name, scores in study.models.items():
        table = prompts.assign(
            log_odds=scores.log_odds,
            label_mass=study.label_mass(name),
            log_odds_bounded=scores.value("bounded"),
        )
        if task.labels:
            table = table.join(_by_label(study, "log_prob_", scores.prediction()))
        table = _marked(study, name, table, ids).assign(
            messages=said["messages"], chosen=labels_at(study, scores.choice)
        )
        if scores.contrast.chosen is not None:
            table["explained"] = labels_at(study, scores.contrast.chosen)
        if task.readout == "expected":
            table["expected"] = scores.log_odds
        if study.fitted:
            table["fit_r2"] = study.fit_quality(name)
        table = table.join(said.drop(columns="messages"))
        if scores.sampled:
            table = table.join(_counts(study, scores.original))
            table[ANSWERS.name] = _on_own_scale(study, name).log_odds
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def segment_table(study: "Study") -> pd.DataFrame:
    tables, origin = [], study.segments.loc[:, "turn":]
    ids = ids_of(study, study.segments["row"].tolist())
    for name, scores in study.models.items():
        measured = {"attribution": scores.attribution}
        measured |= {one.name: scores.signal(one) for one in study.signals if one.metric}
        measured["attribution_bounded"] = scores.effect("bounded")
        table = study.segments.drop(columns=origin.columns).assign(**measured)
        if study.task.pairwise:
            table = table.join(_by_label(study, "change_", scores.response()))
        table = _marked(study, name, table, ids).join(origin)
        if scores.sampled and not study.fitted:
            table = table.join(_counts(study, scores.edited))
            table[CHANGES.name] = _on_own_scale(study, name).attribution
        if INTEGRATED in study.signals:
            table = table.assign(**{one.name: scores.signal(one) for one in (CHANGE, GAP, STEPS)})
        if PATCHING in study.signals:
            restored = scores.by_segment(PATCHING)
            known = [own.tolist() if np.isfinite(own).any() else None for own in restored]
            table[PATCHING.name] = pd.Series(known, table.index, object)
        tables.append(table[study.applies(name)])
    return pd.concat(tables, ignore_index=True)


def source_table(study: "Study") -> pd.DataFrame:
    links, tables = study.links, []
    segments = study.segments.iloc[links["segment"]].reset_index(drop=True)
    sentences = links[["start", "end", "text"]].add_prefix("sentence_")
    ids = ids_of(study, segments["row"].tolist())
    for name, scores in study.models.items():
        log_probs = np.full(len(links), np.nan)
        if scores.has(SENTENCE_LOG_PROBS):
            log_probs = scores.by_prompt(SENTENCE_LOG_PROBS)[links["prompt"], links["sentence"]]
        table = segments[["row"]].join([links["sentence"], sentences])
        table = table.assign(sentence_log_prob=log_probs).join(segments.drop(columns="row"))
        tables.append(_marked(study, name, table.assign(attribution=study.sources(name)), ids))
    return pd.concat(tables, ignore_index=True)


def ids_of(study: "Study", rows: Iterable[int]) -> ExtensionArray:
    return _texts(study.ids.get(row) for row in rows)


def with_ids(study: "Study", table: pd.DataFrame, rows: str = "row") -> pd.DataFrame:
    """For tables that have the column only where the task has ids."""
    return table.assign(id=ids_of(study, table[rows].tolist())) if study.ids else table


def answers(study: "Study") -> ExtensionArray:
    return _texts(label and study.label_text(row, label) for row, label in study.answers.items())


def labels_at(study: "Study", places: Float[np.ndarray, " prompts"]) -> ExtensionArray:
    """Each prompt's label of that index, as text."""
    labels = study.task.labels
    indices = np.where(np.isfinite(places) & bool(labels), places, -1).astype(int)
    if not study.task.options:
        return _texts(labels).take(indices, allow_fill=True)
    return _texts(
        study.label_text(row, labels[index]) if index >= 0 else None
        for row, index in zip(study.answers, indices, strict=True)
    )


def _what_was_said(study: "Study") -> pd.DataFrame:
    """The conversation, and those parts of a reply that the task has."""
    task, prompts = study.task, [study.conversations.get(row) for row in study.answers]
    messages = (one and [message.as_openai() for message in one.messages] for one in prompts)
    table = pd.DataFrame({"messages": _texts(one and _json(one) for one in messages)})
    if task.prefill or task.has_reasoning:
        table["prefill"] = _texts(one and one.prefill for one in prompts)
    if task.has_reasoning:
        table["reasoning"] = _texts(one and one.prefill[: one.reasoning_end] for one in prompts)
    if task.options:
        table["options"] = _texts(one and _json(one.options) for one in prompts)
    if task.has_response:
        table["response"] = _texts(one and one.completion for one in prompts)
    if task.response_model or task.reasoning_model:
        table["cut_short"] = [row in study.cut_short for row in study.answers]
    return table


def _counts(study: "Study", values: Values) -> pd.DataFrame:
    """How many replies gave each label, and none."""
    table = _by_label(study, "count_", values[LABEL_COUNTS.name])
    return table.assign(unlabelled=values[UNLABELLED.name][:, 0]).astype("Int64")


def _on_own_scale(study: "Study", name: str) -> ModelScores:
    return on_sampled_scale(replace(study, models={name: study.models[name]}), name).models[name]


def _json(content: object) -> str:
    return json.dumps(content, ensure_ascii=False)


def _texts(texts: Iterable[object]) -> ExtensionArray:
    return pd.array(list(texts), "string")


def _by_label(
    study: "Study", prefix: str, values: Float[np.ndarray, "rows labels"]
) -> pd.DataFrame:
    return pd.DataFrame(values, columns=[prefix + label for label in study.task.labels])


def _marked(study: "Study", model: str, table: pd.DataFrame, ids: ExtensionArray) -> pd.DataFrame:
    """With the columns that tell whose lines these are."""
    table = table.assign(task=study.task.name, id=ids)
    table.insert(0, "model", model)
    return table
