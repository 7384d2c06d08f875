"""Runs a function on local CPU ranks, joined by gloo on the loopback interface."""

from __future__ import annotations

import datetime
import logging
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from autoplan.errors import Error, InputError, RunError

MOST_RANKS = 64
TIMEOUT = datetime.timedelta(minutes=10)


def run_ranks(count: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Each rank's result. If one fails, all are stopped and its error is raised here."""
    if not 1 <= count <= MOST_RANKS:
        raise InputError(f"The number of local ranks must be from 1 to {MOST_RANKS}, not {count}.")
    if dist.is_initialized():
        raise InputError("This starts its own ranks, so call it from a plain process, not under torchrun.")
    # Forked ranks start at once, and take models that cannot be pickled. CUDA and macOS do not survive a fork.
    method = "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    # Torch would log each rank that it stops, which says nothing that the error does not.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = mp.start_processes(_rank, (count, folder, function, args), count, join=False, start_method=method)
        try:
            while not ranks.join():
                pass
        except (mp.ProcessExitedException, mp.ProcessRaisedException) as death:
            failures = sorted(folder.glob("failure*"), key=lambda path: path.stat().st_mtime_ns)
            raise pickle.loads(failures[0].read_bytes()) if failures else RunError(f"A rank died: {death}") from None
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(count)]


def _rank(rank: int, count: int, folder: Path, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    # Torch interrupts a rank whose parent dies. Python's own handler would wait for a collective to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        dist.init_process_group("gloo", (folder / "store").as_uri(), TIMEOUT, count, rank)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException as error:
        ours = error if isinstance(error, Error) else RunError(f"Rank {rank} failed:\n{traceback.format_exc()}")
        (folder / f"draft{rank}").write_bytes(pickle.dumps(ours))
        (folder / f"draft{rank}").rename(folder / f"failure{rank}")
        os._exit(1)
    dist.destroy_process_group()
