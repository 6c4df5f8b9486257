"""A decoder described as plain values: each layer has a mixer, an MLP, and norms around them."""

from dataclasses import dataclass
from typing import Literal

from jaxfid.models.rope import Rope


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

    @property
    def caveats(self) -> list[str]:
        """What a reader of this model's signals must know."""
        notes = []
        if self.has_recurrence:
            notes.append(
                f"its attention signals come from its attention layers ({len(self.attentions)} of "
                f"{len(self.layers)}), and miss what the recurrent layers pass on; DLA counts "
                "both kinds as attention"
            )
        if any(attention.sinks for attention in self.attentions):
            notes.append(
                "its heads give some weight to a sink, so mean and max attention are shares of "
                "less than one"
            )
        if self.logit_cap:
            notes.append(
                f"its logits are soft-capped at {self.logit_cap:g}: log-odds and attributions are "
                "exact, but the lens, DLA and the other signals along the readout direction are "
                "taken before the cap, and do not add up to them"
            )
        return notes
