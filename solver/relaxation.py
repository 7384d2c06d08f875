"""The ILP with fractions allowed, for a bound and for a hint of what the answer uses.

It may have a million columns, which PuLP would take most of a minute to state, so HiGHS gets it as arrays.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

import highspy
import numpy as np

from solver.arrays import Scope
from solver.highs import Run, Status, run, without_answer
from solver.matrix import USED, Constraint, Matrix

ROWS_AT_ONCE = 8


class Relaxation:
    """Capacities and surcharges are dense rows and few of them bind, so each enters only once it is broken."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix, self.waiting = matrix, list(matrix.surcharges)
        self.highs = highspy.Highs()
        self.highs.silent()
        count = len(matrix.costs)
        self.highs.addVars(count, np.zeros(count), np.full(count, np.inf))
        self.highs.changeColsCost(count, np.arange(count, dtype=np.int32), matrix.costs)
        lower, terms = np.where(matrix.is_equality, matrix.limits, -np.inf), len(matrix.columns)
        self.highs.addRows(len(lower), lower, matrix.limits, terms, matrix.row_starts, matrix.columns, matrix.weights)
        self.latest: Run | None = None

    def solve(self, more: Sequence[Constraint], seconds: float) -> Run:
        """Goes on from the last answer, with `more` constraints."""
        self.waiting += more
        deadline, bound = time.monotonic() + seconds, -np.inf
        while True:
            if self.latest is None:
                if (status := run(self.highs, deadline - time.monotonic())) != Status.kOptimal:
                    return Run(None, max(bound, without_answer(status).bound))
                values = np.array(self.highs.getSolution().col_value)
                self.latest = Run(values, self.highs.getObjectiveValue() / self.matrix.scale)
            answer, bound = self.latest
            assert answer is not None
            excesses = np.array([constraint.excess(answer) for constraint in self.waiting])
            broken = [int(i) for i in np.argsort(-excesses, kind="stable")[:ROWS_AT_ONCE] if excesses[i] > USED / 100]
            if not broken:
                return self.latest
            for index in sorted(broken, reverse=True):
                columns, weights, limit = self.waiting.pop(index)
                self.highs.addRow(-np.inf, limit, len(columns), columns, weights)
            self.latest = None

    def within(self, cost: float) -> Scope:
        """All that an answer of at most this cost can use, as each column adds its reduced cost to the bound."""
        matrix, arrays = self.matrix, self.matrix.arrays
        assert self.latest is not None
        prices = np.maximum(self.highs.getSolution().col_dual, 0) / matrix.scale
        options, flows = np.zeros(arrays.option_count), np.zeros(len(arrays.flow_arcs))
        options[matrix.scope.options] = prices[: len(matrix.scope.options)]
        flows[matrix.scope.flows] = prices[matrix.flow_columns] + matrix.is_shared * prices[matrix.arc_columns]
        return arrays.within(matrix.scope, cost - self.latest.bound + 1e-6 * abs(cost), options, flows)
