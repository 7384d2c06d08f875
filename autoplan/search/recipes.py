"""Well-known plans, as demands on the same search. What a recipe leaves open is chosen as well as it can be."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from autoplan import ops
from autoplan.errors import InputError
from autoplan.graph import Node, Value
from autoplan.layout import Shape
from autoplan.rules.layers import PRODUCTS
from autoplan.search.space import Analysis, Demands, Wanted

aten = torch.ops.aten
_WEIGHTED = {*PRODUCTS, ops.embedding, aten.convolution.default, aten.convolution_backward.default}


@dataclass(frozen=True)
class Recipe:
    """Every axis splits the batch, but for the last if it is tensor parallel."""

    shards_weights: bool = False
    tensor_parallel: bool = False

    def applies_to(self, mesh: Shape) -> bool:
        return len(mesh) > 1 or not (self.shards_weights and self.tensor_parallel)


RECIPES = {
    "ddp": Recipe(),
    "fsdp": Recipe(shards_weights=True),
    "tp": Recipe(tensor_parallel=True),
    "fsdp+tp": Recipe(shards_weights=True, tensor_parallel=True),
}


def follow_recipe(name: str, analysis: Analysis, mesh: Shape, demands: Demands) -> Demands:
    recipe = RECIPES[name]
    if not recipe.applies_to(mesh):
        raise InputError(f"The {name} recipe needs a mesh of two axes or more, and this one is {mesh}.")
    tensor_factors = _tensor_parallel_factors(analysis) if recipe.tensor_parallel else {}
    factors: dict[Node, Wanted] = {}
    for node in analysis.graph.of_kind("op", "parameter", "input"):
        data = (
            frozenset(["d0"] * recipe.shards_weights)
            if node.kind == "parameter"
            else analysis.dimensions.batch_factors(node)
        )
        factors[node] = (*[data] * (len(mesh) - 1), tensor_factors.get(node) if recipe.tensor_parallel else data)
    return replace(demands, factors=factors, keep_weights=False)


def _tensor_parallel_factors(analysis: Analysis) -> dict[Node, frozenset[str]]:
    """Matrices are split where they are stored and where they are used, and attention by its heads."""
    found: dict[Node, frozenset[str]] = {}
    matrices: dict[Value, Node] = {}
    for node, rule in analysis.rules.items():
        used = [index for index, value in enumerate(node.inputs) if value in matrices]
        if node.kind == "parameter" and len(node.outputs[0].shape) > 1:
            matrices[node.outputs[0]] = node
        elif used and (node.is_view or node.target is aten._to_copy.default):
            matrices.update(dict.fromkeys(node.outputs, matrices[node.inputs[0]]))
        elif used and node.target in _WEIGHTED:
            parameter = matrices[node.inputs[used[0]]]
            found[node], found[parameter] = frozenset(rule.inputs[used[0]]), frozenset(analysis.rules[parameter].sizes)
        elif node.target is ops.attention:
            found[node] = frozenset("hg")
    return found
