"""Models behind an API. The SDKs are imported only when a call has to be made."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxfid.scorers.remote.budget import Budget, Quote

__all__ = ["Budget", "ChatModel", "Quote", "RemoteScorer"]

#: These bring in most of the package, which a run with no API model need not wait for.
_MODULES = {"ChatModel": "chat", "RemoteScorer": "scorer"}

if TYPE_CHECKING:
    from jaxfid.scorers.remote.chat import ChatModel
    from jaxfid.scorers.remote.scorer import RemoteScorer
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
