"""Turns the arguments of a call into a run."""

import difflib
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from itertools import chain, islice, tee
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, runtime_checkable

import pandas as pd

from jaxfid.config.presets import Presets
from jaxfid.config.settings import AblationSettings, Settings, TaskSettings, for_explaining
from jaxfid.config.validation import public, validated
from jaxfid.core import Conversation, Message, Scorer
from jaxfid.core.errors import JaxfidError, listed, unknown
from jaxfid.data.plan import Intervention
from jaxfid.data.segments import Segmenter
from jaxfid.data.tables import normalised
from jaxfid.data.tasks import holds_logs
from jaxfid.library.signals import SignalLike, entries_of
from jaxfid.run import Run, make_run
from jaxfid.scorers.hf import LoadedModel, is_loaded_model
from jaxfid.study.sources import Source
from jaxfid.study.workspace import Lent, Model, Workspace

PathLike = str | os.PathLike[str]
#: A text, a row of cells, or a conversation: jaxfid's own, or messages in OpenAI's format.
PromptLike: TypeAlias = str | Mapping[str, Any] | Conversation | Sequence[Any]

#: The column that holds a conversation which was given by itself.
MESSAGES = "messages"


@runtime_checkable
class Lendable(Protocol):
    """A `Model`, whose own module is slow to import."""

    def _lend(self) -> Lent: ...


#: An entry of `models` on the command line, a loaded model, or a scorer of one's own.
ModelLike = PathLike | Mapping[str, Any] | Lendable | Scorer | Source | LoadedModel
#: Rows, or the path of a file of rows.
Data: TypeAlias = pd.DataFrame | Iterable[PromptLike] | PathLike


class Options(TypedDict, total=False):
    """What every call takes. `settings` holds any key of the command line, with its dots."""

    task: str
    labels: Sequence[str]
    template: str
    system: str | None
    answer: str | None
    id: str | None
    readout: Literal["labels", "first_two", "last_word", "choice", "expected"]
    messages: str | None
    turns: Sequence[Mapping[str, Any]]
    prefill: str | None
    item_template: str | Mapping[str, str] | None
    item_separator: str
    options: str | Sequence[str] | None
    response: str | None
    response_model: PathLike | Lendable | None
    reasoning: str | None
    reasoning_model: PathLike | Lendable | None
    max_tokens: int
    reply_field: str | None
    label_pattern: str | None
    event: str | None
    unit: Literal["sentence", "word", "line", "block", "auto", "none", "turn", "field", "item"]
    scope: Literal["user", "last_user", "system", "assistant", "tool", "tool_definition", "all"]
    fields: Sequence[str]
    method: Literal["auto", "leave_one_out", "subsets", "search"]
    subsets: int
    budget: int
    segmenter: Segmenter | None
    intervention: Intervention | None
    signals: Sequence[SignalLike]
    analyses: Sequence[str]
    store: PathLike
    settings: Mapping[str, Any]


class ApplyOptions(TypedDict, total=False):
    """The audit has settled the rest."""

    id: str | None
    segmenter: Segmenter | None
    intervention: Intervention | None
    signals: Sequence[SignalLike]
    store: PathLike
    settings: Mapping[str, Any]


#: An option sets the key of its own name, in whichever of these sections has one.
_KEYS = {
    **{key.name: f"task.{key.name}" for key in fields(TaskSettings)},
    **{key.name: f"ablation.{key.name}" for key in fields(AblationSettings)},
    "store": "store",
    "analyses": "analyses",
}
_LISTS = {"labels": ["yes", "no"], "fields": ["docs"], "analyses": ["heatmaps"]}
#: The call itself decides these.
_FIXED = ("command", "check", "models", "target", "tasks", "out")


def settings_of(keys: Mapping[str, Any]) -> Settings:
    """From dotted keys. A later key wins."""
    sections, others = defaultdict[str, dict[str, Any]](dict), dict[str, Any]()
    for key, value in _dotted(keys).items():
        section, _, name = key.partition(".")
        (sections[section] if name else others)[name or key] = value
    return validated(Settings, {**sections, **others})


def _dotted(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A section may also be given as a mapping."""
    flat: dict[str, Any] = {}
    for key, value in keys.items():
        is_section = isinstance(value, Mapping) and "." not in key
        flat |= {f"{key}.{name}": value[name] for name in value} if is_section else {key: value}
    return flat


def check_options(options: Mapping[str, Any], schema: type) -> None:
    for name in options.keys() - schema.__annotations__.keys():
        raise unknown("option", name, schema.__annotations__)
    if fixed := [key for key in _FIXED if key in options.get("settings", {})]:
        raise JaxfidError(f"settings cannot hold {listed(fixed)}: the call itself decides that.")


def run_for(
    models: Sequence[ModelLike],
    data: Data | None,
    options: Options,
    fixed: Mapping[str, Any],
    task: TaskSettings | None = None,
    **brought: Any,
) -> Run:
    """`fixed` are the keys that the call itself sets. `task` takes the place of a preset."""
    check_options(options, Options)
    given: dict[str, Any] = {
        name: value
        for name, value in options.items()
        if value is not None or name not in (*_LISTS, "signals")
    }
    for name, example in _LISTS.items():
        texts = given.get(name, ())
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise JaxfidError(f"{name} must be a list of strings such as {example}, not {texts!r}.")
    task, entries = task or Presets().task(given.get("task", "custom")), list(map(entry_of, models))
    if isinstance(data, str | os.PathLike):
        fixed, data = {**fixed, "task.path": data}, None
    records, column = _rows_in(data, task.messages or MESSAGES)
    keys = _dotted({"task": asdict(replace(task, messages=column or task.messages))})
    keys |= _dotted(given.get("settings", {}))
    keys |= {_KEYS[name]: value for name, value in given.items() if name in _KEYS}
    authors = {key: value._lend() for key, value in keys.items() if isinstance(value, Lendable)}
    keys |= {key: author.name for key, author in authors.items()}
    keys["signals"], signals = entries_of(given.get("signals", keys.get("signals", [])))
    if entries:
        keys["models"] = [e if isinstance(e, str | Mapping) else e.name for e in entries]
    settings = settings_of(keys | dict(fixed))
    task = settings.task
    if task.template is None and not task.messages:
        records, first = tee(records) if isinstance(records, Iterator) else (records, records)
        task.template = None if holds_logs(task, first) else "{text}"
    # With labels or a response, one prompt is explained as `score` would score it.
    if settings.command == "explain" and (task.event or task.path or not task.names_a_readout):
        settings = for_explaining(settings, keys)
    return make_run(
        Workspace(settings, models=entries, authors=list(authors.values())),
        records=records,
        segmenter=given.get("segmenter"),
        intervention=given.get("intervention"),
        signals=signals,
        **brought,
    )


def entry_of(model: ModelLike) -> Model:
    if isinstance(model, Lendable):
        return model._lend()
    if is_loaded_model(model):
        from jaxfid.scorers.hf.scorer import TransformersScorer

        return TransformersScorer(model)
    if isinstance(model, str | Mapping | Scorer | Source):
        return model
    if isinstance(model, os.PathLike):
        return os.fspath(model)
    raise JaxfidError(
        f"{public(model)!r:.80} is no model. Give a name, a folder, a transformers model or a "
        "Scorer; wrap a function as FunctionScorer(name, function)."
    )


# Conversations and texts that a caller gives as such, turned into rows with columns


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, Conversation | list | tuple)


def _rows_in(data: Any, column: str) -> tuple[Iterable[Any] | None, str | None]:
    """The rows; and `column`, if they were given as conversations, which it now holds."""
    if isinstance(data, Mapping):  # Its keys would pass for prompts.
        raise JaxfidError("The data must be rows: put the dict in a list, or in a DataFrame.")
    if isinstance(data, Conversation):
        raise JaxfidError("The data must be rows: put the conversation in a list.")
    if not isinstance(data, list | tuple | Iterator):
        return data, None
    rest = iter(data)
    first = list(islice(rest, 1))
    if first and is_conversation(first[0]):
        return (_row_of(chat, column) for chat in chain(first, rest)), column
    return chain(first, rest), None


def single_row(prompt: PromptLike, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The row of `explain`, and its options with each given text replaced by its column."""
    options = dict(options)
    if isinstance(prompt, Conversation):
        options = _parts_of(prompt) | options
        prompt = Conversation(prompt.messages, tools=prompt.tools)
    if is_conversation(prompt):
        row, options = _row_of(prompt, MESSAGES), {"messages": MESSAGES} | options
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
    return [
        normalised(str(name)) for name in (value if isinstance(value, list | tuple) else [value])
    ]


def _parts_of(prompt: Conversation) -> dict[str, Any]:
    parts = {
        "reasoning": prompt.prefill[: prompt.reasoning_end],
        "prefill": prompt.prefill[prompt.reasoning_end :],
        "response": prompt.completion,
        "options": list(prompt.options),
    }
    return {name: part for name, part in parts.items() if part}


def _row_of(conversation: Any, column: str) -> dict[str, Any]:
    tools = conversation.tools if isinstance(conversation, Conversation) else ()
    beside = {"tools": [tool.as_openai() for tool in tools]} if tools else {}
    return {column: _messages(conversation), **beside}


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
