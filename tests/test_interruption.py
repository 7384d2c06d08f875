"""However a command ends, its ranks end too, and the file that it was to replace stays whole."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

STUCK_MODEL = """
import os, sys, time, torch
import torch.distributed as dist

class Stuck(torch.nn.Linear):
    def forward(self, x):
        if dist.is_initialized() or "plan" in sys.argv:
            open(f"{os.getpid()}.pid", "w").close()
            time.sleep(600)
        return super().forward(x).sum()

def job():
    return Stuck(4, 4), (torch.ones(4, 4),)
"""


def until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.fixture
def stuck(tmp_path):
    """Starts a command on a model that never returns, and gives it with the processes that are in that model."""
    (tmp_path / "stuck.py").write_text(STUCK_MODEL)
    started = []

    def start(words, count):
        command = subprocess.Popen(
            [sys.executable, "-m", "autoplan", *words.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent), "TMPDIR": str(tmp_path)},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background job inherits a SIGINT that is ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(command)
        until(lambda: len(list(tmp_path.glob("*.pid"))) == count, 180)
        return command, [int(path.stem) for path in tmp_path.glob("*.pid")]

    yield start
    for command in started:
        if command.poll() is None or any(is_running(path.stem) for path in tmp_path.glob("*.pid")):
            os.killpg(command.pid, signal.SIGKILL)


ENDINGS = {
    "Ctrl-C": (lambda command, ranks: os.killpg(command.pid, signal.SIGINT), 130),
    "killed": (lambda command, ranks: command.kill(), -signal.SIGKILL),
    "a rank dies": (lambda command, ranks: os.kill(ranks[0], signal.SIGKILL), 1),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_rank_outlives_its_command(stuck, ending):
    command, ranks = stuck("verify stuck:job --nproc 2", 2)
    end, status = ENDINGS[ending]
    end(command, ranks)
    assert "Traceback" not in command.communicate(timeout=60)[1]
    assert command.returncode == status
    until(lambda: not any(map(is_running, ranks)), 10)


def test_an_interrupted_plan_leaves_the_old_file(stuck, tmp_path):
    (tmp_path / "plan.json").write_text("old")
    command, _ = stuck("plan stuck:job --mesh 2 -o plan.json", 1)
    command.send_signal(signal.SIGINT)
    assert "Traceback" not in command.communicate(timeout=60)[1]
    assert (command.returncode, (tmp_path / "plan.json").read_text()) == (130, "old")
    assert list(tmp_path.glob(".*.tmp")) == []
