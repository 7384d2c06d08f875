"""The search: one mesh axis at a time for a good start, then the whole ILP for the optimum and its proof."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import solver
from autoplan.graph import Node
from autoplan.overlap import program_order
from autoplan.rules import Cut, Strategy
from autoplan.schedule import Sharding
from autoplan.search.formulation import Decision, Formulation
from autoplan.search.hiding import Hiding
from autoplan.search.memory import OPTIMIZER_STEP, Usage, walk
from autoplan.search.memory_rows import MemoryRows
from autoplan.search.space import OFF, Family, Space

log = logging.getLogger("autoplan")
# Past this many variables, stating and relaxing the whole ILP takes minutes and gigabytes.
LARGEST_ILP = 600_000
# Seconds allowed past the time limit to reach a plan that fits: a late plan is better than none.
GRACE = 10.0
# If solving the axes in turn ends this far over the limit, the whole ILP is not tried.
HOPELESS = 0.25
# What follows the first sweep rarely makes a recipe this much faster.
LATER_GAINS = 1.05
MOST_SWEEPS = 3
MOST_MEMORY_ROUNDS = 10
MOST_UNSHIFTED_ROUNDS = 2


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
    # With all layers alike.
    decision: Decision
    cost: float
    bound: float
    peak: int
    fits: bool
    memory_was_short: bool
    # Why the search stopped short of a proof, if it did.
    cut_short: str = ""


class Limits(NamedTuple):
    memory: float
    # On the monotonic clock.
    deadline: float
    gap: float


def least_compute(space: Space) -> float:
    """A bound that needs no solver."""
    return sum(len(family.nodes) * min(family.times) for family in space.families)


def least_state(space: Space) -> float:
    """Bytes that no plan can do without: those at the optimizer's step, each choice at its smallest."""
    return sum(sizes.min() for sizes in MemoryRows(space).by_option(OPTIMIZER_STEP).values())


def optimize(
    space: Space, limits: Limits, lookahead: int, wanted: float = math.inf, start: Outcome | None = None
) -> Outcome:
    """With `wanted`, it gives up as soon as it looks unlikely to cost less than that."""
    search = _Search(space, limits, lookahead, start)
    axes = [axis for axis, ranks in enumerate(space.machine.mesh) if ranks > 1]
    if start is None:
        search.sweep(axes)
    cut_short = "a faster plan"
    if search.best.score.cost < wanted * LATER_GAINS:
        if len(axes) > 1:
            search.descend(axes)
        search.vary_layers()
        cut_short = search.prove(axes)
    best = search.overall
    (overshoot, cost), was_short = best.score, bool(search.moments)
    bound = min(search.bound, cost) if search.bound < math.inf else least_compute(space)
    return Outcome(
        best.sharding, search.best.decision, cost, bound, best.usage.peak, overshoot == 0, was_short, cut_short
    )


class _Search:
    def __init__(self, space: Space, limits: Limits, lookahead: int, start: Outcome | None = None) -> None:
        self.space = space
        self.memory, self.deadline, self.gap = limits
        self.lookahead, self.hiding = lookahead, Hiding(space, lookahead > 0)
        self.rows = MemoryRows(space)
        self.moments: list[Node] = []
        self.bound = least_compute(space)
        if start is None:
            options = space.first_options()
            moves = [space.around.moves[flow.values[0]] for flow in space.flows] if space.around else None
            first = Formulation(space, [[option] for option in options], self.hiding)
            self.best = self._judge(first, first.selection(options, moves))
        else:
            self.best = self._candidate(start.decision, start.cost)
            self.moments.append(self.best.usage.fullest)
        # The best with layers that differ, and the candidate that it came from.
        self.varied: Candidate | None = None
        self.varied_from: Candidate | None = None

    @property
    def overall(self) -> Candidate:
        return min(self.best, self.varied or self.best, key=lambda candidate: candidate.score)

    @property
    def is_proven(self) -> bool:
        overshoot, cost = self.overall.score
        return overshoot == 0 and solver.relative_gap(cost, self.bound) <= self.gap

    @property
    def is_hopeless(self) -> bool:
        return self.best.score.overshoot > HOPELESS * self.memory

    def vary_layers(self) -> None:
        """Alike layers fit only in coarse steps. Keeping more in some of them uses the memory that is left."""
        space = self.space
        is_worthwhile = self.moments and space.is_folded and self.best.score.overshoot == 0
        if is_worthwhile and self.varied_from is not self.best and not self.is_proven:
            layered = Space(space.analysis, space.machine, space.demands, True, self.best.sharding)
            limits = Limits(self.memory, max(self.deadline, time.monotonic() + GRACE / 4), self.gap / 4)
            search = _Search(layered, limits, self.lookahead)
            search.moments = list(self.moments)
            search._improve(range(len(space.machine.mesh)), prove=False)
            self.varied_from, self.varied = self.best, min(search.best, self.overall, key=lambda each: each.score)

    def sweep(self, axes: list[int]) -> None:
        """The first sweep ignores memory and the clock, so that every axis gets its share of the work."""
        for axis in axes:
            part = self._formulation([axis], reruns=bool(self.space.forced))
            start = part.selection(self.best.decision.options, self.best.decision.moves)
            # A recipe should look as it is known, not merely cost about the same.
            gap = self.gap / 100 if self.space.demands.factors else self.gap
            solution = solver.solve(part.problem(), start, gap=gap, prove=False)
            self.best = self._judge(part, solution.selection)
            if len(axes) == 1:
                self.bound = max(self.bound, solution.bound)

    def descend(self, axes: list[int]) -> None:
        settled = int(self.best.score.overshoot == 0)
        for axis in axes * MOST_SWEEPS:
            out_of_time = time.monotonic() > self.deadline and (self.best.score.overshoot == 0 or settled > 0)
            if settled == len(axes) or self.is_proven or out_of_time:
                return
            before = self.best.score
            self._improve([axis], prove=False)
            gained = self.best.score < (before.overshoot, before.cost * (1 - self.gap))
            settled = 1 if gained else settled + 1

    def prove(self, axes: list[int]) -> str:
        if self.is_proven:
            return ""
        if len(axes) > 1 and self.is_hopeless:
            return "the memory limit"
        if len(axes) > 1 and time.monotonic() > self.deadline:
            return "the time limit"
        if len(axes) > 1 and self._whole_size(axes) > LARGEST_ILP:
            return "the size of the ILP: the mesh axes were solved in turn"
        # The relaxation's bound, and layers that differ, usually close the gap without the whole ILP.
        for prove in (False, True) if self.space.is_folded and self.memory < math.inf else (True,):
            self._improve(axes, prove, is_whole=True)
            self.vary_layers()
            if self.is_proven or self.is_hopeless or time.monotonic() > self.deadline:
                break
        if self.is_proven:
            return ""
        return "the time limit" if time.monotonic() > self.deadline else "the ILP's linear model of memory"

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

    def _improve(self, free: Collection[int], prove: bool, is_whole: bool = False) -> None:
        """Reruns, which double the ILP, come in only once memory has been short."""
        rows: dict[Node, solver.Capacity] = {}
        latest, part, reruns = self.best, None, False
        # The rows count too little. Until they are shifted to make up for it, their bound holds for every plan.
        shifted = not is_whole
        for turn in range(MOST_MEMORY_ROUNDS):
            if latest.score.overshoot > 0:
                peak = latest.usage.fullest
                shifted |= peak in rows or turn > MOST_UNSHIFTED_ROUNDS
                self.moments = list(dict.fromkeys([*self.moments, peak]))
            if part is None or reruns != bool(self.moments or self.space.forced):
                reruns = bool(self.moments or self.space.forced)
                part = self._formulation(free, reruns)
            self._calibrate(part, rows, latest, shifted)
            start = part.selection(self.best.decision.options, self.best.decision.moves)
            seconds = self.deadline - time.monotonic()
            if self.best.score.overshoot > 0:
                seconds = max(seconds + GRACE, 1.0)
            problem = part.problem(list(rows.values()))
            solution = solver.solve(
                problem, start, seconds, self.gap, prove, self.varied.score.cost if self.varied else math.inf
            )
            latest = self._judge(part, solution.selection)
            log.debug("%d variables, %d memory rows: %s, %s", problem.size, len(rows), solution.status, latest.score)
            self.best = min(self.best, latest, key=lambda candidate: candidate.score)
            if not shifted:
                self.bound = max(self.bound, solution.bound)
            is_late = time.monotonic() > self.deadline + GRACE * (self.best.score.overshoot > 0)
            # Another round helps only if the rows missed something, and far from the limit only if they missed much.
            unforeseen = latest.score.overshoot - solution.score.overshoot
            if self.is_proven or is_late or unforeseen <= 0.05 * solution.score.overshoot:
                return

    def _calibrate(self, part: Formulation, rows: dict[Node, solver.Capacity], seen: Candidate, shifted: bool) -> None:
        """Make the rows agree with a walk. They only ever tighten, so that the rounds come to an end."""
        selection = part.selection(seen.decision.options, seen.decision.moves)
        for moment in self.moments:
            row = rows.get(moment) or part.capacity(self.rows, moment, math.inf)
            held = seen.usage.by_node.get(moment, 0)
            missed = held - solver.usage(row, selection)
            if held and (moment not in rows or held > self.memory):
                rows[moment] = replace(row, limit=min(row.limit, self.memory - (missed if shifted else min(missed, 0))))

    def _judge(self, part: Formulation, selection: solver.Selection) -> Candidate:
        return self._candidate(part.decision(selection), solver.evaluate(part.problem(), selection).cost)

    def _candidate(self, decision: Decision, cost: float) -> Candidate:
        sharding = decision.sharding(self.space, self.lookahead)
        usage = walk(self.space.graph, program_order(self.space.graph, sharding), self.space.machine)
        return Candidate(decision, sharding, usage, solver.Score(max(usage.peak - self.memory, 0), cost))
