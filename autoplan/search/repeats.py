"""Finds repeated blocks from the order of a graph's ops, so that each is solved once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

# Shorter patterns are more likely siblings, such as q, k and v, than layers.
SHORTEST_PERIOD = 12
LONGEST_PERIOD = 4096


def first_occurrences(items: Sequence[Hashable]) -> list[int]:
    """For each item, the index of its counterpart in the first block of its run, or its own."""
    codes: dict[Hashable, int] = {}
    sequence = np.array([codes.setdefault(item, len(codes)) for item in items])
    first = list(range(len(items)))
    stretches = [(0, len(items))]
    while stretches:
        low, high = stretches.pop()
        if (run := _longest_run(sequence[low:high])) is not None:
            start, period, end = low + run[0], run[1], low + run[2]
            first[start:end] = [start + offset % period for offset in range(end - start)]
            stretches += [(low, start), (end, high)]
    return first


def _longest_run(sequence: np.ndarray) -> tuple[int, int, int] | None:
    """The start, period and end of the run that repeats the most items."""
    best, most = None, SHORTEST_PERIOD - 1
    for period in range(1, min(len(sequence), LONGEST_PERIOD)):
        if len(sequence) - period <= most:
            break
        breaks = np.concatenate(
            [[-1], np.flatnonzero(sequence[period:] != sequence[:-period]), [len(sequence) - period]]
        )
        at = int(np.argmax(np.diff(breaks)))
        repeated = int(breaks[at + 1] - breaks[at] - 1)
        if repeated > most and 2 * repeated >= period:
            best, most = (int(breaks[at] + 1), period, int(breaks[at + 1] + period)), repeated
    if best is None:
        return None
    start, period, end = best
    # Plain layers do best in pairs, split by columns and then by rows.
    return start, period if period >= SHORTEST_PERIOD else 2 * period * -(-SHORTEST_PERIOD // (2 * period)), end
