"""A problem as flat arrays, and the exact elimination of what no cheap answer can use.

*Items* are all the options, then all the arcs. Each sink has its own copy of its network, whose states are
*vertices* and whose arcs are *flows*.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from solver.evaluate import route
from solver.problem import NOWHERE, Capacity, Network, Port, Problem, Selection

# Later rounds of elimination find little.
MOST_ROUNDS = 6


class Row(NamedTuple):
    """A capacity, by item."""

    items: np.ndarray
    amounts: np.ndarray
    limit: float


class Ends(NamedTuple):
    """The vertices at which options give, or need, one unit."""

    options: np.ndarray
    vertices: np.ndarray

    def among(self, allowed: np.ndarray) -> Ends:
        kept = allowed[self.options]
        return Ends(self.options[kept], self.vertices[kept])


class Scope(NamedTuple):
    """The options and flows that an answer may use, by their numbers."""

    options: np.ndarray
    flows: np.ndarray

    @property
    def size(self) -> int:
        return len(self.options) + len(self.flows)


class Arrays:
    def __init__(self, problem: Problem) -> None:
        self.choices, self.networks = len(problem.choices), problem.networks
        tables = [*problem.choices, *(network.costs for network in self.networks)]
        # The first item of each choice, then of each network.
        self.starts = np.cumsum([0, *map(len, tables)])
        self.costs = _joined(tables, float)
        self.option_count = int(self.starts[self.choices])
        self.choice_of = np.repeat(np.arange(self.choices), np.diff(self.starts[: self.choices + 1]))
        self.surcharges = [[self.row(capacity) for capacity in group] for group in problem.surcharges]

        arcs, ends, supplies, demands, sizes, tight, own = [], [], [], [], [], [], []
        first = 0
        for start, network in zip(self.starts[self.choices :], self.networks, strict=False):
            pairs = np.asarray(network.arcs, dtype=np.int64).reshape(-1, 2)
            size = _state_count(network, pairs)
            for sink in network.sinks:
                arcs.append(start + np.arange(len(pairs)))
                ends.append((first + pairs).ravel())
                supplies += [(source, first) for source in network.sources]
                demands.append((sink, first))
                sizes.append(size)
                tight.append(len(network.sources) == 1 and NOWHERE not in sink.states)
                own.append(any(source.choice == sink.choice for source in network.sources))
                first += size
        self.flow_arcs = _joined(arcs)
        self.tails, self.heads = _joined(ends).reshape(-1, 2).T.copy()
        self.supplies, self.demands = self._ends(supplies), self._ends(demands)
        # By vertex: whether one source always serves the sink, and whether the sink's choice is also a source.
        self.is_tight, self.feeds_itself = (np.repeat(np.array(flags, dtype=bool), sizes) for flags in (tight, own))
        self.whole = Scope(np.arange(self.option_count), np.arange(len(self.flow_arcs)))

    def _ends(self, ports: Sequence[tuple[Port, int]]) -> Ends:
        states = _joined(port.states for port, _ in ports)
        options = _joined(np.arange(self.starts[port.choice], self.starts[port.choice + 1]) for port, _ in ports)
        firsts = np.repeat([first for _, first in ports], [len(port.states) for port, _ in ports]).astype(np.int64)
        return Ends(options[states != NOWHERE], (firsts + states)[states != NOWHERE])

    def row(self, capacity: Capacity) -> Row:
        tables = [*capacity.options.items(), *((self.choices + k, amounts) for k, amounts in capacity.arcs.items())]
        items = _joined(np.arange(self.starts[index], self.starts[index + 1]) for index, _ in tables)
        amounts = _joined((amounts for _, amounts in tables), float)
        return Row(items[amounts != 0], amounts[amounts != 0], capacity.limit)

    def mask(self, items: np.ndarray) -> np.ndarray:
        marked = np.zeros(len(self.costs), dtype=bool)
        marked[items] = True
        return marked

    def items_of(self, selection: Selection) -> np.ndarray:
        arcs = zip(self.starts[self.choices :].tolist(), selection.arcs, strict=False)
        options = self.starts[: self.choices] + np.array(selection.options, dtype=np.int64)
        return _joined([options, [start + arc for start, used in arcs for arc in used]])

    def selection_of(self, items: np.ndarray) -> Selection:
        """`items` is sorted, and holds one option of each choice. Arcs that serve no sink are dropped."""
        options = tuple((items[: self.choices] - self.starts[: self.choices]).tolist())
        starts = self.starts[self.choices :]
        parts = zip(self.networks, starts, np.split(items, np.searchsorted(items, starts))[1:], strict=False)
        return Selection(options, tuple(route(net, options, (arcs - start).tolist()) for net, start, arcs in parts))

    def least(self, values: np.ndarray, options: np.ndarray) -> np.ndarray:
        """For each choice, the least of the `values` of its `options`."""
        found = np.full(self.choices, np.inf)
        np.minimum.at(found, self.choice_of[options], values[options])
        return found

    def using(self, items: np.ndarray) -> Scope:
        """What can be made of these items alone."""
        allowed = self.mask(items)
        scope = Scope(np.flatnonzero(allowed[: self.option_count]), np.flatnonzero(allowed[self.flow_arcs]))
        return self.within(scope, np.inf, self.costs, self.costs[self.flow_arcs])

    def within(
        self, scope: Scope, limit: float, option_costs: np.ndarray, flow_costs: np.ndarray, rows: Sequence[Row] = ()
    ) -> Scope:
        """Leave out what cannot be joined, and what no answer uses that fits `rows` and costs at most `limit`.

        An answer pays for the cheapest option of every choice. Beyond that, it pays at least for one sink's path,
        and for whatever the options at its two ends cost more than the cheapest.
        """
        for _ in range(MOST_ROUNDS):
            options, flows = scope
            options = self._fitting(options, rows)
            cheapest = self.least(option_costs, options)
            if np.isinf(cheapest).any():
                return Scope(options, flows[:0])
            slack = min(limit - cheapest.sum(), np.finfo(float).max)
            extra = option_costs[: self.option_count] - cheapest[self.choice_of]
            allowed = self.mask(options[extra[options] <= slack])
            supplies, demands = self.supplies.among(allowed), self.demands.among(allowed)
            flows = flows[flow_costs[flows] <= slack]
            tails, heads, lengths = self.tails[flows], self.heads[flows], flow_costs[flows]
            supplied = np.where(self.feeds_itself[supplies.vertices], 0, extra[supplies.options])
            to_here = self._distances(supplies.vertices, supplied, tails, heads, lengths)
            onwards = self._distances(demands.vertices, extra[demands.options], heads, tails, lengths)
            allowed[demands.options[to_here[demands.vertices] + extra[demands.options] > slack]] = False
            is_stranded = self.is_tight[supplies.vertices] & (supplied + onwards[supplies.vertices] > slack)
            allowed[supplies.options[is_stranded]] = False
            before, scope = (
                scope,
                Scope(np.flatnonzero(allowed), flows[to_here[tails] + lengths + onwards[heads] <= slack]),
            )
            if len(scope.options) == len(before.options):
                break
        return scope

    def _fitting(self, options: np.ndarray, rows: Sequence[Row]) -> np.ndarray:
        amounts = np.zeros(self.option_count)
        for row in rows:
            amounts[:] = 0
            amounts[row.items[row.items < self.option_count]] = row.amounts[row.items < self.option_count]
            smallest = self.least(amounts, options)
            room = row.limit - smallest.sum() + 1e-9 * abs(row.limit)
            options = options[amounts[options] - smallest[self.choice_of[options]] <= room]
        return options

    def _distances(
        self, starts: np.ndarray, initial: np.ndarray, tails: np.ndarray, heads: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """Bellman and Ford's shortest paths, in all sinks' networks at once."""
        found = np.full(len(self.is_tight), np.inf)
        np.minimum.at(found, starts, initial)
        while True:
            reached = found[tails] + lengths
            shorter = np.flatnonzero(reached < found[heads])
            if not len(shorter):
                return found
            np.minimum.at(found, heads[shorter], reached[shorter])


def _state_count(network: Network, pairs: np.ndarray) -> int:
    states = np.concatenate([pairs.ravel(), *(port.states for port in (*network.sources, *network.sinks))])
    return int(states.max(initial=0)) + 1


def _joined(parts: Iterable[Sequence[float] | np.ndarray], dtype: type = np.int64) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *parts]).astype(dtype, copy=False)
