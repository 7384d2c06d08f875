"""Bytes that the functions in `autoplan.ops` hold while they run, beside their inputs and outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from autoplan import ops
from autoplan.graph import SMALL_OUTPUT_BYTES, Graph, Node
from autoplan.layout import Shape
from autoplan.ops import attention_halves
from autoplan.search.exchanges import is_causal
from autoplan.search.expert_load import EXPERT_OPS, expert_work

# Tensors like the first input, in fp32 or wider: for a wide input, and for a 16-bit one.
_COPIES = {
    ops.sum_exp: (1, 1),
    ops.log_normalize: (0, 1),
    ops.log_softmax_grad: (0, 1.5),
    ops.rms_norm: (0, 2),
    ops.rms_norm_backward: (2, 2.5),
}


def temporary_bytes(node: Node, inputs: Sequence[Shape], on_gpu: bool) -> int:
    if node.target in (ops.attention, ops.attention_backward):
        return _scores_bytes(node, inputs) * (not on_gpu) + _blocks_bytes(node, inputs)
    if node.target in EXPERT_OPS:
        return expert_work(node, inputs).temporary_bytes
    if node.target in (ops.embedding, ops.embedding_backward, ops.pick, ops.place):
        # Shifted indices, masks and masked values.
        return 3 * node.inputs[1].nbytes(inputs[1])
    if node.target not in _COPIES or (on_gpu and node.target in (ops.rms_norm, ops.rms_norm_backward)):
        return 0
    dtype = node.inputs[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    return math.ceil(_COPIES[node.target][wide != dtype] * wide.itemsize * math.prod(inputs[0]))


def _scores_bytes(node: Node, inputs: Sequence[Shape]) -> int:
    """With dropout, or values of another width, a CPU has no fused kernel, and holds whole matrices of scores."""
    backward = node.target is ops.attention_backward
    query, key, value = inputs[backward:][:3]
    drops = node.args[9 if backward else 6] > 0
    if query[3] == value[3] and not (drops or (backward and node.args[10])):
        return _halves_bytes(node, query, key) if is_causal(node) and attention_halves.pays(query[2], key[2]) else 0
    width = max(node.inputs[backward].dtype.itemsize, 4)
    return width * ((3 + backward - drops) * math.prod(query[:3]) * key[2] + 6 * math.prod(query))


def _halves_bytes(node: Node, query: Shape, key: Shape) -> int:
    """The later half's mask, and each half's results before they are joined."""
    size = node.inputs[0].dtype.itemsize
    if node.target is ops.attention:
        return size * (query[2] ** 2 // 2 + math.prod(query)) + max(size, 4) * math.prod(query[:3])
    return size * (query[2] ** 2 // 2 + math.prod(query) + math.prod(key))


def _blocks_bytes(node: Node, inputs: Sequence[Shape]) -> int:
    """For a stretch of causal rows: the swapped halves, each tile's results, and its gradients of keys and values."""
    if not is_causal(node) or inputs[0][2] == node.inputs[0].shape[2]:
        return 0
    rows, *others = (value.nbytes(shape) for value, shape in zip(node.inputs, inputs, strict=True))
    if node.target is ops.attention:
        return 3 * rows
    before_last_block = 1 - inputs[0][2] // 2 / node.inputs[0].shape[2]
    _, keys, values, _, lse = others
    return lse + max(3 * rows, 2 * rows + math.ceil(before_last_block * (keys + values)))


def runtime_bytes(graph: Graph) -> int:
    """Scalars, the copies of small outputs, and the spare row of each embedding's gradient."""
    outputs = (node.inputs[0].nbytes() for node in graph.of_kind("output"))
    gradients = (node.outputs[0] for node in graph.nodes if node.target is ops.embedding_backward)
    copies = sum(size for size in outputs if size <= SMALL_OUTPUT_BYTES)
    return 256 + copies + sum(gradient.nbytes(gradient.shape[1:]) for gradient in gradients)
