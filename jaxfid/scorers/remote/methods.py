"""Chooses how a model's labels are read: from the first token, along the path, or by sampling."""

import re

from jaxfid.config.api import ApiSettings
from jaxfid.core import Readout
from jaxfid.core.errors import JaxfidError

#: No tokenizer has one token for two words.
_SEVERAL_WORDS = re.compile(r"[^\W_][\s_/-]+[^\W_]")


def method_of(name: str, api: ApiSettings, readout: Readout, from_version_1: bool) -> str:
    """One of `api.readout`, but never `auto`. With `first_token`, api.continuation has its say.

    `from_version_1`: version 1.0.0 stored first tokens for these labels, so they are paid for.
    """
    if api.readout == "first_token" and readout.reply_field:
        raise JaxfidError(
            f"The first token of a JSON reply is not its label. Set api.readout=path or sample "
            f"for {name}, or leave out task.reply_field."
        )
    if api.readout == "path" and not readout.labels:
        raise JaxfidError(
            f"api.readout=path reads labels, and this task has none. Leave it out for {name}."
        )
    if api.readout != "auto":
        return api.readout
    by_path = readout.reply_field or (has_long_labels(readout) and not from_version_1)
    return "path" if by_path else "first_token"


def has_long_labels(readout: Readout) -> bool:
    texts = () if readout.options else readout.stems or readout.labels
    return any(map(_SEVERAL_WORDS.search, texts))
