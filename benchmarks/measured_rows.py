"""Published kernel and collective timings, each paired with the cluster and the call that predict it."""

import csv
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

from cost_models import (
    Attention,
    Cluster,
    CollectiveKind,
    Group,
    Kernel,
    Matmul,
    collective_time,
    kernel_time,
    with_overrides,
)

Row = dict[str, str]
Overrides = dict[str, Any]

# Only data-sheet figures differ from the preset: none of these is fitted.
_GPUS: dict[str, tuple[str, Overrides]] = {
    "H100-SXM-80GB": ("h100", {}),
    "A100-SXM-80GB": ("a100", {}),
    "A100-SXM-40GB": ("a100", {"device": {"memory_bandwidth": "1555 GB/s"}}),
    "A100-PCIe-80GB": ("a100", {"device": {"memory_bandwidth": "1935 GB/s"}}),
    "A100": ("a100", {}),
}
# Polaris has two 200 Gb/s ports for four GPUs. The other networks have the preset's rate.
_NETWORKS: dict[str, Overrides] = {"Slingshot 11": {"devices_per_node": 4, "inter_node": {"bandwidth": "100 Gb/s"}}}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_KERNEL_KEY = ("gpu", "op", "impl", "m", "n", "k", "batch", "seq_len", "heads", "kv_heads", "head_dim", "causal")
_COLLECTIVE_KEY = ("gpu", "nodes", "ranks", "network", "collective", "bytes")


@dataclass(frozen=True)
class Measurement:
    family: str
    subset: str
    preset: str
    overrides: Overrides
    predict: Callable[[Cluster], float]
    seconds: float
    held_out: bool


def read_measurements(folder: Path) -> list[Measurement]:
    """The rows of `kernels.csv` and `collectives.csv`, without the point-to-point transfers."""
    kernels = [_kernel_measurement(row) for row in csv_rows(folder / "kernels.csv")]
    modelled = (row for row in csv_rows(folder / "collectives.csv") if row["collective"] in get_args(CollectiveKind))
    return kernels + [_collective_measurement(row) for row in modelled]


def csv_rows(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from csv.DictReader(file)


def is_held_out(row: Row, key: tuple[str, ...]) -> bool:
    """Decided by what was run, so that neither the time nor the order of the rows moves a row to the other half."""
    return hashlib.sha256(",".join(row[column] for column in key).encode()).digest()[0] % 2 == 1


def _kernel_measurement(row: Row) -> Measurement:
    kernel: Kernel
    dtype = _DTYPES[row["dtype"]]
    if row["op"] == "matmul":
        kernel = Matmul(1, int(row["m"]), int(row["n"]), int(row["k"]), dtype)
        family, subset = "matmul", row["gpu"]
    else:
        batch, heads, kv_heads, length, head_dim = (
            int(row[column]) for column in ("batch", "heads", "kv_heads", "seq_len", "head_dim")
        )
        causal, backward = row["causal"] == "yes", row["op"] == "attention_bwd"
        kernel = Attention(batch, heads, kv_heads, length, length, head_dim, causal, backward, dtype)
        family = "attention"
        subset = f"{row['gpu']}, {row['impl'].split()[0]} {'backward' if backward else 'forward'}"
    preset, overrides = _GPUS[row["gpu"]]
    predict = partial(kernel_time, kernel=kernel)
    return Measurement(family, subset, preset, overrides, predict, _seconds(row), is_held_out(row, _KERNEL_KEY))


def _collective_measurement(row: Row) -> Measurement:
    kind: Any = row["collective"]
    nbytes, group = int(row["bytes"]), Group(int(row["ranks"]), int(row["nodes"]))
    preset, overrides = _GPUS[row["gpu"]]
    return Measurement(
        family="collectives of 1 MiB and more" if nbytes >= 2**20 else "smaller collectives",
        subset=f"{preset.upper()}, {'one node' if group.nodes == 1 else 'across nodes'}",
        preset=preset,
        overrides=overrides | _NETWORKS.get(row["network"], {}),
        predict=partial(collective_time, kind=kind, nbytes=nbytes, group=group),
        seconds=_seconds(row),
        held_out=is_held_out(row, _COLLECTIVE_KEY),
    )


def _seconds(row: Row) -> float:
    return float(row["time_us"]) * 1e-6


def predictions(base: Cluster, measurements: list[Measurement]) -> list[float]:
    """Each measurement's predicted seconds, on its own variant of `base`."""
    variants = {repr(measurement.overrides): measurement.overrides for measurement in measurements}
    clusters = {key: with_overrides(base, overrides) for key, overrides in variants.items()}
    return [measurement.predict(clusters[repr(measurement.overrides)]) for measurement in measurements]
