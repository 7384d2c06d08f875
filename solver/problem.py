"""What the solver is given, and what it answers. Numbers only."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

Numbers = Sequence[float] | np.ndarray
# The state of an option that gives or needs nothing.
NOWHERE = -1


class Port(NamedTuple):
    """Where a choice meets a network: the state that each of its options gives or needs."""

    choice: int
    states: Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Network:
    """States joined by arcs. Each sink must be reached from a source; sinks that share an arc pay for it once."""

    arcs: Sequence[tuple[int, int]] | np.ndarray
    costs: Numbers
    sources: Sequence[Port]
    sinks: Sequence[Port]


@dataclass(frozen=True)
class Capacity:
    """A limit on the summed usage of the chosen options (by choice) and arcs (by network)."""

    limit: float
    options: Mapping[int, Numbers] = field(default_factory=dict)
    arcs: Mapping[int, Numbers] = field(default_factory=dict)


@dataclass(frozen=True)
class Problem:
    """Pick one option of each choice, and arcs that join them, at the least cost. Arcs cost and use at least 0."""

    choices: Sequence[Numbers]
    networks: Sequence[Network] = ()
    capacities: Sequence[Capacity] = ()
    # Soft limits, in groups: the largest excess in each group is added to the cost. Their usages may be negative,
    # but no arc may save more than it costs.
    surcharges: Sequence[Sequence[Capacity]] = ()


@dataclass(frozen=True)
class Selection:
    options: tuple[int, ...]
    arcs: tuple[frozenset[int], ...]


class Score(NamedTuple):
    """Smaller is better, and fitting comes first."""

    # How far the fullest capacity is over its limit.
    overshoot: float
    cost: float


# optimal: proven to be within the gap asked for. feasible: it fits, but the search stopped before that proof.
# infeasible: proven not to fit. unknown: nothing that fits was found in time.
Status = Literal["optimal", "feasible", "infeasible", "unknown"]


@dataclass(frozen=True)
class Solution:
    """The best selection found; if none fits, the one that comes closest."""

    selection: Selection
    score: Score
    status: Status
    # No selection that fits costs less.
    bound: float

    @property
    def gap(self) -> float:
        return relative_gap(self.score.cost, self.bound)


class NoSelectionError(ValueError):
    """No choice of options can be joined, whatever the capacities."""


def relative_gap(cost: float, bound: float) -> float:
    gap = (cost - bound) / abs(cost) if cost else 0.0
    # Below this, the difference is rounding in the LP.
    return gap if gap > 1e-7 else 0.0
