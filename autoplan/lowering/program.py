"""One rank's forward and backward, as FX modules of plain ops on local tensors and the plan's collectives."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoplan.graph import Graph, Node, map_values, on_device
from autoplan.layout import Shape
from autoplan.lowering.collectives import bind_move, wait
from autoplan.lowering.randomness import begin_draw, end_draw, stream_of
from autoplan.overlap import program_order
from autoplan.rules import Rule
from autoplan.rules.local import idle_outputs, local_args, piece_of
from autoplan.schedule import Held, Sharding, Step


@dataclass(frozen=True)
class Phase:
    """`module(groups, seed, tensors)` empties `tensors`, so that each is freed at its last use.

    It takes the pieces of `sources`, then what forward saved. It returns those of `results`, and what it saves.
    """

    module: fx.GraphModule
    sources: tuple[Node, ...]
    results: tuple[Node, ...]


@dataclass(frozen=True)
class RankProgram:
    forward: Phase
    backward: Phase


def lower(
    graph: Graph, rules: Mapping[Node, Rule], sharding: Sharding, coordinate: Shape, device: torch.device
) -> RankProgram:
    steps = program_order(graph, sharding)
    forward, backward = ([step for step in steps if step.moment.backward == phase] for phase in (False, True))
    made_later = {held for step in backward for held in step.outputs}
    saved = list(dict.fromkeys(held for step in backward for held in step.inputs if held not in made_later))
    rules = {**rules, **{rerun: rules[node] for node, rerun in graph.reruns.items()}}
    writers = [_Writer(rules, sharding, coordinate, device) for _ in range(2)]
    return RankProgram(writers[0].write(forward, [], saved), writers[1].write(backward, saved, []))


class _Writer:
    def __init__(self, rules: Mapping[Node, Rule], sharding: Sharding, coordinate: Shape, device: torch.device) -> None:
        self.rules, self.sharding, self.coordinate, self.device = rules, sharding, coordinate, device
        self.graph = fx.Graph()
        self.groups, self.seed, self.given = map(self.graph.placeholder, ("groups", "seed", "tensors"))
        self.held: dict[Held, fx.Node] = {}
        self.step: Step | None = None

    def write(self, steps: Sequence[Step], restored: Sequence[Held], saved: Sequence[Held]) -> Phase:
        sources = [step for step in steps if not step.move and not step.inputs and step.node.kind != "op"]
        results = [step for step in steps if not step.move and not step.outputs]
        for index, held in enumerate([step.outputs[0] for step in sources] + list(restored)):
            self.held[held] = self._call(operator.getitem, (self.given, index), name=held.value.name)
        self.graph.call_method("clear", (self.given,))
        for step in steps:
            self.step = step
            if step.move and step.part != "wait":
                function, args = bind_move(step.move, step.inputs[0].value.shape, self.sharding.mesh, self.coordinate)
                group = self._call(operator.getitem, (self.groups, step.move.axis), name="group")
                self.held[step.outputs[0]] = self._call(function, (self.held[step.inputs[0]], group, *args))
            if step.move and step.part != "start":
                target = (step.inputs + step.outputs)[-1]
                self.held[target] = self._call(wait, (self.held[target],))
            if not step.move and step.node.kind == "op":
                self.held.update(zip(step.outputs, self._op(step), strict=True))
        self.graph.output(([self.held[step.inputs[0]] for step in results], [self.held[held] for held in saved]))
        module = fx.GraphModule(torch.nn.Module(), self.graph)
        return Phase(module, tuple(step.node for step in sources), tuple(step.node for step in results))

    def _op(self, step: Step) -> list[fx.Node]:
        node = step.node
        rule, strategy = self.rules[node], self.sharding.strategies[node]
        piece = piece_of(node, strategy, self.sharding.mesh, self.coordinate)
        if (fills := idle_outputs(node, rule, strategy, piece)) is not None:
            return [
                self._call(torch.full, (list(shape), fill), {"dtype": value.dtype, "device": self.device})
                for value, shape, fill in zip(node.outputs, piece.outputs, fills, strict=True)
            ]
        given = (self.held[held] for held in step.inputs)
        inputs = iter([self.graph.call_method("contiguous", (x,)) for x in given] if rule.dense else given)
        args, kwargs = map_values(
            on_device((local_args(node, rule, piece), node.kwargs), self.device), lambda _: next(inputs)
        )
        if node.random_site is not None:
            stream = stream_of(node.random_site, strategy, self.coordinate)
            users_state = self._call(begin_draw, (self.device, self.seed, stream))
        result = self._call(node.target, args, kwargs, node.name)
        if node.random_site is not None:
            self._call(end_draw, (self.device, users_state))
        return [
            result if v.position is None else self._call(operator.getitem, (result, v.position)) for v in node.outputs
        ]

    def _call(self, target: Any, args: tuple[Any, ...], kwargs: Any = None, name: str | None = None) -> fx.Node:
        made = self.graph.call_function(target, args, kwargs, name=name)
        # For the comments of a printed program.
        made.meta["step"] = self.step
        return made
