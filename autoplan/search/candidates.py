"""The plans that a search meets, and how they are ranked."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import solver
from autoplan import progress
from autoplan.overlap import program_order
from autoplan.schedule import Sharding
from autoplan.search.bucketing import with_buckets
from autoplan.search.estimate import step_times, with_host_wait
from autoplan.search.formulation import Decision
from autoplan.search.memory import Usage, walk
from autoplan.search.space import Space


@dataclass(frozen=True, eq=False)
class Finished:
    """A plan as it will run."""

    space: Space
    sharding: Sharding

    @cached_property
    def seconds(self) -> float:
        with progress.phase("estimating"):
            graph, machine = self.space.graph, self.space.machine
            times = step_times(graph, self.sharding, program_order(graph, self.sharding), machine)
            return sum(with_host_wait(*times).values())


@dataclass(frozen=True, eq=False)
class Candidate:
    """The walk over its schedule takes time in proportion to the whole graph, so it waits until it is needed."""

    space: Space
    lookahead: int
    decision: Decision
    # In the ILP's linear model.
    cost: float
    _finished: dict[float, Finished] = field(default_factory=dict)

    @cached_property
    def sharding(self) -> Sharding:
        return self.decision.sharding(self.space, self.lookahead)

    @cached_property
    def usage(self) -> Usage:
        with progress.phase("checking memory"):
            return walk(self.space.graph, program_order(self.space.graph, self.sharding), self.space.machine)

    def finished(self, memory: float) -> Finished:
        if memory not in self._finished:
            with progress.phase("estimating"):
                sharding = with_buckets(self.space.graph, self.sharding, self.space.machine, memory)
            self._finished[memory] = Finished(self.space, sharding)
        return self._finished[memory]

    def shares_walk(self, twin: Candidate) -> None:
        """`twin` is the same plan, in another space."""
        vars(self)["usage"] = twin.usage

    def overshoot(self, memory: float) -> float:
        return 0 if memory == math.inf else max(self.usage.peak - memory, 0)

    def score(self, memory: float) -> solver.Score:
        return solver.Score(self.overshoot(memory), self.cost)

    def beats(self, other: Candidate, memory: float) -> bool:
        return (self.cost < other.cost or other.overshoot(memory) > 0) and self.score(memory) < other.score(memory)
