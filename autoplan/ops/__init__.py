"""Ops that mean the same on every device. Capture puts them in the graph; each picks its kernel when it runs."""

from autoplan.ops.attention import attention, attention_backward
from autoplan.ops.layers import keep_mask, linear, linear_input_grad, linear_weight_grad, masked_scale
from autoplan.ops.lookups import embedding, embedding_backward, pick, place
from autoplan.ops.mutation import mutated, restride, write_view
from autoplan.ops.norms import log_normalize, log_softmax_grad, rms_norm, rms_norm_backward, row_max, sum_exp

__all__ = [
    "attention",
    "attention_backward",
    "embedding",
    "embedding_backward",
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
