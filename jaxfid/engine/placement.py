"""What the compiled programs are specialised to, and how they are compiled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import jax
from jaxtyping import Array, Int

from jaxfid.models.parts.basic import SPLIT
from jaxfid.models.sharding import AnyMesh, Axis, constrained, replicated

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Placement:
    """`platform` is cpu, gpu or tpu, and `attention` names a back end of `engine.attention`.

    `arithmetic` is bfloat16, float32, or split: float32 values, multiplied in bfloat16 parts.
    """

    mesh: AnyMesh
    arithmetic: str
    platform: str
    attention: str = "blocks"

    @property
    def dtype(self) -> str:
        """Of the activations that go into products."""
        return "bfloat16" if self.arithmetic == "bfloat16" else "float32"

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
    return [Flat(leaves, structures.setdefault(tree, tree)) for leaves, tree in parts]


@lru_cache(256)
def compiled(
    function: Callable[..., Tree],
    placement: Placement,
    donated: int | None = None,
    attends: bool = False,
    **static: Any,
) -> Any:
    """The argument at `donated` is overwritten."""

    def program(*arrays: Any) -> Tree:
        whole = (a.structure.unflatten(a.leaves) if isinstance(a, Flat) else a for a in arrays)
        with jax.default_matmul_precision(SPLIT if placement.arithmetic == "split" else None):
            return function(*whole, placement=placement, **static)

    program.__name__ = function.__name__
    return jax.jit(program, compiler_options=_options(placement, attends), donate_argnums=donated)


def _options(placement: Placement, attends: bool) -> dict[str, Any] | None:
    if placement.platform == "cpu":
        # XLA's own loops would use half of an AVX-512 register. Narrower CPUs ignore this.
        return {"xla_cpu_prefer_vector_width": 512}
    if placement.platform == "gpu":
        # Triton's products are slow to compile, and beat cuBLAS only for split attention.
        return {"xla_gpu_enable_triton_gemm": attends and placement.arithmetic == "split"}
    return None
