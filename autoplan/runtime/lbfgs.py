"""L-BFGS sees the model as one vector. Every rank keeps that vector whole, and so takes the same decisions."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor, distribute_tensor

from autoplan.torch_private import ADD_VECTOR_METHOD, GRADIENT_VECTOR_METHOD


def gradient_vector(optimizer: optim.Optimizer) -> Tensor:
    parts = []
    for parameter in optimizer.param_groups[0]["params"]:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        parts.append(whole.reshape(-1).view(whole.dtype.to_real()))
    return torch.cat(parts)


def add_vector(optimizer: optim.Optimizer, step_size: float, vector: Tensor) -> None:
    parameters = optimizer.param_groups[0]["params"]
    parts = vector.split([x.numel() * (2 if x.is_complex() else 1) for x in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        update = (torch.complex(part[::2], part[1::2]) if parameter.is_complex() else part).view(parameter.shape)
        if isinstance(parameter, DTensor):
            update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.add_(update, alpha=float(step_size))


METHODS: dict[str, Callable[..., Tensor | None]] = {
    GRADIENT_VECTOR_METHOD: gradient_vector,
    ADD_VECTOR_METHOD: add_vector,
}
