"""What the commands that plan have in common. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from autoplan.api import make_plan, planner_for
from autoplan.comparison import compare_with_recipes
from autoplan.errors import DoesNotFitError, PlanMismatchError
from autoplan.models import load_job
from autoplan.options import Options
from autoplan.plan import Alternative, Origin, Plan
from autoplan.report.summary import UNPINNED


class Question:
    """A model, its inputs and its devices, to be planned under one set of options or another."""

    def __init__(self, origin: Origin, mesh: tuple[int, ...]) -> None:
        self.origin, self.mesh = origin, mesh
        self.job = load_job(origin.model, origin.batch, origin.seq, weights=False)

    def plan(self, options: Mapping[str, Any]) -> Plan:
        job = self.job
        return make_plan(job.model, self.mesh, job.args, job.kwargs, **options).model_copy(
            update={"origin": self.origin}
        )

    def with_recipes(self, options: Mapping[str, Any]) -> dict[str, Plan]:
        """The found plan, as "auto", and each recipe."""
        job, chosen = self.job, Options.of({**options, "strategy": "auto"})
        plans = compare_with_recipes(planner_for(job.model, self.mesh, job.args, job.kwargs, chosen))
        return {name: plan.model_copy(update={"origin": self.origin}) for name, plan in plans.items()}

    def check_inputs_of(self, plan: Plan, options: Mapping[str, Any]) -> None:
        """A price means nothing if it is for another batch."""
        job = self.job
        planner = planner_for(job.model, self.mesh, job.args, job.kwargs, Options.of(options))
        if planner.graph.fingerprint != plan.program.fingerprint:
            raise PlanMismatchError(
                "The plan is for other input shapes, or another version of the model. Check --batch and --seq."
            )

    def unpinned(self, options: Mapping[str, Any]) -> dict[str, Plan]:
        """The plan against which pins are priced, if there are any."""
        if options.get("pins"):
            with suppress(DoesNotFitError):
                return {UNPINNED: self.plan({**options, "pins": None})}
        return {}


def beside(plan: Plan, others: Mapping[str, Plan]) -> Plan:
    """The plan, with the others' predictions as its alternatives."""
    kept = [each for each in plan.alternatives if each.name not in others]
    added = [Alternative.of(name, other) for name, other in others.items() if other is not plan]
    return plan.model_copy(update={"alternatives": kept + added})
