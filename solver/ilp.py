"""A problem as an ILP: stated once in PuLP, then solved by HiGHS as often as needed.

Each option is a binary. Each sink draws one unit of flow from the sources of its network, and an arc is paid
for if any flow crosses it. Capacities share one overshoot variable, so that a start always exists.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import highspy
import numpy as np
import pulp

from solver.evaluate import cheapest_options, route
from solver.problem import Capacity, Network, Problem, Selection

# HiGHS's tolerances are absolute, so costs are scaled until a typical answer is about this large.
TYPICAL_OBJECTIVE = 1e6
# Overshooting a capacity by a thousandth is priced as a whole typical answer.
OVERSHOOT_PRICE = 1e3 * TYPICAL_OBJECTIVE
USED = 1e-6
Terms = list[tuple[Any, float]]


@dataclass(frozen=True)
class Run:
    """What one call of HiGHS gave."""

    values: np.ndarray | None
    bound: float
    finished: bool


class Ilp:
    def __init__(self, problem: Problem, typical_cost: float, cost_limit: float = math.inf) -> None:
        """Options and arcs that alone would take the cost past `cost_limit` are left out."""
        self.problem = problem
        self.scale = TYPICAL_OBJECTIVE / (abs(typical_cost) or 1.0)
        self.slack = (cost_limit - cheapest_options(problem)) + 1e-9 * abs(typical_cost)
        self.model = pulp.LpProblem("plan", pulp.LpMinimize)
        self.count = 0
        self.objective: Terms = []
        self.binaries: list[Any] = []
        self.options = [self._add_choice(costs) for costs in problem.choices]
        self.arcs = [self._add_network(index, network) for index, network in enumerate(problem.networks)]
        self.overshoot = self._variable(OVERSHOOT_PRICE / self.scale, upper=None)
        largest = max((abs(capacity.limit) for capacity in problem.capacities), default=0.0)
        self._add_rows(problem.capacities, self.overshoot, largest or 1.0)
        for group in problem.surcharges:
            self._add_rows(group, self._variable(1 / self.scale, upper=None), 1 / self.scale)
        self.model.setObjective(_expression(self.objective))
        backend = pulp.HiGHS(msg=False, mip=False, threads=1)
        backend.createAndConfigureSolver(self.model)
        backend.buildSolverModel(self.model)
        self.highs: highspy.Highs = self.model.solverModel
        self.binary_columns = np.array([variable.index for variable in self.binaries], dtype=np.int32)
        priced = [variable for choice in self.options for variable in choice.values()]
        for network, arcs in zip(problem.networks, self.arcs, strict=True):
            priced += [variable for arc, variable in arcs.items() if network.costs[arc]]
        self.priced_columns = np.array(sorted(variable.index for variable in priced), dtype=np.int32)

    def relax(self, seconds: float) -> Run:
        self._set_integrality(highspy.HighsVarType.kContinuous)
        status = self._run(seconds)
        if status != highspy.HighsModelStatus.kOptimal:
            return _without_answer(status)
        return Run(self._values(), self.highs.getObjectiveValue() / self.scale, True)

    def branch(self, seconds: float, gap: float, start: np.ndarray | None = None) -> Run:
        self._set_integrality(highspy.HighsVarType.kInteger)
        self.highs.setOptionValue("mip_rel_gap", gap)
        self.highs.clearSolver()
        if start is not None:
            columns = self.binary_columns
            self.highs.setSolution(len(columns), columns, start[columns].round())
        status = self._run(seconds)
        info = self.highs.getInfo()
        if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return _without_answer(status)
        return Run(self._values(), info.mip_dual_bound / self.scale, status == highspy.HighsModelStatus.kOptimal)

    def allow_only(self, support: np.ndarray | None) -> None:
        """Allow only the options and the arcs with a cost that `support` uses, or all again."""
        columns = self.priced_columns
        upper = np.ones(len(columns)) if support is None else (support[columns] > USED).astype(float)
        self.highs.changeColsBounds(len(columns), columns, np.zeros(len(columns)), upper)

    def forbid_overshoot(self) -> None:
        self.highs.changeColBounds(self.overshoot.index, 0.0, 0.0)

    def is_integral(self, values: np.ndarray) -> bool:
        binaries = values[self.binary_columns]
        return bool(np.all(np.abs(binaries - binaries.round()) < USED))

    def decode(self, values: np.ndarray) -> Selection:
        options = tuple(max(choice, key=lambda option: values[choice[option].index]) for choice in self.options)
        routes = (
            route(network, options, [arc for arc, variable in arcs.items() if values[variable.index] > 1e-3])
            for network, arcs in zip(self.problem.networks, self.arcs, strict=True)
        )
        return Selection(options, tuple(routes))

    def encode(self, selection: Selection) -> np.ndarray:
        values = np.zeros(self.count)
        for choice, option in zip(self.options, selection.options, strict=True):
            values[choice[option].index] = 1
        for variables, arcs in zip(self.arcs, selection.arcs, strict=True):
            values[[variables[arc].index for arc in arcs if arc in variables]] = 1
        return values

    def _variable(self, cost: float | None = None, binary: bool = False, upper: float | None = 1) -> Any:
        self.count += 1
        variable = self.model.add_variable(f"v{self.count:08}", 0, upper)
        if cost is not None:
            self.objective.append((variable, cost * self.scale))
        if binary:
            self.binaries.append(variable)
        return variable

    def _constrain(self, terms: Terms, sense: int, limit: float) -> None:
        self.model.addConstraint(pulp.LpConstraint(_expression(terms), sense, rhs=limit))

    def _add_choice(self, costs: Iterable[float]) -> dict[int, Any]:
        worst = min(costs) + self.slack
        options = {option: self._variable(cost, binary=True) for option, cost in enumerate(costs) if cost <= worst}
        self._constrain([(variable, 1) for variable in options.values()], pulp.LpConstraintEQ, 1)
        return options

    def _add_network(self, index: int, network: Network) -> dict[int, Any]:
        shared = len(network.sinks) > 1
        rows = itertools.chain(self.problem.capacities, *self.problem.surcharges)
        usages = [capacity.arcs[index] for capacity in rows if index in capacity.arcs]
        paid = {
            arc: self._variable(cost, binary=shared or any(amounts[arc] > 0 for amounts in usages))
            for arc, cost in enumerate(network.costs)
            if cost <= self.slack
        }
        for sink in network.sinks:
            balances: dict[int | None, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
            for port, sign in [(sink, 1), *((source, -1) for source in network.sources)]:
                for option, variable in self.options[port.choice].items():
                    balances[port.states[option]][variable] += sign
            for arc in _leading_to(network, paid, {sink.states[option] for option in self.options[sink.choice]}):
                flow = self._variable() if shared else paid[arc]
                if shared:
                    self._constrain([(flow, 1), (paid[arc], -1)], pulp.LpConstraintLE, 0)
                tail, head = network.arcs[arc]
                balances[tail][flow] += 1
                balances[head][flow] -= 1
            # If one source always serves the sink, nothing is left over, and equalities presolve better.
            is_tight = balances.pop(None, None) is None and len(network.sources) == 1
            sense = pulp.LpConstraintEQ if is_tight else pulp.LpConstraintLE
            for terms in balances.values():
                self._constrain(list(terms.items()), sense, 0)
        return paid

    def _add_rows(self, capacities: Iterable[Capacity], excess: Any, unit: float) -> None:
        for capacity in capacities:
            terms: Terms = [(excess, -1)]
            for tables, usages in ((self.options, capacity.options), (self.arcs, capacity.arcs)):
                for index, amounts in usages.items():
                    terms += [(v, amounts[key] / unit) for key, v in tables[index].items() if amounts[key]]
            self._constrain(terms, pulp.LpConstraintLE, capacity.limit / unit)

    def _set_integrality(self, kind: highspy.HighsVarType) -> None:
        columns = self.binary_columns
        self.highs.changeColsIntegrality(len(columns), columns, np.full(len(columns), kind.value, dtype=np.uint8))

    def _run(self, seconds: float) -> highspy.HighsModelStatus:
        self.highs.setOptionValue("time_limit", max(seconds, 0.01))
        if self.highs.run() == highspy.HighsStatus.kError:
            # HiGHS refuses to run if other code in this process has started it with another number of threads.
            highspy.Highs.resetGlobalScheduler(True)
            self.highs.run()
        return self.highs.getModelStatus()

    def _values(self) -> np.ndarray:
        return np.array(self.highs.getSolution().col_value)


def _without_answer(status: highspy.HighsModelStatus) -> Run:
    impossible = status in (highspy.HighsModelStatus.kInfeasible, highspy.HighsModelStatus.kUnboundedOrInfeasible)
    return Run(None, math.inf if impossible else -math.inf, impossible)


def _leading_to(network: Network, arcs: Iterable[int], states: set[int | None]) -> list[int]:
    """The arcs from which one of `states` can be reached."""
    entering = defaultdict(list)
    for arc in arcs:
        entering[network.arcs[arc][1]].append(arc)
    found, frontier = [], sorted(state for state in states if state is not None)
    while frontier:
        for arc in entering.pop(frontier.pop(), ()):
            found.append(arc)
            frontier.append(network.arcs[arc][0])
    return found


def _expression(terms: Terms) -> Any:
    return pulp.LpAffineExpression(terms)
