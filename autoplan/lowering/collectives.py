"""Each change of one placement, as one collective on plain local tensors.

DTensor's `redistribute` cannot express every layout, picks its own routes, and costs more than a small collective.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autoplan.layout import MAX, Layout, R, Shape, Split, Window, replicated, splits_of, window, with_placement
from autoplan.schedule import Move, State


class InFlight(NamedTuple):
    """A collective that has started. `work` keeps what is being sent alive."""

    work: Any
    result: Callable[[], Tensor]


def wait(started: InFlight) -> Tensor:
    if started.work is not None:
        started.work.wait()
    return started.result()


def take_slice(x: Tensor, group: Any, cut: Window) -> InFlight:
    # A copy, so that the whole can be freed.
    piece = _factored(x, cut, cut.size).narrow(cut.dim + 1, cut.start, cut.length)
    piece = piece.clone(memory_format=torch.contiguous_format)
    return InFlight(None, lambda: _flat(piece, cut))


def all_gather(x: Tensor, group: Any, cut: Window) -> InFlight:
    sent = _padded(x, cut).contiguous()
    received = sent.new_empty(cut.ranks, *sent.shape)
    work = dist.all_gather_single(_as_bytes(received), _as_bytes(sent), group=group, async_op=True)
    return InFlight(work, lambda: _joined(received, cut))


def all_reduce(x: Tensor, group: Any, pending: str) -> InFlight:
    total = x.clone(memory_format=torch.contiguous_format)
    return InFlight(dist.all_reduce(total, _reduction(pending), group=group, async_op=True), lambda: total)


def reduce_scatter(x: Tensor, group: Any, pending: str, cut: Window) -> InFlight:
    sent = _stacked(x, cut)
    received = sent.new_empty(sent.shape[1:])
    numbers = _as_numbers(received), _as_numbers(sent)
    work = dist.reduce_scatter_single(*numbers, _reduction(pending), group=group, async_op=True)
    return InFlight(work, lambda: _trimmed(received, cut))


def all_to_all(x: Tensor, group: Any, before: Window, after: Window) -> InFlight:
    sent = _stacked(_padded(x, before), after)
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(_as_bytes(received), _as_bytes(sent), group=group, async_op=True)
    return InFlight(work, lambda: _trimmed(_joined(received, before), after))


def bind_move(move: Move, shape: Shape, mesh: Shape, coordinate: Shape) -> tuple[Callable[..., InFlight], list[Any]]:
    """The function that starts a move on one rank, and its arguments after the tensor and the group."""
    functions: dict[str, Callable[..., InFlight]] = {
        "slice": take_slice,
        "all_gather": all_gather,
        "all_reduce": all_reduce,
        "reduce_scatter": reduce_scatter,
        "all_to_all": all_to_all,
    }
    axis = move.axis
    ends = [state.layout for state in move if state.layout[axis] != R]
    args = [window(shape, x, axis, mesh, coordinate) if isinstance(x[axis], Split) else x[axis] for x in ends]
    return functions[move.kind], args


def moves_through_whole(source: Layout, target: Layout, mesh: Shape) -> list[Move]:
    """A route that always exists, for what happens outside the step: gather everything, then slice."""

    def to_whole(layout: Layout) -> list[Layout]:
        pending = [axis for axis, placement in enumerate(layout) if isinstance(placement, str) and placement != R]
        path = [layout]
        for axis in pending + [axis for _, axis in reversed(splits_of(layout))]:
            path.append(with_placement(path[-1], axis, R))
        assert path[-1] == replicated(mesh)
        return path

    path = to_whole(source)[:-1] + to_whole(target)[::-1] if source != target else []
    return [Move(State(False, before), State(False, after)) for before, after in itertools.pairwise(path)]


def _reduction(pending: str) -> Any:
    return dist.ReduceOp.MAX if pending == MAX else dist.ReduceOp.SUM


def _as_bytes(x: Tensor) -> Tensor:
    """Backends move bytes of any type."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _as_numbers(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).view(-1)


def _factored(x: Tensor, cut: Window, length: int) -> Tensor:
    return x.unflatten(cut.dim, (cut.outer, length, cut.inner))


def _flat(x: Tensor, cut: Window) -> Tensor:
    return x.flatten(cut.dim, cut.dim + 2)


def _resized(x: Tensor, cut: Window, old: int, new: int) -> Tensor:
    """Pad the factor that is cut with zeros, or drop its end."""
    if old == new:
        return x
    x = _factored(x, cut, old)
    if new < old:
        return _flat(x.narrow(cut.dim + 1, 0, new), cut).contiguous()
    zeros = x.new_zeros(*x.shape[: cut.dim + 1], new - old, *x.shape[cut.dim + 2 :])
    return _flat(torch.cat([x, zeros], cut.dim + 1), cut)


def _padded(piece: Tensor, cut: Window) -> Tensor:
    return _resized(piece, cut, cut.length, cut.chunk)


def _trimmed(piece: Tensor, cut: Window) -> Tensor:
    return _resized(piece, cut, cut.chunk, cut.length)


def _stacked(x: Tensor, cut: Window) -> Tensor:
    """Every rank's padded piece, along a new first dimension."""
    x = _resized(x, cut, cut.size, cut.ranks * cut.chunk).unflatten(
        cut.dim, (cut.outer, cut.ranks, cut.chunk * cut.inner)
    )
    return x.movedim(cut.dim + 1, 0).contiguous().flatten(cut.dim + 1, cut.dim + 2)


def _joined(pieces: Tensor, cut: Window) -> Tensor:
    x = pieces.unflatten(cut.dim + 1, (cut.outer, cut.chunk * cut.inner)).movedim(0, cut.dim + 1)
    return _resized(_flat(x.contiguous(), cut), cut, cut.ranks * cut.chunk, cut.size)
