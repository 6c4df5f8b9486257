"""Checks of one setting's value."""

from jaxfid.core.errors import JaxfidError, unknown


def one_of(key: str, value: object, *choices: str) -> None:
    if value is not None and value not in choices:
        raise unknown(key, value, choices)


def at_least(key: str, value: float | None, least: float) -> None:
    if value is not None and not value >= least:
        raise JaxfidError(f"{key} is {value}; it must be at least {least}.")
