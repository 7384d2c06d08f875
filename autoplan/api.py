"""The journey from a model to a running program.

capture   the model and a call, to a graph of forward and backward      autoplan/capture
rules     how each op may be split                                      autoplan/rules
search    strategies and their costs, to an ILP, to a Plan              autoplan/search, solver, cost_models
lowering  the graph and the plan, to one rank's program                 autoplan/lowering
runtime   DTensor parameters, and a forward that runs the program       autoplan/runtime
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autoplan.arguments import check_model, check_parallelizable, example_call, loss_of, with_saved_settings
from autoplan.capture import Request
from autoplan.errors import InputError, RunError
from autoplan.options import Options
from autoplan.plan import Plan
from autoplan.runtime.control import Control
from autoplan.runtime.eager import allow_submodule_calls
from autoplan.runtime.forward import ParallelForward
from autoplan.runtime.parameters import distribute_model
from autoplan.runtime.rank import Rank
from autoplan.runtime.variants import VariantMaker
from autoplan.search.planner import Planner
from autoplan.search.preparation import check_plan_is_for, prepare
from autoplan.targets import target_of

M = TypeVar("M", bound=nn.Module)
Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None


def parallelize(
    model: M,
    mesh: DeviceMesh,
    args: Args = None,
    kwargs: Kwargs = None,
    *,
    plan: Plan | str | os.PathLike[str] | None = None,
    **options: Any,
) -> M:
    """Make `model` train on `mesh` with one device's numbers, and return it. Every rank must make this call.

    With example inputs it is planned now, and otherwise at its first call. If this raises, the model is untouched.
    """
    if not isinstance(mesh, DeviceMesh):
        raise InputError(f"parallelize needs a DeviceMesh, such as init_device_mesh('cuda', (2, 4)), not {mesh!r}.")
    control = Control(mesh)

    def validate() -> Any:
        check_parallelizable(model)
        saved = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
        if saved is not None:
            check_plan_is_for(saved, model, tuple(mesh.shape))
        chosen = Options.of(with_saved_settings(options, saved))
        maker = VariantMaker(Rank(mesh), control, target_of(mesh, chosen.cluster), chosen, saved)
        return maker, None if args is None and kwargs is None else example_call(model.forward, args, kwargs)

    (maker, call), models = control.on_every_rank(
        validate, lambda _: [(k, x.shape) for k, x in model.state_dict().items() if torch.is_tensor(x)]
    )
    if any(other != models[0] for other in models):
        raise InputError("The ranks hold different models. Each must build the same one.")
    forward = ParallelForward(model, maker)
    if call is not None:
        with torch.enable_grad():
            forward.prepare(call)
    provisional = {name: maker.rank.provisional_layout(tuple(x.shape)) for name, x in model.named_parameters()}
    widen = maker.options.precision is not None
    forward.stored = distribute_model(model, maker.rank, maker.layouts or provisional, widen)
    allow_submodule_calls(model)
    model.forward = forward
    return model


def make_plan(
    model: nn.Module, mesh: Sequence[int] | DeviceMesh, args: Args = None, kwargs: Kwargs = None, **options: Any
) -> Plan:
    """Plan with no GPU, process group or weights: the model may be on the meta device."""
    return planner_for(model, mesh, args, kwargs, Options.of(options)).search()


def planner_for(
    model: nn.Module, mesh: Sequence[int] | DeviceMesh, args: Args, kwargs: Kwargs, options: Options
) -> Planner:
    check_model(model)
    target = target_of(mesh, options.cluster)
    forward = model.forward.original if isinstance(model.forward, ParallelForward) else model.forward
    with torch.enable_grad():
        return prepare(model, forward, example_call(forward, args, kwargs), target, options, Request(), {})[1]


def get_plan(model: nn.Module) -> Plan:
    """The plan of the example inputs, or else of the model's first call."""
    forward = getattr(model, "forward", None)
    if not isinstance(forward, ParallelForward):
        raise InputError("This model has no plan: it has not been through autoplan.parallelize.")
    if forward.plan is None:
        raise RunError("This model has no plan yet. Call it once, or give parallelize example inputs.")
    return forward.plan


def step(model: nn.Module, args: Args = None, kwargs: Kwargs = None, scale: Any = None) -> torch.Tensor:
    """Forward, then backward of the model's loss times `scale`. Returns the loss."""
    loss = loss_of(model(*(args or ()), **(kwargs or {})))
    (loss if scale is None else loss * scale).backward()
    return loss.detach()
