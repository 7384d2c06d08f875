"""The plans that a search meets, and how they are ranked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import solver
from autoplan import progress
from autoplan.overlap import program_order
from autoplan.schedule import Sharding, Step
from autoplan.search.estimate import step_times, with_host_wait
from autoplan.search.formulation import Decision
from autoplan.search.memory import Usage, walk
from autoplan.search.space import Space


@dataclass(frozen=True, eq=False)
class Candidate:
    """The walk over its schedule takes time in proportion to the whole graph, so it waits until it is needed."""

    space: Space
    lookahead: int
    decision: Decision
    # In the ILP's linear model.
    cost: float

    @cached_property
    def sharding(self) -> Sharding:
        return self.decision.sharding(self.space, self.lookahead)

    @cached_property
    def steps(self) -> list[Step]:
        return program_order(self.space.graph, self.sharding)

    @cached_property
    def step_time(self) -> float:
        with progress.phase("estimating"):
            times = step_times(self.space.graph, self.sharding, self.steps, self.space.machine)
            return sum(with_host_wait(*times).values())

    @cached_property
    def usage(self) -> Usage:
        with progress.phase("checking memory"):
            return walk(self.space.graph, self.steps, self.space.machine)

    def shares_walk(self, twin: Candidate) -> None:
        """`twin` is the same plan, in another space."""
        vars(self)["usage"] = twin.usage

    def overshoot(self, memory: float) -> float:
        return 0 if memory == math.inf else max(self.usage.peak - memory, 0)

    def score(self, memory: float) -> solver.Score:
        return solver.Score(self.overshoot(memory), self.cost)

    def beats(self, other: Candidate, memory: float) -> bool:
        return (self.cost < other.cost or other.overshoot(memory) > 0) and self.score(memory) < other.score(memory)
