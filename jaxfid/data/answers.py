"""Which label a file's answer means."""

import re
from collections.abc import Sequence

from jaxfid.config.task import TaskSettings
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.files.cells import normalised

_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "t", "1"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0"), False),
}
#: What a column of class numbers holds where a row has no class.
_UNLABELLED = "-1"


def label_of(answer: str, task: TaskSettings, row: int, classes: Sequence[str] = ()) -> str | None:
    """`classes` are the names that the source gives to its class numbers, if it has any."""
    if not answer or (classes and answer == _UNLABELLED and answer not in task.answer_values):
        return None
    if classes and answer.isdecimal() and int(answer) < len(classes):
        return _label_of_class(int(answer), classes, task)
    if label := _matching(answer, task):
        return label
    raise JaxfidError(
        f"Row {row} has the answer {answer[:60]!r}, which is none of {listed(task.labels)}. "
        "Correct it, or list how the file writes each label in task.answer_values."
    )


def _label_of_class(number: int, classes: Sequence[str], task: TaskSettings) -> str:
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


def plainly(answer: str) -> str:
    """Whatever its case and spacing. A column of numbers with a gap is often saved as 1.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalised(answer))


def _matching(answer: str, task: TaskSettings) -> str | None:
    if answer in (written := task.answer_values or task.labels):
        return task.labels[written.index(answer)]
    plain = plainly(answer)
    for names in (task.answer_values, task.labels):
        matches = [index for index, name in enumerate(names) if normalised(name) == plain]
        if len(matches) == 1:
            return task.labels[matches[0]]
    if plain in _TRUTH and len(task.labels) == 2 and not task.answer_values:
        truths = [_TRUTH.get(normalised(label)) for label in task.labels]
        if set(truths) == {True, False}:
            return task.labels[truths.index(_TRUTH[plain])]
    return None
