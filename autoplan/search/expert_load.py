"""The work and memory of a rank's experts. The router decides both, so these rest on an assumed load."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from autoplan import ops
from autoplan.graph import Graph, Node
from autoplan.layout import Shape
from autoplan.ops.activations import ACTIVATIONS
from autoplan.rules.experts import first_operand
from cost_models import Matmul

EXPERT_OPS = (ops.experts, ops.experts_backward, ops.grouped_linear, ops.grouped_weight_grad)
# Time is for an even load. Memory leaves room for a rank that is sent this many times its even share.
LOAD_HEADROOM = 2


class Work(NamedTuple):
    """Each of a rank's experts runs each of `matmuls`. Sorting rows and the activation take the rest."""

    experts: int
    matmuls: list[Matmul]
    streamed_bytes: int
    streaming_kernels: int
    temporary_bytes: int

    @property
    def as_one_matmul(self) -> Matmul:
        """With the same FLOPs."""
        first = self.matmuls[0]
        return Matmul(self.experts, first.m, 1, sum(m.flops for m in self.matmuls) // (2 * first.m or 1), first.dtype)


def assumptions(graph: Graph) -> list[str]:
    """What a plan's reader should know of its estimate."""
    stated = f"tokens spread evenly over the experts, with memory for {LOAD_HEADROOM} times a rank's share"
    return [stated] * any(node.target in EXPERT_OPS for node in graph.nodes)


def expert_work(node: Node, inputs: Sequence[Shape], outputs: Sequence[Shape] = ()) -> Work:
    is_layer = node.target in (ops.experts, ops.experts_backward)
    return _layer(node, inputs) if is_layer else _grouped(node, inputs, outputs)


def _layer(node: Node, inputs: Sequence[Shape]) -> Work:
    first = first_operand(node)
    (tokens, width), ids, _, (held, columns, _), (_, out, inner) = inputs[first : first + 5]
    dtype, name, count = node.inputs[0].dtype, *node.args[first + 6 : first + 8]
    is_backward, activation, slots = bool(first), ACTIVATIONS[name], math.prod(ids)
    ranks = -(-count // held)
    each = -(-slots * ranks // count)
    sizes = [(each, columns, width), (each, out, inner)]
    if is_backward:
        learned = zip([(columns, width, each), (out, inner, each)], node.args[10], strict=False)
        sizes = [(each, inner, out), (each, width, columns), *(size for size, learns in learned if learns)]
    # Rows are gathered and scattered at home, and sorted once more where they arrive.
    wide = (2 * width + out if is_backward else width + out) * (4 if ranks > 1 else 2) + out + 2 * tokens * out // slots
    narrow = inner * (activation.passes[is_backward] + 8 * is_backward)
    zeroed = held * (columns * width + out * inner) * 2 * is_backward
    streamed = each * held * (wide + narrow) + zeroed

    arrived = min(LOAD_HEADROOM * each * held, slots * ranks)
    # Rows beyond the cache's take their first projection in a temporary of their own.
    in_batch = slots * inner * (activation.held[is_backward] + 2 * is_backward) + min(arrived - slots, slots) * columns
    sorting = (arrived + slots) * max(width, out) if ranks > 1 else slots * out
    held_rows = arrived * (width + out) + max(in_batch, sorting)
    # Beside the rows are their indices, and forward's sum in float32.
    temporaries = held_rows * dtype.itemsize + 48 * arrived + 4 * tokens * out * (not is_backward)
    matmuls = [Matmul(1, *size, str(dtype).removeprefix("torch.")) for size in sizes]
    return Work(held, matmuls, int(streamed) * dtype.itemsize, 30 if is_backward else 20, int(temporaries))


def _grouped(node: Node, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Work:
    (rows, width), dtype = inputs[0], node.inputs[0].dtype
    if node.target is ops.grouped_linear:
        (held, other, _), count = inputs[2], node.inputs[2].shape[0]
        size = (-(-rows // count), other, width)
    else:
        other, count = inputs[2][1], node.outputs[0].shape[0]
        held, size = outputs[0][0] if outputs else count, (width, other, -(-rows // count))
    sorted_bytes = rows * (width + other) * dtype.itemsize
    matmul = Matmul(1, *size, str(dtype).removeprefix("torch."))
    return Work(held, [matmul], 2 * sorted_bytes * held // count, 10, sorted_bytes + 32 * rows)
