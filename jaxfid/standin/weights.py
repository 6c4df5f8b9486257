"""Tells a model's weights from those that were later trained into the same folder."""

from collections.abc import Mapping

from jaxfid.config.model import WITH_WEIGHTS, ModelSettings
from jaxfid.models.checkpoint import Checkpoint
from jaxfid.scorers.local.fingerprint import weights_hash
from jaxfid.store.store import Store


def changeable(entries: Mapping[str, ModelSettings]) -> dict[str, Checkpoint]:
    """The models that no commit of the hub's names in full."""
    own = {n: Checkpoint.of(one) for n, one in entries.items() if one.provider in WITH_WEIGHTS}
    return {n: one for n, one in own.items() if one.at_hand and (one.adapter or not one.on_hub)}


def weights_of(entries: Mapping[str, ModelSettings], store: Store) -> dict[str, str]:
    return {name: weights_hash(one, store) for name, one in changeable(entries).items()}
