"""Causal attention on a CPU as two halves of the queries, so that the first never meets the later keys.

Torch's kernel skips keys only in whole blocks, and so computes every score of a sequence that fits in one.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_KEY_BLOCK = 512
# Below this, joining the halves costs what they save.
_SHORTEST = 128


def pays(queries: int, keys: int) -> bool:
    return _SHORTEST <= queries == keys <= _KEY_BLOCK


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    half = q.shape[2] // 2
    early = _flash(q[:, :, :half], k[:, :, :half], v[:, :, :half], 0.0, True, scale=scale)
    late = _flash(q[:, :, half:], k, v, 0.0, False, attn_mask=_late_mask(q, half), scale=scale)
    return _joined(early[0], late[0]), _joined(early[1], late[1])


def backward(tensors: Sequence[Tensor], lse: Tensor, scale: float | None) -> tuple[Tensor, ...]:
    """`tensors` are the output's gradient, q, k, v and the output."""
    grad, q, k, v, out = tensors
    half = q.shape[2] // 2
    early = _flash_backward(*(x[:, :, :half] for x in (*tensors, lse)), 0.0, True, scale=scale)
    later = (grad[:, :, half:], q[:, :, half:], k, v, out[:, :, half:], lse[:, :, half:])
    q_grad, k_grad, v_grad = _flash_backward(*later, 0.0, False, attn_mask=_late_mask(q, half), scale=scale)
    k_grad[:, :, :half] += early[1]
    v_grad[:, :, :half] += early[2]
    return _joined(early[0], q_grad), k_grad, v_grad


def _late_mask(q: Tensor, half: int) -> Tensor:
    return q.new_full((q.shape[2] - half, q.shape[2]), -torch.inf).triu_(half + 1)


def _joined(early: Tensor, late: Tensor) -> Tensor:
    """With heads innermost, as the kernel has them."""
    return torch.cat([early.transpose(1, 2), late.transpose(1, 2)], 1).transpose(1, 2)
