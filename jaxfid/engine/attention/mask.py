"""Which keys each token sees, and what attention gives back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxfid.engine.tree import Layout

#: Finite, so that a block of keys that a token does not see yields no NaN.
HIDDEN = -1e30


class QueryPlaces(NamedTuple):
    """Each token's own slot, and the earliest position inside its sliding window."""

    slot: Int[Array, "*tokens"]
    earliest: Int[Array, "*tokens"]


class KeyPlaces(NamedTuple):
    """As in `Layout`."""

    positions: Int[Array, "*slots"]
    since: Int[Array, "*slots"]
    until: Int[Array, "*slots"]


class Mask(NamedTuple):
    tokens: QueryPlaces
    slots: KeyPlaces

    @property
    def visible(self) -> Bool[Array, "*batch tokens slots"]:
        tokens = QueryPlaces(*(part[..., :, None] for part in self.tokens))
        return sees(tokens, KeyPlaces(*(part[..., None, :] for part in self.slots)))

    def in_tiles(self, tile: int) -> "Mask":
        return self._replace(tokens=QueryPlaces(*(part.reshape(-1, tile) for part in self.tokens)))

    def at(self, slots: Int[Array, "*batch listed"]) -> "Mask":
        """Of just these slots. No token sees -1."""
        chosen = (jnp.where(slots < 0, 0, part[slots]) for part in self.slots)
        return self._replace(slots=KeyPlaces(*chosen))

    def by_tile(self, tile: int) -> Bool[Array, "tiles slots"]:
        """Whether any of `tile` consecutive tokens may see each slot."""
        (slot, earliest), (positions, since, until) = self.in_tiles(tile)
        on_a_path = (since <= slot[:, -1:]) & (slot[:, :1] < until)
        return on_a_path & (positions >= earliest.min(-1, keepdims=True))

    def listed(
        self, tile: int, most: int
    ) -> tuple[Int[Array, "tiles most"], Int[Array, " tiles"], Int[Array, " tiles"]]:
        """Those slots and then -1, how many they are, and how many of the first all tokens see.

        A tile sees no more than the path to its first token, and itself.
        """
        (slot, earliest), (positions, since, until) = self.in_tiles(tile)
        common = (since <= slot[:, :1]) & (slot[:, -1:] < until)
        common &= positions >= earliest.max(-1, keepdims=True)
        seen = self.by_tile(tile)
        in_order = jnp.concatenate([common, seen & ~common], axis=1)
        places = jax.vmap(lambda row: jnp.flatnonzero(row, size=most, fill_value=-1))(in_order)
        slots = jnp.where(places < len(since), places, places - len(since))
        return slots, seen.sum(-1, dtype=jnp.int32), common.sum(-1, dtype=jnp.int32)


class Attended(NamedTuple):
    """`log_sums` are the softmax's log-denominators, from which any weight can be rebuilt."""

    mixed: Float[Array, "kv_heads tokens group head_size"]
    log_sums: Float[Array, "kv_heads tokens group"]

    def with_sinks(self, sinks: Float[Array, "kv_heads 1 group"] | None) -> "Attended":
        """A sink takes its share of each softmax, and has no value."""
        if sinks is None:
            return self
        log_sums = jnp.logaddexp(self.log_sums, sinks)
        return Attended(self.mixed * jnp.exp(self.log_sums - log_sums)[..., None], log_sums)

    @property
    def by_token(self) -> Float[Array, "tokens mixed"]:
        return self.mixed.swapaxes(0, 1).reshape(self.mixed.shape[1], -1)


def sees(tokens: QueryPlaces, slots: KeyPlaces) -> Bool[Array, "..."]:
    on_path = (slots.since <= tokens.slot) & (tokens.slot < slots.until)
    return on_path & (slots.positions >= tokens.earliest)


def tree_mask(layout: Layout, window: int | None) -> Mask:
    slots = KeyPlaces(*map(jnp.asarray, (layout.positions, layout.since, layout.until)))
    positions = slots.positions[: len(layout.tokens)]
    earliest = jnp.zeros_like(positions) if window is None else positions - window + 1
    return Mask(QueryPlaces(jnp.arange(len(positions)), earliest), slots)
