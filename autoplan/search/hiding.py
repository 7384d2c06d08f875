"""Overlap in linear form: hidden collectives are nearly free until a link is busier than the device."""

from __future__ import annotations

from collections.abc import Sequence

import solver
from autoplan.graph import Value
from autoplan.overlap import HEAVY
from autoplan.schedule import Move
from autoplan.search.space import Flow, Space

# Were hidden collectives free, the search would add traffic that buys nothing.
HIDDEN_PRICE = 0.02
Times = Sequence[tuple[float, float]]


class Hiding:
    def __init__(self, space: Space, overlaps: bool) -> None:
        self.space = space
        hidden = _hidden_values(space) if overlaps else set()
        self.counts = {flow: sum(value in hidden for value in flow.values) for flow in space.flows}

    def costs(self, flow: Flow, times: Times) -> list[float]:
        """The time that each move takes from the device, over all of the flow's values."""
        blocking = len(flow.values) - self.counts[flow] * (1 - HIDDEN_PRICE)
        return [len(flow.values) * copying + blocking * sending for copying, sending in times]

    def surcharges(
        self,
        allowed: Sequence[Sequence[int]],
        moves: Sequence[Sequence[Move]],
        times: Sequence[Times],
        costs: Sequence[Sequence[float]],
    ) -> list[list[solver.Capacity]]:
        """For forward and for backward: by how much each link's traffic outlasts the device's work."""
        if not any(self.counts.values()):
            return []
        machine, groups = self.space.machine, []
        links = sorted({group.nodes > 1 for group in machine.groups if group.size > 1})
        for backward in (False, True):
            options: dict[int, list[float]] = {}
            for family in self.space.families:
                if family.nodes[0].backward == backward and family.nodes[0].kind == "op":
                    work = options.setdefault(family.choice, [0.0] * len(allowed[family.choice]))
                    for index, option in enumerate(allowed[family.choice]):
                        work[index] -= len(family.nodes) * family.times[option]
            rows = [solver.Capacity(0, options, {}) for _ in links]
            for index, flow in enumerate(self.space.flows):
                timed = list(zip(moves[index], times[index], costs[index], strict=True))
                for link, row in zip(links, rows, strict=True):
                    row.arcs[index] = [  # type: ignore[index]
                        (len(flow.values) * sent * (sent > 0 and machine.link(move) == link) - cost)
                        * (move.target.backward == backward)
                        for move, (_, sent), cost in timed
                    ]
            groups.append(rows)
        return groups


def _hidden_values(space: Space) -> set[Value]:
    """Nothing hides the gathers before the first matmul, or the reductions after the last."""
    graph = space.graph
    heavy = [index for index, node in enumerate(graph.nodes) if node.target in HEAVY]
    if not heavy:
        return set()
    first = {value for node in graph.nodes[: heavy[0] + 1] for value in node.inputs}
    last = {value for node in graph.nodes[heavy[-1] :] for value in node.outputs}
    return set(graph.weights - first) | (graph.weight_gradients - last)
