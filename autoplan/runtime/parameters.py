"""Turns a model's parameters into DTensors, and keeps optimizers and loaded checkpoints in step with their layouts."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from autoplan.capture.module_state import read_state, replace_tensors
from autoplan.errors import RunError
from autoplan.layout import Layout
from autoplan.ops.norms import wide_dtype
from autoplan.runtime.rank import Rank
from autoplan.torch_private import copy_gradient_hooks, local_tensor, take_layout

# The parameters that DTensors have replaced, with their names.
_replaced = WeakIdKeyDictionary()
# Not a weak set: `Module.to` refuses parameters that have weak references.
_OURS = "_autoplan_parameter"


class Stored:
    """The layouts in which a model's parameters are stored now."""

    def __init__(self, rank: Rank, layouts: Mapping[str, Layout]) -> None:
        self.rank, self.layouts = rank, layouts
        self.placements = {name: rank.placements(layout) for name, layout in layouts.items()}

    def check(self, parameters: Mapping[str, torch.Tensor]) -> None:
        for name, parameter in parameters.items():
            if not isinstance(parameter, DTensor) or parameter.placements != self.placements.get(name):
                raise RunError(
                    f"The parameter {name!r} was added or replaced after parallelize. Change the model first."
                )

    def moved(self, model: nn.Module, layouts: Mapping[str, Layout]) -> Stored:
        for name, parameter in model.named_parameters():
            for tensor in (parameter, parameter.grad):
                if isinstance(tensor, DTensor) and layouts[name] != self.layouts[name]:
                    shape = tuple(tensor.shape)
                    piece = self.rank.redistribute(
                        local_tensor(tensor).detach(), shape, self.layouts[name], layouts[name]
                    )
                    take_layout(tensor, self.rank.dtensor(piece, shape, layouts[name]))
        return Stored(self.rank, layouts)


def distribute_model(model: nn.Module, rank: Rank, layouts: Mapping[str, Layout], widen: bool) -> Stored:
    """Every rank takes its pieces from the first rank's weights, and that rank's buffers."""
    state = read_state(model)
    replacements: dict[int, torch.Tensor] = {}
    for name, old in state.parameters.items():
        dtype = wide_dtype(old.dtype) if widen and old.is_floating_point() else old.dtype
        new = nn.Parameter(rank.distribute(_from_first_rank(old, rank).to(dtype), layouts[name]), old.requires_grad)
        vars(new).update(vars(old))
        copy_gradient_hooks(old, new)
        if old.grad is not None:
            new.grad = rank.distribute(_from_first_rank(old.grad, rank).to(dtype), layouts[name])
        replacements[id(old)] = new
        _replaced[old] = name
        setattr(new, _OURS, True)
    replacements |= {id(buffer): _buffer_from_first_rank(buffer, rank) for buffer in state.buffers.values()}
    replace_tensors(state.tables, replacements)
    model.register_load_state_dict_pre_hook(_distribute_loaded)
    _watch_updates()
    return Stored(rank, layouts)


def _from_first_rank(tensor: torch.Tensor, rank: Rank) -> torch.Tensor:
    copy = tensor.detach().to(rank.device, copy=True, memory_format=torch.contiguous_format)
    for group in rank.groups:
        if dist.get_backend(group) != "fake" and copy.numel():
            dist.broadcast(copy.view(-1).view(torch.uint8), group=group, group_src=0)
    return copy


def _buffer_from_first_rank(buffer: torch.Tensor, rank: Rank) -> torch.Tensor:
    first = _from_first_rank(buffer, rank)
    if buffer.device != first.device or 0 in buffer.stride() or buffer.grad_fn is not None:
        return first
    # In place, for those who hold the buffer or a view of it.
    buffer.detach().copy_(first)
    return buffer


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
def _watch_updates() -> None:
    register_optimizer_step_pre_hook(_before_step)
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
