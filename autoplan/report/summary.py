"""What `print(plan)` shows."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING

from autoplan.report.text import printable, table
from cost_models import format_bytes, format_seconds

if TYPE_CHECKING:
    from autoplan.plan import Plan

MOST_ROWS = 40
_NAMES = {"communication": "exposed communication"}


def summary(plan: Plan) -> str:
    sections = [_headline(plan), _modules(plan), _collectives(plan), _replicated(plan)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _headline(plan: Plan) -> list[str]:
    estimate, solver, limit = plan.estimate, plan.solver, plan.settings.memory_bytes
    times = ", ".join(
        f"{_NAMES.get(cause, cause)} {format_seconds(seconds)}" for cause, seconds in estimate.time_s.items() if seconds
    )
    sizes = ", ".join(f"{cause} {format_bytes(size)}" for cause, size in estimate.memory_bytes.items())
    room = f" of {format_bytes(limit)}" if limit else ""
    tokens = f"{estimate.tokens_per_s:,.0f} tokens/s, " if estimate.tokens_per_s else ""
    notes = [f"stopped by {solver.stopped_by}"] * bool(solver.stopped_by) + solver.reductions
    lines = [
        f"Plan ({plan.settings.strategy}) for {' x '.join(map(str, plan.mesh.shape))} devices of {plan.cluster.name}",
        f"Predicted step:   {format_seconds(estimate.step_time_s)} ({times})",
        f"Predicted rate:   {tokens}MFU {estimate.mfu:.1%}",
        f"Predicted memory: {format_bytes(estimate.peak_memory_bytes)}{room} ({sizes})",
        f"Solver:           {'; '.join([f'{solver.status}, within {solver.gap:.2%} of the bound', *notes])}",
    ]
    return [printable(line) for line in lines]


def _modules(plan: Plan) -> list[str]:
    """One row for each module, with repeated layers folded."""
    modules: dict[str, list[str]] = {}
    for name, layout in plan.parameters.items():
        module, _, parameter = name.rpartition(".")
        modules.setdefault(module, []).append(f"{parameter} {list(plan.shapes.get(name, ()))} {','.join(layout)}")
    groups: dict[tuple[str, str], list[str]] = {}
    for module, parameters in modules.items():
        groups.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", module), "; ".join(parameters)), []).append(module)
    rows = [
        (pattern if len(names) > 1 else names[0] or "(model)", str(len(names)), parameters)
        for (pattern, parameters), names in groups.items()
    ]
    more = [f"and {len(rows) - MOST_ROWS} more; see plan.parameters"] * (len(rows) > MOST_ROWS)
    return table([("Module", "Count", "Parameters and their layouts"), *rows[:MOST_ROWS]], right={1}) + more


def _collectives(plan: Plan) -> list[str]:
    counts: Counter[tuple[int, str]] = Counter()
    sizes: Counter[tuple[int, str]] = Counter()
    for collective in plan.collectives:
        counts[collective.axis, collective.kind] += collective.count
        sizes[collective.axis, collective.kind] += collective.count * collective.bytes
    names = dict(enumerate(plan.mesh.names or ()))
    rows = [
        (kind, names.get(axis, str(axis)), str(n), format_bytes(sizes[axis, kind]))
        for (axis, kind), n in sorted(counts.items())
    ]
    return table([("Collective", "Axis", "Per step", "Size"), *rows], right={2, 3}) if rows else ["No collectives."]


def _replicated(plan: Plan) -> list[str]:
    rows = [(op.op, str(op.count), format_seconds(op.time_s), op.line) for op in plan.replicated_ops[:MOST_ROWS]]
    return (
        table([("Replicated, for lack of a rule", "Count", "Predicted", "Where"), *rows], right={1, 2}) if rows else []
    )
