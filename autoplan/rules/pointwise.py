"""Ops that work element by element, and those that make a tensor from nothing."""

from __future__ import annotations

from typing import Any

import torch

from autoplan import ops
from autoplan.graph import Node, Value
from autoplan.rules.registry import alike, output_size, rule_for
from autoplan.rules.rule import Rule, bind

aten = torch.ops.aten


def overloads(names: str) -> list[Any]:
    return [
        getattr(getattr(aten, packet), overload or "default")
        for packet, _, overload in (n.partition(".") for n in names.split())
    ]


LINEAR_IN_FIRST = [
    ops.masked_scale,
    *overloads(
        "alias clone neg _to_copy mul.Scalar div.Scalar div.Tensor elu_backward gelu_backward hardsigmoid_backward "
        "hardswish_backward hardtanh_backward leaky_relu_backward mish_backward sigmoid_backward silu_backward "
        "softplus_backward tanh_backward threshold_backward"
    ),
]
NONLINEAR = [
    ops.log_normalize,
    ops.log_softmax_grad,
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

_OWN_RULES = overloads("add.Tensor sub.Tensor mul.Tensor where.self masked_fill.Scalar")


def is_pointwise(target: Any) -> bool:
    return target in LINEAR_IN_FIRST or target in NONLINEAR or target in _OWN_RULES


rule_for(*LINEAR_IN_FIRST)(lambda node: alike(node, "...", linear=((0,),) if isinstance(node.args[0], Value) else ()))
rule_for(*NONLINEAR)(lambda node: alike(node, "..."))


@rule_for(aten.add.Tensor, aten.sub.Tensor)
def add(node: Node) -> Rule:
    # A scalar would be added once per rank.
    return alike(node, "...", linear=((0, 1),) if len(node.inputs) == 2 else ())


@rule_for(aten.mul.Tensor)
def multiply(node: Node) -> Rule:
    return alike(node, "...", linear=tuple((index,) for index in range(len(node.inputs))))


@rule_for(aten.where.self)
def where(node: Node) -> Rule:
    return alike(node, "...", linear=((1, 2),))


@rule_for(aten.masked_fill.Scalar)
def masked_fill(node: Node) -> Rule:
    return alike(node, "...", linear=((0,),) if node.args[2] == 0 else ())


@rule_for(aten.full.default)
def full(node: Node) -> Rule:
    # Zeros on every rank are also a pending sum of zeros.
    return bind(node, "-> ...", linear=((),) if node.args[1] == 0 else (), localize=output_size(0))


@rule_for(ops.keep_mask, aten.rand.default, aten.randn.default)
def draw(node: Node) -> Rule:
    return bind(node, "-> ...", localize=output_size(0))
