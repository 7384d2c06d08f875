"""The ILP itself: stated in PuLP, and solved by HiGHS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import highspy
import numpy as np
import pulp

from solver.highs import Run, Status, run, without_answer
from solver.matrix import Constraint, Matrix

# PuLP 4 builds an expression from pairs by another name.
_expression = getattr(pulp.LpAffineExpression, "from_list", pulp.LpAffineExpression)


class Ilp:
    def __init__(self, matrix: Matrix, capacities: Sequence[Constraint], may_overshoot: bool) -> None:
        self.matrix, self.model = matrix, pulp.LpProblem("plan", pulp.LpMinimize)
        self.binaries = _binaries(matrix, [*capacities, *matrix.surcharges])
        self.variables = [self._variable(column, may_overshoot) for column in range(len(matrix.costs))]
        self.model.setObjective(self._sum(np.arange(len(matrix.costs)), matrix.costs))
        rows = (np.split(terms, matrix.row_starts[1:]) for terms in (matrix.columns, matrix.weights))
        for columns, weights, limit, is_equality in zip(*rows, matrix.limits.tolist(), matrix.is_equality, strict=True):
            total = self._sum(columns, weights)
            self.model.addConstraint(total == limit if is_equality else total <= limit)
        for columns, weights, limit in (*capacities, *matrix.surcharges):
            self.model.addConstraint(self._sum(columns, weights) <= float(limit))

    def solve(self, seconds: float, gap: float, start: np.ndarray | None = None, nodes: int | None = None) -> Run:
        """`start` holds the items of a known answer. A limit on `nodes`, unlike one on time, always ends alike."""
        backend = pulp.HiGHS(msg=False)
        if hasattr(backend, "createAndConfigureSolver"):
            backend.createAndConfigureSolver(self.model)
        backend.buildSolverModel(self.model)
        # PuLP 3 would drop the start, and call a timed-out answer optimal.
        highs: highspy.Highs = self.model.solverModel
        highs.setOptionValue("mip_rel_gap", gap)
        if nodes is not None:
            highs.setOptionValue("mip_max_nodes", nodes)
            # Trial branches pay only in a long search.
            highs.setOptionValue("mip_pscost_minreliable", 0)
        if start is not None and (self.matrix.column_of[start] >= 0).all():
            columns = np.flatnonzero(self.binaries).astype(np.int32)
            highs.setSolution(len(columns), columns, np.isin(columns, self.matrix.column_of[start]).astype(float))
        status, info = run(highs, seconds), highs.getInfo()
        if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return without_answer(status)
        is_solved = status == Status.kOptimal and gap == 0
        bound = info.objective_function_value if is_solved else info.mip_dual_bound
        return Run(np.array(highs.getSolution().col_value), bound / self.matrix.scale)

    def _variable(self, column: int, may_overshoot: bool) -> Any:
        overshoot = self.matrix.overshoot
        upper = 1 if column < overshoot else None if may_overshoot or column > overshoot else 0
        # Columns are numbered in the order of their names.
        return self.model.add_variable(f"v{column:09}", 0, upper, "Integer" if self.binaries[column] else "Continuous")

    def _sum(self, columns: np.ndarray, weights: np.ndarray) -> Any:
        return _expression([(self.variables[c], w) for c, w in zip(columns.tolist(), weights.tolist(), strict=True)])


def _binaries(matrix: Matrix, constraints: Sequence[Constraint]) -> np.ndarray:
    """Once the options are whole, so is a shortest path. Arcs that are shared or limited may not be."""
    binaries = np.zeros(len(matrix.costs), dtype=bool)
    binaries[: len(matrix.scope.options)] = True
    binaries[matrix.arc_columns[matrix.is_shared]] = True
    for columns, weights, _ in constraints:
        binaries[columns[weights > 0]] = True
    return binaries
