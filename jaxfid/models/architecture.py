"""A decoder described as plain values: each layer has a mixer, an MLP, and norms around them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfid.core import Note


class Rotation(NamedTuple):
    """It turns a head's first `2 * half` numbers. `query_scale` multiplies whole queries."""

    cos: Float[Array, "tokens half"]
    sin: Float[Array, "tokens half"]
    query_scale: Float[Array, " tokens"] | None = None


@dataclass(frozen=True)
class Rope:
    """Rotary positions: how fast each pair of a head's numbers turns."""

    theta: float
    kind: str = "default"
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 0
    #: Multiplies the rotated parts of queries and keys.
    attention_factor: float = 1.0
    #: YaRN keeps waves that turn `beta_fast` times in training, and slows those below `beta_slow`.
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    #: LongRoPE slows each wave by its own factor.
    short_factor: tuple[float, ...] = ()
    #: Queries grow by this times the logarithm of how many trained lengths lie before them.
    query_growth: float = 0.0

    @property
    def longest(self) -> int | None:
        """In a longer sequence, LongRoPE turns all tokens otherwise, so no prefix can be shared."""
        return self.original_max_position_embeddings if self.kind == "longrope" else None

    def frequencies(self, head_size: int) -> Float[np.ndarray, " half"]:
        turned = int(head_size * self.partial_rotary_factor)
        if self.kind == "proportional":
            # The whole head's waves, of which the slowest stand still.
            moving = np.arange(head_size // 2) < turned // 2
            return self._waves(head_size) * moving / np.float32(self.factor)
        plain = self._waves(turned)
        if self.kind == "longrope":
            return plain / np.array(self.short_factor, np.float32)
        if self.kind not in ("llama3", "yarn"):
            return plain / np.float32(self.factor)
        # Both slow the long waves, keep the short ones, and blend between them.
        kept = self._kept_by_yarn(turned) if self.kind == "yarn" else self._kept_by_llama(plain)
        return ((1 - kept) * plain / self.factor + kept * plain).astype(np.float32)

    def rotation(self, positions: Int[Array, " tokens"], head_size: int) -> Rotation:
        angles = positions[:, None].astype(jnp.float32) * self.frequencies(head_size)
        cos, sin = jnp.cos(angles) * self.attention_factor, jnp.sin(angles) * self.attention_factor
        if not self.query_growth:
            return Rotation(cos, sin)
        lengths = jnp.maximum(positions, 0) // self.original_max_position_embeddings
        return Rotation(cos, sin, 1 + self.query_growth * jnp.log1p(lengths.astype(jnp.float32)))

    def _kept_by_llama(self, waves: Float[np.ndarray, " half"]) -> Float[np.ndarray, " half"]:
        turns = self.original_max_position_embeddings * waves / (2 * math.pi)
        span = self.high_freq_factor - self.low_freq_factor
        return np.clip((turns - self.low_freq_factor) / span, 0, 1)

    def _kept_by_yarn(self, size: int) -> Float[np.ndarray, " half"]:
        def pair_that_turns(times: float) -> float:
            radians = self.original_max_position_embeddings / (2 * math.pi * times)
            return size / 2 * math.log(radians, self.theta)

        first, last = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        return 1 - np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)

    def _waves(self, size: int) -> Float[np.ndarray, " half"]:
        return 1 / np.float32(self.theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)


def rotated(
    x: Float[Array, "tokens heads head_size"], rotation: Rotation
) -> Float[Array, "tokens heads head_size"]:
    cos, sin, half = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
    first, second, still = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1)


@dataclass(frozen=True)
class Attention:
    """A mixer: causal softmax attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    #: How many tokens back it sees.
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    #: Queries and keys are normalised in each head, or over the whole of the heads at once.
    qk_norm: Literal["head", "whole"] | None = None
    value_norm: bool = False
    #: Scores become cap * tanh(score / cap).
    cap: float | None = None
    #: Each head has one more score, which takes a share of the weight and adds nothing.
    sinks: bool = False
    #: A sigmoid of the layer's input scales what the heads return.
    gated: bool = False
    #: The values are the keys, before their norm and rotation.
    keys_as_values: bool = False
    #: The earlier layer whose keys and values it uses, having none of its own.
    lender: int | None = None

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class DeltaRule:
    """A recurrent mixer: a causal convolution of `taps` tokens, and then the gated delta rule."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    activation: str

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """For each key head: its query, its key and its group's values."""
        return 2 * self.key_size + self.group * self.value_size


@dataclass(frozen=True)
class Dense:
    """An MLP. With a `limit`, it has gpt-oss's clipped gate, whose sigmoid has this `slope`."""

    width: int
    activation: str
    gated: bool = True
    bias: bool = False
    limit: float | None = None
    slope: float = 1.0


@dataclass(frozen=True)
class Experts:
    """An MLP: a router sends each token to `active` of `count` gated MLPs."""

    each: Dense
    count: int
    active: int
    #: Whether the shares of a token's experts are made to add up to one.
    renormalised: bool = True
    #: One more MLP, which every token takes under a sigmoid gate.
    shared: Dense | None = None


@dataclass(frozen=True)
class DenseAndExperts:
    """An MLP: the sum of two, each between norms of its own. The router has a norm too."""

    dense: Dense
    experts: Experts


Mixer = Attention | DeltaRule
Mlp = Dense | Experts | DenseAndExperts

#: Where a layer's norms stand: before the mixer and the MLP, after them, or both.
BEFORE = frozenset({"attention_norm", "mlp_norm"})
AFTER = frozenset({"output_norm", "down_norm"})
AROUND = BEFORE | AFTER


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: Mlp
    norms: frozenset[str] = BEFORE
    #: The MLP reads the layer's input, as the mixer does.
    parallel: bool = False
    #: A learned number scales the whole residual at the end.
    rescaled: bool = False

    @property
    def experts(self) -> Experts | None:
        mlp = self.mlp.experts if isinstance(self.mlp, DenseAndExperts) else self.mlp
        return mlp if isinstance(mlp, Experts) else None


@dataclass(frozen=True)
class LayerInputs:
    """Each layer has a small embedding of the token, and adds it through a gate after its MLP."""

    width: int
    activation: str


@dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    context: int
    tied: bool
    norm_epsilon: float
    #: Norms are LayerNorms with a bias, in place of RMSNorms.
    layer_norm: bool = False
    gain_offset: float = 0.0
    embedding_scale: float = 1.0
    learned_positions: bool = False
    #: Logits become cap * tanh(logit / cap).
    logit_cap: float | None = None
    layer_inputs: LayerInputs | None = None

    @property
    def has_recurrence(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @property
    def attentions(self) -> list[Attention]:
        """The mixers of the layers that have attention weights."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    def caveats(self) -> Iterator[Note]:
        """What a reader of this model's signals must know."""
        if self.has_recurrence:
            yield Note(
                "partial_attention",
                f"its attention signals come from its attention layers ({len(self.attentions)} of "
                f"{len(self.layers)}), and miss what the recurrent layers pass on; DLA counts "
                "both kinds as attention",
            )
        if any(attention.sinks for attention in self.attentions):
            yield Note(
                "attention_sinks",
                "its heads give some weight to a sink, so mean and max attention are shares of "
                "less than one",
            )
        if self.logit_cap:
            yield Note(
                "capped_logits",
                f"its logits are soft-capped at {self.logit_cap:g}: log-odds and attributions are "
                "exact, but the lens, DLA and the other signals along the readout direction are "
                "taken before the cap, and do not add up to them",
            )
