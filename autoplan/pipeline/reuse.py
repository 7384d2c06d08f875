"""The plan for a model's first call, which may be a saved one, and for later calls, which must keep its stages."""

from __future__ import annotations

from dataclasses import replace

from autoplan.errors import DoesNotFitError, InputError
from autoplan.pipeline.arrangement import Arrangement
from autoplan.pipeline.division import Division, Homes
from autoplan.pipeline.microbatches import batch_size
from autoplan.pipeline.planner import PipelinePlanner
from autoplan.plan import Plan
from autoplan.search.arrangements import arrangements, frames_of_mesh
from autoplan.search.meshes import best_arrangement
from autoplan.search.planner import Planner


def first_plan(planner: Planner, saved: Plan | None, any_shape: bool) -> tuple[Plan, str]:
    """A plan, and what to tell the user about it."""
    if saved is None:
        return best_arrangement(planner, any_shape)
    try:
        return _adopt(planner, saved), ""
    except (InputError, DoesNotFitError) as error:
        reason = "it does not fit in the memory limit" if isinstance(error, DoesNotFitError) else error
    plan, notice = best_arrangement(planner, any_shape)
    return plan, f"The saved plan does not apply as it is: {reason}. It was solved again. {notice}".strip()


def later_plan(planner: Planner, first: Plan) -> tuple[Plan, str]:
    if planner.limit and not planner.graph.of_kind("gradient"):
        # The optimizer's state is still there while the model is evaluated.
        left = planner.limit - first.estimate.memory_bytes.get("optimizer state", 0)
        planner = replace(planner, options=planner.options.model_copy(update={"memory": left}))
    return best_arrangement(planner, homes=Homes.of(first))


def _adopt(planner: Planner, plan: Plan) -> Plan:
    """Checked and costed again. Raises InputError, with the reason, if it does not apply."""
    options, mesh = planner.options, planner.target.mesh
    if plan.pipeline is None:
        raise InputError("it has no stages or microbatches")
    if plan.mesh.shape != mesh.shape:
        raise InputError(f"it is for a mesh of {plan.mesh.shape}, not {mesh.shape}")
    if plan.program.fingerprint != planner.graph.fingerprint:
        raise InputError("it is for other input shapes, another mode, or another version of the model")
    for name in ("strategy", "recompute"):
        if getattr(options, name) not in ("auto", made := getattr(plan.settings, name)):
            raise InputError(f"it was made with {name}={made!r}")
    arrangement, rows = replace(Arrangement.of(plan), mesh=mesh), batch_size(planner.graph)
    allowed = (
        x for frame in frames_of_mesh(mesh, options) for x in arrangements(frame, rows, arrangement.stages, options)
    )
    if arrangement not in allowed or any(stage.plan >= len(plan.pipeline.plans) for stage in plan.pipeline.stages):
        raise InputError("its stages or microbatches are not those that the options allow")
    homes = replace(Homes.of(plan), arrangement=arrangement)
    adopted = PipelinePlanner(planner, Division.of(planner.analysis, arrangement, homes.first_stages), homes).adopt(
        plan
    )
    return adopted.model_copy(update={"runners_up": plan.runners_up})
