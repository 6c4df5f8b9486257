"""One row of a table, put together as a conversation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxfid.config.settings import TaskSettings
from jaxfid.core import Conversation, Message, Note, Prompt
from jaxfid.core.conversation import SYSTEM_ROLES
from jaxfid.core.errors import JaxfidError, listed
from jaxfid.data.labels import row_options
from jaxfid.data.logs import WHOLE_ROW, Log, read_log, read_reply
from jaxfid.data.messages import MessageReader, paired
from jaxfid.data.tables import Table, Unusable, check_text, normalised
from jaxfid.data.templates import Field, Fields, Filled, fill, list_columns, names_in

#: Straight after its reasoning a model would reason on, and not give a label.
_CUE = "Answer:"

# Each of these notes is finished with the rows that it holds for.
_INCOMPLETE = Note("empty_cell", "Scored with an empty cell in the template")
_EMPTY_MESSAGE = Note("empty_message", "Scored with an empty message of the user's")
_NO_REASONING = Note("no_reasoning", "Scored with no reasoning")
_REPLACED = Note(
    "system_replaced", "task.system took the place of the conversation's own system message"
)
_UNTHOUGHT = Note(
    "reply_reasoning_left_out",
    "The logged reply is scored without the reasoning before it, which task.reasoning would add",
    "info",
)
_CALLS_UNSCORED = Note(
    "reply_calls_left_out", "Of a logged reply with tool calls, only the text is scored", "info"
)
NO_TEMPLATE = (
    "task.template must name at least one column in braces, such as "
    "'task.template=Review: {text}'. For a column of conversations, set task.messages."
)


class Row(NamedTuple):
    """`answer` is as the file writes it."""

    prompt: Conversation
    fields: Fields
    answer: str
    log: Log


def template_columns(task: TaskSettings) -> list[str]:
    names = names_in(task.template or "", "task.template")
    if not names and not task.messages:
        raise JaxfidError(NO_TEMPLATE)
    return names


def log_field(task: TaskSettings) -> str | None:
    """What the segment table calls the field of logged messages."""
    return "messages" if task.messages == WHOLE_ROW else task.messages


class RowReader:
    """Reads the rows of one table. `remarks` gathers the rows that each remark holds for."""

    def __init__(self, task: TaskSettings, table: Table, by_item: bool) -> None:
        self._task, self._table, self._names = task, table, template_columns(task)
        for key in ("system", "prefill", "item_separator"):
            check_text(getattr(task, key) or "", f"task.{key}")
        self._columns = {name: table.column(name) for name in table.wanted.columns}
        self._examples = _examples(task)
        self._lists, self.notes = list_columns(task, table, self._names, by_item)
        self.remarks: dict[Note, list[int]] = defaultdict(list)
        # To name the column of conversations is to mean its last reply.
        named, log = filter(None, [task.response, task.answer, task.reasoning]), task.messages
        self._logged = {name for name in named if log and normalised(name) == normalised(log)}
        if self._logged and task.template:
            raise JaxfidError(
                f"With task.template, all of {log} comes before the question, so none of it can be "
                "the response or the answer. Set task.template=null, or name another column."
            )

    def read(self, row: int) -> Row:
        """Raises `Unusable` for a row that cannot be scored."""
        task, remarks = self._task, list[Note]()
        if fault := self._table.faults.get(row):
            raise Unusable(fault)
        log = self._log(row)
        remarks += [Note("log_left_out", f"Scored without {part}") for part in log.left_out]
        messages, fields = self._framed(self._history(log, remarks), remarks)
        if task.template:
            asked = self._asked(task.template, row)
            remarks += [_INCOMPLETE] if asked.has_gap else []
            fields[len(messages)] = asked.fields
            messages.append(Message("user", asked.text))
        prompt = self._conversation(messages, log, row)
        if task.reasoning:
            reply = self._reply(task.reasoning, log, row)
            reasoning = reply.reasoning or ("" if task.reasoning in self._logged else reply.text)
            remarks += [] if reasoning.strip() else [_NO_REASONING]
            prompt = with_reasoning(prompt, reasoning, task)
            fields[len(messages)] = [Field(task.reasoning, 0, prompt.reasoning_end)]
        elif (prefill := task.prefill or log.prefill) and not task.reasoning_model:
            prompt = prompt.with_prefill(prefill)
        if task.response:
            prompt = prompt.with_completion(self._response(task.response, log, row, remarks))
        answer = self._reply(task.answer, log, row).text
        for remark in remarks:
            self.remarks[remark].append(row)
        return Row(prompt, fields, answer.strip(), log)

    def _log(self, row: int) -> Log:
        if not (name := self._task.messages):
            return Log()
        # Not `cell`, whose limit on length is for text that is scored.
        cells, column = self._table.rows[row], self._columns.get(name, name)
        if name != WHOLE_ROW and cells.get(column, "").strip() in ("", "[]"):
            if not self._names:
                raise Unusable(f"empty cell in {name}")
            return Log()
        # A column that the task uses for something else is no part of the request.
        used = set(self._columns.values()) - {column, self._columns.get(self._task.response or "")}
        log = read_log({key: cell for key, cell in cells.items() if key not in used}, column)
        if self._task.template and log.reply:  # The reply is history, and so is its start.
            return replace(log, reply=log.reply.with_text(log.prefill + log.reply.text), prefill="")
        return log

    def _history(self, log: Log, remarks: list[Note]) -> list[Message]:
        """The logged messages that are sent."""
        task, messages = self._task, list(log.messages)
        if task.template:
            messages += [log.reply] if log.reply else []
            if messages and messages[-1].role == "user":
                raise Unusable(
                    f"{task.messages} ends with the user's message, and task.template would add "
                    "another. Set task.template=null, or use task=custom"
                )
            return messages
        if log.reply and self._logged.isdisjoint([task.response, task.answer]):
            text = (
                "The logged reply that ends the conversation was left out, so that the model "
                f"replies in its place (task.response={task.messages} scores it, and "
                f"task.answer={task.messages} takes it as the answer)"
            )
            remarks.append(Note("reply_left_out", text, "info"))
        if log.prefill and (task.prefill or task.has_reasoning):
            remarks.append(Note("log_left_out", "Scored without the request's own prefill"))
        speakers = [message.role for message in messages if message.role not in SYSTEM_ROLES]
        if "user" not in speakers:
            raise Unusable("the conversation has no message of the user's")
        if speakers[-1] == "assistant":
            raise Unusable("the conversation ends in two messages of the assistant's")
        return messages

    def _framed(
        self, logged: list[Message], remarks: list[Note]
    ) -> tuple[list[Message], dict[int, Sequence[Field]]]:
        """The system prompt, the few-shot turns, and then the row's own dialogue."""
        if any(message.role == "user" and not message.text.strip() for message in logged):
            remarks.append(_EMPTY_MESSAGE)
        start, name = len(Conversation(logged).instructions), log_field(self._task) or ""
        system = [Message("system", self._task.system)] if self._task.system else logged[:start]
        remarks += [_REPLACED] if self._task.system and start else []
        messages = [*system, *self._examples, *logged[start:]]
        added = range(0 if self._task.system else start, len(system) + len(self._examples))
        return messages, {
            turn: [Field(name, 0, len(message.text))]
            for turn, message in enumerate(messages)
            if turn not in added
        }

    def _asked(self, template: str, row: int) -> Filled:
        values = {
            name: self._lists[name](row) if name in self._lists else Filled(self._cell(row, name))
            for name in self._names
        }
        if values and not any(value.text.strip() for value in values.values()):
            raise Unusable(f"empty cell in {listed(self._names)}")
        return fill(template, values)

    def _conversation(self, messages: list[Message], log: Log, row: int) -> Conversation:
        completion, options = None, tuple[str, ...]()
        if self._task.readout == "last_word":
            if len(parts := messages[-1].text.rsplit(None, 1)) < 2:
                raise Unusable("no text before the last word")
            messages[-1], completion = Message("user", parts[0]), parts[1]
        if columns := self._task.option_columns:
            cells = [self._cell(row, name) for name in columns]
            options = row_options(cells, self._table.place(row, columns[0]))
        prompt = Conversation(messages, "", completion, options=options, tools=log.tools)
        return Prompt(prompt.system, prompt.user, completion) if prompt.is_prompt else prompt

    def _response(self, name: str, log: Log, row: int, remarks: list[Note]) -> str:
        reply = self._reply(name, log, row)
        if not reply.text.strip():
            if calls := [call.name for call in reply.tool_calls]:
                raise Unusable(f"the reply has no text to score, only a call of {listed(calls)}")
            raise Unusable("no logged reply" if name == WHOLE_ROW else f"no response in {name}")
        remarks += [_CALLS_UNSCORED] if reply.tool_calls else []
        remarks += [_UNTHOUGHT] if reply.reasoning and not self._task.has_reasoning else []
        return reply.text

    def _reply(self, name: str | None, log: Log, row: int) -> Message:
        """What a setting's column holds: the conversation's last reply, a response, or text."""
        if name and name not in self._logged:
            return read_reply(self._cell(row, name))
        return log.reply if name and log.reply else Message("assistant", "")

    def _cell(self, row: int, name: str) -> str:
        return self._table.cell(row, self._columns[name])


def _examples(task: TaskSettings) -> list[Message]:
    try:
        messages = paired(MessageReader().messages(task.turns))
    except Unusable as reason:
        raise JaxfidError(f"task.turns cannot be used: {reason}. Mend that.") from None
    if any(message.role in SYSTEM_ROLES for message in messages):
        raise JaxfidError("task.turns holds a system message. Put its text in task.system.")
    if messages and messages[-1].role != "assistant":
        raise JaxfidError(
            "task.turns must end with the assistant's reply, since each row's own message comes "
            "next. Put that message in task.template."
        )
    return messages


def with_reasoning(prompt: Conversation, reasoning: str, task: TaskSettings) -> Conversation:
    """A blank line parts the reasoning from the prefill, unless that brings its own spacing."""
    default = "" if task.has_response else _CUE
    prefill, reasoning = default if task.prefill is None else task.prefill, reasoning.strip()
    if not reasoning:
        return prompt.with_prefill(prefill.lstrip())
    return prompt.with_prefill(prefill if prefill[:1].isspace() else f"\n\n{prefill}", reasoning)
