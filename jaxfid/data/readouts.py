"""What a task reads from a model, and the settings that cannot go together."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Note, Readout
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.labels import place_names

_ONE_SOURCE = "a text is either given or generated"
_ONE_READING = "each says what is scored"
_WHOLE = "options are scored whole, as they are written"
_LAST_WORD = "the last word is cut off task.template, and must start the reply"


def readout_of(task: TaskSettings) -> Readout:
    """With options, the labels are known only in the settings of the loaded task."""
    _check_together(task)
    if task.has_response:
        return Readout(by_token=True)
    if task.readout == "last_word":
        return Readout()
    labels, field = tuple(task.labels), task.reply_field or None
    quantity = task.readout if task.readout in ("choice", "expected") else Readout.quantity
    if task.options:
        return Readout(labels, variants=False, options=True, reply_field=field, quantity=quantity)
    _check_labels(task)
    return Readout(
        labels,
        tuple(task.stems),
        task.variants,
        rule=task.label_rule,
        reply_field=field,
        quantity=quantity,
    )


def as_read(task: TaskSettings) -> tuple[TaskSettings, list[Note]]:
    """The settings without what a response leaves unused, such as a preset's labels; and notes."""
    if task.has_response and (task.labels or task.answer):
        bare = replace(task, labels=[], stems=[], answer_values=[], answer=None, readout="labels")
        text = "The response is scored, so task.labels and task.answer are not used."
        return bare, [Note("labels_unused", text, "info")]
    if braced := [label for label in task.labels if re.fullmatch(r"\s*\{[^{}\"']+\}", label)]:
        columns = ",".join(label.strip()[1:-1] for label in braced)
        text = (
            f"The labels {listed(braced)} are scored as they are written, braces and all: labels "
            "are the same for every row, and are never filled in. For each row's own labels, set "
            f"task.options=[{columns}] in their place."
        )
        return task, [Note("braced_labels", text)]
    return task, []


def _check_together(task: TaskSettings) -> None:
    response = _first_set(task, "response", "response_model")
    reasoning = _first_set(task, "reasoning", "reasoning_model")
    options, readout = _first_set(task, "options"), f"task.readout={task.readout}"
    last_word = task.readout == "last_word" and readout
    own_labels = task.labels != place_names(len(task.labels))
    # Each line holds two settings that are both in use, and why that cannot be.
    pairs = [
        (task.response and response, task.response_model and "task.response_model", _ONE_SOURCE),
        (
            task.reasoning and reasoning,
            task.reasoning_model and "task.reasoning_model",
            _ONE_SOURCE,
        ),
        (response, options, _ONE_READING),
        (response, task.readout not in ("labels", "first_two") and readout, _ONE_READING),
        (options, task.readout in ("last_word", "expected") and readout, _ONE_READING),
        (options, own_labels and "task.labels", "each gives the labels"),
        (options, task.stems and "task.stems", _WHOLE),
        (options, task.label_rule != "whole" and "task.label_rule", _WHOLE),
        (response or last_word, _first_set(task, "reply_field"), "the field holds a label"),
        (last_word, task.prefill and "task.prefill", _LAST_WORD),
        (last_word, reasoning, _LAST_WORD),
        (last_word, task.messages and not task.template and "task.messages", _LAST_WORD),
    ]
    for first, second, why in pairs:
        if first and second:
            raise JaxfidError(f"{first} and {second} cannot go together: {why}. Unset one.")
    templates = task.item_template
    if not _are_texts(templates.values() if isinstance(templates, Mapping) else [templates or ""]):
        raise JaxfidError(
            f"task.item_template must be text, or `column: text` lines, not {templates!r}. In "
            "YAML, put text that starts with a brace in quotes."
        )
    if not _are_texts(task.option_columns):
        raise JaxfidError(f"task.options must name a column, or several, not {task.options!r}.")


def _check_labels(task: TaskSettings) -> None:
    if len(task.labels) < 2:
        raise JaxfidError(
            "A task needs two or more labels, such as task.labels=[yes,no]. Or set task.options "
            "for each row's own labels, or task.response to score a free-form reply."
        )
    for key in ("labels", "stems", "answer_values"):
        texts = getattr(task, key)
        if texts and len(texts) != len(task.labels):
            raise JaxfidError(f"task.{key} needs one entry for each of {listed(task.labels)}.")
        if len(set(texts)) < len(texts) or not all(text.strip() for text in texts):
            raise JaxfidError(f"task.{key} must be distinct and not empty, but are {texts}.")
    for label, stem in zip(task.labels, task.stems, strict=False):
        if not label.casefold().startswith(stem.casefold()):
            raise JaxfidError(
                f"The stem {stem!r} does not begin the label {label!r}. Set task.stems to match "
                "task.labels, or to []."
            )
    if task.readout == "expected" and not all(map(_is_number, task.labels)):
        raise JaxfidError(
            f"task.readout=expected needs labels that are numbers, and has {listed(task.labels)}. "
            "Ask for a score, and set such as task.labels=[1,2,3,4,5]."
        )


def _first_set(task: TaskSettings, *keys: str) -> str | None:
    return next((f"task.{key}" for key in keys if getattr(task, key)), None)


def _are_texts(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)


def _is_number(label: str) -> bool:
    try:
        return math.isfinite(float(label))
    except ValueError:
        return False
