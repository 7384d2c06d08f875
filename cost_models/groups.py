"""Which links the groups of each mesh axis cross."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cost_models.cluster import MOST_DEVICES, Cluster
from cost_models.errors import ClusterError, printable


@dataclass(frozen=True, slots=True)
class Group:
    """`size` ranks that communicate, spread over `nodes` nodes."""

    size: int
    nodes: int
    fewest_per_node: int | None = None  # Given only when some node holds fewer than `size // nodes` of them.

    def __post_init__(self) -> None:
        if not 1 <= self.nodes <= self.size:
            raise ClusterError(f"A group of {self.size} ranks cannot span {self.nodes} nodes.")


def axis_groups(cluster: Cluster, shape: Sequence[int], ranks: Sequence[int] | None = None) -> tuple[Group, ...]:
    """The worst placed group of each mesh axis. `ranks` are the mesh's global ranks, in row-major order."""
    devices = math.prod(shape)
    if any(size < 1 for size in shape) or devices > MOST_DEVICES:
        raise ClusterError(
            f"A mesh needs positive sizes and at most {MOST_DEVICES:,} devices, not {printable(str(tuple(shape)))}."
        )
    if ranks is None:
        ranks = range(devices)
    elif len(ranks) != devices or len(set(ranks)) != devices or min(ranks) < 0:
        raise ClusterError(
            f"A mesh of shape {tuple(shape)} needs {devices} distinct ranks, none negative, "
            f"not {printable(str(list(ranks)), limit=80)}."
        )
    devices_per_node = cluster.devices_per_node
    node_of = [rank // devices_per_node for rank in ranks]
    return tuple(_worst_group(node_of, size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape))


def _worst_group(node_of: list[int], size: int, stride: int) -> Group:
    if size == 1:
        return Group(1, 1)
    nodes, fewest = 1, size
    for block in range(0, len(node_of), size * stride):
        for first in range(block, block + stride):
            members = node_of[first : block + size * stride : stride]
            spanned = len(set(members))
            nodes = max(nodes, spanned)
            if spanned > 1 and fewest > 1:
                fewest = min(fewest, *Counter(members).values())
    return Group(size, nodes, fewest if fewest < size // nodes else None)
