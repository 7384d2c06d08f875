from pathlib import Path

import pytest

from cost_models import load_cluster


@pytest.fixture
def lab():
    """A cluster with round numbers, so that times have closed forms. Its file also pins format version 1."""
    return load_cluster(Path(__file__).with_name("lab.toml"))
