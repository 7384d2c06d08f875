"""The forward of a model whose mesh, stages or microbatches are the plan's to choose."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autoplan.capture import Call, Capture, Request
from autoplan.capture.hooks import foreign_hooks, hook_tables
from autoplan.capture.module_state import argument_tables, assign, read_state
from autoplan.capture.structure import is_cache, unflatten
from autoplan.errors import InputError, Notice, RunError
from autoplan.graph import Node
from autoplan.pipeline.division import Homes, has_loss
from autoplan.pipeline.program import StepProgram, lower_stages
from autoplan.pipeline.residence import Residence, all_stages, move_in
from autoplan.pipeline.reuse import first_plan, later_plan
from autoplan.pipeline.run import StepRun
from autoplan.pipeline.schedules import Driver
from autoplan.pipeline.seat import Seat
from autoplan.pipeline.stock import spread_overflow, watch_clipping
from autoplan.plan import Plan
from autoplan.runtime.accumulation import Accumulation, settle
from autoplan.runtime.batch import Batch
from autoplan.runtime.control import Control, draw_seed
from autoplan.runtime.execution import Key, key_of
from autoplan.runtime.fingerprints import graph_digest
from autoplan.runtime.forward import ParallelForward
from autoplan.runtime.known import MOST_VARIANTS
from autoplan.runtime.variants import VariantMaker
from autoplan.search.planner import Planner
from autoplan.search.preparation import prepare
from autoplan.search.reuse import Precedent, size_of
from autoplan.torch_private import dtensor_like, local_tensor, without_autocast


class ArrangedForward(ParallelForward):
    """If the plan has neither stages nor microbatches, this ends up as a plain `ParallelForward` on the plan's mesh."""

    def __init__(self, model: nn.Module, maker: VariantMaker, any_shape: bool) -> None:
        super().__init__(model, maker)
        self.any_shape = any_shape
        # Set once the parameters are where the first plan wants them.
        self.seat: Seat | None = None
        self.homes: Homes | None = None
        self.residence: Residence | None = None
        self.drivers: dict[StepProgram, Driver] = {}
        # The graph of the first plan, which spares the first step a second trace.
        self.first: tuple[Any, Capture, Planner] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        is_eager = any(map(is_cache, (*args, *kwargs.values()))) or not any(map(_is_split, self.model.parameters()))
        if self.seat is None and not is_eager:
            self.arrange(Call.of(self.names, args, kwargs))
        if self.residence is None or is_eager:
            with all_stages(self.model):
                return super().__call__(*args, **kwargs)
        if torch.is_grad_enabled():
            raise RunError(
                "A model with pipeline stages trains through autoplan.step(model, args, kwargs), which runs forward "
                "and backward together. To evaluate it, call it under torch.no_grad()."
            )
        captured, outputs = self._run_stages(args, kwargs, None)
        return unflatten(captured.outputs, outputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelForward:
        twin: Any = super().__deepcopy__(memo)
        twin.residence, twin.drivers = copy.deepcopy(self.residence, memo), {}
        return twin

    def prepare(self, call: Call) -> Any:
        """Choose the first plan. The parameters follow once they are DTensors."""
        maker, batch = self.maker, self._receive(call)
        signature = self._describe(batch, read_state(self.model))[0]
        captured, planner = self._trace(batch)
        maker.first_plan = self._on_first_rank(first_plan, planner, maker.saved, self.any_shape)
        self.first = signature, captured, planner

    def install(self) -> None:
        super().install()
        if self.maker.first_plan:
            self._move_in()

    def arrange(self, call: Call) -> None:
        if self.seat is None:
            self.prepare(call)
            with torch.inference_mode(False):
                self._move_in()

    def takes_steps(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Whether the plan has stages or microbatches. If there is none yet, this call gets the first."""
        self.arrange(Call.of(self.names, args, kwargs))
        return self.plan is not None and self.plan.pipeline is not None

    def step(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], scale: Any) -> Tensor:
        if not torch.is_grad_enabled():
            raise RunError("autoplan.step computes gradients, so it cannot be called under torch.no_grad().")
        if foreign_hooks(self.model):
            raise RunError("With stages or microbatches, hooks on the model would not fire. Call them around the step.")
        captured, outputs = self._run_stages(args, kwargs, scale)
        return outputs[min(captured.backward_of)]

    def _move_in(self) -> None:
        maker, plan = self.maker, self.maker.first_plan
        assert plan is not None and self.first is not None
        mesh, homes = maker.rank.mesh, Homes.of(plan)
        if plan.mesh.shape != maker.rank.shape:
            mesh = DeviceMesh(mesh.device_type, mesh.mesh.view(plan.mesh.shape))
            # Its planner is for the mesh of one axis.
            signature, captured, planner = self.first
            target = replace(maker.target, mesh=plan.mesh)
            self.first = signature, captured, replace(planner, target=target)
            self.maker = replace(maker, control=Control(mesh), target=target)
        self.seat, self.homes = Seat(mesh, homes.arrangement), homes
        self.stored = move_in(self.model, maker.rank, self.seat, homes)
        self.maker = replace(self.maker, rank=self.seat.whole, saved=None)
        self.accumulation = Accumulation(self.seat.whole)
        if homes.arrangement.axis is not None:
            self.residence = Residence(self.model, self.seat, homes)
            watch_clipping()
        else:
            self.maker.layouts = dict(homes.layouts)
        if plan.pipeline is None:
            self.maker.precedents, self.first = (Precedent(plan, size_of(self.first[2].graph)),), None

    def _run_stages(self, args: Any, kwargs: Any, scale: Any) -> tuple[Capture, dict[str, Tensor]]:
        assert self.seat is not None and self.homes is not None
        batch = self._receive(Call.of(self.names, args, kwargs))
        with self.with_shells():
            program, sources, seed = self._program(batch)
        sources |= {("constant", label): tensor for label, tensor in program.capture.constants.items()}
        for node in program.capture.graph.of_kind("tangent"):
            factor = torch.as_tensor(1.0 if scale is None else scale, device=self.seat.rank.device).detach()
            sources[key_of(node)] = factor.to(node.outputs[0].dtype).reshape(node.outputs[0].shape)
        with torch.no_grad(), without_autocast():
            run = StepRun(program, self.seat, self.homes, sources, seed)
            self.drivers[program].drive(run)
            results, gradients = run.results(), run.gradients()
            _refuse_wrong_branch(results, program.capture)
            if scale is not None and self.seat.ranks > 1:
                spread_overflow(list(gradients.values()), self.seat)
            self._write_back(results, sources)
        settle(self.model.parameters())
        for name in list(gradients):
            sources["parameter", name].backward(dtensor_like(sources["parameter", name], gradients.pop(name)))
        if taken := {sources[key_of(node.leader)]: x for node, x in results.items() if node.kind == "gradient"}:
            torch.autograd.backward(list(taken), [x.to(source.device) for source, x in taken.items()])
        outputs = {
            node.label: _own_rows(batch, program.capture, node, x)
            for node, x in results.items()
            if node.kind.endswith("output")
        }
        if program.capture.assigns:
            tables = read_state(self.model).tables | hook_tables(self.model) | argument_tables(args, kwargs)
            assign(tables, unflatten(program.capture.assignments, outputs)["self"])
        return program.capture, outputs

    def _program(self, batch: Batch) -> tuple[StepProgram, dict[Key, Tensor], int]:
        signature, sources = self._describe(batch, read_state(self.model))
        sources |= {("input", name): tensor for name, tensor in batch.whole_call().tensors.items()}
        alike = (program for program in self.drivers if program.signature == signature)
        program = next((each for each in alike if each.capture.guards_hold(sources, batch.rank.device)), None)
        is_known_to_all, seed = self._agree(batch, program)  # type: ignore[arg-type]
        if program is None or not is_known_to_all:
            program = self._make_program(batch)
        if seed < 0 and program.capture.is_random:
            seed = self.maker.control.exchange(draw_seed())[0][0]
        return program, sources, seed

    def _make_program(self, batch: Batch) -> StepProgram:
        maker, seat = self.maker, self.seat
        assert seat is not None and self.homes is not None and maker.first_plan is not None
        if self.residence:
            for trained in maker.control.on_every_rank(self.residence.trained, lambda found: found)[1]:
                self.residence.follow(trained)
        signature, sources = self._describe(batch, read_state(self.model))
        first, self.first = self.first, None
        is_same = bool(
            first
            and first[0] == signature
            and not batch.arrival.layouts
            and first[1].guards_hold(sources, batch.rank.device)
        )
        captured, planner = first[1:] if first and all(maker.control.exchange(is_same)[0]) else self._trace(batch)
        _refuse_unreachable(batch, captured)
        plan = maker.first_plan
        if plan.program.fingerprint != captured.graph.fingerprint:
            plan = self._on_first_rank(later_plan, planner, plan)
        lowered, _ = maker.control.on_every_rank(
            lambda: lower_stages(planner.analysis, plan, seat, maker.options.compile)
        )
        program = StepProgram(signature, graph_digest(captured), captured, *lowered)
        self.drivers = dict([(program, Driver(program, seat)), *self.drivers.items()][:MOST_VARIANTS])
        return program

    def _trace(self, batch: Batch) -> tuple[Capture, Planner]:
        maker, call, with_gradients = self.maker, batch.whole_call(), torch.is_grad_enabled()
        # A later call need not have all that the pins name.
        layouts = dict.fromkeys(self.homes.layouts, maker.rank.whole) if self.homes else {}
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
            traced, digests = maker.control.on_every_rank(
                lambda: prepare(
                    self.model, self.original, call, maker.target, maker.options, Request(), layouts, batch.arrival
                ),
                lambda prepared: graph_digest(prepared[0]),
            )
        if len(set(digests)) > 1:
            raise RunError("The ranks traced different graphs. Each must hold the same model, with the same settings.")
        return traced

    def _on_first_rank(self, search: Any, *arguments: Any) -> Plan:
        plan, notice = self.maker.control.on_first_rank(lambda: search(*arguments))
        if notice:
            warnings.warn(notice, Notice, stacklevel=2)
        return plan

    def with_shells(self) -> AbstractContextManager[None]:
        return self.residence.with_shells() if self.residence else nullcontext()

    def _write_back(self, results: Mapping[Node, Tensor], sources: Mapping[Key, Tensor]) -> None:
        assert self.seat is not None and self.homes is not None
        for node, whole in results.items():
            if node.kind == "update" and (key := key_of(node.leader))[0] != "parameter":
                sources[key].copy_(whole)
            elif node.kind == "update" and self.seat.index in self.homes.ranks(key[1]):
                local_tensor(sources[key]).copy_(self.seat.rank.piece(whole, self.homes.layouts[key[1]]))  # type: ignore[arg-type]


def _is_split(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor)


def _own_rows(batch: Batch, captured: Capture, node: Node, whole: Tensor) -> Tensor:
    """With local inputs, each rank gets its own rows back."""
    rows = captured.rows.get(node.label)
    if rows is None:
        return whole
    return batch.move_rows(
        batch.rank.piece(whole.view_as(whole), rows.layout), node.inputs[0].shape, rows, to_owners=True
    )


def _refuse_unreachable(batch: Batch, captured: Capture) -> None:
    if torch.is_grad_enabled() and not has_loss(captured.graph):
        raise InputError("The model returns no scalar loss that needs a gradient. Pass it labels, or set `loss`.")
    for node in captured.graph.of_kind("gradient", "update"):
        kind, name = key_of(node.leader)
        if kind == "input" and (name in batch.arrival.layouts or name in batch.copied):
            raise RunError(
                f"With stages or microbatches, {name!r} is gathered from the ranks, so it can neither be written to "
                "nor get a gradient. Pass every rank the whole of it."
            )


def _refuse_wrong_branch(results: Mapping[Node, Tensor], captured: Capture) -> None:
    if tuple(bool(outcome) for node, outcome in results.items() if node.kind == "check") != captured.assumed:
        raise RunError(
            "The model branches on the values of activations, and went another way than when it was traced. A model "
            "with pipeline stages cannot follow that."
        )
