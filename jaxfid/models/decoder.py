"""The decoder: a block of parts for each layer, between the embedding and the unembedding."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxfid.models.architecture import Attention, DecoderConfig, Layer, LayerInputs
from jaxfid.models.parts.attention import AttentionMixer
from jaxfid.models.parts.basic import (
    ACTIVATIONS,
    Maker,
    Norm,
    Supply,
    Weight,
    capped,
    normed,
    product,
)
from jaxfid.models.parts.delta_rule import DeltaMixer
from jaxfid.models.parts.mlp import Dispatch, mlp_of


class Unfinished(NamedTuple):
    """A layer up to its mixing. The rest of it takes each token by itself."""

    residual: Float[Array, "tokens width"]
    mixed: Float[Array, "tokens mixed"]
    layer_input: Float[Array, "tokens small"] | None = None


class Halves(NamedTuple):
    """The residual after a layer's mixer, and after its MLP."""

    middle: Float[Array, "tokens width"]
    final: Float[Array, "tokens width"]


class LayerInputGate(nnx.Module):
    def __init__(self, make: Maker, kind: LayerInputs) -> None:
        self.activation = kind.activation
        self.gate = make.widening("input_gate", kind.width)
        self.output = make.narrowing("input_output", kind.width)
        self.norm = make.norm("input_norm")

    def __call__(
        self,
        residual: Float[Array, "tokens width"],
        given: Float[Array, "tokens small"],
        dtype: str,
    ) -> Float[Array, "tokens width"]:
        opened = ACTIVATIONS[self.activation](self.gate(residual, dtype))
        return self.norm(self.output(opened * given, dtype))


class Block(nnx.Module):
    """The engine has the mixer project `mixer_input`, mixes the tokens, and calls `complete`."""

    def __init__(self, make: Maker, layer: Layer) -> None:
        def norm(name: str) -> Norm | None:
            return make.norm(name) if name in layer.norms else None

        kind, inputs, self.parallel = layer.mixer, make.config.layer_inputs, layer.parallel
        self.mixer_norm = norm("attention_norm")
        self.mixer = (
            AttentionMixer(make, kind) if isinstance(kind, Attention) else DeltaMixer(make, kind)
        )
        self.output_norm = norm("output_norm")
        self.mlp_norm = norm("mlp_norm")
        self.mlp = mlp_of(make, layer.mlp)
        self.down_norm = norm("down_norm")
        self.input_gate = LayerInputGate(make, inputs) if inputs else None
        self.scale = make.weight("scale", Weight((1,))) if layer.rescaled else None

    def mixer_input(self, residual: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        return normed(self.mixer_norm, residual)

    def complete(self, unfinished: Unfinished, dtype: str, dispatch: Dispatch) -> Halves:
        residual, mixed, layer_input = unfinished
        update = self.mixer.update(self.mixer_input(residual), mixed, dtype)
        middle = residual + normed(self.output_norm, update)
        x = normed(self.mlp_norm, residual if self.parallel else middle)
        final = middle + normed(self.down_norm, self.mlp(x, dtype, dispatch))
        if self.input_gate is not None and layer_input is not None:
            final += self.input_gate(final, layer_input, dtype)
        return Halves(middle, final if self.scale is None else final * self.scale[...])


class LayerEmbedding(nnx.Module):
    def __init__(self, make: Maker, kind: LayerInputs) -> None:
        self.size, total = kind.width, kind.width * len(make.config.layers)
        self.table = make.weight("layer_embedding", Weight((make.config.vocabulary, total), 0))
        self.projection = make.widening("layer_projection", total, kind.width)
        self.norm = make.norm("layer_projection_norm", kind.width)

    def __call__(
        self, tokens: Int[Array, " tokens"], embedded: Float[Array, "tokens width"], dtype: str
    ) -> Float[Array, "layers tokens small"]:
        shape = (len(tokens), -1, self.size)
        looked_up = self.table[...][tokens].astype(jnp.float32).reshape(shape) * self.size**0.5
        projected = self.projection(embedded, dtype).reshape(shape) * embedded.shape[1] ** -0.5
        return ((looked_up + self.norm(projected)) * 2**-0.5).swapaxes(0, 1)


class Ends(nnx.Module):
    """Everything outside the blocks: the embeddings, the final norm and the unembedding."""

    def __init__(self, make: Maker) -> None:
        config = make.config
        # Models that differ only in their layers then share compiled programs.
        self.config = replace(config, layers=(), family="", context=0)
        table = Weight((config.vocabulary, config.width), 0)
        self.embedding = make.weight("embedding", table)
        self.positions = (
            make.weight("positions", Weight((config.context, config.width)))
            if config.learned_positions
            else None
        )
        inputs = config.layer_inputs
        self.layer_embedding = LayerEmbedding(make, inputs) if inputs else None
        self.norm = make.norm("final_norm")
        self.untied = None if config.tied else make.weight("unembedding", table)

    @property
    def unembedding(self) -> Float[Array, "vocabulary width"]:
        return (self.embedding if self.untied is None else self.untied)[...]

    def embed(
        self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"]
    ) -> Float[Array, "tokens width"]:
        x = self.embedding[...][tokens].astype(jnp.float32) * self.config.embedding_scale
        return x if self.positions is None else x + self.positions[...][positions]

    def layer_inputs(
        self, tokens: Int[Array, " tokens"], embedded: Float[Array, "tokens width"], dtype: str
    ) -> list[Float[Array, "tokens small"]]:
        """One for each layer, or none at all."""
        part = self.layer_embedding
        return [] if part is None else list(part(tokens, embedded, dtype))

    def logits(self, normalised: Float[Array, "rows width"]) -> Float[Array, "rows vocabulary"]:
        return capped(product("rw,vw->rv", normalised, self.unembedding), self.config.logit_cap)


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, supply: Supply) -> None:
        self.config, make = config, Maker(supply, config)
        self.ends = Ends(make)
        self.blocks = nnx.List(
            [Block(make.within(f"blocks.{at}"), layer) for at, layer in enumerate(config.layers)]
        )


@lru_cache(16)
def weights_of(config: DecoderConfig) -> Mapping[str, Weight]:
    """Every weight that the architecture has, by name."""
    weights: dict[str, Weight] = {}

    def note(name: str, weight: Weight) -> jax.ShapeDtypeStruct:
        weights[name] = weight
        return jax.ShapeDtypeStruct(weight.shape, jnp.float32)

    Decoder(config, note)
    return weights
