"""What a setting may hold. Its annotation says so, as in `Annotated[int, Between(1, 100)]`."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar

from jaxfid.core.errors import JaxfidError, at_least, one_of


@dataclass(frozen=True)
class Between:
    """A setting that multiplies time, memory or calls has a `most`. It lies far above any use,
    and catches a slip before it is paid for."""

    least: float
    most: int | None = None

    def check(self, key: str, value: float) -> None:
        at_least(key, value, self.least)
        if self.most is not None and value > self.most:
            raise JaxfidError(f"{key} is {value:,}; it must be at most {self.most:,}.")


@dataclass(frozen=True, eq=False)
class OneOf:
    choices: Collection[str]

    def check(self, key: str, value: str | list[str]) -> None:
        for item in value if isinstance(value, list) else [value]:
            one_of(key, item, *self.choices)


class Share:
    def check(self, key: str, value: float) -> None:
        if not 0 < value < 1:
            raise JaxfidError(f"{key} is {value}; it must be a share between 0 and 1.")


TOKENS = Between(1, 2**20)
Seed = Annotated[int, Between(0)]


@dataclass
class Section:
    """Checks each setting that is not None."""

    #: What its keys start with, such as "task.".
    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for key, limit in self.limits().items():
            if (value := getattr(self, key)) is not None:
                limit.check(self.prefix + key, value)

    @classmethod
    def limits(cls) -> dict[str, Any]:
        notes = {key.name: getattr(key.type, "__metadata__", ()) for key in fields(cls)}
        return {name: limit for name in notes for limit in notes[name]}
