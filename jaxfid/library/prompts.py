"""Conversations and texts that a caller gives as such, turned into rows with columns."""

import difflib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias

from jaxfid.core import Conversation, Message
from jaxfid.core.errors import JaxfidError
from jaxfid.data.tables import normalised

#: A text, a row of cells, or a conversation: jaxfid's own, or messages in OpenAI's format.
PromptLike: TypeAlias = str | Mapping[str, Any] | Conversation | Sequence[Any]

#: The column that holds a conversation which was given by itself.
MESSAGES = "messages"


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, Conversation | list | tuple)


def rows_of(data: Any) -> tuple[Iterable[Any] | None, bool]:
    """The rows, and whether they were given as conversations."""
    if isinstance(data, Mapping):  # Its keys would pass for prompts.
        raise JaxfidError("The data must be rows: put the dict in a list, or in a DataFrame.")
    if isinstance(data, Conversation):
        raise JaxfidError("The data must be rows: put the conversation in a list.")
    if not isinstance(data, list | tuple | Iterator):
        return data, False
    rest = iter(data)
    first = list(islice(rest, 1))
    if first and is_conversation(first[0]):
        return ({MESSAGES: _messages(one)} for one in chain(first, rest)), True
    return chain(first, rest), False


def single_row(prompt: PromptLike, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The row of `explain`, and its options with each given text replaced by its column."""
    options = dict(options)
    if isinstance(prompt, Conversation):
        options = _parts_of(prompt) | options
        prompt = prompt.messages
    if is_conversation(prompt):
        row, options = {MESSAGES: _messages(prompt)}, {"messages": MESSAGES} | options
    elif isinstance(prompt, str | Mapping):
        row = {"text": prompt} if isinstance(prompt, str) else dict(prompt)
    else:
        raise JaxfidError(f"The prompt must be a text, a dict or messages, not {prompt!r:.80}.")
    # A bare text has no columns to name, so there even the response "text" is meant as it reads.
    columns = set() if isinstance(prompt, str) else {normalised(str(key)) for key in row}
    for name in ("response", "reasoning", "options"):
        if (value := options.get(name)) is not None and not _names_columns(value, columns):
            _warn_of_near_columns(name, value, columns)
            column = name if name not in columns else f"given {name}"
            row[column], options[name] = value, column
    return row, options


def _names_columns(value: Any, columns: set[str]) -> bool:
    """A path such as `choices.text` counts, and a sentence that starts with a column does not."""
    names = _as_names(value)
    paths = [name.partition(".") for name in names]
    return all(
        name in columns or (head in columns and rest.replace(".", "").isalnum())
        for name, (head, _, rest) in zip(names, paths, strict=True)
    )


def _warn_of_near_columns(option: str, value: Any, columns: set[str]) -> None:
    for name in _as_names(value):
        if name not in columns and (near := difflib.get_close_matches(name, columns, 1, 0.8)):
            warnings.warn(
                f"{option}={value!r} is scored as it is written, since the row has no key "
                f"{name!r}. Did you mean {near[0]!r}?",
                stacklevel=4,
            )
            return


def _as_names(value: Any) -> list[str]:
    return [normalised(str(one)) for one in (value if isinstance(value, list | tuple) else [value])]


def _parts_of(prompt: Conversation) -> dict[str, Any]:
    parts = {
        "reasoning": prompt.prefill[: prompt.reasoning_end],
        "prefill": prompt.prefill[prompt.reasoning_end :],
        "response": prompt.completion,
        "options": list(prompt.options),
    }
    return {name: part for name, part in parts.items() if part}


def _messages(conversation: Any) -> Any:
    if isinstance(conversation, Conversation):
        if parts := _parts_of(conversation):
            name = next(iter(parts))
            raise JaxfidError(
                f"A Conversation among the rows cannot bring its own {name}. Give dicts as rows, "
                f"with the options messages= and {name}=."
            )
        conversation = conversation.messages
    return list(map(_message, conversation)) if is_conversation(conversation) else conversation


def _message(message: Any) -> Any:
    match message:
        case Message():
            return message.as_openai()
        case (str(role), str(text)):
            return {"role": role, "content": text}
    # OpenAI's client returns its replies as objects, which callers append to their history.
    return message.model_dump() if hasattr(message, "model_dump") else message
