"""What the compiled programs are specialised to, and how they are compiled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from platform import machine
from typing import Any, TypeVar

import jax
from jaxtyping import Array, Int

from jaxfid.models.sharding import AnyMesh, Axis, constrained, replicated

Tree = TypeVar("Tree")

#: Which operations a CPU hands to YNNPACK. By default, it runs a batch of small products on one
#: thread. With none, Eigen takes them, which is the faster for a layer's large products on x86.
_CPU_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"
_FOR_SMALL_PRODUCTS = "LIBRARY_FUSION_TYPE_DOT,LIBRARY_FUSION_TYPE_REDUCE"
_FOR_LARGE_PRODUCTS = "" if machine() in ("x86_64", "AMD64") else _FOR_SMALL_PRODUCTS


@dataclass(frozen=True)
class Placement:
    """`platform` is cpu, gpu or tpu, and `attention` names a module of `engine.attention`."""

    mesh: AnyMesh
    dtype: str
    platform: str
    attention: str = "blocks"

    @property
    def fixed_loops(self) -> bool:
        """A GPU asks the host at every step of a loop, unless the compiler knows its length."""
        return self.platform == "gpu"

    def room_for(self, needed: int, least: int, usual: int = 0) -> int:
        """The length of a list of work. Only a fixed loop pays for the part that is not used."""
        size = least
        while size < (needed if self.fixed_loops else max(needed, usual)):
            size *= 2
        return size

    def loop(
        self,
        steps: Int[Array, ""] | int,
        most: int,
        body: Callable[[Array, Tree], Tree],
        start: Tree,
    ) -> Tree:
        """Runs `body` at least `steps` times. Steps beyond that, up to `most`, must do no harm."""
        return jax.lax.fori_loop(0, most if self.fixed_loops else steps, body, start)

    def head_axis(self, kv_heads: int) -> str | None:
        return None if kv_heads % self.mesh.shape["model"] else "model"

    def split(self, arrays: Tree, *axes: Axis) -> Tree:
        """With no `axes`, every device holds the whole."""
        return jax.tree.map(lambda array: constrained(array, self.mesh, *axes), arrays)

    def each_device(
        self, function: Callable[..., Tree], ins: Any, outs: Any
    ) -> Callable[..., Tree]:
        """`function` on each device's own part. It makes no collective but those that it names."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )

    def replicated(self, arrays: Tree) -> Tree:
        return jax.tree.map(lambda array: replicated(array, self.mesh), arrays)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat:
    """A module as a list of arrays. Flattening one at each call would hold the host up."""

    leaves: list[Array]
    structure: Any = field(metadata={"static": True})


def flattened(modules: Iterable[Any]) -> list[Flat]:
    # Equal structures become one object, which is quick to compare.
    structures: dict[Any, Any] = {}
    parts = map(jax.tree.flatten, modules)
    return [Flat(leaves, structures.setdefault(one, one)) for leaves, one in parts]


@lru_cache(256)
def compiled(
    function: Callable[..., Tree],
    placement: Placement,
    large_products: bool = False,
    donated: int | None = None,
    **static: Any,
) -> Any:
    """The argument at `donated` is overwritten."""

    def program(*arrays: Any) -> Tree:
        whole = (a.structure.unflatten(a.leaves) if isinstance(a, Flat) else a for a in arrays)
        return function(*whole, placement=placement, **static)

    program.__name__ = function.__name__
    library = _FOR_LARGE_PRODUCTS if large_products else _FOR_SMALL_PRODUCTS
    options = _cpu_options(library) if placement.platform == "cpu" else None
    return jax.jit(program, compiler_options=options, donate_argnums=donated)


@cache
def _cpu_options(library: str) -> dict[str, str] | None:
    """The option is experimental, so another release of XLA may not know it."""
    options = {_CPU_LIBRARY: library}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options
