"""The predicted time of one rank's part of a node, and of a layout change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from autoplan import ops
from autoplan.graph import Node, Value
from autoplan.layout import Layout, Shape, Split, local_shape, window
from autoplan.rules import Strategy
from autoplan.schedule import Move
from cost_models import Attention, Cluster, Group, Kernel, Matmul, Streaming, collective_time, kernel_time

aten = torch.ops.aten
# These read only the rows that they return, not their whole first operand.
_LOOKUPS = (ops.embedding, ops.pick, aten.index.Tensor, aten.index_select.default, aten._embedding_bag.default)


@dataclass(frozen=True)
class Optimizer:
    """State as a number of tensors like the parameter, plus bytes for each element."""

    copies: int = 0
    bytes_per_element: float = 0
    steps: bool = True

    def state_bytes(self, value: Value, shape: Shape) -> int:
        return self.copies * value.nbytes(shape) + math.ceil(self.bytes_per_element * math.prod(shape))


@dataclass(frozen=True)
class Machine:
    """All that a cost depends on, beside the graph."""

    cluster: Cluster
    mesh: Shape
    groups: tuple[Group, ...]
    optimizer: Optimizer

    def local(self, value: Value, layout: Layout) -> Shape:
        return local_shape(value.shape, layout, self.mesh)

    def nbytes(self, value: Value, layout: Layout) -> int:
        return value.nbytes(self.local(value, layout))

    def node_time(self, node: Node, strategy: Strategy) -> float:
        """A gradient's time is that of the optimizer step which takes it."""
        if node.kind == "gradient" and node.leader and node.leader.kind == "parameter" and self.optimizer.steps:
            value, shape = node.inputs[0], self.local(node.inputs[0], strategy.inputs[0])
            return self._stream(3 * value.nbytes(shape) + 2 * self.optimizer.state_bytes(value, shape))
        if node.kind == "input" and any(isinstance(placement, Split) for placement in strategy.outputs[0]):
            return self._stream(2 * self.nbytes(node.outputs[0], strategy.outputs[0]))
        if node.kind != "op" or node.is_view:
            return 0.0
        inputs = [self.local(value, layout) for value, layout in zip(node.inputs, strategy.inputs, strict=True)]
        outputs = [self.local(value, layout) for value, layout in zip(node.outputs, strategy.outputs, strict=True)]
        return kernel_time(self.cluster, kernel_of(node, inputs, outputs))

    def move_time(self, value: Value, move: Move) -> float:
        kind = move.kind
        if kind == "keep":
            return 0.0
        if kind == "slice":
            return self._stream(2 * self.nbytes(value, move.target.layout))
        sent = collective_time(self.cluster, kind, self.move_bytes(value, move), self.groups[move.axis])
        return sent + (self._stream(2 * scratch) if (scratch := self.scratch_bytes(value, move)) else 0.0)

    def move_bytes(self, value: Value, move: Move) -> int:
        """The size of a collective as nccl-tests counts it, with the padding of uneven pieces."""
        ranks, kind = self.mesh[move.axis], move.kind
        if kind == "all_gather":
            return self.nbytes(value, move.source.layout) * ranks
        if kind == "reduce_scatter":
            return self.nbytes(value, move.target.layout) * ranks
        return max(self.nbytes(value, move.source.layout), self.nbytes(value, move.target.layout))

    def scratch_bytes(self, value: Value, move: Move) -> int:
        """A collective sends one block per rank. Pieces that are not such blocks are copied, before or after."""
        if move.kind in ("keep", "slice"):
            return 0
        layouts = [state.layout for state in move if isinstance(state.layout[move.axis], Split)]
        return sum(self.move_bytes(value, move) for layout in layouts if not self._is_block(value, layout, move.axis))

    def _is_block(self, value: Value, layout: Layout, axis: int) -> bool:
        cut = window(value.shape, layout, axis, self.mesh, (0,) * len(self.mesh))
        return cut.size % cut.ranks == 0 and cut.outer * math.prod(self.local(value, layout)[: cut.dim]) == 1

    def _stream(self, nbytes: int) -> float:
        return kernel_time(self.cluster, Streaming(nbytes))


def kernel_of(node: Node, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Kernel:
    target, dtype = node.target, str(node.outputs[0].dtype).removeprefix("torch.")
    if target in (ops.attention, ops.attention_backward):
        backward = target is ops.attention_backward
        (batch, heads, length, width), keys = inputs[backward], inputs[backward + 1]
        return Attention(
            batch, heads, keys[1], length, keys[2], width, node.args[7 if backward else 4], backward, dtype
        )
    if (sizes := _matmul_sizes(node, inputs, outputs[0])) is not None:
        return Matmul(*sizes, dtype)
    moved = [value.nbytes(shape) for value, shape in zip(node.inputs + node.outputs, [*inputs, *outputs], strict=True)]
    if target in _LOOKUPS:
        moved[0] = moved[len(inputs)]
    return Streaming(sum(moved))


def _matmul_sizes(node: Node, inputs: Sequence[Shape], output: Shape) -> tuple[int, int, int, int] | None:
    """Batch, m, n and k."""
    target = node.target
    if target in (aten.mm.default, ops.linear, ops.linear_input_grad):
        return 1, math.prod(output[:-1]), output[-1], inputs[0][-1]
    if target is ops.linear_weight_grad:
        return 1, output[0], output[1], math.prod(inputs[0][:-1])
    if target is aten.bmm.default:
        return output[0], output[1], output[2], inputs[0][-1]
    if target in (aten.convolution.default, aten.convolution_backward.default):
        backward = target is aten.convolution_backward.default
        slid = inputs[-2] if node.args[6 + backward] else inputs[0] if backward else output
        return 1, slid[0] * math.prod(slid[2:]), inputs[-1][0], math.prod(inputs[-1][1:])
    return None
