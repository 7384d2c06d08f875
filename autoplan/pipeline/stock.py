"""Lets torch's own gradient clipping and loss scaling see every stage."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoplan.pipeline import residence
from autoplan.pipeline.costs import sum_dtype
from autoplan.pipeline.seat import Seat
from autoplan.torch_private import around_total_norm


@functools.cache
def watch_clipping() -> None:
    around_total_norm(_norm_over_stages)


def _norm_over_stages(
    norm: Callable[..., Tensor], tensors: Iterable[Tensor], order: float, refuse_nonfinite: bool, foreach: bool | None
) -> Tensor:
    """A stage may have none of the gradients that are clipped, and must take part all the same."""
    gradients = list(tensors)
    models = [model for reference in residence.alive if dist.is_initialized() and (model := reference())]
    given = set(map(id, gradients))
    names = {
        model: {id(x.grad): name for name, x in model.parameters.items() if id(x.grad) in given} for model in models
    }
    involved = [model for model in models if names[model] or not gradients]
    if not involved:
        return norm(gradients, order, refuse_nonfinite, foreach)
    seat, order = involved[-1].seat, float(order)
    # A tied weight counts on its first holder, and what is not the pipeline's on the first stage.
    first = {key: model.homes.ranks(name)[0] for model in involved for key, name in names[model].items()}
    norms = [
        norm([x], order, False, foreach)
        for x in gradients
        if first.get(id(x), 0) == seat.index and not isinstance(x, DTensor)
    ]
    if split := [x for x in gradients if first.get(id(x), 0) == seat.index and isinstance(x, DTensor)]:
        norms.append(norm(split, order, False, foreach).full_tensor())  # type: ignore[attr-defined]
    mine = torch.stack(
        [x.to(seat.rank.device, torch.float64) for x in norms]
        or [torch.zeros((), dtype=torch.float64, device=seat.rank.device)]
    )
    stages = mine.new_empty(seat.ranks)
    dist.all_gather_single(stages, torch.linalg.vector_norm(mine, order).view(1), group=seat.group)
    total = torch.linalg.vector_norm(stages, order).to(gradients[0].dtype if gradients else torch.float32)
    if refuse_nonfinite and not math.isfinite(total):
        raise RuntimeError(
            f"The total norm of order {order} of the gradients is non-finite, so they cannot be clipped."
        )
    return total


def spread_overflow(pieces: Sequence[Tensor], seat: Seat) -> None:
    """If any stage's gradients are not finite, one element on every rank becomes NaN, so that all skip the step."""
    sums = [piece.sum(dtype=sum_dtype(piece.dtype)).isfinite() for piece in pieces]
    finite = torch.stack([torch.ones((), dtype=torch.bool, device=seat.rank.device), *sums]).all().float()
    for group in seat.whole.groups:
        dist.all_reduce(finite, dist.ReduceOp.MIN, group)
    for piece in [piece for piece in pieces if piece.numel()][:1]:
        piece.view(-1)[:1].masked_fill_(finite == 0, math.nan)
