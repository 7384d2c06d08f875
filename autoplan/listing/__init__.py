"""The program that a plan gives one rank, as Python. Like planning, it needs no GPU, process group or weights."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import nn

from autoplan.api import Args, Kwargs, planner_for
from autoplan.arguments import with_saved_settings
from autoplan.errors import InputError, PlanMismatchError
from autoplan.layout import Shape
from autoplan.listing.source import source_of
from autoplan.lowering.program import lower
from autoplan.options import Options
from autoplan.pipeline.division import Division, Homes
from autoplan.pipeline.reuse import first_plan
from autoplan.plan import Plan
from autoplan.search import saved
from autoplan.search.planner import Planner
from autoplan.search.reuse import adopt
from autoplan.search.space import Analysis


def program_source(
    model: nn.Module, plan: Plan, args: Args = None, kwargs: Kwargs = None, *, rank: int = 0, device: str = "cuda"
) -> str:
    """`args` and `kwargs` are the example inputs that the plan was made for. Ranks count in row-major order."""
    mesh = plan.mesh.shape
    if not 0 <= rank < math.prod(mesh):
        raise InputError(f"The plan has ranks 0 to {math.prod(mesh) - 1}, and no rank {rank}.")
    coordinate = tuple(map(int, np.unravel_index(rank, mesh)))
    with torch.set_grad_enabled(_has_gradients(plan)):
        planner = planner_for(model, mesh, args, kwargs, Options.of(with_saved_settings({}, plan)))
    try:
        if plan.pipeline is not None:
            return _stages_source(planner, plan, coordinate, torch.device(device))
        sharding = saved.decode(planner.graph, adopt(planner, plan).program, mesh)
    except InputError as reason:
        raise PlanMismatchError(f"The plan does not apply to this model and these inputs: {reason}.") from None
    program = lower(planner.graph, planner.analysis.rules, sharding, coordinate, torch.device(device))
    return source_of({"": program}, mesh, coordinate, f"The program of the rank at {coordinate} on a mesh of {mesh}.")


def _has_gradients(plan: Plan) -> bool:
    parts = plan.pipeline.plans if plan.pipeline else [plan]
    # A stage numbers its gradients, and a whole graph names them.
    return any(name.startswith(("gradient:", "gradient_")) for part in parts for name in part.program.strategies)


def _stages_source(planner: Planner, plan: Plan, coordinate: Shape, device: torch.device) -> str:
    assert plan.pipeline is not None
    if plan.program.fingerprint != planner.graph.fingerprint or first_plan(planner, plan, any_shape=False)[1]:
        raise InputError("its stages are for other input shapes, or another version of the model")
    homes = Homes.of(plan)
    arrangement = homes.arrangement
    division = Division.of(planner.analysis, arrangement, homes.first_stages)
    mesh, places = arrangement.replica_mesh, arrangement.in_stage(coordinate, 0)
    within = tuple(place % size for place, size in zip(places, mesh, strict=True))
    programs = {}
    for index in range(
        0 if arrangement.axis is None else coordinate[arrangement.axis], arrangement.stages, arrangement.ranks
    ):
        graph, its = division.stages[index].graph, plan.pipeline.plans[plan.pipeline.stages[index].plan]
        programs[f"_{index}"] = lower(
            graph, Analysis(graph).rules, saved.decode(graph, its.program, mesh), within, device
        )
    heading = (
        f"One microbatch of each stage of the rank at {coordinate}, or {within} on its stages' mesh of {mesh}.\n"
        "The schedule, the sends between stages and the collectives of once a step are not shown."
    )
    return source_of(programs, mesh, within, heading)
