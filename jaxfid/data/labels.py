"""A task's labels: what is read from a model, and which label a file's answer means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_lowercase

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Note, Readout
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.core.objective import OBJECTIVES
from jaxfid.core.readout import EVENT_LABELS, Event
from jaxfid.data.tables import Unusable, checked_text, fault_in, list_in, normalised

_ONE_SOURCE = "a text is either given or generated"
_ONE_READING = "each says what is scored"
_WHOLE = "options are scored whole, as they are written"
_LAST_WORD = "the last word is cut off task.template, and must start the reply"


def task_readout(task: TaskSettings) -> Readout:
    """With options, the labels are known only in the settings of the loaded task."""
    _check_together(task)
    if task.event:
        return Readout(EVENT_LABELS, variants=False, event=Event.parse(task.event))
    if task.has_response:
        return Readout(by_token=True)
    if task.readout == "last_word":
        return Readout()
    readout = Readout(
        tuple(task.labels),
        reply_field=task.reply_field or None,
        quantity=task.objective.quantity,
        label_pattern=task.label_pattern or None,
    )
    if task.options:
        return replace(readout, variants=False, options=True)
    _check_labels(task)
    return replace(readout, stems=tuple(task.stems), variants=task.variants, rule=task.label_rule)


def as_read(task: TaskSettings) -> tuple[TaskSettings, list[Note]]:
    """The settings without what a response leaves unused, such as a preset's labels; and notes."""
    if task.event:
        bare = replace(task, labels=list(EVENT_LABELS), stems=[], answer_values=[], answer=None)
        text = "The event is scored, so task.labels and task.answer are not used."
        has_unused = task.answer or task.labels not in ([], bare.labels)
        return bare, [Note("labels_unused", text, "info")] if has_unused else []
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
    event, reply_field = _first_set(task, "event"), _first_set(task, "reply_field")
    pattern = _first_set(task, "label_pattern")
    own_labels = task.labels != place_names(len(task.labels))
    # Each line holds two settings that are both in use, and why that cannot be.
    pairs = [
        (task.response and response, _first_set(task, "response_model"), _ONE_SOURCE),
        (task.reasoning and reasoning, _first_set(task, "reasoning_model"), _ONE_SOURCE),
        (response, options, _ONE_READING),
        (event, response or options or reply_field, _ONE_READING),
        (event, task.readout != "labels" and readout, _ONE_READING),
        (response, task.readout not in ("labels", "first_two") and readout, _ONE_READING),
        (options, not OBJECTIVES[task.readout].takes_options and readout, _ONE_READING),
        (options, own_labels and "task.labels", "each gives the labels"),
        (options, task.stems and "task.stems", _WHOLE),
        (options, task.label_rule != "whole" and "task.label_rule", _WHOLE),
        (response or last_word, reply_field, "the field holds a label"),
        (response or last_word or event or reply_field, pattern, _ONE_READING),
        (last_word, _first_set(task, "prefill") or reasoning, _LAST_WORD),
        (last_word, task.messages and not task.template and "task.messages", _LAST_WORD),
    ]
    for first, second, why in pairs:
        if first and second:
            raise JaxfidError(f"{first} and {second} cannot go together: {why}. Unset one.")
    templates = task.item_template
    texts = templates.values() if isinstance(templates, Mapping) else [templates or ""]
    if not all(isinstance(text, str) for text in texts):
        raise JaxfidError(
            f"task.item_template must be text, or `column: text` lines, not {templates!r}. In "
            "YAML, put text that starts with a brace in quotes."
        )
    if not all(isinstance(name, str) for name in task.option_columns):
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
    task.objective.check()


def _first_set(task: TaskSettings, *keys: str) -> str | None:
    return next((f"task.{key}" for key in keys if getattr(task, key)), None)


# Answers

_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "t", "1"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0"), False),
}
#: What a column of class numbers holds where a row has no class.
_UNLABELLED = "-1"
_READ_AS_TEXT = Note(
    "answers_as_text",
    "Answers were read as the options' own text. For places, set task.answer_values.",
)
_READ_FROM_ZERO = Note(
    "answers_from_zero",
    "Answers were read as places counted from 0, though none is 0. If they count from 1, set "
    "task.answer_values=[1,2,...].",
)


def answer_label(
    answer: str, task: TaskSettings, row: int, classes: Sequence[str] = ()
) -> str | None:
    """`classes` are the names that the source gives to its class numbers, if it has any."""
    if not answer or (classes and answer == _UNLABELLED and answer not in task.answer_values):
        return None
    if classes and answer.isdecimal() and int(answer) < len(classes):
        return _class_label(int(answer), classes, task)
    if label := _matching(answer, task):
        return label
    raise JaxfidError(
        f"Row {row} has the answer {answer[:60]!r}, which is none of {listed(task.labels)}. "
        "Correct it, or list how the file writes each label in task.answer_values."
    )


def _class_label(number: int, classes: Sequence[str], task: TaskSettings) -> str:
    name = classes[number]
    by_name = _matching(name, task)
    if str(number) in task.answer_values and not set(task.answer_values) <= set(classes):
        label = task.labels[task.answer_values.index(str(number))]
        if by_name not in (None, label) and normalised(name) in map(normalised, task.labels):
            raise JaxfidError(
                f"task.answer_values reads {number} as {label!r}, but the data calls that class "
                f"{name!r}. Set task.answer_values=[] to follow the data, or list in it the "
                f"class of each label by name: {listed(classes)}."
            )
        return label
    if by_name:
        return by_name
    if set(task.labels) == set(map(str, range(len(classes)))) and not task.answer_values:
        return str(number)
    raise JaxfidError(
        f"The data calls its classes {listed(classes)}, and {name!r} is none of the labels "
        f"{listed(task.labels)}. List the class of each label in task.answer_values."
    )


def _plainly(answer: str) -> str:
    """Whatever its case and spacing. A column of numbers with a gap is often saved as 1.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalised(answer))


def _matching(answer: str, task: TaskSettings) -> str | None:
    if answer in (written := task.answer_values or task.labels):
        return task.labels[written.index(answer)]
    plain = _plainly(answer)
    for names in (task.answer_values, task.labels):
        matches = [index for index, name in enumerate(names) if normalised(name) == plain]
        if len(matches) == 1:
            return task.labels[matches[0]]
    if plain in _TRUTH and len(task.labels) == 2 and not task.answer_values:
        truths = [_TRUTH.get(normalised(label)) for label in task.labels]
        if set(truths) == {True, False}:
            return task.labels[truths.index(_TRUTH[plain])]
    return None


# Options: each row's own labels


def place_names(count: int) -> list[str]:
    """The labels of a task with options, which only name the places in a row's list."""
    return [f"option_{place}" for place in range(count)]


def row_options(cells: Sequence[str], place: str) -> tuple[str, ...]:
    """From a cell for each, or from one that lists them. `place` is that of the first cell."""
    options = list(cells) if len(cells) > 1 else list_in(cells[0])
    if options is None or any(isinstance(option, dict | list) for option in options):
        raise JaxfidError(
            f'{place} is not a list of texts such as ["one", "two"]: {fault_in(cells[0])}. '
            "Set task.options to a column of such lists, or to several columns: [first,second]."
        )
    options = [checked_text(option, place) for option in options]
    # Blanks at the end only mean that a row has fewer options than others.
    while options and not options[-1].strip():
        options.pop()
    if len(options) < 2:
        raise Unusable("fewer than two options")
    if not all(option.strip() for option in options):
        raise Unusable("an option is empty")
    if len(set(options)) < len(options):
        raise Unusable("two options are the same")
    return tuple(options)


def right_options(
    answers: Mapping[int, str], options: Mapping[int, Sequence[str]], written: Sequence[str]
) -> tuple[dict[int, int], list[Note]]:
    """The place of each answer that is not blank, and notes. One coding must fit the column.

    `written` is how the file writes each place, if the user has said so.
    """
    answers = {row: text for row, text in answers.items() if text}
    numbers = [str(place) for place in range(max(map(len, options.values())))]
    are_numbers = all(_plainly(text).isdecimal() for text in answers.values())
    misses = []
    # None stands for the options' own texts.
    for coding in [written] if written else [None, numbers, list(ascii_lowercase)]:
        coded = [row for row in answers if not coding or _plainly(answers[row]) != _UNLABELLED]
        places = {
            row: place
            for row in coded
            if (place := _place(answers[row], (coding or options[row])[: len(options[row])])) >= 0
        }
        misses.append([row for row in coded if row not in places])
        if misses[-1]:
            continue
        if coding is numbers and 0 not in places.values():
            return places, [_READ_FROM_ZERO]
        return places, [_READ_AS_TEXT] if answers and are_numbers and not coding else []
    row = min(misses, key=len)[0]
    raise JaxfidError(
        f"Row {row} has the answer {answers[row][:60]!r}, which is none of its options "
        f"({listed([option[:30] for option in options[row]])}). Give an option's text, its letter "
        "or its place from 0, or list how the file writes each place: task.answer_values=[1,2,3]."
    )


def _place(answer: str, names: Sequence[str]) -> int:
    """-1 unless it is just one of them."""
    for same in (str.strip, _plainly):
        places = [at for at, name in enumerate(names) if same(name) == same(answer)]
        if len(places) == 1:
            return places[0]
    return -1
