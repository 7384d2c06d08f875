"""One rank's forward and backward, as FX modules of plain ops on local tensors and the plan's collectives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch

from autoplan.graph import Graph, Node
from autoplan.layout import Layout, Shape
from autoplan.lowering.writer import Phase, Writer
from autoplan.overlap import program_order
from autoplan.rules import Rule, Strategy
from autoplan.rules.local import running_rules
from autoplan.schedule import Held, Sharding, State, Step

__all__ = ["Phase", "RankProgram", "lower"]


class RankProgram:
    """`forward` and `backward`, and the backwards with which gradients add up unreduced, written on demand."""

    def __init__(self, graph: Graph, writer: Writer) -> None:
        self._graph, self._writer = graph, writer
        forward, self._steps = _phases(graph, writer.sharding)
        made_later = {held for step in self._steps for held in step.outputs}
        self._saved = list(dict.fromkeys(x for step in self._steps for x in step.inputs if x not in made_later))
        self.forward = writer.write(forward, [], self._saved)
        self.backward = writer.write(self._steps, self._saved, [])
        self._backwards = {(False, False): self.backward}

    @cached_property
    def unreduced(self) -> dict[Node, Layout]:
        """The gradients whose last moves are all-reduces, with their layouts before those. They are no larger there."""
        found, sharding = {}, self._writer.sharding
        for node in self._graph.of_kind("gradient"):
            value, state = node.inputs[0], State(True, sharding.strategies[node].inputs[0])
            if value in self._graph.weight_gradients and len(self._graph.consumers[value]) == 1:
                leading_to = {move.target: move for move in sharding.moves[value]}
                while state in leading_to and leading_to[state].kind == "all_reduce":
                    state = leading_to[state].source
                    found[node] = state.layout
        return found

    def accumulating(self, defers: bool, resumes: bool) -> Phase:
        """A backward for the `unreduced` gradients.

        If it `defers`, it returns them as they are. If it `resumes`, it takes earlier ones as its last tensors.
        """
        if (defers, resumes) not in self._backwards:
            sharding, steps = self._writer.sharding, self._steps
            if defers:
                early = {node: Strategy((layout,), ()) for node, layout in self.unreduced.items()}
                steps = _phases(self._graph, replace(sharding, strategies={**sharding.strategies, **early}))[1]
            earlier = [Held(node.inputs[0], State(True, layout)) for node, layout in self.unreduced.items() if resumes]
            self._backwards[defers, resumes] = self._writer.write(steps, self._saved, [], earlier)
        return self._backwards[defers, resumes]


def lower(
    graph: Graph,
    rules: Mapping[Node, Rule],
    sharding: Sharding,
    coordinate: Shape,
    device: torch.device,
    compile: bool = False,
) -> RankProgram:
    rules = running_rules(graph, rules, sharding.strategies)
    return RankProgram(graph, Writer(rules, sharding, coordinate, device, compile))


def _phases(graph: Graph, sharding: Sharding) -> tuple[list[Step], list[Step]]:
    steps = program_order(graph, sharding)
    return [step for step in steps if not step.moment.backward], [step for step in steps if step.moment.backward]
