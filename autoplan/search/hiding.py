"""Overlap in linear form: hidden collectives are nearly free until a link is busier than the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import solver
from autoplan.graph import Value
from autoplan.overlap import HEAVY
from autoplan.search.move_times import Times
from autoplan.search.moves import MoveTable
from autoplan.search.space import Flow, Space

# Were hidden collectives free, the search would add traffic that buys nothing.
HIDDEN_PRICE = 0.02


class Hiding:
    def __init__(self, space: Space, overlaps: bool) -> None:
        self.space = space
        hidden = _hidden_values(space) if overlaps else set()
        self.counts = {flow: sum(value in hidden for value in flow.values) for flow in space.flows}

    def costs(self, flow: Flow, times: Times) -> np.ndarray:
        """The time that each move takes from the device, over all of the flow's values."""
        blocking = len(flow.values) - self.counts[flow] * (1 - HIDDEN_PRICE)
        return len(flow.values) * times.copying + blocking * times.sending

    def surcharges(
        self, allowed: Sequence[Sequence[int]], tables: Sequence[MoveTable], times: Sequence[Times]
    ) -> list[list[solver.Capacity]]:
        """For forward and for backward: by how much each link's traffic outlasts the device's work."""
        if not any(self.counts.values()):
            return []
        links = sorted({group.nodes > 1 for group in self.space.machine.groups if group.size > 1})
        options: dict[bool, dict[int, np.ndarray]] = {False: {}, True: {}}
        for family in self.space.families:
            if family.nodes[0].kind == "op":
                work = options[family.nodes[0].backward]
                seconds = len(family.nodes) * np.array([family.times[option] for option in allowed[family.choice]])
                work[family.choice] = work.get(family.choice, 0) - seconds
        arcs: dict[tuple[bool, bool], dict[int, np.ndarray]] = defaultdict(dict)
        for index, (flow, table, timed) in enumerate(zip(self.space.flows, tables, times, strict=True)):
            for link in links if table.moves else ():
                excess = len(flow.values) * timed.sending * (timed.leaves_node == link) - self.costs(flow, timed)
                arcs[True, link][index] = excess * table.in_backward
                arcs[False, link][index] = excess - arcs[True, link][index]
        return [[solver.Capacity(0, work, arcs[phase, link]) for link in links] for phase, work in options.items()]


def _hidden_values(space: Space) -> set[Value]:
    """Nothing hides the gathers before the first matmul, or the reductions after the last."""
    graph = space.graph
    heavy = [index for index, node in enumerate(graph.nodes) if node.target in HEAVY]
    if not heavy:
        return set()
    first = {value for node in graph.nodes[: heavy[0] + 1] for value in node.inputs}
    last = {value for node in graph.nodes[heavy[-1] :] for value in node.outputs}
    return set(graph.weights - first) | (graph.weight_gradients - last)
