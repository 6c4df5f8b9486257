"""What is stored of one served model: its replies, and what its calls have shown of the server."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from jaxfid.scorers.remote.provider import Json, Response
from jaxfid.store.atomic import read_json, write_json
from jaxfid.store.earlier import profile_in, write_order
from jaxfid.store.replies import Replies


@dataclass
class Profile:
    """What calls have shown of a server, so that no later run pays to find it out again."""

    #: The most replies that it has given to one call.
    most_given: int = 1
    #: The numbers of replies to one call that it has refused or ignored.
    refused_choices: set[int] = field(default_factory=set)
    #: The keys of the conversations on which it has failed while it answered others.
    failed_rows: set[str] = field(default_factory=set)
    #: How it has said that requests must be sent.
    needs: set[str] = field(default_factory=set)
    #: By `Client.asking` and a conversation's key: whether its vocabulary joins the completion to
    #: the prefill's word.
    joined: dict[str, bool] = field(default_factory=dict)

    # By `Client.asking`.
    #: True if its token counts show that it carries a prefill on; False if they show nothing.
    continues_prefills: dict[str, bool] = field(default_factory=dict)
    #: Its count of the tokens of a very short prompt.
    control_tokens: dict[str, int | None] = field(default_factory=dict)
    #: With the reader's `method` after a colon: such requests have had a usable reply.
    worked: set[str] = field(default_factory=set)

    # By the reader's `key`.
    #: Some reply has held a label.
    labelled: set[str] = field(default_factory=set)
    #: The sampling parameters that are pinned.
    pinned: dict[str, list[str]] = field(default_factory=dict)
    #: The output tokens of the first replies, and their number.
    lengths: dict[str, list[int]] = field(default_factory=dict)
    #: With the period after a colon: what the last check for a change found.
    checks: dict[str, Json] = field(default_factory=dict)

    @classmethod
    def from_json(cls, content: Json) -> "Profile":
        kinds = {name: type(default) for name, default in vars(cls()).items()}
        return cls(**{name: kinds[name](content[name]) for name in kinds.keys() & content.keys()})

    def to_json(self) -> Json:
        fields = vars(self).items()
        return {name: sorted(value) if isinstance(value, set) else value for name, value in fields}


class ReplyCache:
    """Replies by their request's key. One that is asked for again is added, and the old stays."""

    def __init__(self, log: Replies) -> None:
        self._log, self._profile_path = log, log.folder / "profile.json"
        self.profile = self._read_profile()

    def __contains__(self, key: str) -> bool:
        return key in self._log

    def __getitem__(self, key: str) -> Response:
        stored = self._log.newest(key)
        headers = stored.get("headers", {})
        received, pinned = headers.get("received", ""), headers.get("pinned", "").split()
        return Response(stored["status"], stored["body"], received=received, pinned=tuple(pinned))

    def add(self, key: str, response: Response) -> None:
        self._log.add(key, _as_stored(response))

    def set_aside(self, response: Response) -> Response:
        """Keeps a reply that was paid for, where it answers no request."""
        self._trials[uuid.uuid4().hex] = _as_stored(response)
        return response

    def arrival(self, key: str) -> tuple[str, str, tuple[float, int]]:
        """Sorts the newest reply last."""
        response = self[key]
        return response.received, response.served.date, write_order(self._log, key)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Takes in what other jobs have stored. The profile may be changed only in here."""
        with self._log.exclusively():
            self.profile = self._read_profile()
            try:
                yield
            finally:
                if (content := self.profile.to_json()) != read_json(self._profile_path):
                    write_json(self._profile_path, content)

    @cached_property
    def _trials(self) -> Replies:
        return Replies(self._log.folder / "trials")

    def _read_profile(self) -> Profile:
        content = read_json(self._profile_path)
        return Profile.from_json(content if isinstance(content, dict) else profile_in(self._log))


def _as_stored(response: Response) -> Json:
    # As headers, since a reader of format 1 accepts no other field.
    headers = {"received": response.received, "pinned": " ".join(response.pinned)}
    return {"status": response.status, "body": response.body, "headers": headers}
