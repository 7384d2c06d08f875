"""Lookups in a table of `total` entries, of which a rank may hold only those from `start` on."""

from __future__ import annotations

import torch
from torch import Tensor


def _localize(index: Tensor, start: int, held: int, total: int) -> tuple[Tensor, Tensor]:
    """Indices into the held entries, and where another rank holds the entry instead.

    An index outside the whole table stays out of range, so that it fails as it does on one device.
    """
    elsewhere = ((index < start) & (index >= 0)) | ((index >= start + held) & (index < total))
    return (index - start).masked_fill_(elsewhere, 0), elsewhere


def embedding(weight: Tensor, ids: Tensor, total: int, start: int) -> Tensor:
    if len(weight) == total:
        return torch.embedding(weight, ids)
    local, elsewhere = _localize(ids, start, len(weight), total)
    return torch.embedding(weight, local).masked_fill_(elsewhere.unsqueeze(-1), 0)


def embedding_backward(grad: Tensor, ids: Tensor, held: int, start: int, padding: int, by_frequency: bool) -> Tensor:
    skipped = (ids < start) | (ids >= start + held) | (ids == padding)
    # One spare row takes everything that this rank has no gradient for.
    local = (ids - start).masked_fill_(skipped, held)
    return torch.ops.aten.embedding_dense_backward(grad, local, held + 1, held, by_frequency)[:held]


def pick(x: Tensor, index: Tensor, dim: int, total: int, start: int) -> Tensor:
    """`torch.gather`."""
    if x.shape[dim] == total:
        return x.gather(dim, index)
    local, elsewhere = _localize(index, start, x.shape[dim], total)
    return x.gather(dim, local).masked_fill_(elsewhere, 0)


def place(values: Tensor, index: Tensor, dim: int, held: int, start: int) -> Tensor:
    """The transpose of `pick`: zeros, with the values added at their indices."""
    elsewhere = (index < start) | (index >= start + held)
    zeros = values.new_zeros((*values.shape[:dim], held, *values.shape[dim + 1 :]))
    return zeros.scatter_add_(dim, (index - start).masked_fill_(elsewhere, 0), values.masked_fill(elsewhere, 0))
