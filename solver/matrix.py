"""The columns and rows of the ILP, over part of a problem.

Each option is a binary. Each sink draws one unit of flow from the sources of its network, and an arc is paid for if
any flow crosses it. Capacities share one overshoot variable, so that an answer exists even if nothing fits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from solver.arrays import Arrays, Row, Scope

# HiGHS's tolerances are absolute, so costs are scaled until a typical answer is about this large.
TYPICAL_OBJECTIVE = 1e6
# Overshooting a capacity by a thousandth is priced as a whole typical answer.
OVERSHOOT_PRICE = 1e3 * TYPICAL_OBJECTIVE
USED = 1e-6


class Constraint(NamedTuple):
    """The weighted sum of some columns is at most the limit."""

    columns: np.ndarray
    weights: np.ndarray
    limit: float


class Matrix:
    """Columns: the scope's items, the flows that share an arc, the overshoot, and the surcharges."""

    def __init__(self, arrays: Arrays, scope: Scope, typical_cost: float) -> None:
        self.arrays, self.scope = arrays, scope
        self.scale = TYPICAL_OBJECTIVE / (abs(typical_cost) or 1.0)
        flow_arcs = arrays.flow_arcs[scope.flows]
        crossings = np.bincount(flow_arcs, minlength=len(arrays.costs))
        self.items = np.concatenate([scope.options, np.flatnonzero(crossings)])
        self.column_of = np.full(len(arrays.costs), -1)
        self.column_of[self.items] = np.arange(len(self.items))
        # The only flow across an arc needs no column of its own.
        self.is_shared = crossings[flow_arcs] > 1
        self.arc_columns = self.column_of[flow_arcs]
        self.flow_columns = np.where(self.is_shared, len(self.items) - 1 + self.is_shared.cumsum(), self.arc_columns)
        self.overshoot = len(self.items) + int(self.is_shared.sum())
        self.costs = np.ones(self.overshoot + 1 + len(arrays.surcharges))
        self.costs[: len(self.items)] = arrays.costs[self.items] * self.scale
        self.costs[len(self.items) : self.overshoot] = 0
        self.costs[self.overshoot] = OVERSHOOT_PRICE
        self.surcharges = [
            self._constraint(row, self.overshoot + 1 + index, 1 / self.scale)
            for index, group in enumerate(arrays.surcharges)
            for row in group
        ]
        self._add_rows()

    def _add_rows(self) -> None:
        """One for each choice, each vertex and each shared flow, in compressed form."""
        arrays, (options, flows), shared = self.arrays, self.scope, self.is_shared
        supplies, demands = (ends.among(self.column_of >= 0) for ends in (arrays.supplies, arrays.demands))
        first_vertex, first_flow = arrays.choices, arrays.choices + len(arrays.is_tight)
        sharing = first_flow + np.arange(shared.sum())
        entries = [
            (arrays.choice_of[options], self.column_of[options], 1),
            (first_vertex + demands.vertices, self.column_of[demands.options], 1),
            (first_vertex + supplies.vertices, self.column_of[supplies.options], -1),
            (first_vertex + arrays.tails[flows], self.flow_columns, 1),
            (first_vertex + arrays.heads[flows], self.flow_columns, -1),
            (sharing, self.flow_columns[shared], 1),
            (sharing, self.arc_columns[shared], -1),
        ]
        width = len(self.costs)
        places, place_of = np.unique(np.concatenate([r * width + c for r, c, _ in entries]), return_inverse=True)
        weights = np.bincount(place_of, np.concatenate([np.full(len(r), w) for r, _, w in entries]), len(places))
        places, self.weights = places[weights != 0], weights[weights != 0]
        self.columns = (places % width).astype(np.int32)
        rows = np.union1d(np.arange(arrays.choices), places // width)
        self.row_starts = np.searchsorted(places, rows * width).astype(np.int32)
        self.limits = (rows < first_vertex).astype(float)
        # Where nothing is left over, equalities presolve better.
        self.is_equality = np.concatenate([np.ones(first_vertex, bool), arrays.is_tight, np.zeros(len(sharing), bool)])[
            rows
        ]

    def capacities(self, rows: Sequence[Row], unit: float) -> list[Constraint]:
        return [self._constraint(row, self.overshoot, unit) for row in rows]

    def _constraint(self, row: Row, excess: int, unit: float) -> Constraint:
        columns = self.column_of[row.items]
        weights = np.append(row.amounts[columns >= 0] / unit, -1.0)
        return Constraint(np.append(columns[columns >= 0], excess).astype(np.int32), weights, row.limit / unit)

    def columns_of(self, items: np.ndarray) -> np.ndarray:
        """Those of the items that the matrix has, with all flows across them."""
        columns = self.column_of[items]
        return np.concatenate([columns[columns >= 0], self.flow_columns[np.isin(self.arc_columns, columns)]])

    def support(self, values: np.ndarray, least: float = USED) -> np.ndarray:
        return self.items[values[: len(self.items)] > least]

    def is_integral(self, values: np.ndarray) -> bool:
        return bool(np.all(np.abs(values - values.round())[: self.overshoot] < USED))

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """The items of an answer whose options are whole numbers."""
        options, arcs = self.support(values, 0.5), self.support(values, 1e-3)
        return np.concatenate([options[options < self.arrays.option_count], arcs[arcs >= self.arrays.option_count]])
