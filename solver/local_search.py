"""Good answers to a pairwise problem, with no proof, for when the relaxation is slow or rounds badly.

Capacities become prices, which rise while they are broken and fall while they are not. Message passing ranks each
choice's options at those prices, and dynamic programming finds the best answer among as many of them as it can afford.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from solver.pairwise import Pairwise, Tables

SWEEPS = 60
# In each batch, first at steady prices and then at changing ones.
SETTLING_MOVES, MOVES = 10, 24
# Entries in one table of the dynamic program.
LARGEST_TABLE = 100_000
PRICE_STEP, PRICE_SPREAD = 1.2, 0.3

ByChoice = dict[int, np.ndarray]


def batches(problem: Pairwise) -> Iterator[list[dict[int, int]]]:
    """Related answers, as the leaders' options, of which only some fit. It never ends, and always runs alike."""
    # Messages are subtracted, which infinities do not allow.
    tables = [*problem.costs.values(), *problem.pairs.values()]
    forbidden = 1 + 2 * sum(np.abs(table[table < np.inf]).max(initial=0) for table in tables)
    allowed = {
        choice: np.where(problem.can_fit(choice), np.minimum(costs, forbidden), forbidden)
        for choice, costs in problem.costs.items()
    }
    graph = _Graph(list(allowed), {pair: np.minimum(table, forbidden) for pair, table in problem.pairs.items()})
    rng, prices = np.random.default_rng(0), np.zeros(len(problem.limits))

    def priced(spread: float) -> ByChoice:
        """Even prices miss the answers that fill a capacity best, so each choice gets slightly different ones."""
        rows = np.flatnonzero(prices)
        return {
            choice: costs + problem.usages[choice][:, rows] @ prices[rows] * rng.lognormal(sigma=spread)
            for choice, costs in allowed.items()
        }

    while True:
        costs = priced(0)
        beliefs = graph.beliefs(costs)
        options = {choice: int(own.argmin()) for choice, own in beliefs.items()}
        batch = []
        for move in range(-SETTLING_MOVES, MOVES):
            typical = min(abs(problem.cost(options)), forbidden) or 1.0
            if move >= 0:
                _adjust(prices, problem.excess(options), typical / np.where(problem.limits > 0, problem.limits, 1))
                costs = priced(PRICE_SPREAD)
            ranked = {choice: _ranked(own, options[choice], typical, rng) for choice, own in beliefs.items()}
            options = graph.best_among(costs, ranked, rng)
            batch.append(options)
        yield batch[-MOVES - 1 :]


def _adjust(prices: np.ndarray, excess: np.ndarray, first_prices: np.ndarray) -> None:
    """Capacities overlap, so only the fullest gets dearer."""
    if excess.max(initial=0) > 0:
        fullest = excess.argmax()
        prices[fullest] = max(prices[fullest] * PRICE_STEP, first_prices[fullest])
        prices[excess <= 0] /= PRICE_STEP**0.25
    else:
        prices /= PRICE_STEP


def _ranked(beliefs: np.ndarray, present: int, typical_cost: float, rng: np.random.Generator) -> np.ndarray:
    """The present option, so that a move never loses, and then the rest, roughly from the most promising."""
    regrets = (beliefs - beliefs.min() + 1e-3 * typical_cost) * rng.lognormal(size=len(beliefs))
    regrets[present] = 0
    return np.argsort(regrets, kind="stable")


class _Graph:
    def __init__(self, choices: list[int], pairs: Tables) -> None:
        # By choice and neighbour: their table, with a row for each of the choice's options.
        self.tables: dict[int, ByChoice] = {choice: {} for choice in sorted(choices)}
        for (one, other), table in pairs.items():
            self.tables[one][other], self.tables[other][one] = table, table.T.copy()

    def beliefs(self, costs: ByChoice) -> ByChoice:
        """How costly each option looks, by sequential tree-reweighted message passing (Kolmogorov's TRW-S)."""
        inboxes = {
            choice: {other: np.zeros(len(table)) for other, table in tables.items()}
            for choice, tables in self.tables.items()
        }
        for direction in (1, -1) * SWEEPS:
            for choice in list(self.tables)[::direction]:
                tables, inbox = self.tables[choice], inboxes[choice]
                if ahead := [other for other in tables if (other - choice) * direction > 0]:
                    share = sum(inbox.values(), costs[choice]) / max(len(ahead), len(tables) - len(ahead))
                    for other in ahead:
                        message = (tables[other] + (share - inbox[other])[:, None]).min(axis=0)
                        inboxes[other][choice] = message - message.min()
        return {choice: sum(inbox.values(), costs[choice]) for choice, inbox in inboxes.items()}

    def best_among(self, costs: ByChoice, ranked: ByChoice, rng: np.random.Generator) -> dict[int, int]:
        """The exact optimum over the first few `ranked` options of each choice, by bucket elimination."""
        order, sizes = self._affordable({choice: len(options) for choice, options in ranked.items()}, rng)
        kept = {choice: options[: sizes[choice]] for choice, options in ranked.items()}
        turn = {choice: index for index, choice in enumerate(order)}
        # Each table lies with the first of its choices to be eliminated, and has their axes in that order.
        buckets: dict[int, list[tuple[list[int], Any]]] = {}
        for choice in order:
            buckets[choice] = [([choice], costs[choice][kept[choice]])]
            for other, table in self.tables[choice].items():
                if other not in turn:
                    buckets[choice].append(([choice], table[kept[choice], kept[other][0]]))
                elif turn[other] > turn[choice]:
                    buckets[choice].append(([choice, other], table[kept[choice][:, None], kept[other]]))
        for choice in order:
            axes = sorted({axis for own, _ in buckets[choice] for axis in own}, key=turn.__getitem__)
            if len(axes) > 1:
                parts = (t.reshape([sizes[axis] if axis in own else 1 for axis in axes]) for own, t in buckets[choice])
                buckets[axes[1]].append((axes[1:], np.min(sum(sorted(parts, key=np.size)), axis=0)))
        places = dict.fromkeys(kept, 0)
        for choice in reversed(order):
            rows = (table[(..., *(places[axis] for axis in own[1:]))] for own, table in buckets[choice])
            places[choice] = int(np.argmin(sum(rows)))
        return {choice: int(kept[choice][place]) for choice, place in places.items()}

    def _affordable(self, sizes: dict[int, int], rng: np.random.Generator) -> tuple[list[int], dict[int, int]]:
        """An order of elimination, smallest table first. Where none is small enough, some choice loses options."""
        neighbours = {
            choice: {other for other in tables if sizes[other] > 1}
            for choice, tables in self.tables.items()
            if sizes[choice] > 1
        }
        order: list[int] = []
        entries: dict[int, int] = {}
        changed = set(neighbours)
        while neighbours:
            entries |= {each: math.prod(sizes[axis] for axis in (each, *neighbours[each])) for each in changed}
            choice = min(entries, key=entries.__getitem__)
            if entries[choice] <= LARGEST_TABLE:
                order.append(choice)
                joined = neighbours[choice]
            else:
                left = list(neighbours)
                choice = max((left[i] for i in rng.integers(len(left), size=2)), key=lambda each: len(neighbours[each]))
                sizes[choice] = 1 if rng.random() < 0.3 else (sizes[choice] + 1) // 2
                if sizes[choice] > 1:
                    changed = {choice, *neighbours[choice]}
                    continue
                joined = set()
            changed = neighbours.pop(choice)
            del entries[choice]
            for other in changed:
                neighbours[other] = (neighbours[other] | joined) - {choice, other}
        return order, sizes
