"""From the relaxation, through a small ILP over what it used, to the whole ILP if a gap is left."""

from __future__ import annotations

import math
import time

from solver.evaluate import cheapest_options, evaluate
from solver.ilp import Ilp, Run
from solver.problem import NoSelectionError, Problem, Score, Selection, Solution, Status, relative_gap


def solve(
    problem: Problem,
    start: Selection | None = None,
    time_limit: float = math.inf,
    gap: float = 0.0,
    prove: bool = True,
    rival: float = math.inf,
) -> Solution:
    """The answer is never worse than `start`. Without one, the search outlasts its limit until it has an answer.

    Unless `prove`, it stops after the small ILP. It also stops once it is clear that nothing beats the cost
    `rival` by more than the gap.
    """
    search = _Search(problem, time.monotonic() + time_limit, gap, rival)
    if start is not None:
        search.offer(start)
    if search.best is None or not (search.is_settled or search.seconds_left <= 0):
        search.run(prove)
    return search.solution()


class _Search:
    def __init__(self, problem: Problem, deadline: float, gap: float, rival: float) -> None:
        self.problem, self.deadline, self.gap, self.rival = problem, deadline, gap, rival
        self.best: Selection | None = None
        self.score = Score(math.inf, math.inf)
        self.bound = cheapest_options(problem)

    @property
    def seconds_left(self) -> float:
        return math.inf if self.best is None else self.deadline - time.monotonic()

    @property
    def fits(self) -> bool:
        return self.score.overshoot == 0

    @property
    def is_proven(self) -> bool:
        return self.fits and relative_gap(self.score.cost, self.bound) <= self.gap

    @property
    def is_settled(self) -> bool:
        return self.is_proven or (self.fits and self.rival * (1 - self.gap) <= self.bound)

    def offer(self, selection: Selection) -> None:
        score = evaluate(self.problem, selection)
        if score < self.score:
            self.best, self.score = selection, score

    def run(self, prove: bool) -> None:
        typical = self.score.cost if self.best else sum(sum(costs) / len(costs) for costs in self.problem.choices)
        ilp = Ilp(self.problem, typical, self.score.cost if self.fits else math.inf)
        if self.fits:
            ilp.forbid_overshoot()
        relaxed = ilp.relax(self.seconds_left)
        self.bound = max(self.bound, relaxed.bound)
        if self.is_settled:
            return
        if relaxed.values is not None and ilp.is_integral(relaxed.values):
            self.offer(ilp.decode(relaxed.values))
        elif relaxed.values is not None:
            known = 0 if self.best is None else ilp.encode(self.best)
            ilp.allow_only(relaxed.values + known)
            self._take(ilp, ilp.branch(max(self.seconds_left / 2, 1.0), self.gap / 4))
            ilp.allow_only(None)
        if self.best is None:
            self._take(ilp, ilp.branch(math.inf, self.gap))
        if self.best is None:
            raise NoSelectionError("No choice of options can be joined by the arcs.")
        if self.is_settled or self.seconds_left <= 0 or not prove:
            return
        ilp.forbid_overshoot()
        whole = ilp.branch(self.seconds_left, self.gap, ilp.encode(self.best) if self.fits else None)
        self._take(ilp, whole)
        self.bound = max(self.bound, whole.bound)

    def _take(self, ilp: Ilp, run: Run) -> None:
        if run.values is not None:
            self.offer(ilp.decode(run.values))

    def solution(self) -> Solution:
        assert self.best is not None
        status: Status
        if self.fits:
            status = "optimal" if self.is_proven else "feasible"
            return Solution(self.best, self.score, status, min(self.bound, self.score.cost))
        status = "infeasible" if self.bound == math.inf else "unknown"
        return Solution(self.best, self.score, status, self.bound)
