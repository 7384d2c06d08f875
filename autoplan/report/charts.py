"""The shapes of the page's charts. A chart is `WIDTH` wide, and the template adds its labels and colours."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

WIDTH = 960
FULL = 1000


class Area(NamedTuple):
    cause: str
    path: str


class Tick(NamedTuple):
    at: float
    text: str


def stacked(series: Mapping[str, Sequence[float]], height: float, full: float = FULL) -> list[Area]:
    """Each series on top of those before it. They are drawn from the floor, so the last comes first."""
    areas: list[Area] = []
    tops: list[float] = []
    for cause, amounts in series.items():
        tops = [below + amount for below, amount in itertools.zip_longest(tops, amounts, fillvalue=0)]
        corners, done = [], 0
        for top, run in itertools.groupby(tops):
            done += len(list(run))
            corners.append(f"V{height * (1 - min(1, top / full)):.1f}H{WIDTH * done / len(tops):.1f}")
        areas.insert(0, Area(cause, f"M0 {height}{''.join(corners)}V{height}Z"))
    return areas


def blocks(stretches: Mapping[str, Sequence[tuple[float, float]]], height: float) -> list[Area]:
    """Each stretch is from one share of the width to another. Those that are wide enough are set apart."""

    def block(start: float, end: float) -> str:
        length = WIDTH * (end - start)
        return f"M{WIDTH * start:.2f} 0h{length - 0.7 * (length > 3):.2f}V{height}H{WIDTH * start:.2f}Z"

    return [Area(cause, "".join(block(*each) for each in found)) for cause, found in stretches.items()]


def ticks(most: float, length: float, text: Callable[[float], str], count: int = 4) -> list[Tick]:
    return [Tick(length * index / count, text(most * index / count)) for index in range(count + 1)]
