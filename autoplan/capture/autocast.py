"""Autocast while tracing. Traced tensors claim to be on the CPU, so CUDA's autocast is mirrored there."""

from __future__ import annotations

from typing import Any

import torch

# CUDA's autocast runs these in float32, and the CPU's does not.
_FLOAT32_ON_CUDA = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__ __rpow__ softplus
    layer_norm group_norm norm normalize cosine_similarity dist renorm logsumexp prod softmax log_softmax softmin
    cumprod cumsum sum
""".split()  # noqa: SIM905


class CudaAutocast:
    def __init__(self) -> None:
        self.seen = self._state()

    @staticmethod
    def _state() -> tuple[bool, torch.dtype]:
        return torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

    def follow(self, func: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Take over any change that the model has made to CUDA's autocast, and cast a call's input as CUDA would."""
        enabled, dtype = state = self._state()
        if state != self.seen:
            self.seen = state
            torch.set_autocast_enabled("cpu", enabled)
            torch.set_autocast_dtype("cpu", dtype)
        applies = enabled and torch.is_autocast_enabled("cpu") and getattr(func, "__name__", "") in _FLOAT32_ON_CUDA
        if applies and args and getattr(args[0], "dtype", None) in (torch.float16, torch.bfloat16):
            return (args[0].float(), *args[1:])
        return args


def lowered(x: Any) -> Any:
    """For ops that are replaced above autocast, and so must cast for themselves."""
    eligible = x is not None and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if eligible and torch.is_autocast_enabled("cpu") else x
