"""What a sharding is predicted to take, from the schedule that will run."""

from __future__ import annotations

from collections import Counter, defaultdict

from autoplan.graph import Node
from autoplan.plan import Collective, Estimate, ReplicatedOp
from autoplan.schedule import Sharding, Step
from autoplan.search.costs import Machine
from autoplan.search.memory import walk
from autoplan.search.space import Analysis


def estimate(analysis: Analysis, sharding: Sharding, steps: list[Step], machine: Machine) -> Estimate:
    """Collectives block, so times add up."""
    seconds = dict.fromkeys(("compute", "communication", "optimizer"), 0.0)
    for node, move, inputs, _ in steps:
        if move:
            seconds["compute" if move.kind == "slice" else "communication"] += machine.move_time(inputs[0].value, move)
        else:
            seconds["optimizer" if node.kind == "gradient" else "compute"] += machine.node_time(
                node, sharding.strategies[node]
            )
    usage = walk(analysis.graph, steps, machine)
    return Estimate(
        step_time_s=sum(seconds.values()),
        peak_memory_bytes=usage.peak,
        time_s=seconds,
        memory_bytes={cause: size for cause, size in sorted(usage.at_peak.items()) if size},
    )


def collectives(steps: list[Step], machine: Machine) -> list[Collective]:
    counts = Counter(
        (move.kind, move.axis, machine.move_bytes(inputs[0].value, move), move.target.backward)
        for _, move, inputs, _ in steps
        if move and move.kind != "slice"
    )
    return [
        Collective(kind=kind, axis=axis, bytes=size, backward=backward, count=count)  # type: ignore[arg-type]
        for (kind, axis, size, backward), count in sorted(counts.items())
    ]


def replicated_ops(analysis: Analysis, sharding: Sharding, machine: Machine) -> list[ReplicatedOp]:
    """Ops with no rule. Those that read no tensor, such as `arange`, force nothing to be gathered and are left out."""
    groups: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in analysis.without_rule:
        if node.inputs:
            groups[node.op_name, node.line].append(node)
    return [
        ReplicatedOp(
            op=op, line=line, count=len(nodes), time_s=sum(machine.node_time(n, sharding.strategies[n]) for n in nodes)
        )
        for (op, line), nodes in groups.items()
    ]
