"""The ILP with fractions allowed, for a bound and for a hint of what the answer uses.

Capacities and surcharges are dense rows, with which the simplex method is twenty times slower. So the large LP has
only their prices, which gives a bound (Lagrangian relaxation). A small LP has the rows themselves, over the columns
that the large one has used, and gives the next prices. The two meet at the optimum of the whole.

The large LP may have a million columns, which PuLP would take most of a minute to state, so HiGHS gets arrays.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

import highspy
import numpy as np

from solver.arrays import Scope
from solver.highs import Run, Status, run, without_answer
from solver.matrix import USED, Constraint, Matrix

log = logging.getLogger("solver")
STEP = 0.5


class Relaxation:
    def __init__(self, matrix: Matrix) -> None:
        self.matrix, self.constraints = matrix, list(matrix.surcharges)
        self.large = _lp(matrix, np.arange(matrix.overshoot), ())
        self.large.setOptionValue("presolve", "off")
        self.used = np.arange(len(matrix.costs)) >= matrix.overshoot
        # The best bound, and the prices and reduced costs that prove it.
        self.bound, self.prices, self.reduced_costs = -np.inf, np.zeros(len(self.constraints)), np.zeros(0)

    def solve(self, more: Sequence[Constraint], known: np.ndarray, seconds: float, gap: float, enough: float) -> Run:
        """Goes on with `more` constraints, from the items of a `known` answer, until within `gap` or at `enough`."""
        matrix, deadline = self.matrix, time.monotonic() + seconds
        self.constraints += more
        self.used[matrix.columns_of(known)] = True
        self.prices = np.append(self.prices, np.zeros(len(more)))
        values, value, wished = self._solve_small()
        # The small LP's prices swing widely, so they are followed only part of the way while that finds columns.
        share = STEP if self.bound > -np.inf else 0.0
        while self.bound < min(value - max(gap, 1e-9) * abs(value), enough * matrix.scale) or value == np.inf:
            status = self._solve_large(self.prices + share * (wished - self.prices), deadline - time.monotonic())
            if status != Status.kOptimal:
                return Run(values, max(self.bound / matrix.scale, without_answer(status).bound))
            is_new = (np.array(self.large.getSolution().col_value) > USED) & ~self.used[: matrix.overshoot]
            if is_new.any():
                self.used[: matrix.overshoot] |= is_new
                before = value
                values, value, wished = self._solve_small()
                share = STEP if value < before * (1 - 1e-6) or share == 0 else 1.0
            elif share == 1:
                break
            else:
                share = 1.0
            log.debug("Between %g and %g", self.bound / matrix.scale, value / matrix.scale)
        return Run(values, self.bound / matrix.scale)

    def _solve_small(self) -> tuple[np.ndarray | None, float, np.ndarray]:
        """The columns' values, their cost, and the constraints' prices."""
        columns, count = np.flatnonzero(self.used), len(self.constraints)
        small = _lp(self.matrix, columns, self.constraints)
        if run(small, np.inf) != Status.kOptimal:
            return None, np.inf, np.zeros(count)
        solution, values = small.getSolution(), np.zeros(len(self.used))
        values[columns] = solution.col_value
        return (
            values,
            small.getObjectiveValue(),
            np.maximum(-np.array(solution.row_dual[small.getNumRow() - count :]), 0),
        )

    def _solve_large(self, prices: np.ndarray, seconds: float) -> Status:
        costs, offset = self.matrix.costs.copy(), 0.0
        for price, (columns, weights, limit) in zip(prices, self.constraints, strict=True):
            costs[columns] += price * weights
            offset -= price * limit
        count = self.matrix.overshoot
        self.large.changeColsCost(
            count, np.arange(count, dtype=np.int32), np.where(np.abs(costs) < 1e-9, 0, costs)[:count]
        )
        status = run(self.large, seconds)
        if status == Status.kOptimal and (bound := self.large.getObjectiveValue() + offset) > self.bound:
            self.bound, self.prices = bound, prices
            self.reduced_costs = np.maximum(self.large.getSolution().col_dual, 0)
        return status

    def within(self, cost: float) -> Scope:
        """All that an answer of at most this cost can use, as each column adds its reduced cost to the bound."""
        matrix, arrays, prices = self.matrix, self.matrix.arrays, self.reduced_costs / self.matrix.scale
        options, flows = np.zeros(arrays.option_count), np.zeros(len(arrays.flow_arcs))
        options[matrix.scope.options] = prices[: len(matrix.scope.options)]
        flows[matrix.scope.flows] = prices[matrix.flow_columns] + matrix.is_shared * prices[matrix.arc_columns]
        return arrays.within(matrix.scope, cost - self.bound / matrix.scale + 1e-6 * abs(cost), options, flows)


def _lp(matrix: Matrix, columns: np.ndarray, constraints: Sequence[Constraint]) -> highspy.Highs:
    highs, count = highspy.Highs(), len(columns)
    highs.silent()
    highs.addVars(count, np.zeros(count), np.where(columns < matrix.overshoot, 1, np.inf))
    highs.changeColsCost(count, np.arange(count, dtype=np.int32), matrix.costs[columns])
    number = np.full(len(matrix.costs), -1, dtype=np.int32)
    number[columns] = np.arange(count)
    kept = np.flatnonzero(number[matrix.columns] >= 0)
    starts = np.searchsorted(kept, matrix.row_starts).astype(np.int32)
    rows = (np.diff(starts, append=len(kept)) > 0) | (matrix.limits > 0)
    upper = matrix.limits[rows]
    lower = np.where(matrix.is_equality[rows], upper, -np.inf)
    highs.addRows(len(upper), lower, upper, len(kept), starts[rows], number[matrix.columns[kept]], matrix.weights[kept])
    for terms, weights, limit in constraints:
        is_kept = number[terms] >= 0
        highs.addRow(-np.inf, limit, int(is_kept.sum()), number[terms[is_kept]], weights[is_kept])
    return highs
