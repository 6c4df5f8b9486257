"""Checks jaxfid's jaxtyping annotations on every call, for as long as the tests run.

Only arrays are checked: mypy covers the other types, and many tests pass wrong ones on purpose.
"""

from dataclasses import is_dataclass
from typing import get_args

import jaxtyping
from beartype import beartype

_jaxtyped = jaxtyping.jaxtyped


def _holds_an_array(hint):
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return True
    return any(map(_holds_an_array, get_args(hint)))


def _checked(target):
    function = target.__init__ if is_dataclass(target) else target
    if isinstance(function, type):
        return target
    arrays = {
        name: hint for name, hint in function.__annotations__.items() if _holds_an_array(hint)
    }
    if not arrays:
        return target
    function.__annotations__ = arrays
    return _jaxtyped(typechecker=beartype)(target)


def check_shapes():
    """Call this before jaxfid is imported."""
    # The hook decorates everything with `jaxtyping.jaxtyped`, which would slow every call down.
    jaxtyping.jaxtyped = lambda typechecker: _checked
    jaxtyping.install_import_hook("jaxfid", None)
