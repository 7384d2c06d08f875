"""Each change of one placement, as one collective on plain local tensors.

DTensor's `redistribute` cannot express every layout, picks its own routes, and costs more than a small collective.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoplan.layout import Layout, R, Shape, Split, Window, replicated, splits_of, window, with_placement
from autoplan.lowering.wires import InFlight, wire
from autoplan.schedule import Move, State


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
    return wire(group).all_gather(_padded(x, cut).contiguous(), cut.ranks).then(lambda pieces: _joined(pieces, cut))


def all_reduce(x: Tensor, group: Any, pending: str) -> InFlight:
    return all_reduce_in_place(x.clone(memory_format=torch.contiguous_format), group, pending)


def all_reduce_in_place(x: Tensor, group: Any, pending: str) -> InFlight:
    return wire(group).all_reduce(x.contiguous(), pending)


def reduce_scatter(x: Tensor, group: Any, pending: str, cut: Window) -> InFlight:
    return wire(group).reduce_scatter(_stacked(x, cut), pending).then(lambda piece: _trimmed(piece, cut))


def all_to_all(x: Tensor, group: Any, before: Window, after: Window) -> InFlight:
    started = wire(group).all_to_all(_stacked(_padded(x, before), after))
    return started.then(lambda pieces: _trimmed(_joined(pieces, before), after))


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
