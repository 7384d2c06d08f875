import itertools
import math
import random
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solver import NOWHERE, Capacity, Network, NoSelectionError, Port, Problem, Selection, evaluate, route, solve
from solver.local_search import batches
from solver.pairwise import Pairwise, is_pairwise


def pairwise_problem(seed):
    """Few arcs, so that many pairs are forbidden and some choices are tied."""
    rng = random.Random(seed)
    choices = [[rng.randint(0, 20) for _ in range(rng.randint(1, 3))] for _ in range(4)]

    def port():
        choice = rng.randrange(len(choices))
        return Port(choice, [rng.choice([NOWHERE, *3 * [0, 1, 2]]) for _ in choices[choice]])

    def network():
        arcs = [(rng.randrange(3), rng.randrange(3)) for _ in range(rng.randint(0, 8))]
        return Network(arcs, [rng.randint(0, 9) for _ in arcs], [port()], [port()])

    usages = {index: [rng.randint(0, 9) for _ in costs] for index, costs in enumerate(choices)}
    return Problem(choices, [network() for _ in range(4)], [Capacity(rng.randint(12, 24), usages)])


def all_scores(problem):
    for options in itertools.product(*(range(len(costs)) for costs in problem.choices)):
        try:
            arcs = tuple(route(net, options, range(len(net.arcs))) for net in problem.networks)
        except NoSelectionError:
            continue
        yield evaluate(problem, Selection(options, arcs))


@settings(max_examples=50)
@given(seed=st.integers(0, 10**6))
def test_merging_keeps_every_answer_and_its_score(seed):
    problem = pairwise_problem(seed)
    pairwise = Pairwise(problem)
    answers = itertools.product(*(range(len(costs)) for costs in pairwise.costs.values()))
    scores = [pairwise.score(dict(zip(pairwise.costs, answer, strict=True))) for answer in answers]
    assert sorted(score for score in scores if score.cost < math.inf) == sorted(all_scores(problem))


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6))
def test_moves_are_exact_where_all_options_are_affordable(seed):
    problem = replace(pairwise_problem(seed), capacities=())
    pairwise = Pairwise(problem)
    best = min((score.cost for score in all_scores(problem)), default=math.inf)
    assert pairwise.cost(next(batches(pairwise))[0]) == best


@settings(max_examples=20)
@given(seed=st.integers(0, 10**6))
def test_starting_with_the_local_search_keeps_the_optimum(seed):
    problem = pairwise_problem(seed)
    best = min(all_scores(problem), default=None)
    with patch.object(sys.modules["solver.solve"], "MANY_ITEMS", 0):
        if best is None:
            with pytest.raises(NoSelectionError):
                solve(problem)
        elif best.overshoot:
            assert solve(problem).status == "infeasible"
        else:
            assert solve(problem).score == best


def test_prices_make_a_dense_problem_fit_and_always_alike():
    rng, size = random.Random(0), 8
    arcs = list(itertools.product(range(size), range(size, 2 * size)))
    networks = [
        Network(arcs, [rng.randrange(9) for _ in arcs], [Port(one, range(size))], [Port(other, range(size, 2 * size))])
        for one, other in itertools.combinations(range(8), 2)
    ]
    capacity = Capacity(24, dict.fromkeys(range(8), range(size)[::-1]))
    pairwise = Pairwise(Problem([range(0, 10 * size, 10)] * 8, networks, [capacity]))
    batch = next(batches(pairwise))
    assert pairwise.score(batch[0]).overshoot > 0
    assert min(map(pairwise.score, batch)).overshoot == 0
    assert batch == next(batches(pairwise))


def test_shared_or_limited_arcs_are_not_pairwise():
    problem = pairwise_problem(0)
    first = problem.networks[0]
    assert is_pairwise(problem)
    assert not is_pairwise(replace(problem, networks=[replace(first, sinks=2 * first.sinks)]))
    assert not is_pairwise(replace(problem, capacities=[Capacity(1, arcs={0: first.costs})]))
    assert not is_pairwise(replace(problem, surcharges=[problem.capacities]))
