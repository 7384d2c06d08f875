"""Bytes on the fullest rank at each moment of a step, from a walk over the schedule."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from autoplan.graph import Graph, Node, Value
from autoplan.layout import Layout, replicated
from autoplan.schedule import Held, Step
from autoplan.search.costs import Machine
from autoplan.search.temporaries import runtime_bytes, temporary_bytes

Cause = Literal[
    "weights",
    "gradients",
    "optimizer state",
    "optimizer temporaries",
    "activations",
    "gathered weights",
    "buffers and inputs",
]

# The moment after the graph has ended.
OPTIMIZER_STEP = Node("optimizer step", "op", backward=True)


@dataclass(frozen=True)
class Usage:
    # The most that is held while each node runs, or its layout changes do.
    by_node: dict[Node, int]
    at_peak: dict[Cause, int]
    # What forward leaves for backward.
    kept: int = 0

    @property
    def fullest(self) -> Node:
        return max(self.by_node, key=self.by_node.__getitem__)

    @property
    def peak(self) -> int:
        return max(self.by_node.values(), default=0)


def trained_parameters(graph: Graph) -> set[Node]:
    return {node.leader for node in graph.of_kind("gradient") if node.leader and node.leader.kind == "parameter"}


def resident_bytes(machine: Machine, node: Node, layout: Layout, trained: bool) -> Counter[Cause]:
    """What a source holds from one step to the next."""
    value = node.outputs[0]
    if node.kind == "parameter":
        state = machine.optimizer.state_bytes(value, machine.local(value, layout)) if trained else 0
        # AdamW counts its steps in a scalar.
        state += 4 * (trained and machine.optimizer.copies > 0)
        return Counter({"weights": machine.nbytes(value, layout), "optimizer state": state})
    piece = 0 if layout == replicated(machine.mesh) else machine.nbytes(value, layout)
    return Counter({"buffers and inputs": value.nbytes() + piece})


def walk(graph: Graph, steps: list[Step], machine: Machine, history: list[dict[Cause, int]] | None = None) -> Usage:
    """Assumes the usual loop: gradients start as None, and the outputs are held until the step ends.

    `history`, if given, is filled with what is held at each step, and last in the optimizer's.
    """
    owner: dict[Held, Held] = {}
    last_use: dict[Held, int] = {}
    causes: dict[Held, Cause] = {}
    live: Counter[Cause] = Counter({"activations": runtime_bytes(graph)})
    trained = trained_parameters(graph)
    for index, (node, move, inputs, outputs, _, _) in enumerate(steps):
        if node.outlives_step and move is None:
            live += resident_bytes(machine, node, outputs[0].state.layout, node in trained)
        is_view = node.is_view and move is None
        for output in outputs:
            owner[output] = owner[inputs[0]] if is_view else output
            if not is_view and (move or not node.outlives_step):
                causes[output] = _cause(graph, output.value)
        stays = move is None and node.kind in ("output", "lazy output", "gradient", "update")
        stays &= not (machine.in_flight and node.kind == "gradient")
        for held in inputs + outputs:
            last_use[owner[held]] = max(last_use.get(owner[held], 0), len(steps) if stays else index)
        if stays and node.kind == "gradient" and owner[inputs[0]] in causes:
            causes[owner[inputs[0]]] = "gradients"

    kept = _kept(steps, causes, last_use, machine)
    if machine.in_flight > 1:
        live += {cause: (machine.in_flight - 1) * size for cause, size in kept.items()}

    by_node: dict[Node, int] = {}
    peak, at_peak = -1, live
    for index, (node, move, inputs, outputs, moment, part) in enumerate(steps):
        for held in outputs:
            if held in causes:
                live[causes[held]] += machine.nbytes(held.value, held.state.layout)
        scratch = machine.scratch_bytes(inputs[0].value, move) if move and part != "start" else 0
        if move is None:
            shapes = [machine.local(held.value, held.state.layout) for held in inputs]
            scratch = temporary_bytes(node, shapes, machine.steps_all_at_once)
        total = live.total() + scratch
        by_node[moment] = max(by_node.get(moment, 0), total)
        if history is not None:
            history.append({**live, "activations": live["activations"] + scratch})
        if total > peak:
            peak, at_peak = total, live + Counter[Cause]({"activations": scratch})
        for held in {owner[held] for held in inputs + outputs}:
            if last_use[held] == index and held in causes:
                live[causes[held]] -= machine.nbytes(held.value, held.state.layout)
    pieces = [step.outputs[0] for step in steps if step.node in trained and step.move is None]
    live["optimizer temporaries"] = machine.optimizer_temporaries([(held.value, held.state.layout) for held in pieces])
    by_node[OPTIMIZER_STEP] = live.total()
    if history is not None:
        history.append(dict(live))
    return Usage(by_node, dict(at_peak if peak >= live.total() else live), kept.total())


def _kept(steps: list[Step], causes: dict[Held, Cause], last_use: dict[Held, int], machine: Machine) -> Counter[Cause]:
    turn = next((index for index, step in enumerate(steps) if step.moment.backward), len(steps))
    kept: Counter[Cause] = Counter()
    for step in steps[:turn] if machine.in_flight else ():
        for held in step.outputs:
            if held in causes and turn <= last_use[held]:
                kept[causes[held]] += machine.nbytes(held.value, held.state.layout)
    return kept


def _cause(graph: Graph, value: Value) -> Cause:
    return (
        "gathered weights"
        if value in graph.weights
        else "gradients"
        if value in graph.weight_gradients
        else "activations"
    )
