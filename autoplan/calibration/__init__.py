"""Measures the machine that it runs on, and describes it as a cluster. Start reading at `measurement.py`."""

from autoplan.calibration.ranks import calibrate
from autoplan.calibration.result import Calibration

__all__ = ["Calibration", "calibrate"]
