"""Grouped products against each token's own experts, worked out in NumPy."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jaxfid.config.settings import MeshSettings
from jaxfid.engine import routing
from jaxfid.engine.placement import Placement
from jaxfid.models.architecture import Dense
from jaxfid.models.parts.mlp import Bank, Routes
from jaxfid.runtime.devices import make_mesh

TOKENS, COUNT, ACTIVE, WIDTH, HIDDEN = 150, 20, 3, 6, 5


def chosen(skew, tokens=TOKENS, count=COUNT, active=ACTIVE):
    """At a large `skew`, every token takes the same experts."""
    scores = np.random.default_rng(0).normal(size=(tokens, count)) + skew * np.arange(count) / count
    return np.argsort(scores)[:, -active:].astype(np.int32)


@cache
def dispatch_on(platform):
    placement = Placement(make_mesh(MeshSettings(1, 1)), "float32", platform)
    return jax.jit(partial(routing.dispatch, placement=placement), static_argnums=1)


@pytest.mark.parametrize("skew", [0, 4, -1000, 1000])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_no_token_is_dropped_however_uneven_the_routing(platform, skew):
    normal, experts = np.random.default_rng(1).normal, chosen(skew)
    gate, up = normal(size=(2, COUNT, WIDTH, HIDDEN))
    down, x = normal(size=(COUNT, HIDDEN, WIDTH)), normal(size=(TOKENS, WIDTH))
    shares, x[9] = normal(size=experts.shape), np.nan
    arrays = (Bank(gate, up, down, None, None), x, Routes(experts, shares))
    bank, rows, routes = jax.tree.map(jnp.asarray, arrays)
    found = dispatch_on(platform)(bank, Dense(HIDDEN, "silu"), rows, routes)
    opened, raised = (np.einsum("tw,tawh->tah", x, part[experts]) for part in (gate, up))
    expected = np.einsum("ta,tah,tahw->tw", shares, opened * expit(opened) * raised, down[experts])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("skew", [0, 4])
@pytest.mark.parametrize(("platform", "tokens", "most"), [("cpu", 1024, 1.2), ("gpu", 8192, 1.5)])
def test_the_rows_multiplied_are_near_those_routed(platform, tokens, most, skew):
    """All 128 experts on every token would be 16 times as many."""
    experts = chosen(skew, tokens, 128, 8)
    lengths, members = routing.sizes(tokens, 8, 128, platform)
    tiles = jax.jit(routing.tiles_of, static_argnums=(1, 2, 3))(experts, 128, lengths[-1], members)
    filled = np.asarray(tiles.filled).ravel()
    taken = filled if platform == "gpu" else filled[filled > 0]
    assert filled.sum() == experts.size
    assert np.take(lengths, np.searchsorted(lengths, taken)).sum() <= most * experts.size
