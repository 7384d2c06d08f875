"""The search: one mesh axis at a time for a good start, then the whole ILP for the optimum and its proof."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

import solver
from autoplan.graph import Node
from autoplan.overlap import program_order
from autoplan.rules import Cut, Strategy
from autoplan.schedule import Sharding
from autoplan.search.formulation import Decision, Formulation
from autoplan.search.hiding import Hiding
from autoplan.search.memory import Usage, walk
from autoplan.search.memory_rows import MemoryRows
from autoplan.search.space import OFF, Family, Space

log = logging.getLogger("autoplan")
# Past this many variables, stating and relaxing the whole ILP takes minutes and gigabytes.
LARGEST_ILP = 600_000
MOST_SWEEPS = 3
MOST_MEMORY_ROUNDS = 8


@dataclass(frozen=True)
class Candidate:
    decision: Decision
    sharding: Sharding
    usage: Usage
    score: solver.Score


@dataclass(frozen=True)
class Outcome:
    """The best sharding found; if none fits, the smallest."""

    sharding: Sharding
    cost: float
    bound: float
    fits: bool
    # Why the search stopped short of a proof, if it did.
    cut_short: str = ""


def optimize(space: Space, memory: int | None, time_limit: float, gap: float, lookahead: int) -> Outcome:
    search = _Search(space, math.inf if memory is None else memory, time.monotonic() + time_limit, gap, lookahead)
    axes = [axis for axis, ranks in enumerate(space.machine.mesh) if ranks > 1]
    if len(axes) > 1:
        search.descend(axes)
    cut_short = search.prove(axes)
    best = search.best
    bound = min(search.bound, best.score.cost)
    return Outcome(best.sharding, best.score.cost, bound, best.score.overshoot == 0, cut_short)


class _Search:
    def __init__(self, space: Space, memory: float, deadline: float, gap: float, lookahead: int) -> None:
        self.space, self.memory, self.deadline, self.gap = space, memory, deadline, gap
        self.lookahead, self.hiding = lookahead, Hiding(space, lookahead > 0)
        self.rows = MemoryRows(space)
        self.moments: list[Node] = []
        self.bound = sum(len(family.nodes) * min(family.times) for family in space.families)
        options = space.first_options()
        first = Formulation(space, [[option] for option in options], self.hiding)
        self.best = self._judge(first, first.selection(options))

    @property
    def is_proven(self) -> bool:
        return self.best.score.overshoot == 0 and solver.relative_gap(self.best.score.cost, self.bound) <= self.gap

    def descend(self, axes: list[int]) -> None:
        """The first sweep ignores memory and the clock, so that every axis gets its share of the work."""
        for axis in axes:
            part = self._formulation([axis], reruns=bool(self.space.forced))
            start = part.selection(self.best.decision.options, self.best.decision.moves)
            self.best = self._judge(part, solver.solve(part.problem(), start, gap=self.gap, prove=False).selection)
        settled = int(self.best.score.overshoot == 0)
        for axis in axes * MOST_SWEEPS:
            out_of_time = time.monotonic() > self.deadline and (self.best.score.overshoot == 0 or settled > 0)
            if settled == len(axes) or self.is_proven or out_of_time:
                return
            before = self.best.score
            self._improve([axis], whole=False)
            gained = self.best.score < (before.overshoot, before.cost * (1 - self.gap))
            settled = 1 if gained else settled + 1

    def prove(self, axes: list[int]) -> str:
        if self.is_proven:
            return ""
        if len(axes) > 1 and time.monotonic() > self.deadline:
            return "the time limit"
        if len(axes) > 1 and self._whole_size(axes) > LARGEST_ILP:
            return "the size of the ILP: the mesh axes were solved in turn"
        self._improve(axes, whole=True)
        return "" if self.is_proven or self.bound == math.inf else "the time limit"

    def _whole_size(self, axes: list[int]) -> int:
        """An estimate, made without building it: a consumer has about three moves for each layout and axis."""
        layouts = (
            max(len(family.strategies) for family, _ in [flow.producer, *flow.consumers]) for flow in self.space.flows
        )
        return sum(
            3 * len(axes) * count * len(flow.consumers) for count, flow in zip(layouts, self.space.flows, strict=True)
        )

    def _formulation(self, free: Collection[int], reruns: bool) -> Formulation:
        """Each axis that is not free keeps cutting the factors that it cuts now."""

        def outline(strategy: Strategy) -> list[object]:
            roles = (role for axis, role in enumerate(strategy.roles) if axis not in free)
            return [role.factor if isinstance(role, Cut) else role for role in roles]

        def current(family: Family) -> Strategy:
            return family.strategies[self.best.decision.options[family.choice]]

        allowed = []
        for family in self.space.choices:
            now = outline(current(family.repeats if family.repeats and current(family) is OFF else family))
            alike = [index for index, each in enumerate(family.strategies) if each is OFF or outline(each) == now]
            allowed.append(alike if reruns or family.repeats is None else [0])
        return Formulation(self.space, allowed, self.hiding)

    def _improve(self, free: Collection[int], whole: bool) -> None:
        """Reruns, which double the ILP, come in only once memory has been short."""
        rows: dict[Node, solver.Capacity] = {}
        latest, part, reruns = self.best, None, False
        for _ in range(MOST_MEMORY_ROUNDS):
            if latest.score.overshoot > 0:
                peak = max(latest.usage.by_node, key=latest.usage.by_node.__getitem__)
                self.moments = list(dict.fromkeys([*self.moments, peak]))
            if part is None or reruns != bool(self.moments or self.space.forced):
                reruns = bool(self.moments or self.space.forced)
                part = self._formulation(free, reruns)
            self._calibrate(part, rows, latest)
            start = part.selection(self.best.decision.options, self.best.decision.moves)
            seconds = self.deadline - time.monotonic()
            if self.best.score.overshoot > 0:
                # A late plan that fits is better than none.
                seconds = max(seconds, 10.0)
            problem = part.problem(list(rows.values()))
            solution = solver.solve(problem, start, seconds, self.gap, prove=whole)
            latest = self._judge(part, solution.selection)
            log.debug("%d variables, %d memory rows: %s, %s", problem.size, len(rows), solution.status, latest.score)
            self.best = min(self.best, latest, key=lambda candidate: candidate.score)
            if whole:
                self.bound = solution.bound
            unforeseen = latest.score.overshoot > solution.score.overshoot * 1.001
            if self.is_proven or not unforeseen:
                return

    def _calibrate(self, part: Formulation, rows: dict[Node, solver.Capacity], seen: Candidate) -> None:
        """Make the rows agree with a walk. They only ever tighten, so that the rounds come to an end."""
        selection = part.selection(seen.decision.options, seen.decision.moves)
        for moment in self.moments:
            row = rows.get(moment) or part.capacity(self.rows, moment, math.inf)
            held = seen.usage.by_node.get(moment, 0)
            missed = held - solver.usage(row, selection)
            if held and (moment not in rows or held > self.memory):
                rows[moment] = replace(row, limit=min(row.limit, self.memory - missed))

    def _judge(self, part: Formulation, selection: solver.Selection) -> Candidate:
        decision = part.decision(selection)
        sharding = decision.sharding(self.space, self.lookahead)
        usage = walk(self.space.graph, program_order(self.space.graph, sharding), self.space.machine)
        score = solver.Score(max(usage.peak - self.memory, 0), solver.evaluate(part.problem(), selection).cost)
        return Candidate(decision, sharding, usage, score)
