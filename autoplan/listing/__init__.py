"""The program that a plan gives one rank, as Python. Like planning, it needs no GPU, process group or weights."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import nn

from autoplan.api import Args, Kwargs, planner_for
from autoplan.arguments import with_saved_settings
from autoplan.errors import InputError, PlanMismatchError
from autoplan.listing.source import source_of
from autoplan.lowering.program import lower
from autoplan.options import Options
from autoplan.plan import Plan
from autoplan.search import saved
from autoplan.search.reuse import adopt


def program_source(
    model: nn.Module, plan: Plan, args: Args = None, kwargs: Kwargs = None, *, rank: int = 0, device: str = "cuda"
) -> str:
    """`args` and `kwargs` are the example inputs that the plan was made for. Ranks count in row-major order."""
    mesh = plan.mesh.shape
    if not 0 <= rank < math.prod(mesh):
        raise InputError(f"The plan has ranks 0 to {math.prod(mesh) - 1}, and no rank {rank}.")
    coordinate = tuple(map(int, np.unravel_index(rank, mesh)))
    planner = planner_for(model, mesh, args, kwargs, Options.of(with_saved_settings({}, plan)))
    try:
        plan = adopt(planner, plan)
    except InputError as reason:
        raise PlanMismatchError(f"The plan does not apply to this model and these inputs: {reason}.") from None
    sharding = saved.decode(planner.graph, plan.program, mesh)
    program = lower(planner.graph, planner.analysis.rules, sharding, coordinate, torch.device(device))
    return source_of(program, mesh, coordinate)
