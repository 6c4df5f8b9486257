"""Models behind an API. The SDKs are imported only when a call has to be made."""

from jaxfid.scorers.remote.budget import Budget, Quote
from jaxfid.scorers.remote.chat import ChatModel
from jaxfid.scorers.remote.scorer import RemoteScorer

__all__ = ["Budget", "ChatModel", "Quote", "RemoteScorer"]
