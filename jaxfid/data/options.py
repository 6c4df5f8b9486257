"""Each row's own labels, and which of them its answer means."""

from collections.abc import Mapping, Sequence
from string import ascii_lowercase

from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.answers import plainly
from jaxfid.data.files.structured import fault_in, list_in, text_of
from jaxfid.data.messages import Unusable


def place_names(count: int) -> list[str]:
    """The labels of a task with options, which only name the places in a row's list."""
    return [f"option_{place}" for place in range(count)]


def listed_options(cell: str, place: str) -> list[str]:
    items = list_in(cell) if cell.strip() else []
    if items is None or any(isinstance(item, dict | list) for item in items):
        raise JaxfidError(
            f'{place} is not a list of texts such as ["one", "two"]: {fault_in(cell)}. '
            "Set task.options to a column of such lists, or to several columns: [first,second]."
        )
    return [text_of(item, place) for item in items]


def usable_options(texts: Sequence[str]) -> tuple[str, ...]:
    """Blanks at the end only mean that a row has fewer options than others."""
    options = list(texts)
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
) -> tuple[dict[int, int], list[str]]:
    """The place of each answer that is not blank, and notes. One coding must fit the column.

    `written` is how the file writes each place, if the user has said so.
    """
    answers = {row: text for row, text in answers.items() if text}
    by_text = {row: _place(text, options[row]) for row, text in answers.items()}
    if not written and None not in by_text.values():
        doubt = answers and all(plainly(text).isdecimal() for text in answers.values())
        note = "Answers were read as the options' own text. For places, set task.answer_values."
        return {row: at for row, at in by_text.items() if at is not None}, [note] if doubt else []
    numbers = [str(place) for place in range(max(map(len, options.values())))]
    codings = [written] if written else [numbers, list(ascii_lowercase)]
    tried = [] if written else [by_text]
    for coding in codings:
        places = {
            row: _place(text, coding[: len(options[row])])
            for row, text in answers.items()
            if plainly(text) != "-1"
        }
        if None not in places.values():
            doubt = coding is numbers and 0 not in places.values()
            note = (
                "Answers were read as places counted from 0, though none is 0. If they count "
                "from 1, set task.answer_values=[1,2,...]."
            )
            return {row: at for row, at in places.items() if at is not None}, [
                note
            ] if doubt else []
        tried.append(places)
    nearest = min(tried, key=lambda places: list(places.values()).count(None))
    row = next(row for row, place in nearest.items() if place is None)
    raise JaxfidError(
        f"Row {row} has the answer {answers[row][:60]!r}, which is none of its options "
        f"({listed([option[:30] for option in options[row]])}). Give an option's text, its letter "
        "or its place from 0, or list how the file writes each place: task.answer_values=[1,2,3]."
    )


def _place(answer: str, names: Sequence[str]) -> int | None:
    for same in (str.strip, plainly):
        places = [at for at, name in enumerate(names) if same(name) == same(answer)]
        if len(places) == 1:
            return places[0]
    return None
