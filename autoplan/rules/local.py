"""The call that one rank makes for its part of a node."""

from __future__ import annotations

from typing import Any

import torch

from autoplan.graph import Node
from autoplan.layout import MAX, Shape, local_shape, local_start
from autoplan.rules.rule import Piece, Rule
from autoplan.rules.strategies import Strategy


def piece_of(node: Node, strategy: Strategy, mesh: Shape, coordinate: Shape) -> Piece:
    sides = [
        list(zip(*side, strict=True)) for side in ((node.inputs, strategy.inputs), (node.outputs, strategy.outputs))
    ]
    return Piece(
        *(
            [measure(value.shape, layout, mesh, coordinate) for value, layout in side]
            for measure in (local_shape, local_start)
            for side in sides
        )
    )


def local_args(node: Node, rule: Rule, piece: Piece) -> tuple[Any, ...]:
    changed = rule.localize(piece) if rule.localize else {}
    return tuple(changed.get(position, arg) for position, arg in enumerate(node.args))


def idle_outputs(node: Node, rule: Rule, strategy: Strategy, piece: Piece) -> list[float] | None:
    """If the rank's part is empty, which many kernels refuse, what to fill each output with instead."""
    if rule.addend is not None and 0 not in piece.outputs[0]:
        return None
    operands = zip(node.inputs + node.outputs, [*piece.inputs, *piece.outputs], strict=True)
    if not any(0 in shape and 0 not in value.shape for value, shape in operands):
        return None
    return [-torch.inf if MAX in layout else 0 for layout in strategy.outputs]
