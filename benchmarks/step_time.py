"""autoplan's step, with default options and AdamW, against the fastest of torch's own ways of splitting a model.

    python benchmarks/step_time.py
    python benchmarks/step_time.py --only "llama 1,024" --steps 5 --peers tp

The exit status is 1 if a workload misses the target.
"""

import platform
import statistics
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import typer
from workloads import FOR_SPEED, Workload

from autoplan.benchmarking.measurement import Benchmark, measure_rank
from autoplan.benchmarking.peers import PEERS
from autoplan.benchmarking.results import Result, best_peer
from autoplan.device_ranks import run_on_devices
from autoplan.models import Job

TARGET = 1.05


def main(
    only: Annotated[str, typer.Option(help="Run only the workloads whose name has this text.")] = "",
    steps: Annotated[int, typer.Option(min=2, help="Timed steps of each.")] = 15,
    peers: Annotated[str, typer.Option(help="The peers to run.")] = ",".join(PEERS),
    nproc: Annotated[int, typer.Option(help="How many local ranks to start.")] = 2,
    cpu_time: Annotated[bool, typer.Option(help="Show processor time, which a busy machine disturbs less.")] = False,
) -> None:
    chosen = {name: build for name, build in FOR_SPEED.items() if only.lower() in name.lower()}
    if not chosen:
        raise typer.BadParameter(f"No workload's name has {only!r}. They are: {'; '.join(FOR_SPEED)}.")
    names = peers.split(",")
    if not set(names) <= set(PEERS):
        raise typer.BadParameter(f"The peers are {', '.join(PEERS)}.")
    print(f"{nproc} ranks on {platform.machine()}, torch {torch.__version__}, fp32, AdamW.")
    print(f"Measured {'processor ' * cpu_time}milliseconds: the median of {steps} steps (interquartile range).\n")
    titles = ["Workload", "autoplan", *names, "Ratio to the best"]
    print(f"| {' | '.join(titles)} |\n|---|{'--:|' * (len(titles) - 1)}")
    ratios = []
    for name, build in chosen.items():
        benchmark = Benchmark(partial(_job, name, build), steps, peers=names, time_only=True)
        results = run_on_devices(nproc, None, measure_rank, benchmark) or []
        if cpu_time:
            results = [Result(x.name, seconds=x.cpu_seconds, fits=x.fits, skipped=x.skipped) for x in results]
        cells = ["n/a" if x.skipped else f"{x.step_time_s * 1e3:,.1f} ({x.spread_s * 1e3:,.1f})" for x in results]
        if best := best_peer(results):
            ratios.append(results[0].step_time_s / best.step_time_s)
        print(f"| {name} | {' | '.join(cells)} | {f'{ratios[-1]:.2f}' if best else 'n/a'} |", flush=True)
    if not ratios:
        raise typer.BadParameter("None of these peers applies to these workloads.")
    verdict = "met" if max(ratios) <= TARGET else "MISSED"
    print(f"\nWorst ratio {max(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}.", end=" ")
    print(f"Target {TARGET}: {verdict}.")
    raise typer.Exit(0 if max(ratios) <= TARGET else 1)


def _job(name: str, build: Callable[[], Workload]) -> Job:
    torch.manual_seed(0)
    model, inputs = build()
    return Job(name, model, (), inputs)


if __name__ == "__main__":
    typer.run(main)
