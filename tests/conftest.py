import logging
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command, and returns its exit status, output and errors."""
    from autoplan.cli.main import main

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["autoplan", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def mesh():
    """Filled in by `tests.ranks.ranks`."""
