"""Measures the machine that it runs on, and describes it as a cluster. Start reading at `measurement.py`."""

from autoplan.calibration.measurement import calibrate_rank
from autoplan.calibration.result import Calibration
from autoplan.device_ranks import run_on_devices

__all__ = ["Calibration", "calibrate"]


def calibrate(nproc: int | None = None, device: str | None = None) -> Calibration | None:
    """Under torchrun, every rank makes this call and all but rank 0 get None."""
    return run_on_devices(nproc, device, calibrate_rank)
