"""What a model is asked, and the keys that name it in the store."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, Self

from jaxfid.core.errors import JaxfidError
from jaxfid.core.hashing import digest
from jaxfid.core.message import SYSTEM_ROLES, Message
from jaxfid.core.turns import without_turns
from jaxfid.core.variant import Edit, Segment, Variant, edits_of


class Conversation:
    """Messages of any role, in order. `prefill` starts the reply, and `completion` is scored in it.

    The first `reasoning_end` characters of the prefill are reasoning. `options` are the labels of
    this conversation alone. `system` and `user` are the last messages of those roles.
    """

    system: str | None
    user: str
    completion: str | None
    prefill: str = ""
    reasoning_end: int = 0
    options: tuple[str, ...] = ()

    def __init__(
        self,
        messages: Iterable[Message | tuple[str, str]],
        prefill: str = "",
        completion: str | None = None,
        *,
        reasoning_end: int = 0,
        options: Iterable[str] = (),
    ) -> None:
        self.messages = tuple(
            one if isinstance(one, Message) else Message(*one) for one in messages
        )
        self.prefill, self.completion = prefill, completion
        self.reasoning_end, self.options = reasoning_end, tuple(options)
        last = {message.role: message.text for message in self.messages}
        self.system, self.user = last.get("system"), last.get("user", "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Conversation{self._content!r}"

    @cached_property
    def is_prompt(self) -> bool:
        """Whether a `Prompt` can hold it."""
        roles = [message.role for message in self.messages]
        plain = all(message.is_plain for message in self.messages)
        return (
            roles in (["user"], ["system", "user"]) and plain and not (self.prefill or self.options)
        )

    @property
    def turns(self) -> tuple[Message, ...]:
        """All that can be edited: the messages, and then any prefill as the assistant's turn."""
        return (
            (*self.messages, Message("assistant", self.prefill)) if self.prefill else self.messages
        )

    @property
    def instructions(self) -> tuple[Message, ...]:
        """The system and developer messages that open it, which a system prompt replaces."""
        return tuple(takewhile(lambda message: message.role in SYSTEM_ROLES, self.messages))

    @property
    def question(self) -> tuple[tuple[Message, ...], tuple[str, ...]]:
        """All but the reply. Rows that share it are not independent, and count as one prompt."""
        return self.messages, self.options

    @property
    def dialogue(self) -> tuple[Message, ...]:
        """The messages apart from the system's."""
        return tuple(message for message in self.messages if message.role != "system")

    @property
    def length(self) -> int:
        """The characters of the dialogue and the prefill."""
        return sum(len(message.text) for message in self.dialogue) + len(self.prefill)

    def message(self, role: str) -> str:
        """The last message of a role; empty if there is none."""
        return self.messages[self._last_turns[role]].text if role in self._last_turns else ""

    def turn_of(self, edit: Edit) -> int | None:
        """The index of the message that an edit is in, if there is such a message."""
        if edit.turn is None:
            return self._last_turns.get(edit.role)
        turns = self.turns
        exists = 0 <= edit.turn < len(turns) and turns[edit.turn].role == edit.role
        return edit.turn if exists else None

    def edit(self, segment: Segment, replacement: str = "", drops_turn: bool = False) -> Edit:
        """The edit that puts `replacement` in a segment's place, or deletes its whole turn."""
        role = self.turns[segment.turn].role
        turn = None if self._last_turns.get(role) == segment.turn else segment.turn
        return Edit(role, segment.start, segment.end, replacement, turn, drops_turn)

    def edited(self, edit: Variant) -> Self:
        if not (edits := edits_of(edit)):
            return self
        messages, prefill, reasoning_end = list(self.messages), self.prefill, self.reasoning_end
        dropped = set()
        # From the end, so that each edit's offsets still hold when it is made.
        for turn, one in reversed(self._placed(edits)):
            if one.drops_turn:
                dropped.add(turn)
            elif turn < len(messages):
                messages[turn] = messages[turn].with_text(_spliced(messages[turn].text, one))
            else:
                prefill = _spliced(prefill, one)
                if one.start < reasoning_end:
                    after = max(reasoning_end - one.end, 0)
                    reasoning_end = one.start + len(one.replacement) + after
        if len(messages) in dropped:
            dropped.remove(len(messages))
            prefill, reasoning_end = "", 0
        kept = without_turns(messages, dropped) if dropped else messages
        return self._with(kept, prefill, reasoning_end)

    def with_completion(self, completion: str | None) -> "Conversation":
        if isinstance(self, Prompt):
            return replace(self, completion=completion)
        return Conversation(
            self.messages,
            self.prefill,
            completion,
            reasoning_end=self.reasoning_end,
            options=self.options,
        )

    def with_prefill(self, prefill: str, reasoning: str = "") -> "Conversation":
        """The same messages, with a reply that starts with `reasoning` and then `prefill`."""
        return Conversation(
            self.messages,
            reasoning + prefill,
            self.completion,
            reasoning_end=len(reasoning),
            options=self.options,
        )

    def with_system(self, system: str) -> Self:
        """With one system message in place of its `instructions`."""
        messages = [Message("system", system), *self.messages[len(self.instructions) :]]
        return self._with(messages, self.prefill, self.reasoning_end)

    def key(self, edit: Variant = None) -> str:
        """Names this conversation, or one variant of it, by content."""
        if not (edits := edits_of(edit)):
            return self._digest
        return f"{self._digest}:" + "+".join(sorted(map(self._edit_key, edits)))

    def _edit_key(self, edit: Edit) -> str:
        place = edit.role[0] if self.is_prompt else f"{self.turn_of(edit)}."
        if edit.drops_turn:
            return f"{place}drop"
        key = f"{place}{edit.start}-{edit.end}"
        return f"{key}:{digest(edit.replacement)}" if edit.replacement else key

    def _placed(self, edits: tuple[Edit, ...]) -> list[tuple[int, Edit]]:
        """Each edit with its turn, in the order of the text."""
        placed = []
        for edit in edits:
            if (turn := self.turn_of(edit)) is None:
                raise JaxfidError(f"{edit} names no message of the conversation. Correct it.")
            placed.append((turn, edit))
        placed.sort(key=lambda pair: (pair[0], pair[1].start, pair[1].end, pair[1].replacement))
        for (turn, first), (next_turn, second) in pairwise(placed):
            if turn == next_turn and second.start < first.end:
                raise JaxfidError(f"{first} and {second} overlap. Make them one edit.")
        return placed

    def _with(self, messages: list[Message], prefill: str, reasoning_end: int) -> Self:
        return type(self)(
            messages, prefill, self.completion, reasoning_end=reasoning_end, options=self.options
        )

    @property
    def _content(self) -> tuple[Any, ...]:
        return self.messages, self.prefill, self.completion, self.reasoning_end, self.options

    @cached_property
    def _last_turns(self) -> dict[str, int]:
        return {message.role: turn for turn, message in enumerate(self.messages)}

    @cached_property
    def _digest(self) -> str:
        if self.is_prompt:
            return digest([self.system, self.user, self.completion])
        messages = [list(one) if one.is_plain else one.as_openai() for one in self.messages]
        rare = [self.reasoning_end, self.options] if self.reasoning_end or self.options else []
        return digest([messages, self.prefill, self.completion, *rare])


def _spliced(text: str, edit: Edit) -> str:
    return text[: edit.start] + edit.replacement + text[edit.end :]


@dataclass(frozen=True, eq=False)
class Prompt(Conversation):
    """The simplest conversation. `system=None` sends no system turn; "" sends an empty one."""

    system: str | None
    user: str
    completion: str | None = None

    @cached_property
    def messages(self) -> tuple[Message, ...]:  # type: ignore[override]
        user = Message("user", self.user)
        return (user,) if self.system is None else (Message("system", self.system), user)

    def edited(self, edit: Variant) -> Self:
        # An edit of an absent system prompt writes one.
        if self.system is None and any(one.role == "system" for one in edits_of(edit)):
            return self.with_system("").edited(edit)
        return super().edited(edit)

    def _with(self, messages: list[Message], prefill: str, reasoning_end: int) -> Self:
        texts = {message.role: message.text for message in messages}
        return replace(self, system=texts.get("system"), user=texts["user"])
