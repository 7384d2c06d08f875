"""Commands. Each imports torch only once its flags are known to be good, so that help and errors come at once."""

from __future__ import annotations

import io
import json
import math
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from autoplan.cli import flags
from autoplan.cli.bench import bench
from autoplan.cli.calibrate import calibrate
from autoplan.errors import DoesNotFitError, Error, InputError
from autoplan.files import check_writable
from autoplan.options import Options
from autoplan.plan import Mesh, Plan
from autoplan.report.comparison import comparison_records, comparison_table
from autoplan.report.text import printable

if TYPE_CHECKING:
    from autoplan.search.planner import Planner

FAILED, BAD_INPUT = 1, 2
app = typer.Typer(
    help="Plan how to split a PyTorch model over many devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@flags.with_options()
def plan(
    options: dict[str, Any],
    model: flags.Model,
    mesh: flags.Mesh = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the plan here, as JSON.")] = None,
) -> None:
    """Find the fastest plan that fits. Needs no GPU and no weights."""
    if output is not None:
        check_writable(output)
    with Console(stderr=True).status("Planning"):
        found = _planner(model, mesh, batch, seq, options).search()
    if output is not None:
        found.save(output)
    print(found)


@app.command()
@flags.with_options("strategy")
def compare(
    options: dict[str, Any],
    subjects: Annotated[
        list[str], typer.Argument(help=f"{flags.MODEL_HELP} Or saved plans.", metavar="MODEL | PLAN...")
    ],
    mesh: flags.Mesh = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    as_json: flags.AsJson = False,
) -> None:
    """Predict the found plan beside the well-known recipes, or show saved plans side by side."""
    if len(subjects) > 1 or (mesh is None and subjects[0].lower().endswith(".json")):
        if any(value is not None for value in (mesh, batch, seq, *options.values())):
            raise InputError("Saved plans are compared as they are. Flags other than --json need a model.")
        plans = {path: Plan.load(path) for path in subjects}
    else:
        with Console(stderr=True).status("Planning"):
            planner = _planner(subjects[0], mesh, batch, seq, options)
            from autoplan.comparison import compare_with_recipes

            plans = compare_with_recipes(planner)
    print(json.dumps(comparison_records(plans), indent=2) if as_json else comparison_table(plans))
    if not any(each.fits for each in plans.values()):
        raise DoesNotFitError("None of these plans fits in the memory limit.")


@app.command()
@flags.with_options()
def verify(
    options: dict[str, Any],
    model: flags.Model,
    nproc: Annotated[int | None, typer.Option(help="How many local ranks to start. Default: the mesh's, or 2.")] = None,
    mesh: flags.Mesh = None,
    batch: flags.Batch = None,
    seq: flags.Seq = None,
    steps: Annotated[int, typer.Option(help="Training steps to compare.")] = 2,
) -> None:
    """Train on one device and on local ranks, and name the first tensor that differs. Default cluster: ideal."""
    shape = Mesh.of((2 if nproc is None else nproc,) if mesh is None else flags.mesh_shape(mesh)).shape
    if nproc not in (None, math.prod(shape)):
        raise InputError(f"A mesh of {shape} has {math.prod(shape)} ranks, but --nproc is {nproc}.")
    from autoplan.models import load_job
    from autoplan.verification import verify

    job = load_job(model, batch, seq, weights=True)
    result = verify(job.model, shape, job.args, job.kwargs, steps=steps, **options)
    print(result)
    raise typer.Exit(0 if result else FAILED)


app.command()(bench)
app.command()(calibrate)


def _planner(model: str, mesh: str | None, batch: int | None, seq: int | None, options: dict[str, Any]) -> Planner:
    shape = Mesh.of(flags.mesh_shape(mesh)).shape
    from autoplan.api import planner_for
    from autoplan.models import load_job

    job = load_job(model, batch, seq, weights=False)
    return planner_for(job.model, shape, job.args, job.kwargs, Options.of(options))


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Note: {printable(str(message))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A module's name may not exist in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except Error as error:
        print("\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(FAILED if isinstance(error, DoesNotFitError) else BAD_INPUT)
