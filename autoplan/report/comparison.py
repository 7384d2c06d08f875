"""Several plans in one table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autoplan.plan import Plan
from autoplan.report.text import table
from cost_models import format_bytes, format_seconds


def comparison_records(plans: Mapping[str, Plan]) -> list[dict[str, Any]]:
    return [
        {"name": name, "fits": plan.fits, **plan.estimate.model_dump(include={"step_time_s", "peak_memory_bytes"})}
        for name, plan in plans.items()
    ]


def comparison_table(plans: Mapping[str, Plan]) -> str:
    first, baseline = next((name, plan.estimate.step_time_s) for name, plan in plans.items())
    rows = [("Plan", "Fits", "Predicted step", f"Ratio to {first}", "Communication", "Predicted memory")]
    for name, plan in plans.items():
        estimate = plan.estimate
        rows.append(
            (
                name,
                "yes" if plan.fits else "no",
                format_seconds(estimate.step_time_s),
                f"{estimate.step_time_s / baseline:.2f}" if baseline else "-",
                format_seconds(estimate.time_s.get("communication", 0.0)),
                format_bytes(estimate.peak_memory_bytes),
            )
        )
    return "\n".join(table(rows, right={2, 3, 4, 5}))
