"""A layer of experts: each token goes through the MLPs that it chose, and their results are summed by weight.

How many rows a rank's experts get is only known as they run, yet every tensor that leaves these ops has a fixed shape.
Forward keeps the first projection of as many rows as an even load gives the rank. Backward makes any others again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoplan.ops.activations import ACTIVATIONS
from autoplan.ops.norms import wide_dtype
from autoplan.ops.opaque import opaque
from autoplan.ops.peers import peers_of
from autoplan.ops.routing import Route, Segment, add_outer_products, multiply

_OPERANDS = "Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor down, Tensor? bias, str activation, int count"


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    activation: str,
    count: int,
    groups: Sequence[str] = (),
) -> tuple[Tensor, Tensor]:
    """The output, and a cache for backward. `groups` divide the `count` experts, of which this rank has some."""
    return _forward(x, ids, weights, up, down, bias, activation, count, list(groups))


def experts_backward(
    grad: Tensor,
    cache: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    activation: str,
    count: int,
    learns: list[bool],
    groups: Sequence[str] = (),
    reads_cache: bool = True,
) -> tuple[Tensor | None, ...]:
    """The gradients of x and weights, and of those of up, down and bias that `learns` names."""
    operands = (x, ids, weights, up, down, bias, activation, count)
    found = _backward(grad, cache if reads_cache else None, *operands, learns, list(groups))
    return found[0], found[1], *[found[2 + sum(learns[:index])] if learns[index] else None for index in range(3)]


def _forward_shapes(x: Tensor, ids: Tensor, _: Tensor, up: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), down.shape[1]), x.new_empty(*ids.shape, up.shape[1])


@opaque("experts", f"({_OPERANDS}, str[] groups) -> (Tensor, Tensor)", _forward_shapes)
def _forward(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    activation: str,
    count: int,
    groups: list[str],
) -> tuple[Tensor, Tensor]:
    route = Route(ids, count, peers_of(groups))
    rows, cache = route.dispatch(x), x.new_empty(*ids.shape, up.shape[1])
    results = rows.new_empty(len(rows), down.shape[1])
    for part, segments in route.batches(ids.numel() or len(rows) or 1):
        kept = cache.flatten(0, 1)[part] if part.stop <= ids.numel() else None
        hidden = _project(rows[part], up, bias, segments, kept)
        multiply(ACTIVATIONS[activation].forward(hidden), down.mT, segments, results[part])
        del hidden
    cache.flatten(0, 1)[len(rows) :] = 0
    del rows
    results = route.collect(results)
    total = torch.zeros(results[:, 0].shape, dtype=wide_dtype(x.dtype), device=x.device)
    for choice in range(ids.shape[1]):
        total.addcmul_(results[:, choice], weights[:, choice, None])
    return total.to(x.dtype), cache


def _backward_shapes(grad: Tensor, cache: Any, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> list[Tensor]:
    learned = [each for each, wanted in zip(rest[:3], rest[5], strict=True) if wanted]
    return [each.new_empty(each.shape) for each in (x, weights, *learned)]


@opaque(
    "experts_backward",
    f"(Tensor grad, Tensor? cache, {_OPERANDS}, bool[] learns, str[] groups) -> Tensor[]",
    _backward_shapes,
)
def _backward(
    grad: Tensor,
    cache: Tensor | None,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    activation: str,
    count: int,
    learns: list[bool],
    groups: list[str],
) -> list[Tensor]:
    route = Route(ids, count, peers_of(groups))
    rows, grads, scales = route.dispatch(x), route.dispatch(grad), route.dispatch_slots(weights)
    scale_grads = torch.empty_like(scales)
    up_grad, down_grad, bias_grad = (
        None if each is None or not wanted else each.new_zeros(each.shape)
        for each, wanted in zip((up, down, bias), learns, strict=True)
    )
    for part, segments in route.batches(ids.numel() or len(rows) or 1):
        if cache is not None and part.stop <= ids.numel():
            hidden = cache.flatten(0, 1)[part]
        else:
            hidden = _project(rows[part], up, bias, segments)
        unscaled, scale = multiply(grads[part], down, segments), scales[part, None].to(x.dtype)
        active, hidden_grad = ACTIVATIONS[activation].backward(hidden, unscaled * scale)
        scale_grads[part] = unscaled.mul_(active).sum(1, dtype=wide_dtype(x.dtype))
        if down_grad is not None:
            add_outer_products(down_grad, grads[part], torch.mul(active, scale, out=unscaled), segments)
        if up_grad is not None:
            add_outer_products(up_grad, hidden_grad, rows[part], segments)
        if bias_grad is not None:
            for expert, own in segments:
                bias_grad[expert] += hidden_grad[own].sum(0)
        # These rows have served, so their gradients take their place.
        multiply(hidden_grad, up, segments, rows[part])
        del hidden, unscaled, active, hidden_grad
    del grads
    learned = [each for each in (up_grad, down_grad, bias_grad) if each is not None]
    return [route.collect(rows).sum(1), route.collect(scale_grads), *learned]


def _project(
    rows: Tensor, up: Tensor, bias: Tensor | None, segments: list[Segment], out: Tensor | None = None
) -> Tensor:
    hidden = multiply(rows, up.mT, segments, out)
    if bias is not None:
        for expert, part in segments:
            hidden[part] += bias[expert]
    return hidden
