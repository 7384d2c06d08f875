"""The graphs that a model has been traced to so far, and which of them serves a call."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch

from autoplan.capture import Request
from autoplan.errors import Notice
from autoplan.runtime.batch import Batch
from autoplan.runtime.execution import Key, Signature, Variant

MANY_VARIANTS = 8
MOST_VARIANTS = 64


class KnownVariants(list[Variant]):
    """The most recently used comes first."""

    def __init__(self) -> None:
        # The inputs that any guard reads. All ranks know the same, so they gather the same.
        self.guarded: set[str] = set()

    def find(
        self, batch: Batch, signature: Signature, sources: Mapping[Key, torch.Tensor], request: Request
    ) -> Variant | None:
        if batch.arrival.layouts:
            sources = {**sources, **{("input", name): x for name, x in batch.whole(self.guarded).items()}}
        for variant in self:
            captured = variant.capture
            if (
                list(captured.assumed[: len(request.assumed)]) == list(request.assumed)
                and request.backward_of in (None, captured.backward_of)
                and variant.signature == signature
                and captured.guards_hold(sources, batch.rank.device)
            ):
                return variant
        return None

    def add(self, variant: Variant) -> None:
        if len(self) + 1 == MANY_VARIANTS:
            pairs = zip(variant.signature, self[0].signature, strict=False)
            cause = next((new[0] for new, old in pairs if new != old), "a value that forward reads from a tensor")
            message = f"The model has been traced {MANY_VARIANTS} times, which is slow. What changed last is {cause}."
            warnings.warn(message, Notice, stacklevel=2)
        self.guarded |= variant.capture.guards.inputs()
        self.use(variant)

    def use(self, variant: Variant) -> None:
        self[:] = [variant, *(other for other in self if other is not variant)][:MOST_VARIANTS]
