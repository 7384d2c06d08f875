"""Numbers in, choices out: the ILP behind a plan. It knows nothing of tensors."""

from solver.evaluate import cheapest_options, evaluate, route, usage
from solver.problem import Capacity, Network, NoSelectionError, Port, Problem, Score, Selection, Solution, relative_gap
from solver.solve import solve

__all__ = [
    "Capacity",
    "Network",
    "NoSelectionError",
    "Port",
    "Problem",
    "Score",
    "Selection",
    "Solution",
    "cheapest_options",
    "evaluate",
    "relative_gap",
    "route",
    "solve",
    "usage",
]
