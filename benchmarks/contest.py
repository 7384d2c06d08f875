"""Solves a problem of the ASPLOS/EuroSys 2025 contest on intra-operator parallelism (github.com/google/iopddl).

Usage: python benchmarks/contest.py FILE.json.gz [--time-limit SECONDS]
The last line of its output is the chosen strategy of each node, as a JSON list.
"""

from __future__ import annotations

import argparse
import gzip
import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import solver

# The contest's cost for what may not be chosen.
FORBIDDEN = 10**18


def read(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)["problem"]


def as_problem(contest: dict[str, Any]) -> tuple[solver.Problem, list[np.ndarray]]:
    """Each pair of nodes is a network, from one's strategies to the other's. Also returns the allowed strategies."""
    costs = [np.array(each, dtype=float) for each in contest["nodes"]["costs"]]
    tables: dict[tuple[int, int], Any] = defaultdict(float)
    for (first, second), flat in zip(contest["edges"]["nodes"], contest["edges"]["costs"], strict=True):
        table = np.array(flat, dtype=float).reshape(len(costs[first]), len(costs[second]))
        if first == second:
            costs[first] += table.diagonal()
        else:
            tables[min(first, second), max(first, second)] += table if first < second else table.T
    allowed = [np.flatnonzero(each < FORBIDDEN) for each in costs]
    networks = []
    for (first, second), table in tables.items():
        table = table[np.ix_(allowed[first], allowed[second])]
        arcs, (height, width) = np.argwhere(table < FORBIDDEN), table.shape
        source, sink = solver.Port(first, np.arange(height)), solver.Port(second, height + np.arange(width))
        networks.append(solver.Network(arcs + np.array([0, height]), table[table < FORBIDDEN], [source], [sink]))
    usages = [np.array(each, dtype=float)[kept] for each, kept in zip(contest["nodes"]["usages"], allowed, strict=True)]
    limit = contest.get("usage_limit")
    moments = [] if limit is None else fullest_moments(contest["nodes"]["intervals"])
    capacities = [solver.Capacity(limit or 0, {node: usages[node] for node in live}) for live in moments]
    choices = [each[kept] for each, kept in zip(costs, allowed, strict=True)]
    return solver.Problem(choices, networks, capacities), allowed


def fullest_moments(intervals: list[list[int]]) -> list[list[int]]:
    """The live nodes just before one ends, if another has begun since the last did. Other times hold a subset."""
    events = [
        (when, when == start, node)
        for node, (start, end) in enumerate(intervals)
        if start < end
        for when in (start, end)
    ]
    live: set[int] = set()
    moments, has_grown = [], False
    for _, begins, node in sorted(events):
        if has_grown and not begins:
            moments.append(sorted(live))
        live ^= {node}
        has_grown = begins
    return moments


def score(contest: dict[str, Any], strategies: list[int]) -> tuple[int, int]:
    """The cost and the peak usage, in whole numbers and straight from the file."""
    nodes, edges = contest["nodes"], contest["edges"]
    cost = sum(costs[strategy] for costs, strategy in zip(nodes["costs"], strategies, strict=True))
    for (first, second), costs in zip(edges["nodes"], edges["costs"], strict=True):
        cost += costs[strategies[first] * len(nodes["costs"][second]) + strategies[second]]
    held = [
        (*interval, usages[s])
        for interval, usages, s in zip(nodes["intervals"], nodes["usages"], strategies, strict=True)
    ]
    return cost, max(sum(size for start, end, size in held if start <= now < end) for now, _, _ in held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--time-limit", type=float, default=100.0, help="seconds, from the start (default: 100)")
    arguments, began = parser.parse_args(), time.monotonic()
    try:
        contest = read(arguments.file)
        problem, allowed = as_problem(contest)
    except (OSError, EOFError, ValueError, KeyError, IndexError, TypeError) as error:
        parser.error(f"{arguments.file} is not a contest problem ({type(error).__name__}: {error})")
    try:
        solution = solver.solve(problem, time_limit=arguments.time_limit - (time.monotonic() - began))
    except solver.NoSelectionError:
        raise SystemExit("Every choice of strategies is forbidden.") from None
    strategies = [int(kept[option]) for kept, option in zip(allowed, solution.selection.options, strict=True)]
    cost, peak = score(contest, strategies)
    if solution.score.overshoot:
        raise SystemExit(f"Found nothing that fits. The nearest has a peak usage of {peak:,}.")
    print(f"Cost {cost:,}, {solution.status}, bound {solution.bound:,.0f}, peak usage {peak:,}")
    print(f"Measured {time.monotonic() - began:.1f} s")
    print(json.dumps(strategies))


if __name__ == "__main__":
    main()
