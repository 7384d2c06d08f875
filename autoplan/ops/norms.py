"""RMS norm, and log-softmax in steps between which ranks can combine their rows' statistics."""

from __future__ import annotations

import torch
from torch import Tensor

aten = torch.ops.aten


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which torch's own kernels accumulate."""
    return torch.promote_types(dtype, torch.float32)


def rms_norm(x: Tensor, weight: Tensor | None, rank: int, eps: float) -> tuple[Tensor, Tensor]:
    if _is_fused(x, weight):
        out, rstd = aten._fused_rms_norm(x.contiguous(), x.shape[-rank:], weight, eps)
        return out, rstd.view(*x.shape[:-rank], *[1] * rank)
    wide = x.to(wide_dtype(x.dtype))
    rstd = wide.square().mean(list(range(-rank, 0)), keepdim=True).add_(eps).rsqrt_()
    out = wide * rstd
    return (out if weight is None else out.mul_(weight)).to(x.dtype), rstd


def rms_norm_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None, rank: int
) -> tuple[Tensor, Tensor | None]:
    if _is_fused(x, weight):
        wanted = [True, weight is not None]
        return aten._fused_rms_norm_backward(grad, x.contiguous(), x.shape[-rank:], rstd.contiguous(), weight, wanted)
    normalized, grad = x * rstd, grad.to(rstd.dtype)
    weight_grad = None
    if weight is not None:
        weight_grad = (grad * normalized).sum_to_size(weight.shape).to(weight.dtype)
        grad = grad * weight
    along = (grad * normalized).mean(list(range(-rank, 0)), keepdim=True)
    return normalized.mul_(-along).add_(grad).mul_(rstd).to(x.dtype), weight_grad


def _is_fused(x: Tensor, weight: Tensor | None) -> bool:
    return x.is_cuda and (weight is None or weight.dtype == x.dtype)


def row_max(x: Tensor, dim: int) -> Tensor:
    return x.amax(dim, keepdim=True).to(wide_dtype(x.dtype))


def sum_exp(x: Tensor, largest: Tensor, dim: int) -> Tensor:
    return (x - largest).exp_().sum(dim, keepdim=True)


def log_normalize(x: Tensor, largest: Tensor, total: Tensor) -> Tensor:
    return (x - largest).sub_(total.log()).to(x.dtype)


def log_softmax_grad(grad: Tensor, out: Tensor, grad_total: Tensor) -> Tensor:
    softmax = out.to(grad_total.dtype).exp()
    return torch.addcmul(grad, softmax, grad_total, value=-1, out=softmax).to(grad.dtype)
