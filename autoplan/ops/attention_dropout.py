"""Attention with dropout on a CPU, which has no flash kernel for it. Backward makes the scores and the mask again."""

from __future__ import annotations

import torch
from torch import Tensor

from autoplan.ops.layers import keep_mask
from autoplan.ops.norms import wide_dtype


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, dropout: float, start: int
) -> Tensor:
    weights = _weights(*_operands(q, k, scale), mask, causal, start)
    weights.masked_fill_(_dropped(weights, dropout), 0)
    return (weights @ _for_each_head(v, q)).mul_(_gain(dropout)).to(q.dtype)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: float,
    mask_grad: bool,
    start: int,
) -> tuple[Tensor, ...]:
    queries, keys = _operands(q, k, scale)
    weights = _weights(queries, keys, mask, causal, start)
    kept = weights.masked_fill(_dropped(weights, dropout), 0)
    grad = (grad.to(weights.dtype) * _gain(dropout)).contiguous()
    v_grad = kept.mT @ grad
    score_grad = kept.mul_(grad @ _for_each_head(v, q).mT)
    score_grad.addcmul_(weights, score_grad.sum(-1, keepdim=True), value=-1)
    q_grad = (score_grad @ keys).mul_(_scale(q, scale))
    found = (q_grad.to(q.dtype), _over_heads(score_grad.mT @ queries, k), _over_heads(v_grad, v))
    return (*found, score_grad.sum_to_size(mask.shape).to(mask.dtype)) if mask_grad and mask is not None else found


def _operands(q: Tensor, k: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    return (q.to(wide_dtype(q.dtype)) * _scale(q, scale)).contiguous(), _for_each_head(k, q).contiguous()


def _weights(queries: Tensor, keys: Tensor, mask: Tensor | None, causal: bool, start: int) -> Tensor:
    scores = queries @ keys.mT
    if causal:
        scores.add_(scores.new_full(scores.shape[-2:], -torch.inf).triu_(start + 1))
    if mask is None:
        return scores.softmax(-1)
    scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
    # A row that may attend to nothing gives zeros.
    return torch.ops.aten._safe_softmax(scores, -1)


def _dropped(weights: Tensor, dropout: float) -> Tensor:
    return keep_mask(list(weights.shape), dropout, device=weights.device)


def _gain(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    x = x.to(wide_dtype(x.dtype))
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _over_heads(grad: Tensor, x: Tensor) -> Tensor:
    return (grad if grad.shape == x.shape else grad.unflatten(1, (x.shape[1], -1)).sum(2)).to(x.dtype)
