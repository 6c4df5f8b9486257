"""Where each of the decoder's weights lies in a Hugging Face checkpoint."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from jaxfid.models.architecture import DecoderConfig
from jaxfid.models.decoder import weights_of
from jaxfid.models.family import Stored, all_families
from jaxfid.models.parts.basic import Weight

_PREFIXES = re.compile(r"^((model|transformer|language_model|gpt_neox)\.)+")

#: A buffer that holds no learned value, and the parts of a multimodal model that text never meets.
NOT_FOR_TEXT = re.compile(
    r"rotary_emb\.inv_freq$|^(vision_tower|vision_embedder|visual|audio_tower"
    r"|multi_modal_projector|embed_vision|embed_audio)\."
)


@dataclass(frozen=True)
class Spot:
    """The tensor of this `shape` that holds a weight. If `stacked`, each expert has its own.

    In a tensor that holds several weights, `outputs` are the places of this one's.
    """

    keys: tuple[str, ...]
    shape: tuple[int, ...]
    stacked: bool
    transposed: bool
    outputs: Int[np.ndarray, " _outputs"] | None

    @property
    def output_axis(self) -> int:
        return -2 if self.transposed else -1


def key_of(name: str) -> str:
    """A tensor's name, less the prefixes that depend on the class that saved it."""
    return _PREFIXES.sub("", name)


def stored_name(name: str, config: DecoderConfig) -> str:
    """The key of the tensor that usually holds a weight."""
    return _spellings(name, config)[0].name


def spots_of(config: DecoderConfig) -> dict[str, list[Spot]]:
    """For each weight, the spots that checkpoints of its family may have it in."""
    weights = weights_of(config)
    spellings = {name: _spellings(name, config) for name in weights}
    sharing: dict[Stored, dict[str, Weight]] = defaultdict(dict)
    for name, ways in spellings.items():
        for stored in ways:
            sharing[stored][name] = weights[name]
    return {
        name: [_spot(name, stored, sharing[stored]) for stored in ways]
        for name, ways in spellings.items()
    }


def _spellings(name: str, config: DecoderConfig) -> list[Stored]:
    names, before, after = all_families()[config.family].names, "", ""
    if name.startswith("blocks."):
        _, number, name = name.split(".", 2)
        before = f"{names['blocks']}.{number}."
    if name not in names:
        name, kind = name.rsplit(".", 1)
        after = f".{kind}"
    given = names[name]
    ways = given if isinstance(given, tuple) else (given,)
    stored = (Stored(way) if isinstance(way, str) else way for way in ways)
    return [replace(one, name=before + one.name + after) for one in stored]


def _spot(name: str, stored: Stored, sharing: dict[str, Weight]) -> Spot:
    weight, outputs = sharing[name], None
    sizes = [one.shape[-1] for one in sharing.values()]
    if len(sharing) > 1:
        turns = weight.shape[-1] // weight.split_unit if stored.interleaved else 1
        owners = np.tile(np.repeat(range(len(sizes)), [size // turns for size in sizes]), turns)
        outputs = np.flatnonzero(owners == list(sharing).index(name))
    shape = (*weight.shape[:-1], sum(sizes))
    transposed = name.endswith(".weight") and len(shape) > 1 and not stored.inputs_first
    if transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    if "{}" in stored.name:
        keys = tuple(map(stored.name.format, range(shape[0])))
        return Spot(keys, shape[1:], True, transposed, outputs)
    return Spot((stored.name,), shape, False, transposed, outputs)
