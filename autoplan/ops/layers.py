"""Linear layers without their flattening views, and dropout as a mask and its use."""

from __future__ import annotations

import torch
from torch import Tensor


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return (x.reshape(-1, x.shape[-1]) @ weight.T).view(*x.shape[:-1], weight.shape[0])


def linear_input_grad(grad: Tensor, weight: Tensor) -> Tensor:
    return linear(grad, weight.T)


def linear_weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    return grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])


def keep_mask(size: list[int], keep: float, *, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.bool, device=device).bernoulli_(keep)


def masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (x * mask).mul_(scale)
