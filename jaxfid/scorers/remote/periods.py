"""A model's replies fall into periods. Each `api.refresh=true` ends one and starts the next."""

import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from jaxfid.config.api import ApiSettings
from jaxfid.core.errors import JaxfidError, counted
from jaxfid.store.atomic import read_json, write_json

log = logging.getLogger(__name__)


class _Found(NamedTuple):
    """The newest period as a run found it, and whether its refresh was interrupted."""

    newest: int
    unfinished: bool


class Periods:
    """`folder` holds the endpoint's replies. The record is a file of its own, and quick to read."""

    def __init__(self, name: str, api: ApiSettings, folder: Path) -> None:
        self._name, self._api, self._record = name, api, folder / "periods.json"
        self._chosen: int | None = None
        #: Whether this run asks for every reply again.
        self.renews = api.refresh is True
        self._held = self._finished = False

    @cached_property
    def _found(self) -> _Found:
        match read_json(self._record):
            case {"newest": int(newest), "unfinished": bool(unfinished)}:
                return _Found(newest, unfinished)
        # With no reply yet, a refresh has no period to end.
        return _Found(1, unfinished=not any(self._record.parent.glob("*.log")))

    @property
    def newest(self) -> int:
        """With the one that this run starts."""
        newest, unfinished = self._found
        return newest + 1 if self.renews and not unfinished else newest

    @property
    def current(self) -> int:
        if (asked := self._api.period) and asked > self.newest:
            raise JaxfidError(
                f"api.period is {asked}, and the store has {counted(self.newest, 'period')} of "
                f"{self._name}. api.refresh=true starts the next."
            )
        return asked or self._chosen or self.newest

    @property
    def is_open_to_choice(self) -> bool:
        return self.newest > 1 and not self._api.period and not self.renews

    def choose(self, held_in: Callable[[int], int]) -> None:
        """The period that holds the most of a run, or the newest of those."""
        if self.is_open_to_choice:
            self._chosen = max(range(self.newest, 0, -1), key=held_in)

    def begin(self) -> None:
        """Until `finish`, another refresh carries this one on, and pays for nothing twice."""
        if self._is_refreshing and read_json(self._record) != self._state(unfinished=True):
            write_json(self._record, self._state(unfinished=True))
            if self.newest > 1:
                log.info(
                    "%s: the new replies are period %d. The earlier ones stay, under api.period.",
                    self._name,
                    self.newest,
                )

    def finish(self) -> None:
        resumed = self._api.period == self.newest and self._record.exists()
        self._finished = self._is_refreshing or resumed
        if self._finished and not self._held:
            write_json(self._record, self._state(unfinished=False))

    def hold(self) -> None:
        """Puts off `finish` until `release`, since other models or tasks may yet fail."""
        self._held = True

    def release(self) -> None:
        self._held = False
        if self._finished:
            self.finish()

    def notes(self) -> list[str]:
        if self._is_refreshing and self._found.unfinished and self.newest > 1:
            return [
                f"api.refresh carried on period {self.newest}, whose first run did not finish, and "
                "kept that run's replies"
            ]
        if self.newest == 1 or self._api.period:
            return []
        why = "" if self.current == self.newest else ", which holds the most of this run"
        return [
            f"its replies are those of period {self.current} of {self.newest}{why}; api.period "
            "chooses another"
        ]

    @property
    def _is_refreshing(self) -> bool:
        return self.renews and self.current == self.newest

    def _state(self, unfinished: bool) -> dict[str, int | bool]:
        return {"newest": self.newest, "unfinished": unfinished}
