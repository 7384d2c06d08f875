"""Part of the space as numbers for the solver, and the solver's answer as a sharding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

import solver
from autoplan.graph import Node, Value
from autoplan.layout import Shape
from autoplan.schedule import Move, Sharding, State
from autoplan.search.costs import Machine
from autoplan.search.memory_rows import MemoryRows
from autoplan.search.moves import moves_among
from autoplan.search.space import Family, Flow, Space


@dataclass(frozen=True)
class Decision:
    """An option for each of a space's choices, and the moves of each of its flows."""

    options: tuple[int, ...]
    moves: tuple[tuple[Move, ...], ...]

    def sharding(self, space: Space) -> Sharding:
        strategies = {node: family.strategies[self.options[family.choice]] for node, family in space.family_of.items()}
        moves = {value: moves for flow, moves in zip(space.flows, self.moves, strict=True) for value in flow.values}
        return Sharding(space.machine.mesh, strategies, moves)


class Formulation:
    def __init__(self, space: Space, allowed: Sequence[Sequence[int]]) -> None:
        """`allowed` lists, for each choice, the options that the solver may take."""
        self.space, self.allowed = space, allowed
        self.choices = [[0.0] * len(options) for options in allowed]
        for family in space.families:
            for index, option in enumerate(allowed[family.choice]):
                self.choices[family.choice][index] += len(family.nodes) * family.times[option]
        built = [self._network(flow) for flow in space.flows]
        self.networks, self.moves = [network for network, _ in built], [moves for _, moves in built]

    def problem(self, capacities: Sequence[solver.Capacity] = ()) -> solver.Problem:
        return solver.Problem(self.choices, self.networks, capacities)

    def capacity(self, rows: MemoryRows, moment: Node, limit: float) -> solver.Capacity:
        options = {
            choice: sizes[list(self.allowed[choice])].tolist() for choice, sizes in rows.by_option(moment).items()
        }
        arcs = (rows.by_move(moment, flow, moves) for flow, moves in zip(self.space.flows, self.moves, strict=True))
        return solver.Capacity(limit, options, {index: sizes for index, sizes in enumerate(arcs) if any(sizes)})

    def decision(self, selection: solver.Selection) -> Decision:
        options = tuple(allowed[index] for allowed, index in zip(self.allowed, selection.options, strict=True))
        routes = zip(self.moves, selection.arcs, strict=True)
        return Decision(options, tuple(tuple(moves[arc] for arc in sorted(arcs)) for moves, arcs in routes))

    def selection(self, options: Sequence[int], moves: Sequence[Sequence[Move]] | None = None) -> solver.Selection:
        """Moves that are not given, or not on offer here, are replaced by the cheapest that are."""
        picked = tuple(allowed.index(option) for allowed, option in zip(self.allowed, options, strict=True))
        routes = []
        for index, (network, offered) in enumerate(zip(self.networks, self.moves, strict=True)):
            if moves is not None and all(move in offered for move in moves[index]):
                routes.append(frozenset(map(offered.index, moves[index])))
            else:
                routes.append(solver.route(network, picked, range(len(offered))))
        return solver.Selection(picked, tuple(routes))

    def _states(self, family: Family, index: int, produced: bool) -> list[State]:
        strategies = (family.strategies[option] for option in self.allowed[family.choice])
        return [State(family.nodes[0].backward, (s.outputs if produced else s.inputs)[index]) for s in strategies]

    def _network(self, flow: Flow) -> tuple[solver.Network, tuple[Move, ...]]:
        producer, value = flow.producer[0], flow.values[0]
        sources = [(producer.choice, self._states(*flow.producer, produced=True))]
        sinks = [(family.choice, self._states(family, index, produced=False)) for family, index in flow.consumers]
        # A consumer that always takes what the producer makes needs nothing.
        sinks = [sink for index, sink in enumerate(sinks) if sink not in sources + sinks[:index]]
        phases = tuple(sorted({states[0].backward for _, states in sources + sinks}))
        if producer.nodes[0].outlives_step and len(phases) > 1:
            sources.append((producer.choice, [State(True, state.layout) for state in sources[0][1]]))
        ends = frozenset(state.layout for _, states in sources + sinks for state in states)
        moves = moves_among(ends, self.space.machine.mesh, phases) if sinks else ()
        if producer.nodes[0].kind == "parameter" and not self.space.demands.keep_weights:
            moves = tuple(move for move in moves if move.kind != "keep")
        numbers: dict[State, int] = {}

        def number(states: Sequence[State]) -> list[int]:
            return [numbers.setdefault(state, len(numbers)) for state in states]

        arcs = [(tail, head) for tail, head in map(number, moves)]
        costs = [len(flow.values) * time for time in _times(self.space.machine, value.shape, value.dtype, moves)]
        ports = ([solver.Port(choice, number(states)) for choice, states in side] for side in (sources, sinks))
        return solver.Network(arcs, costs, *ports), moves


@lru_cache(maxsize=4096)
def _times(machine: Machine, shape: Shape, dtype: torch.dtype, moves: tuple[Move, ...]) -> list[float]:
    return [machine.move_time(Value("", shape, dtype), move) for move in moves]
