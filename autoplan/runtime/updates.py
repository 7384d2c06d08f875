"""Keeps what updates parameters in step with their layouts: optimizers, loss scaling, checkpoints and `.data`."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from autoplan.errors import RunError
from autoplan.torch_private import after_overflow_check, take_layout

# The parameters that DTensors have replaced, with their names.
_replaced = WeakIdKeyDictionary()
# Not a weak set: `Module.to` refuses parameters that have weak references.
_OURS = "_autoplan_parameter"


def note_replacement(name: str, old: torch.Tensor, new: torch.Tensor) -> None:
    _replaced[old] = name
    setattr(new, _OURS, True)


def watch_updates(model: nn.Module) -> None:
    model.register_load_state_dict_pre_hook(_distribute_loaded)
    _watch_torch()


def _like(parameter: DTensor, tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        if (tensor.device_mesh, tensor.placements) == (parameter.device_mesh, parameter.placements):
            return tensor
        tensor = tensor.full_tensor()
    return distribute_tensor(tensor.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)


def _distribute_loaded(model: nn.Module, loaded: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(parameter, DTensor) and getattr(loaded.get(name), "shape", None) == parameter.shape:
            loaded[name] = _like(parameter, loaded[name])


@cache
def _watch_torch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    after_overflow_check(_share_overflow)
    DTensor.data = property(torch.Tensor.data.__get__, _set_data)  # type: ignore[assignment, attr-defined]


def _set_data(tensor: DTensor, new: torch.Tensor) -> None:
    """Torch's own `p.data = ...` leaves a DTensor's piece as it was, and says nothing."""
    new = _like(tensor, new.detach()) if new.shape == tensor.shape else new
    torch.Tensor.data.__set__(tensor, new)  # type: ignore[attr-defined]
    if isinstance(new, DTensor):
        take_layout(tensor, new)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in _replaced:
                raise RunError(
                    f"This optimizer was built before parallelize, so it holds the old {_replaced[parameter]!r} "
                    "and would train nothing. Build it afterwards."
                )
            state = optimizer.state.get(parameter, {}) if hasattr(parameter, _OURS) else {}
            for key, tensor in state.items():
                if isinstance(tensor, torch.Tensor) and tensor.ndim and tensor.shape == parameter.shape:
                    state[key] = _like(parameter, tensor)


def _share_overflow(gradients: list[DTensor], overflowed: torch.Tensor) -> None:
    """Torch shares the flag only over the axes that split the first gradient."""
    first = gradients[0]
    for axis, placement in enumerate(first.placements):
        if placement.is_replicate():
            dist.all_reduce(overflowed, dist.ReduceOp.MAX, first.device_mesh.get_group(axis))
