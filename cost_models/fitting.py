"""Timings of kernels and collectives, to the constants that predict them best."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cost_models.cluster import Cluster
from cost_models.collectives import CollectiveKind, collective_time
from cost_models.errors import ClusterError
from cost_models.groups import Group
from cost_models.kernels import Kernel, kernel_time
from cost_models.loading import with_overrides

_STEPS = (4.0, 2.0, 1.4, 1.15, 1.05, 1.02, 1.01)
# A constant moves only if the mean log error falls by this much, so one that the timings say little about stays put.
_LEAST_GAIN = 2e-5


@dataclass(frozen=True)
class Collective:
    kind: CollectiveKind
    nbytes: int
    group: Group


@dataclass(frozen=True)
class Timing:
    work: Kernel | Collective
    seconds: float

    def predicted(self, cluster: Cluster) -> float:
        if isinstance(self.work, Collective):
            return collective_time(cluster, self.work.kind, self.work.nbytes, self.work.group)
        return kernel_time(cluster, self.work)


def fit(cluster: Cluster, timings: Sequence[Timing], keys: Sequence[str]) -> Cluster:
    """Descent in shrinking relative steps, over keys such as `"kernels.launch_time"`. A zero stays zero."""
    best = _loss(cluster, timings)
    for step in _STEPS:
        before = math.inf
        while best < before:
            before = best
            for factors in _moves(keys, step):
                with contextlib.suppress(ClusterError):  # Outside a constant's physical range.
                    candidate = _scaled(cluster, factors)
                    if (loss := _loss(candidate, timings)) < best - _LEAST_GAIN:
                        cluster, best = candidate, loss
    return cluster


def _moves(keys: Sequence[str], step: float) -> Iterator[dict[str, float]]:
    """Several at once too: rates and fixed costs trade against each other, along valleys that none can follow alone."""
    for count in (1, 2, 3):
        for moved in itertools.combinations(keys, count):
            for factors in itertools.product((step, 1 / step), repeat=count):
                yield dict(zip(moved, factors, strict=True))


def _scaled(cluster: Cluster, factors: dict[str, float]) -> Cluster:
    tables: dict[str, dict[str, float]] = {}
    for path, factor in factors.items():
        table, key = path.split(".")
        tables.setdefault(table, {})[key] = float(f"{getattr(getattr(cluster, table), key) * factor:.3g}")
    return with_overrides(cluster, tables)


def _loss(cluster: Cluster, timings: Sequence[Timing]) -> float:
    """Mean absolute log error, which a few stray timings cannot pull far; rounded so that descent cannot stall."""
    return sum(math.hypot(math.log(x.predicted(cluster) / x.seconds), 0.05) for x in timings) / len(timings)
