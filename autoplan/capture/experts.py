"""Records a layer of experts as one op, whether it comes from `autoplan.experts` or from Hugging Face's interface."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from autoplan import ops
from autoplan.capture.activations import activation_name
from autoplan.capture.autocast import lowered
from autoplan.capture.traced import Traced, record

Function = Callable[[Tensor], Tensor]


def record_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Function,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    """Takes what `autoplan.experts` does, with one dimension of tokens."""
    up, down, up_bias, down_bias = map(lowered, (up, down, up_bias, down_bias))
    rows, count = x.to(up.dtype), len(up)
    if (name := activation_name(activation, up.shape[1], up.dtype)) is not None:
        out = _Experts.apply(rows, ids, weights, up, down, up_bias, name, count)
    else:
        slots = ids.flatten()
        hidden = _GroupedLinear.apply(_per_slot(rows, ids), slots, up)
        hidden = hidden if up_bias is None else hidden + up_bias[slots.clamp(0, count - 1)]
        out = _weighted_sum(_GroupedLinear.apply(activation(hidden).to(up.dtype), slots, down), weights)
    if down_bias is not None:
        shares = ((ids.unsqueeze(2) == torch.arange(count)) * weights.unsqueeze(2)).sum(1)
        out = out + F.linear(shares.to(down_bias.dtype), down_bias.T)
    return out.to(x.dtype)


def _per_slot(x: Tensor, ids: Tensor) -> Tensor:
    return x.unsqueeze(1).expand(*ids.shape, -1).flatten(0, 1)


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows.unflatten(0, weights.shape) * weights.unsqueeze(2)).sum(1)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        out, cache = record(ops.experts, *operands)
        ctx.save_for_backward(cache, *operands[:6])
        ctx.settings = operands[6:]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = ctx.saved_tensors
        learns = [each is not None and ctx.needs_input_grad[index] for index, each in enumerate(saved[4:], 3)]
        x_grad, *others = record(ops.experts_backward, grad, *saved, *ctx.settings, learns)
        return x_grad, None, *others, None, None


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, ids, weight)
        return record(ops.grouped_linear, x, ids, weight, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, ids, weight = ctx.saved_tensors
        x_grad = record(ops.grouped_linear, grad, ids, weight.mT, 0)
        return x_grad, None, record(ops.grouped_weight_grad, grad, ids, x, len(weight), 0)


@contextmanager
def neutral_experts() -> Iterator[None]:
    """Answer for all of transformers' own ways to run experts, which compute the same. A user's is traced as it is."""
    registry = getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None)
    look_up: Any = getattr(registry, "get_interface", None)
    if registry is None or look_up is None or "get_interface" in vars(registry):
        yield
        return

    def get_interface(*args: Any, **kwargs: Any) -> Any:
        chosen = look_up(*args, **kwargs)
        return partial(_hugging_face, chosen) if str(chosen.__module__).startswith("transformers.") else chosen

    registry.get_interface = get_interface
    try:
        yield
    finally:
        del registry.get_interface


def _hugging_face(chosen: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    module, *given = inspect.signature(chosen).bind(*args, **kwargs).args
    if len(given) != 3 or not isinstance(given[0], Traced) or given[0].ndim != 2:
        return chosen(*args, **kwargs)
    x, ids, weights = given
    is_gated = getattr(module, "has_gate", True)
    names = ("gate_up_proj" if is_gated else "up_proj", "down_proj")
    up, down = (getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in names)
    biases = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)
    parts: tuple[Any, ...] = (up, down, module._apply_gate if is_gated else module.act_fn, *biases)
    if not getattr(module, "has_post_expert_norm", False):
        return record_experts(x, ids, weights, *parts)
    # The norm comes before the weights, so each choice goes as a token of its own.
    rows = record_experts(_per_slot(x, ids), ids.reshape(-1, 1), x.new_ones(ids.numel(), 1), *parts)
    return _weighted_sum(module._apply_post_expert_norm(rows, ids.flatten()), weights).to(x.dtype)
