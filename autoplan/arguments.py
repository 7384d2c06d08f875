"""Checks of what the public functions are given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autoplan.capture import Call, positional_names
from autoplan.capture.structure import flatten
from autoplan.capture.trace import find_loss
from autoplan.errors import InputError
from autoplan.plan import Plan
from autoplan.runtime.forward import ParallelForward


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if scripted := [name for name, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)]:
        raise InputError(
            f"The module {scripted[0] or 'itself'!r} is TorchScript. Use the module that it was made from."
        )
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise InputError(f"The parameter {lazy[0]!r} has no shape yet. Call the model once first.")


def check_parallelizable(model: Any) -> None:
    check_model(model)
    if isinstance(model.forward, ParallelForward) or any(isinstance(x, DTensor) for x in model.parameters()):
        raise InputError("The model is parallel already. Parallelize it once, with autoplan alone.")
    if empty := [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]:
        raise InputError(f"{empty[0]!r} is on the meta device. parallelize needs weights; make_plan does not.")
    starts: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        if parameter.numel() and starts.setdefault(parameter.data_ptr(), name) != name:
            raise InputError(
                f"{starts[parameter.data_ptr()]!r} and {name!r} share memory but are two parameters, and would come "
                "apart. Tie them by assigning one to the other."
            )


def example_call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Call:
    if not isinstance(args, (tuple, list, type(None))):
        raise InputError(f"Example arguments must be a tuple, such as (x,), not {type(args).__name__}.")
    if not isinstance(kwargs, (Mapping, type(None))):
        raise InputError(f"Example keyword arguments must be a dict, not {type(kwargs).__name__}.")
    try:
        return Call.of(positional_names(forward), tuple(args or ()), kwargs or {})
    except TypeError as error:
        raise InputError(f"Bad example inputs: {error}.") from None


def with_saved_settings(options: Mapping[str, Any], saved: Plan | None) -> dict[str, Any]:
    """Options that are not given are those that the saved plan was made with."""
    if saved is None:
        return dict(options)
    defaults = saved.settings.model_dump(exclude={"memory_bytes"})
    if "cluster" not in options:
        defaults |= {"cluster": saved.cluster, "memory": saved.settings.memory_bytes}
    return defaults | dict(options)


def loss_of(output: Any) -> torch.Tensor:
    tensors, _ = flatten(output)
    name = find_loss(tensors)
    if name is None:
        raise InputError("The model returns no scalar loss. Pass it labels, or compute the loss and call backward.")
    return tensors[name]
