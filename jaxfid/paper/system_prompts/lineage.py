"""The tree of prompts that an optimisation grew, and the most diverse choice from it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Node:
    """Node 0 is the seed. A rejected proposal is a leaf with no validation `accuracy`."""

    text: str
    parent: int | None
    accuracy: float | None = None

    @property
    def accepted(self) -> bool:
        return self.accuracy is not None


def best_node(nodes: Sequence[Node]) -> int:
    """A tie goes to the earlier prompt, so the seed stays unless it is beaten."""
    return max(range(len(nodes)), key=lambda index: nodes[index].accuracy or 0)


def diverse_nodes(nodes: Sequence[Node], count: int) -> list[int]:
    """Up to `count` distinct prompts, other than the seed, whose paths cover the most edges.

    On a tree, taking the greatest gain each time is optimal. Ties go to the node
    furthest from those chosen. Rejected proposals only fill places that are left.
    """
    paths: list[set[int]] = []
    for index, node in enumerate(nodes):
        paths.append(set() if node.parent is None else paths[node.parent] | {index})
    chosen: list[int] = []

    def merit(index: int) -> tuple[bool, int, int]:
        own, others = paths[index], [paths[other] for other in chosen]
        distance = sum(len(own ^ other) for other in others)
        return nodes[index].accepted, len(own.difference(*others)), distance

    while len(chosen) < count:
        taken = {nodes[index].text for index in (0, *chosen)}
        left = [index for index, node in enumerate(nodes) if node.text not in taken]
        if not left:
            break
        chosen.append(max(left, key=merit))
    return chosen
