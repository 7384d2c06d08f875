"""The `calibrate` command."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from autoplan.errors import InputError

Ranks = Annotated[int | None, typer.Option(help="How many local ranks to start. Default: one per GPU, or 2.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda. Default: cuda if there is a GPU.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The cluster file to write: TOML, or JSON for .json.")]


def calibrate(nproc: Ranks = None, device: Device = None, output: Output = Path("cluster.toml")) -> None:
    """Measure this machine and write a cluster file. To measure the network too, run it under torchrun."""
    # Under torchrun only rank 0 writes, and other nodes need not have the folder.
    if os.environ.get("RANK", "0") == "0":
        _check_writable(output)
    from autoplan import calibration

    if (result := calibration.calibrate(nproc, device)) is not None:
        result.save(output)
        print(f"{result}\nWrote {str(output)!r}. Pass it as --cluster.")


def _check_writable(path: Path) -> None:
    try:
        folder = path.resolve().parent
        if path.exists() and not path.is_file():
            cause = "it is not a regular file"
        elif not folder.is_dir():
            cause = "its folder does not exist"
        elif not os.access(folder, os.W_OK | os.X_OK):
            cause = "its folder is read-only"
        else:
            return
    except (OSError, RuntimeError):
        cause = "it is not a valid path"
    raise InputError(f"Cannot write {str(path)!r}: {cause}.")
