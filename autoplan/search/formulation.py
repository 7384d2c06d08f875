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
from autoplan.search.hiding import Hiding
from autoplan.search.memory_rows import MemoryRows
from autoplan.search.moves import moves_among
from autoplan.search.recipes import recipe_moves
from autoplan.search.space import OFF, Family, Flow, Space

# A port's choice, and the state of each of its allowed options.
Ends = tuple[int, list[State | None]]


@dataclass(frozen=True)
class Decision:
    """An option for each of a space's choices, and the moves of each of its flows."""

    options: tuple[int, ...]
    moves: tuple[tuple[Move, ...], ...]

    def sharding(self, space: Space, lookahead: int) -> Sharding:
        chosen = ((node, family.strategies[self.options[family.choice]]) for node, family in space.family_of.items())
        moves = {value: moves for flow, moves in zip(space.flows, self.moves, strict=True) for value in flow.values}
        return Sharding(space.machine.mesh, {node: s for node, s in chosen if s is not OFF}, moves, lookahead)


class Formulation:
    def __init__(self, space: Space, allowed: Sequence[Sequence[int]], hiding: Hiding) -> None:
        """`allowed` lists, for each choice, the options that the solver may take."""
        self.space, self.allowed = space, allowed
        self.choices = [[0.0] * len(options) for options in allowed]
        for family in space.families:
            for index, option in enumerate(allowed[family.choice]):
                self.choices[family.choice][index] += len(family.nodes) * family.times[option]
        ports = [self._ports(flow) for flow in space.flows]
        self.moves = [self._moves(flow, *ends) for flow, ends in zip(space.flows, ports, strict=True)]
        times = [
            _times(space.machine, f.values[0].shape, f.values[0].dtype, m)
            for f, m in zip(space.flows, self.moves, strict=True)
        ]
        costs = [hiding.costs(flow, timed) for flow, timed in zip(space.flows, times, strict=True)]
        self.networks = [_network(*parts, *ends) for *parts, ends in zip(self.moves, costs, ports, strict=True)]  # type: ignore[call-arg, arg-type]
        self.surcharges = hiding.surcharges(allowed, self.moves, times, costs)

    def problem(self, capacities: Sequence[solver.Capacity] = ()) -> solver.Problem:
        return solver.Problem(self.choices, self.networks, capacities, self.surcharges)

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

    def _ends(self, family: Family, index: int, produced: bool) -> Ends:
        strategies, backward = (
            (family.strategies[option] for option in self.allowed[family.choice]),
            family.nodes[0].backward,
        )
        return family.choice, [
            None if s is OFF else State(backward, (s.outputs if produced else s.inputs)[index]) for s in strategies
        ]

    def _ports(self, flow: Flow) -> tuple[list[Ends], list[Ends]]:
        producer, output = flow.producer
        sources = [self._ends(family, output, produced=True) for family in (producer, flow.rerun) if family]
        sinks = [self._ends(family, index, produced=False) for family, index in flow.consumers]
        # A consumer that always takes what the producer makes needs nothing.
        sinks = [sink for index, sink in enumerate(sinks) if any(sink[1]) and sink not in sources + sinks[:index]]
        if not any(state.backward for _, states in sinks for state in states if state):
            return sources[:1], sinks
        if producer.nodes[0].outlives_step:
            sources.append((producer.choice, [state and State(True, state.layout) for state in sources[0][1]]))
        return [source for source in sources if any(source[1])], sinks

    def _moves(self, flow: Flow, sources: list[Ends], sinks: list[Ends]) -> tuple[Move, ...]:
        if not sinks:
            return ()
        ends = {state for _, states in sources + sinks for state in states if state}
        if self.space.around:
            ends.update(state for move in self.space.around.moves[flow.values[0]] for state in move)
        phases = tuple(sorted({state.backward for state in ends}))
        moves = moves_among(frozenset(state.layout for state in ends), self.space.machine.mesh, phases, flow.may_keep)
        return recipe_moves(self.space, flow, moves) if self.space.demands.factors else moves


def _network(moves: Sequence[Move], costs: Sequence[float], sources: list[Ends], sinks: list[Ends]) -> solver.Network:
    numbers: dict[State, int] = {}

    def number(state: State) -> int:
        return numbers.setdefault(state, len(numbers))

    arcs = [(number(move.source), number(move.target)) for move in moves]
    ports = (
        [solver.Port(choice, [None if state is None else number(state) for state in states]) for choice, states in side]
        for side in (sources, sinks)
    )
    return solver.Network(arcs, costs, *ports)


@lru_cache(maxsize=4096)
def _times(machine: Machine, shape: Shape, dtype: torch.dtype, moves: tuple[Move, ...]) -> list[tuple[float, float]]:
    return [machine.move_time(Value("", shape, dtype), move) for move in moves]
