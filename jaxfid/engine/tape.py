"""What one program keeps of a function, so that another can take its gradient."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
from jaxtyping import Array

Result = TypeVar("Result")
#: The name of any other value that a tape should keep.
KEPT = "kept"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tape:
    """A pullback without its weights, since a program would copy any that it returned.

    `places` are those of the pullback's arrays among the `values` and then the weights.
    """

    values: list[Array]
    places: tuple[int, ...] = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})

    @property
    def bytes(self) -> int:
        return sum(value.nbytes for value in self.values)

    def pullback(self, weights: Any) -> Callable[[Any], Any]:
        arrays = [*self.values, *jax.tree.leaves(weights)]
        return self.structure.unflatten(arrays[place] for place in self.places)


def taped(function: Callable[..., Result], weights: Any, *inputs: Any) -> tuple[Result, Tape]:
    """Keeps the products with the `weights`. The rest is quicker to compute again than to keep."""
    policies = jax.checkpoint_policies
    policy = policies.save_from_both_policies(
        policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(KEPT)
    )
    result, pullback = jax.vjp(jax.checkpoint(function, policy=policy, prevent_cse=False), *inputs)
    arrays, structure = jax.tree.flatten(pullback)
    given = jax.tree.leaves(weights)
    values = [array for array in arrays if not any(array is weight for weight in given)]
    identities = list(map(id, [*values, *given]))
    return result, Tape(values, tuple(identities.index(id(array)) for array in arrays), structure)
