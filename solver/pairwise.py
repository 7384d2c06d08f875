"""A problem in which each network joins just two choices, as one table of costs for each pair of them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from solver.problem import NOWHERE, Network, Problem, Score

Tables = dict[tuple[int, ...], np.ndarray]


def is_pairwise(problem: Problem) -> bool:
    """Whether the options alone decide the cost and the usage, two at a time."""
    is_limited_by_arcs = problem.surcharges or any(capacity.arcs for capacity in problem.capacities)
    return not is_limited_by_arcs and all(len(net.sources) == len(net.sinks) == 1 for net in problem.networks)


class Pairwise:
    """A choice whose option follows from another's is merged into that one, its *leader*: neither could move alone."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        tables = [(net.sources[0].choice, net.sinks[0].choice, _cheapest_paths(net)) for net in problem.networks]
        # By choice: its leader, and its own option for each of the leader's.
        self.leader = list(range(len(problem.choices)))
        self.follows = [np.arange(len(costs)) for costs in problem.choices]
        for first, second, table in tables:
            self._merge_if_tied(first, second, table)

        self.costs = {leader: np.zeros(len(self.follows[leader])) for leader in self.leader}
        for choice, costs in enumerate(problem.choices):
            self.costs[self.leader[choice]] += np.asarray(costs)[self.follows[choice]]
        pairs: dict[tuple[int, ...], Any] = defaultdict(float)
        for first, second, table in tables:
            one, other, table = self._between_leaders(first, second, table)
            if one == other:
                self.costs[one] += table.diagonal()
            else:
                pairs[min(one, other), max(one, other)] += table if one < other else table.T
        self.pairs: Tables = dict(pairs)

        self.limits = np.array([capacity.limit for capacity in problem.capacities], dtype=float)
        # By leader: a row for each option, and a column for each capacity.
        self.usages = {leader: np.zeros((len(costs), len(self.limits))) for leader, costs in self.costs.items()}
        for column, capacity in enumerate(problem.capacities):
            for choice, amounts in capacity.options.items():
                self.usages[self.leader[choice]][:, column] += np.asarray(amounts)[self.follows[choice]]
        self._room = self.limits - sum(usages.min(axis=0) for usages in self.usages.values())

    def _between_leaders(self, first: int, second: int, table: np.ndarray) -> tuple[int, int, np.ndarray]:
        return self.leader[first], self.leader[second], table[np.ix_(self.follows[first], self.follows[second])]

    def _merge_if_tied(self, first: int, second: int, table: np.ndarray) -> None:
        one, other, table = self._between_leaders(first, second, table)
        for leader, follower, is_joined in (one, other, np.isfinite(table)), (other, one, np.isfinite(table).T):
            if leader != follower and is_joined.sum(axis=1).max() <= 1:
                partner = is_joined.argmax(axis=1)
                for choice in np.flatnonzero(np.equal(self.leader, follower)):
                    self.leader[choice], self.follows[choice] = leader, self.follows[choice][partner]
                return

    def can_fit(self, leader: int) -> np.ndarray:
        """Which of its options fit beside the smallest of all the others'."""
        usages = self.usages[leader]
        return np.all(usages - usages.min(axis=0) <= self._room + 1e-9 * np.abs(self.limits), axis=1)

    def cost(self, options: dict[int, int]) -> float:
        by_pairs = sum(table[options[one], options[other]] for (one, other), table in self.pairs.items())
        return float(by_pairs + sum(costs[options[leader]] for leader, costs in self.costs.items()))

    def excess(self, options: dict[int, int]) -> np.ndarray:
        """How far each capacity is over its limit."""
        return sum(usages[options[leader]] for leader, usages in self.usages.items()) - self.limits

    def score(self, options: dict[int, int]) -> Score:
        return Score(float(self.excess(options).max(initial=0)), self.cost(options))

    def options_of(self, options: dict[int, int]) -> tuple[int, ...]:
        """Those of all choices, from those of the leaders."""
        return tuple(int(own[options[leader]]) for leader, own in zip(self.leader, self.follows, strict=True))


def _cheapest_paths(network: Network) -> np.ndarray:
    """From each option of the source to each option of the sink, by Floyd and Warshall's method."""
    tails, heads = np.asarray(network.arcs, dtype=np.int64).reshape(-1, 2).T
    given, needed = (np.asarray(port.states) for port in (*network.sources, *network.sinks))
    # The last state is NOWHERE.
    size = np.concatenate([tails, heads, given, needed]).max() + 2
    lengths = np.full((size, size), np.inf)
    np.fill_diagonal(lengths, 0)
    np.minimum.at(lengths, (tails, heads), network.costs)
    for state in np.intersect1d(tails, heads):
        lengths = np.minimum(lengths, lengths[:, [state]] + lengths[state])
    lengths[:, NOWHERE] = 0
    return lengths[np.ix_(given, needed)]
