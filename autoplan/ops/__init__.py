"""Ops that mean the same on every device. Capture puts them in the graph; each picks its kernel when it runs."""

from typing import Any

from autoplan.ops.attention import attention, attention_backward
from autoplan.ops.experts import experts, experts_backward
from autoplan.ops.grouped import grouped_linear, grouped_weight_grad
from autoplan.ops.layers import keep_mask, linear, linear_input_grad, linear_weight_grad, masked_scale
from autoplan.ops.lookups import embedding, embedding_backward, pick, place
from autoplan.ops.mutation import mutated, restride, write_view
from autoplan.ops.norms import log_normalize, log_softmax_grad, rms_norm, rms_norm_backward, row_max, sum_exp

# Backward ops that are split as their forward is, each with the position of an argument that its forward made.
FOLLOWERS: dict[Any, int] = {attention_backward: 5, experts_backward: 1}
# Ops whose time goes to matmuls, beside plain products.
MULTIPLYING = (attention, attention_backward, experts, experts_backward, grouped_linear, grouped_weight_grad)

__all__ = [
    "FOLLOWERS",
    "MULTIPLYING",
    "attention",
    "attention_backward",
    "embedding",
    "embedding_backward",
    "experts",
    "experts_backward",
    "grouped_linear",
    "grouped_weight_grad",
    "keep_mask",
    "linear",
    "linear_input_grad",
    "linear_weight_grad",
    "log_normalize",
    "log_softmax_grad",
    "masked_scale",
    "mutated",
    "pick",
    "place",
    "restride",
    "rms_norm",
    "rms_norm_backward",
    "row_max",
    "sum_exp",
    "write_view",
]
