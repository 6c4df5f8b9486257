"""What a model is asked, and the keys that name it in the store."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

from jaxfid.errors import JaxfidError
from jaxfid.records.hashing import digest
from jaxfid.records.variant import Edit, Segment, Variant, edits_of


class Message(NamedTuple):
    role: str
    text: str


class Conversation:
    """Messages of any role, in order. `prefill` starts the reply, and `completion` is scored in it.

    `system` and `user` are the last messages of those roles.
    """

    system: str | None
    user: str
    completion: str | None
    prefill: str = ""

    def __init__(
        self, messages: Iterable[tuple[str, str]], prefill: str = "", completion: str | None = None
    ) -> None:
        self.messages = tuple(Message(*message) for message in messages)
        self.prefill, self.completion = prefill, completion
        last = dict(self.messages)
        self.system, self.user = last.get("system"), last.get("user", "")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    def __repr__(self) -> str:
        return f"Conversation{self._content!r}"

    @property
    def is_prompt(self) -> bool:
        """Whether a `Prompt` can hold it."""
        roles = [message.role for message in self.messages]
        return roles in (["user"], ["system", "user"]) and not self.prefill

    @property
    def dialogue(self) -> tuple[Message, ...]:
        """The messages apart from the system's: what tells one row of a task from another."""
        return tuple(message for message in self.messages if message.role != "system")

    @property
    def length(self) -> int:
        """The characters of the dialogue."""
        return sum(len(message.text) for message in self.dialogue)

    def message(self, role: str) -> str:
        """The last message of a role; empty if there is none."""
        return dict(self.messages).get(role, "")

    def turn_of(self, edit: Edit) -> int | None:
        """The index of the message that an edit is in, if there is such a message."""
        if edit.turn is None:
            return self._last_turns.get(edit.role)
        exists = 0 <= edit.turn < len(self.messages) and self.messages[edit.turn].role == edit.role
        return edit.turn if exists else None

    def edit(self, segment: Segment, replacement: str = "") -> Edit:
        """The edit that puts `replacement` in a segment's place."""
        role = self.messages[segment.turn].role
        turn = None if self._last_turns[role] == segment.turn else segment.turn
        return Edit(role, segment.start, segment.end, replacement, turn)

    def edited(self, edit: Variant) -> Self:
        if not (edits := edits_of(edit)):
            return self
        messages = list(self.messages)
        # From the end, so that each edit's offsets still hold when it is made.
        for turn, one in reversed(self._placed(edits)):
            role, text = messages[turn]
            messages[turn] = Message(role, text[: one.start] + one.replacement + text[one.end :])
        return self._with(messages)

    def with_system(self, system: str) -> Self:
        """The same dialogue under another system prompt."""
        return self._with([Message("system", system), *self.dialogue])

    def key(self, edit: Variant = None) -> str:
        """Names this conversation, or one variant of it, by content."""
        if not (edits := edits_of(edit)):
            return self._digest
        return f"{self._digest}:" + "+".join(sorted(map(self._edit_key, edits)))

    def _edit_key(self, edit: Edit) -> str:
        place = edit.role[0] if self.is_prompt else f"{self.turn_of(edit)}."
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

    def _with(self, messages: list[Message]) -> Self:
        return type(self)(messages, self.prefill, self.completion)

    @property
    def _content(self) -> tuple[tuple[Message, ...], str, str | None]:
        return self.messages, self.prefill, self.completion

    @cached_property
    def _last_turns(self) -> dict[str, int]:
        return {message.role: turn for turn, message in enumerate(self.messages)}

    @cached_property
    def _digest(self) -> str:
        if self.is_prompt:
            return digest([self.system, self.user, self.completion])
        return digest(self._content)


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

    @property
    def is_prompt(self) -> bool:
        return True

    def edited(self, edit: Variant) -> Self:
        # An edit of an absent system prompt writes one.
        if self.system is None and any(one.role == "system" for one in edits_of(edit)):
            return self.with_system("").edited(edit)
        return super().edited(edit)

    def _with(self, messages: list[Message]) -> Self:
        texts = dict(messages)
        return replace(self, system=texts.get("system"), user=texts["user"])
