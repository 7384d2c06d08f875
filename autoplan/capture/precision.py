"""Mixed precision: weights are cast for compute, and their gradients are widened before any rank sums them."""

from __future__ import annotations

import torch
from torch import fx

from autoplan.capture.recorder import Recorder
from autoplan.capture.traced import Alias, Traced
from autoplan.graph import map_values
from autoplan.ops.norms import wide_dtype

aten = torch.ops.aten
_PASSING_ON = (aten.reshape.default, aten.permute.default, aten.clone.default, aten.add.Tensor)


def weight(recorder: Recorder, name: str, parameter: torch.Tensor, precision: torch.dtype | None) -> Traced:
    """What the model finds in place of a parameter."""
    if precision is None or not parameter.is_floating_point():
        return recorder.source("parameter", name, parameter)
    stored = torch.empty(parameter.shape, dtype=wide_dtype(parameter.dtype), device="meta")
    source = recorder.source("parameter", name, stored).alias.node
    cast = recorder.emit(aten._to_copy.default, (source,), {"dtype": precision})
    cast.meta["cast"] = "weight"
    recorder.sources[source] = Traced.of(Alias(cast))
    recorder.sources[source].requires_grad_(parameter.requires_grad)
    return recorder.sources[source]


def widened(recorder: Recorder, gradient: fx.Node, source: fx.Node) -> fx.Node:
    """The gradient in its source's type, with each cast moved up to the op that computed a term of it."""
    dtype = source.meta["val"].dtype
    made: dict[fx.Node, fx.Node] = {}

    def widen(node: fx.Node) -> fx.Node:
        if node in made:
            return made[node]
        if node.target is aten._to_copy.default and node.meta["backward"]:
            narrow = node.all_input_nodes[0]
            if narrow.meta["val"].dtype in (torch.float16, torch.bfloat16):
                return widen(narrow)
        if node.target in _PASSING_ON and node.meta["backward"] and len(node.users) <= 1:
            args = map_values(node.args, widen, fx.Node)
            call = (node.target, args, node.kwargs) if args != node.args else None
        else:
            call = (aten._to_copy.default, (node,), {"dtype": dtype}) if node.meta["val"].dtype != dtype else None
        with recorder.graph.inserting_after(node):
            made[node] = recorder.emit(*call) if call else node
        if call and call[0] is aten._to_copy.default and node.meta["backward"]:
            made[node].meta["cast"] = "gradient"
        return made[node]

    return widen(gradient) if source.meta["kind"] == "parameter" and dtype.is_floating_point else gradient
