"""One call of attention, on the best kernel that the device has for it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from autoplan.ops import attention_dropout, attention_halves
from autoplan.ops.norms import wide_dtype

aten = torch.ops.aten


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: float,
    start: int = 0,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each row of scores where the fused backward will need it."""
    if not start and is_fused(q, k, v, mask, causal, dropout):
        q, k, v = map(_dense_rows, (q, k, v))
        if q.is_cuda:
            return tuple(aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2])
        if causal and mask is None and attention_halves.pays(q.shape[2], k.shape[2]):
            return attention_halves.forward(q, k, v, scale)
        bias = _additive(mask, q.dtype)
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    unused = q.new_zeros(q.shape[:3], dtype=wide_dtype(q.dtype))
    if q.is_meta:
        return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2), unused
    if q.is_cpu and dropout > 0:
        return attention_dropout.forward(q, k, v, mask, causal, scale, dropout, start), unused
    # Backward must meet the same kernel, to draw the same dropout mask.
    return differentiable(q, k, v, mask, causal, scale, dropout, dropout > 0, start)[0].detach(), unused


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: float,
    mask_grad: bool,
    start: int = 0,
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, and of the mask if `mask_grad`."""
    if q.is_meta:
        return tuple(torch.empty_like(x) for x in (q, k, v, mask)[: 3 + mask_grad] if x is not None)
    if q.is_cpu and dropout > 0:
        return attention_dropout.backward(grad, q, k, v, mask, causal, scale, dropout, mask_grad, start)
    if mask_grad or start or not is_fused(q, k, v, mask, causal, dropout):
        again, leaves = differentiable(q, k, v, mask, causal, scale, dropout, mask_grad or dropout > 0, start)
        return torch.autograd.grad(again, leaves[: 3 + mask_grad], grad)
    tensors = [*map(_dense_rows, (grad, q, k, v, out))]
    if q.is_cuda:
        no_state = torch.empty(0, dtype=torch.uint64, device=q.device)
        lengths = (None, None, q.shape[2], k.shape[2])
        return aten._scaled_dot_product_flash_attention_backward(
            *tensors, lse.contiguous(), *lengths, 0.0, causal, no_state, no_state, scale=scale
        )
    if causal and mask is None and attention_halves.pays(q.shape[2], k.shape[2]):
        return attention_halves.backward(tensors, lse, scale)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *tensors, lse, 0.0, causal, attn_mask=_additive(mask, q.dtype), scale=scale
    )


def is_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float) -> bool:
    """Whether a flash kernel applies. If not, backward runs the forward again under autograd."""
    if dropout > 0 or q.shape[3] != v.shape[3] or q.numel() == 0 or k.numel() == 0:
        return False
    if not q.is_cuda:
        return q.is_cpu
    return (
        mask is None
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.shape[3] % 8 == 0
        and q.shape[3] <= 192
        and (not causal or q.shape[2] == k.shape[2])
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(q.device)[0] >= 8
    )


def differentiable(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    p: float,
    mask_grad: bool,
    start: int = 0,
) -> tuple[Tensor, list[Tensor]]:
    """Causal queries are those from position `start` on."""
    leaves = [_dense_rows(x).detach().requires_grad_() for x in (q, k, v)]
    if mask_grad and mask is not None and mask.is_floating_point():
        leaves.append(mask := mask.detach().requires_grad_())
    if start:
        mask, causal = _causal_from(start, q), False
    with torch.enable_grad():
        out = F.scaled_dot_product_attention(
            leaves[0], leaves[1], leaves[2], mask, p, causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out, leaves


def _causal_from(start: int, q: Tensor) -> Tensor:
    rows = q.shape[2]
    if q.is_cuda:
        # Slow to import. It is a mask with no memory, which the fused kernels understand.
        from torch.nn.attention.bias import causal_lower_right

        return causal_lower_right(rows, start + rows)
    return torch.ones(rows, start + rows, dtype=torch.bool, device=q.device).tril_(start)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 and 0 not in x.stride() else x.clone(memory_format=torch.contiguous_format)


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
