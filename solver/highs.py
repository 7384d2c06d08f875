"""Runs HiGHS so that Ctrl-C stops it."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import highspy
import numpy as np

Status = highspy.HighsModelStatus


class Run(NamedTuple):
    """What a model gave: the columns' values, if any, and a bound on its cost."""

    values: np.ndarray | None
    bound: float


def run(highs: highspy.Highs, seconds: float) -> Status:
    """Python handles signals only in its main thread, and only between calls, so HiGHS gets another thread.

    That also gives it a scheduler of its own, whatever other code in the process has started.
    """
    highs.setOptionValue("threads", 1)
    highs.setOptionValue("time_limit", highs.getRunTime() + max(seconds, 0.01))
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(highs.run).result()
        except BaseException:
            highs.setOptionValue("time_limit", 0.0)
            raise
    return highs.getModelStatus()


def without_answer(status: Status) -> Run:
    return Run(None, np.inf if status in (Status.kInfeasible, Status.kUnboundedOrInfeasible) else -np.inf)
