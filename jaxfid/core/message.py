"""One turn of a conversation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

SYSTEM_ROLES = ("system", "developer")


class ToolCall(NamedTuple):
    """`arguments` is JSON text, as in OpenAI's format."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    """It unpacks as `role, text`. Only the text is ever segmented or edited."""

    role: str
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    #: For a tool's result: the call that it answers.
    tool_call_id: str | None = None
    name: str | None = None

    def __iter__(self) -> Iterator[str]:
        return iter((self.role, self.text))

    @property
    def is_plain(self) -> bool:
        """Whether the role and the text are all that it holds."""
        return not self.tool_calls and self.tool_call_id is None and self.name is None

    def with_text(self, text: str) -> "Message":
        return Message(self.role, text, self.tool_calls, self.tool_call_id, self.name)

    def as_openai(self) -> dict[str, Any]:
        """The message in OpenAI's format."""
        fields: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.tool_calls:
            fields["content"] = self.text or None
            fields["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id_, name, arguments in self.tool_calls
            ]
        if self.tool_call_id is not None:
            fields["tool_call_id"] = self.tool_call_id
        if self.name is not None:
            fields["name"] = self.name
        return fields
