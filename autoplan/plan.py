"""The saved plan. Loading one reads data only, and needs no torch."""

from __future__ import annotations

import json
import math
import os
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from autoplan.errors import InputError
from autoplan.files import write_atomically
from autoplan.layout_text import is_placement
from autoplan.report.summary import summary
from autoplan.validation import describe_problems
from cost_models import Cluster, ClusterError, CollectiveKind, read_text

FORMAT_VERSION = 1
LARGEST_FILE = 64 * 2**20
MOST_AXES = 5
MOST_DEVICES = 2**20


def _check_placement(text: str) -> str:
    if not is_placement(text):
        raise ValueError(f"{text!r} is not a placement such as R or S0")
    return text.strip().upper()


def _check_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MOST_DEVICES:
        raise ValueError(f"a mesh may have at most {MOST_DEVICES:,} devices")
    return shape


Placements = list[Annotated[str, AfterValidator(_check_placement)]]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**80)]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Mesh(_Part):
    shape: Annotated[
        tuple[Annotated[int, Field(gt=0)], ...], Field(min_length=1, max_length=MOST_AXES), AfterValidator(_check_size)
    ]
    names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, shape: Any, names: tuple[str, ...] | None = None) -> Mesh:
        if not isinstance(shape, (tuple, list)):
            raise InputError(f"A mesh is a DeviceMesh or a shape such as (8,) or (8, 8), not {shape!r}.")
        try:
            return cls(shape=tuple(shape), names=names)
        except ValidationError as error:
            raise InputError(f"Bad mesh {str(tuple(shape))[:80]}:\n{describe_problems(error, cls)}") from None


class Settings(_Part):
    strategy: str
    optimizer: str | float
    precision: str | None
    recompute: str
    memory_bytes: Count | None
    pins: dict[str, Placements]


class Estimate(_Part):
    """Predictions for the slowest and fullest rank."""

    step_time_s: Amount
    peak_memory_bytes: Count
    # Of communication, only what is exposed.
    time_s: dict[str, Amount]
    # What is held at the peak.
    memory_bytes: dict[str, Count]
    # For a model that takes token ids.
    tokens_per_s: Amount | None
    # Model FLOPs utilization, with causal attention counted at half and recomputation not at all.
    mfu: Amount


class SolverReport(_Part):
    # optimal: proven to be within the gap that was asked for. feasible: not proven, for the reason in `stopped_by`.
    status: Literal["optimal", "feasible"]
    gap: Annotated[float, Field(ge=0, le=1)]
    # The gap is between these two, in the ILP's linear model of the step time.
    objective_s: Amount
    bound_s: Amount
    stopped_by: str | None = None
    # Restrictions under which the bound holds. Each may lose the optimum.
    reductions: list[str] = []


class Collective(_Part):
    kind: CollectiveKind
    axis: Count
    bytes: Count
    backward: bool
    count: Count


class ReplicatedOp(_Part):
    op: str
    line: str
    count: Count
    time_s: Amount


class Program(_Part):
    """The layouts of every node of one graph, and the moves of every tensor."""

    fingerprint: str
    lookahead: Annotated[int, Field(ge=0, le=1000)]
    strategies: dict[str, str]
    moves: dict[str, str]


class Plan(_Part):
    format_version: Literal[1] = 1
    mesh: Mesh
    settings: Settings
    estimate: Estimate
    solver: SolverReport
    parameters: dict[str, Placements]
    inputs: dict[str, Placements]
    shapes: dict[str, tuple[Count, ...]]
    collectives: list[Collective]
    replicated_ops: list[ReplicatedOp]
    cluster: Cluster
    program: Program

    @property
    def fits(self) -> bool:
        limit = self.settings.memory_bytes
        return limit is None or self.estimate.peak_memory_bytes <= limit

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, _one_entry_per_line(self.model_dump(mode="json")) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        name = repr(os.fspath(path))
        try:
            data = json.loads(read_text(path, LARGEST_FILE), object_pairs_hook=_without_duplicates)
        except ClusterError as error:
            raise InputError(str(error)) from None
        except (ValueError, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise InputError(f"The plan {name} is not valid JSON: {reason}.") from None
        version = data.get("format_version") if isinstance(data, dict) else None
        if version is None:
            raise InputError(f"The file {name} is not a plan: it has no format_version.")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"The plan {name} has format version {version}, newer than this autoplan reads. Upgrade it."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(f"The plan {name} is not valid:\n{describe_problems(error, cls)}") from None

    def __str__(self) -> str:
        return summary(self)

    def __repr__(self) -> str:
        return (
            f"Plan(mesh={self.mesh.shape}, step_time_s={self.estimate.step_time_s:.4g}, status={self.solver.status!r})"
        )


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError(f"it has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return table


def _one_entry_per_line(data: Any, depth: int = 0) -> str:
    """JSON that diffs well: a layout or a collective stays on one line."""
    if isinstance(data, dict) and data:
        entries = [f"{json.dumps(key)}: {_one_entry_per_line(item, depth + 1)}" for key, item in data.items()]
    elif isinstance(data, list) and data and isinstance(data[0], dict):
        entries = [json.dumps(item) for item in data]
    else:
        return json.dumps(data)
    opening, closing = "{}" if isinstance(data, dict) else "[]"
    return opening + ",".join(f"\n{'  ' * (depth + 1)}{entry}" for entry in entries) + f"\n{'  ' * depth}{closing}"
