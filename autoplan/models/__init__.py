"""What the command line's MODEL argument means."""

from autoplan.models.built_in import BUILT_IN
from autoplan.models.job import Job
from autoplan.models.load import load_job

__all__ = ["BUILT_IN", "Job", "load_job"]
