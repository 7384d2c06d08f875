"""Takes each token to its experts, on whichever ranks hold them, and brings the results back. None is dropped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoplan.ops.peers import Peers

# An expert, and its rows.
Segment = tuple[int, slice]


class _Hop(NamedTuple):
    peers: Peers
    sent: list[int]
    received: list[int]
    # Sorts the rows that arrive by expert.
    order: Tensor


class Route:
    """A slot is one of a token's choices. One whose id names no expert goes nowhere, and gives zeros."""

    def __init__(self, ids: Tensor, experts: int, axes: Sequence[Peers] = ()) -> None:
        """Each of `axes` in turn divides the experts, as `torch.chunk` does."""
        self.tokens, self.choices = ids.shape
        ids = ids.flatten().long()
        ids = ids.masked_fill((ids < 0) | (ids >= experts), experts)
        counts = ids.new_zeros(experts + 1).scatter_add_(0, ids, torch.ones_like(ids))[:experts]
        self.counts: list[int] = counts.tolist()
        self.slots = ids.argsort(stable=True)[: sum(self.counts)]
        self.hops: list[_Hop] = []
        for peers in axes:
            chunk, ones = -(-len(counts) // peers.size), [1] * peers.size
            outgoing = torch.cat([counts, counts.new_zeros(chunk * peers.size - len(counts))]).view(peers.size, chunk)
            incoming = peers.exchange(outgoing, ones, ones)
            sent, received = torch.stack([outgoing, incoming]).sum(2).tolist()
            held = torch.arange(chunk, device=ids.device).repeat(peers.size)
            arriving = held.repeat_interleave(incoming.flatten(), output_size=sum(received))
            self.hops.append(_Hop(peers, sent, received, arriving.argsort(stable=True)))
            counts = incoming.sum(0)
        if self.hops:
            self.counts = counts.tolist()

    def dispatch(self, by_token: Tensor) -> Tensor:
        """The row of each slot that this rank's experts serve, sorted by expert."""
        return self._onward(by_token.index_select(0, self.slots // self.choices))

    def dispatch_slots(self, by_slot: Tensor) -> Tensor:
        return self._onward(by_slot.flatten(0, 1).index_select(0, self.slots))

    def collect(self, rows: Tensor) -> Tensor:
        """The inverse of `dispatch_slots`."""
        for hop in reversed(self.hops):
            rows = torch.empty_like(rows).index_copy_(0, hop.order, rows)
            rows = hop.peers.exchange(rows, hop.received, hop.sent)
        shape = (self.tokens * self.choices, *rows.shape[1:])
        by_slot = rows.new_empty(shape) if len(rows) == shape[0] else rows.new_zeros(shape)
        return by_slot.index_copy_(0, self.slots, rows).unflatten(0, (self.tokens, self.choices))

    def segments(self, start: int = 0, stop: int | None = None) -> list[Segment]:
        """The experts that have rows in a range, with those rows counted from its start."""
        found, low, stop = [], 0, sum(self.counts) if stop is None else stop
        for expert, count in enumerate(self.counts):
            if max(low, start) < min(low + count, stop):
                found.append((expert, slice(max(low, start) - start, min(low + count, stop) - start)))
            low += count
        return found

    def batches(self, size: int) -> Iterator[tuple[slice, list[Segment]]]:
        total = sum(self.counts)
        for start in range(0, total, size):
            yield slice(start, min(start + size, total)), self.segments(start, start + size)

    def _onward(self, rows: Tensor) -> Tensor:
        for hop in self.hops:
            rows = hop.peers.exchange(rows, hop.sent, hop.received)
            rows = rows.index_select(0, hop.order)
        return rows


def multiply(rows: Tensor, weight: Tensor, segments: list[Segment], out: Tensor | None = None) -> Tensor:
    """Each row times its own expert's matrix."""
    out = rows.new_empty(len(rows), weight.shape[2]) if out is None else out
    for expert, part in segments:
        torch.mm(rows[part], weight[expert], out=out[part])
    return out


def add_outer_products(total: Tensor, left: Tensor, right: Tensor, segments: list[Segment]) -> None:
    for expert, part in segments:
        torch.addmm(total[expert], left[part].T, right[part], out=total[expert])
