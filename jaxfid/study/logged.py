"""What there is to explain where no setting says so: each row's own reply."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from jaxfid.config.api import API_PROVIDERS, ApiSettings
from jaxfid.config.presets import Presets
from jaxfid.config.settings import EXPLAIN_ABLATION, Settings, TaskSettings
from jaxfid.core import Conversation, Event, Message, Note
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.labels import as_read
from jaxfid.data.logs import Log
from jaxfid.data.tasks import Task, load_task
from jaxfid.scorers.remote.budget import Quote
from jaxfid.study.planning import Planner, Work
from jaxfid.study.sources import ScorerSource, Source
from jaxfid.study.workspace import ApiSource, Workspace

#: A number, with its currency or its per cent sign, and then the next word.
_FIGURE = re.compile(r"(?<![\w.,-])([$€£¥]?\d+(?:[.,:]\d+)*%?)(?![\w-])( [^\W\d_]{2,})?")
_WORD = re.compile(r"[^\W_]+(?:['’@._-][^\W_]+)*")
#: A reply of so many words is a label, or a yes or no.
_FEW_WORDS = 3


def read_replies(
    planner: Planner, settings: TaskSettings, author: Callable[[], ScorerSource]
) -> Task:
    """A task whose prompts end before their replies, which are all in its `logs`.

    `author` writes those that the rows lack.
    """
    # Under an event, a row is read whatever its reply is.
    reading = replace(settings, event="matches:.", prefill=settings.prefill or "")
    task = load_task(reading, planner.records, (), planner.presets, planner.settings.ablation.unit)
    logs = {row: task.logs.get(row, Log()) for row in task.prompts}
    task = replace(task, settings=replace(task.settings, event=None, labels=[]), logs=logs)
    if unanswered := [row for row, log in logs.items() if _is_empty(log.reply)]:
        planner.cut(task)  # Nothing is paid for under settings that cannot work.
        return _with_written(task, unanswered, author())
    return task


def reply_works(task: Task, planner: Planner, as_events: bool) -> list[Work]:
    """One for the replies in text, and one for each tool that a reply calls.

    With `as_events`, for models that cannot score a given text, each text too becomes an event.
    """
    rows_by_event = defaultdict[Event | None, list[int]](list)
    for row, prompt in task.prompts.items():
        if (reply := task.logs[row].reply) and reply.tool_calls:
            rows_by_event[Event("calls", reply.tool_calls[0].name)].append(row)
        elif reply:
            rows_by_event[key_event(reply.text, prompt) if as_events else None].append(row)
    parts = (_part(task, rows, event) for event, rows in rows_by_event.items())
    return [Work.planned(planner.cut(part), part if part.unwritten else None) for part in parts]


def scores_text(source: Source) -> bool:
    """Whether it can tell how likely a given reply is, as far as its settings show."""
    if not isinstance(source, ApiSource):
        return True
    return source.shared.api_of(source.entry).continuation != "top_k"


def key_event(reply: str, prompt: Conversation) -> Event:
    """What another reply must share with this one to say the same.

    That is all of a very short reply. Otherwise it is a figure, or else the longest word, and by
    preference one that the reply took from the prompt without merely repeating the question.
    """
    reply = reply.rpartition("</think>")[2].strip() or reply
    words = _WORD.findall(reply)
    if not words:
        return Event("contains", reply.strip())
    if len(words) <= _FEW_WORDS and not _FIGURE.search(reply):
        return Event("matches", r"(?i)\b" + r"\W+".join(map(re.escape, words)) + r"\b")
    context = "\n".join(turn.text for turn in prompt.turns).casefold()
    question = prompt.user.strip().rpartition("\n")[2].casefold()
    figures = [
        match[0] if match[0].casefold() in context else match[1]
        for match in _FIGURE.finditer(reply)
    ]
    figures = [figure for figure in figures if len(figure) > 1]  # As in a list, or a citation.

    def is_cited(phrase: str) -> bool:
        return context.count(phrase.casefold()) > question.count(phrase.casefold())

    longest = sorted(words, key=len, reverse=True)
    cited = filter(is_cited, [*figures, *(word for word in longest if len(word) > 4)])
    return Event("contains", next(cited, [*figures, *longest][0]))


def _is_empty(reply: Message | None) -> bool:
    return not (reply and (reply.text.strip() or reply.tool_calls))


def _with_written(task: Task, rows: Sequence[int], author: ScorerSource) -> Task:
    prompts, logs, skipped = dict(task.prompts), dict(task.logs), dict(task.skipped)
    cut_short, limit = [], task.settings.max_tokens
    for row, written in zip(rows, author.write([prompts[row] for row in rows], limit), strict=True):
        if written.status == "ok" and written.text.strip():
            reply = Message("assistant", written.text)
            logs[row] = replace(logs[row], reply=reply, model=author.name)
            cut_short += [row] * written.cut_short
        else:
            del prompts[row]
            skipped[row] = f"{author.name} wrote no text ({written.note or written.status})"
    if not prompts:
        raise JaxfidError(
            f"No row has a logged reply, and {skipped[rows[0]]}. Say what to explain, such as "
            "task.event=calls:TOOL or task.labels=[yes,no]."
        )
    names = listed([task.row_name(row) for row in rows])
    text = f"Where no reply was logged, {author.name} wrote one: rows {names}."
    # Among logged replies, these could pass for such.
    notes = [Note("reply_written", text, "warning" if len(rows) < len(logs) else "info")]
    if cut_short:
        text = f"A written reply was cut short at task.max_tokens={limit}."
        notes.append(Note("cut_short", text))
    return replace(
        task,
        prompts=prompts,
        logs=logs,
        skipped=skipped,
        notes=(*task.notes, *notes),
        cut_short=frozenset(cut_short),
    )


def _part(task: Task, rows: Sequence[int], event: Event | None) -> Task:
    prompts = {row: task.prompts[row] for row in rows}
    if event:
        settings, _ = as_read(replace(task.settings, name=str(event), event=str(event)))
        return replace(task, settings=settings, prompts=prompts)
    for row, prompt in prompts.items():
        reply = task.logs[row].reply
        prompts[row] = prompt.with_completion(reply.text if reply else None)
    return replace(task, settings=replace(task.settings, response="reply"), prompts=prompts)


# Checking an explanation on the model that wrote the reply

_VENDORS = {"openai": r"(chat)?gpt-\d|o\d", "anthropic": "claude", "gemini": "gemini"}
#: A log's text must not become a setting or a path.
_MODEL_NAME = re.compile(r"\w[\w./:@-]{0,99}")


class Check(NamedTuple):
    """`arguments` follow `jaxfid explain`, and give the `settings`. Where the log names no
    `model`, there are none."""

    model: str | None
    arguments: list[str]
    settings: Settings | None = None
    #: The one event that the run would choose. The command names it, so that it can be changed.
    event: str | None = None
    quote: Quote | None = None


def check_for(workspace: Workspace, tasks: Sequence[Task]) -> Check | None:
    """None unless a file holds replies of a model that is not being explained."""
    settings, task = workspace.settings, workspace.settings.task
    asked = [*workspace.names, *(entry.id for entry in workspace.entries.values())]
    logs = [part.logs[row] for part in tasks for row in part.prompts if row in part.logs]
    writers = Counter(log.model for log in logs if log.reply and not is_among(log.model, asked))
    if not (writers and task.path) or task.has_response:
        return None
    arguments = [task.path, *_changes(task, TaskSettings())]
    arguments += _changes(settings.ablation, EXPLAIN_ABLATION)
    # A quote leaves out what the store holds.
    arguments += [] if settings.store == Settings.store else [f"store={settings.store}"]
    writer = writers.most_common(1)[0][0]
    if not (writer and _MODEL_NAME.fullmatch(writer)):
        # Whoever names a model behind an API has most likely named the writer.
        is_free = all(source.local for source in workspace.sources.values())
        return Check(None, [*arguments, "models=[MODEL]"]) if is_free else None
    name, *more = _entry_for(writer, workspace.presets)
    api = ApiSettings(input_price=settings.api.input_price, output_price=settings.api.output_price)
    printed = Settings("explain", models=[name], store=settings.store, api=api)
    printed = replace(printed, task=task, ablation=settings.ablation)
    return Check(writer, [*arguments, f"models=[{name}]", *more], printed)


def is_among(logged: str | None, names: Iterable[str | None]) -> bool:
    """Whether a log's model is one of these, apart from its vendor and its snapshot's date."""

    def bare(name: str) -> str:
        return re.sub(rf"^.*/|^({'|'.join(API_PROVIDERS)}):|-20[\d-]{{6,8}}$", "", name).casefold()

    return bool(logged and bare(logged) in {bare(name) for name in names if name})


def _changes(section: Any, usual: Any) -> list[str]:
    """As arguments of the command line."""
    defaults, arguments = asdict(usual), []
    for key, value in asdict(section).items():
        if value != defaults[key] and key not in ("name", "path"):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            arguments.append(f"{section.prefix}{key}={text}")
    return arguments


def _entry_for(model: str, presets: Presets) -> list[str]:
    """Its name in `models`, and any setting that it needs."""
    name = model.rpartition("/")[2]
    if name in presets.files("model") and presets.model(name).provider in API_PROVIDERS:
        return [name]
    for provider, pattern in _VENDORS.items():
        if re.match(pattern, name):
            return [f"{provider}:{name}"]
    return [f"openai:{model}", "api.base_url=URL"]
