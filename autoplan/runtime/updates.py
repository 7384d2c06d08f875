"""Keeps what updates parameters in step with their layouts: optimizers, loss scaling, checkpoints and `.data`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autoplan.errors import RunError
from autoplan.runtime.clipping import watch_clipping
from autoplan.runtime.optimizers import after_step, before_step, laid_out_like
from autoplan.torch_private import after_overflow_check, take_layout


def watch_updates(model: nn.Module) -> None:
    # On each owner, so that a part of the model can be loaded alone.
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_load_state_dict_pre_hook(_distribute_loaded)
    if inspect.ismethod(save := getattr(model, "save_pretrained", None)):
        model.save_pretrained = update_wrapper(partial(_save_whole, save), save, updated=())  # type: ignore[assignment]
    watch_clipping(model)
    _watch_torch()


def _save_whole(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gathering here would hang the many scripts that save on one rank."""
    given = inspect.signature(save).bind(*args, **kwargs).arguments | kwargs
    if given.get("state_dict") is None and "state_dict" in inspect.signature(save).parameters:
        raise RunError(
            "Each rank holds only pieces of this model. Call `weights = autoplan.full_state_dict(model)` on every "
            "rank, and then `save_pretrained(folder, state_dict=weights)` on the first."
        )
    return save(*args, **kwargs)


def _distribute_loaded(module: nn.Module, loaded: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
        if isinstance(parameter, DTensor) and getattr(loaded.get(name), "shape", None) == parameter.shape:
            loaded[name] = laid_out_like(parameter, loaded[name])


@cache
def _watch_torch() -> None:
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    after_overflow_check(_share_overflow)
    DTensor.data = property(torch.Tensor.data.__get__, _set_data)  # type: ignore[assignment, attr-defined]


def _set_data(tensor: DTensor, new: torch.Tensor) -> None:
    """Torch's own `p.data = ...` leaves a DTensor's piece as it was, and says nothing."""
    new = laid_out_like(tensor, new.detach()) if new.shape == tensor.shape else new
    torch.Tensor.data.__set__(tensor, new)  # type: ignore[attr-defined]
    if isinstance(new, DTensor):
        take_layout(tensor, new)


def _share_overflow(gradients: list[DTensor], overflowed: torch.Tensor) -> None:
    """Torch shares the flag only over the axes that split the first gradient."""
    first = gradients[0]
    for axis, placement in enumerate(first.placements):
        if placement.is_replicate():
            dist.all_reduce(overflowed, dist.ReduceOp.MAX, first.device_mesh.get_group(axis))
