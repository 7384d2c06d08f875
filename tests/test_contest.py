import gzip
import itertools
import json
import random
import sys

import pytest

from benchmarks import contest


def random_contest(seed):
    """With parallel, reversed and looping edges, forbidden pairs, and empty intervals."""
    rng = random.Random(seed)
    counts = [rng.randint(1, 3) for _ in range(5)]
    pairs = [[rng.randrange(5), rng.randrange(5)] for _ in range(6)]

    def costs(count):
        return [rng.randrange(50), *(rng.choice([contest.FORBIDDEN, *range(9)]) for _ in range(count - 1))]

    nodes = {
        "costs": [costs(count) for count in counts],
        "usages": [[3, *(rng.randrange(1, 12) for _ in range(count - 1))] for count in counts],
        "intervals": [sorted(rng.choices(range(5), k=2)) for _ in counts],
    }
    edges = {"nodes": pairs, "costs": [costs(counts[first] * counts[second]) for first, second in pairs]}
    return {"nodes": nodes, "edges": edges, "usage_limit": 15}


@pytest.mark.parametrize("seed", range(20))
def test_the_last_line_is_an_optimum(seed, tmp_path, monkeypatch, capsys):
    problem, path = random_contest(seed), tmp_path / "problem.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"problem": problem}).encode()))
    monkeypatch.setattr(sys, "argv", ["contest.py", str(path)])
    contest.main()
    cost, peak = contest.score(problem, json.loads(capsys.readouterr().out.splitlines()[-1]))
    every = itertools.product(*(range(len(costs)) for costs in problem["nodes"]["costs"]))
    assert peak <= 15
    assert cost == min(cost for cost, peak in (contest.score(problem, list(each)) for each in every) if peak <= 15)
