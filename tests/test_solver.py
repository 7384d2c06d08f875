import itertools
import math
import os
import random
import signal
import threading
from dataclasses import replace

import highspy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solver import Capacity, Network, NoSelectionError, Port, Problem, Selection, Solver, evaluate, solve, usage
from solver.highs import run


def random_problem(seed, limited, unit=1.0):
    rng = random.Random(seed)
    choices = [[rng.randint(0, 20) * unit for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(2, 4))]

    def port():
        choice = rng.randrange(len(choices))
        return Port(choice, [rng.randrange(3) for _ in choices[choice]])

    def network():
        arcs = [(0, 1), (1, 2), (2, 0), rng.choice([(1, 0), (2, 1), (0, 2)])]
        ports = ([port() for _ in range(rng.randint(1, most))] for most in (2, 3))
        return Network(arcs, [rng.randint(0, 9) * unit for _ in arcs], *ports)

    def capacity():
        options = {index: [rng.randint(0, 9) for _ in costs] for index, costs in enumerate(choices)}
        return Capacity(rng.randint(3, 7) * len(choices), options, {0: [rng.randint(0, 5) for _ in range(4)]})

    return Problem(choices, [network(), network()], [capacity() for _ in range(rng.randint(1, 2) * limited)])


def joins(network, options, arcs):
    reached = {port.states[options[port.choice]] for port in network.sources}
    for _ in arcs:
        reached |= {network.arcs[arc][1] for arc in arcs if network.arcs[arc][0] in reached}
    return all(port.states[options[port.choice]] in reached for port in network.sinks)


def brute_force(problem):
    subsets = [subset for size in range(5) for subset in itertools.combinations(range(4), size)]
    best = math.inf
    for options in itertools.product(*(range(len(costs)) for costs in problem.choices)):
        for routes in itertools.product(*([s for s in subsets if joins(net, options, s)] for net in problem.networks)):
            used = (
                sum(sizes[options[choice]] for choice, sizes in row.options.items())
                + sum(row.arcs[0][a] for a in routes[0])
                for row in problem.capacities
            )
            if all(amount <= row.limit for amount, row in zip(used, problem.capacities, strict=True)):
                cost = sum(costs[option] for costs, option in zip(problem.choices, options, strict=True))
                best = min(
                    best, cost + sum(n.costs[a] for n, arcs in zip(problem.networks, routes, strict=True) for a in arcs)
                )
    return best


@settings(max_examples=200)
@given(seed=st.integers(0, 10**6), limited=st.booleans(), unit=st.sampled_from([1.0, 1e-12, 1e9]), warm=st.booleans())
def test_the_solver_equals_brute_force(seed, limited, unit, warm):
    problem = random_problem(seed, limited, unit)
    start = Selection((0,) * len(problem.choices), (frozenset(range(4)),) * 2) if warm else None
    solution, best = solve(problem, start), brute_force(problem)
    if best == math.inf:
        assert solution.status == "infeasible"
        assert solution.score.overshoot > 0
    else:
        assert (solution.status, solution.gap, solution.score.overshoot) == ("optimal", 0, 0)
        assert solution.score.cost == pytest.approx(best, rel=1e-9, abs=0)
        assert solution.bound == pytest.approx(best, rel=1e-6, abs=0)


def test_sinks_that_share_an_arc_pay_once():
    network = Network([(0, 1), (1, 2), (0, 2)], [5, 1, 3], [Port(0, [0])], [Port(1, [1]), Port(1, [1]), Port(1, [2])])
    solution = solve(Problem([[0], [0]], [network]))
    assert (solution.score.cost, solution.selection.arcs) == (6, (frozenset({0, 1}),))


def test_with_no_time_the_start_is_returned_and_not_called_optimal():
    solution = solve(Problem([[3, 1], [4, 2]]), Selection((0, 0), ()), time_limit=0)
    assert (solution.status, solution.score.cost, solution.bound) == ("feasible", 7, 3)
    assert solution.gap == pytest.approx(4 / 7)


def test_the_gap_that_is_reported_is_the_true_one():
    solution = solve(Problem([[100, 99]]), Selection((0,), ()), gap=0.05)
    assert (solution.status, solution.gap) == ("optimal", pytest.approx(0.01))


def test_when_nothing_fits_the_nearest_is_returned():
    solution = solve(Problem([[1, 9], [1, 9]], [], [Capacity(10, {0: [20, 7], 1: [30, 6]})]))
    assert (solution.status, solution.selection.options, solution.score.overshoot) == ("infeasible", (1, 1), 3)


def test_options_that_cannot_be_joined_are_an_error():
    problem = Problem([[0], [0]], [Network([], [], [Port(0, [0])], [Port(1, [1])])])
    with pytest.raises(NoSelectionError):
        solve(problem)
    with pytest.raises(NoSelectionError):
        evaluate(problem, Selection((0, 0), (frozenset(),)))


def test_it_solves_after_other_code_ran_highs_with_more_threads():
    highspy.Highs.resetGlobalScheduler(True)
    other = highspy.Highs()
    other.silent()
    other.setOptionValue("threads", 2)
    other.minimize(other.addVariable())
    assert solve(Problem([[3, 1]])).score.cost == 1


@settings(max_examples=60)
@given(seed=st.integers(0, 10**6))
def test_capacities_added_later_give_the_same_optimum(seed):
    problem = random_problem(seed, limited=True)
    solver = Solver(replace(problem, capacities=()))
    solution = solver.solve()
    for capacity in problem.capacities:
        solution = solver.solve([capacity], solution.selection)
    best = brute_force(problem)
    assert solution.score.cost == best if best < math.inf else solution.status == "infeasible"


@settings(max_examples=60)
@given(seed=st.integers(0, 10**6))
def test_surcharges_are_weighed_exactly(seed):
    plain = random_problem(seed, limited=True)
    problem = replace(
        plain, capacities=(), surcharges=[[replace(row, limit=row.limit / 2) for row in plain.capacities]]
    )
    subsets = [frozenset(subset) for size in range(5) for subset in itertools.combinations(range(4), size)]
    selections = (
        Selection(options, routes)
        for options in itertools.product(*(range(len(costs)) for costs in problem.choices))
        for routes in itertools.product(*([s for s in subsets if joins(net, options, s)] for net in problem.networks))
    )

    def cost(selection):
        arcs = sum(net.costs[arc] for net, arcs in zip(problem.networks, selection.arcs, strict=True) for arc in arcs)
        excess = max(0, *(usage(row, selection) - row.limit for row in problem.surcharges[0]))
        return sum(costs[o] for costs, o in zip(problem.choices, selection.options, strict=True)) + arcs + excess

    solution = solve(problem)
    assert (solution.status, solution.score.cost) == ("optimal", pytest.approx(min(map(cost, selections))))


def test_ctrl_c_stops_highs():
    """Splitting sums evenly is a problem that branching takes hours over."""
    rng = random.Random(0)
    highs = highspy.Highs()
    highs.silent()
    taken = highs.addBinaries(60)
    for _ in range(7):
        sizes = [rng.randrange(100) for _ in taken]
        highs.addConstr(highs.qsum(size * x for size, x in zip(sizes, taken, strict=True)) == sum(sizes) // 2)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run(highs, 60)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert 0 < highs.getRunTime() < 60
