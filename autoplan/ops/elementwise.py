"""Which ops work element by element."""

from __future__ import annotations

from typing import Any

import torch

from autoplan.ops.layers import masked_scale
from autoplan.ops.norms import log_normalize, log_softmax_grad

aten = torch.ops.aten


def overloads(names: str) -> list[Any]:
    return [
        getattr(getattr(aten, packet), overload or "default")
        for packet, _, overload in (n.partition(".") for n in names.split())
    ]


LINEAR_IN_FIRST = [
    masked_scale,
    *overloads(
        "alias clone neg _to_copy mul.Scalar div.Scalar div.Tensor elu_backward gelu_backward hardsigmoid_backward "
        "hardswish_backward hardtanh_backward leaky_relu_backward mish_backward sigmoid_backward silu_backward "
        "softplus_backward tanh_backward threshold_backward"
    ),
]
NONLINEAR = [
    log_normalize,
    log_softmax_grad,
    *overloads(
        "abs acos acosh asin asinh atan atan2 atanh ceil celu clamp clamp.Tensor clamp_max clamp_max.Tensor clamp_min "
        "clamp_min.Tensor cos cosh digamma elu erf erfc erfinv exp exp2 expm1 floor frac gelu hardsigmoid hardswish "
        "hardtanh hypot isinf isnan isneginf isposinf leaky_relu lerp.Scalar lerp.Tensor lgamma log log10 log1p log2 "
        "logaddexp logit maximum minimum mish nan_to_num pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal "
        "relu round rsqrt sgn sigmoid sign silu sin sinh softplus sqrt tan tanh threshold trunc xlogy.Tensor "
        "add.Scalar sub.Scalar rsub.Scalar rsub.Tensor div.Scalar_mode div.Tensor_mode floor_divide fmod.Scalar "
        "fmod.Tensor remainder.Scalar remainder.Tensor masked_fill.Tensor _prelu_kernel "
        "eq.Scalar eq.Tensor ne.Scalar ne.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor gt.Scalar gt.Tensor "
        "ge.Scalar ge.Tensor logical_and logical_not logical_or logical_xor bitwise_and.Scalar bitwise_and.Tensor "
        "bitwise_not bitwise_or.Scalar bitwise_or.Tensor bitwise_xor.Scalar bitwise_xor.Tensor "
        # Capture has taken the reductions out of these losses.
        "mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward "
        "binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits "
        "bernoulli bernoulli.p bernoulli.Tensor uniform normal_functional exponential"
    ),
]

# Linear in ways of their own.
_OTHERS = overloads("add.Tensor sub.Tensor mul.Tensor where.self masked_fill.Scalar")


def is_pointwise(target: Any) -> bool:
    return target in LINEAR_IN_FIRST or target in NONLINEAR or target in _OTHERS
