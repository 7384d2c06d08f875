"""The forward of a parallel model: find the graph that serves this call, plan one if there is none, and run it."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoplan.capture import Call, Request, positional_names
from autoplan.capture.hooks import hook_tables
from autoplan.capture.module_state import (
    ModuleState,
    Snapshot,
    argument_tables,
    assign,
    describe,
    read_state,
    replace_tensors,
)
from autoplan.capture.structure import is_cache, unflatten
from autoplan.errors import CaptureError, Notice, RunError
from autoplan.plan import Plan
from autoplan.runtime import eager
from autoplan.runtime.control import draw_seed
from autoplan.runtime.execution import Execution, Key, Signature, Variant
from autoplan.runtime.fingerprints import shape_digest, value_digest
from autoplan.runtime.parameters import Stored
from autoplan.runtime.variants import VariantMaker

MANY_VARIANTS = 8
MOST_VARIANTS = 64


class ParallelForward:
    def __init__(self, model: nn.Module, maker: VariantMaker) -> None:
        self.model, self.maker = model, maker
        self.original: Callable[..., Any] = model.forward
        functools.update_wrapper(self, self.original, updated=())
        self.names = positional_names(self.original)
        # The most recently used comes first.
        self.variants: list[Variant] = []
        # Set once the parameters are DTensors.
        self.stored: Stored | None = None

    @property
    def plan(self) -> Plan | None:
        return self.maker.first_plan or self.maker.saved

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # Dynamo must not trace the planner.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        # A model that calls itself finds its parameters traced or gathered already.
        is_nested = {isinstance(parameter, DTensor) for parameter in self.model.parameters()} == {False}
        if is_nested or any(map(is_cache, (*args, *kwargs.values()))):
            with eager.gathered(self.model):
                return self.original(*args, **kwargs)
        call = Call.of(self.names, args, kwargs)
        call = replace(
            call, tensors={k: x.full_tensor() if isinstance(x, DTensor) else x for k, x in call.tensors.items()}
        )
        state = read_state(self.model)
        signature, sources = self._describe(call, state)
        variant = self._find(signature, sources, Request())
        is_known_to_all, seed = self._agree(call, variant)
        run = self._run(call, signature, sources, variant if is_known_to_all else None, seed)
        _refuse_shared_writes(call, run.variant)
        autocast = torch.is_autocast_enabled(self._device), torch.get_autocast_dtype(self._device)
        may_replay = len(run.variant.capture.differentiable) > 1 or not run.variant.capture.backward_of
        if run.variant.capture.assigns:
            state.tables |= hook_tables(self.model)
        then = Snapshot(state.tables) if may_replay and run.variant.capture.differentiable else None
        outputs = run.commit(functools.partial(self._replay, call, then, autocast))
        if run.variant.capture.assigns:
            changes = unflatten(run.variant.capture.assignments, outputs)["self"]
            assign(state.tables | argument_tables(args, kwargs), changes)
        return unflatten(run.variant.capture.outputs, outputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelForward:
        twin = copy.copy(self)
        memo[id(self)] = twin
        twin.model, twin.original = copy.deepcopy((self.model, self.original), memo)
        twin.maker, twin.variants = copy.copy(self.maker), []
        functools.update_wrapper(twin, twin.original, updated=())
        return twin

    @property
    def _device(self) -> str:
        return self.maker.rank.device.type

    def prepare(self, call: Call) -> Variant:
        """Plan for a call without running it."""
        return self._make(call, self._describe(call, read_state(self.model))[0], Request())

    def _describe(self, call: Call, state: ModuleState) -> tuple[Signature, dict[Key, Tensor]]:
        """All that a graph depends on but for values, and the tensors that it reads."""
        if self.stored:
            self.stored.check(state.parameters)
        autocast = torch.is_autocast_enabled(self._device) and torch.get_autocast_dtype(self._device)
        signature: Signature = [
            (f"the input {name}", (first, describe(call.tensors[name]))) for name, first in call.originals.items()
        ]
        signature += [("the mode", (torch.is_grad_enabled(), autocast)), ("an argument", call.skeleton), *state.key]
        tables = {"parameter": state.parameters, "buffer": state.buffers, "input": call.tensors}
        return signature, {(kind, name): tensor for kind, table in tables.items() for name, tensor in table.items()}

    def _find(self, signature: Signature, sources: Mapping[Key, Tensor], request: Request) -> Variant | None:
        for variant in self.variants:
            captured = variant.capture
            if (
                list(captured.assumed[: len(request.assumed)]) == list(request.assumed)
                and request.backward_of in (None, captured.backward_of)
                and variant.signature == signature
                and captured.guards_hold(sources, self.maker.rank.device)
            ):
                return variant
        return None

    def _agree(self, call: Call, variant: Variant | None) -> tuple[bool, int]:
        """One small exchange a step: that all ranks make the same call with the same graph, and the seed."""
        mode = (self.model.training, torch.is_grad_enabled())
        seed = draw_seed() if variant and variant.capture.is_random else -1
        numbers = (
            shape_digest(call, *mode),
            value_digest(call.tensors.values()),
            variant.digest if variant else -1,
            seed,
        )
        shapes, values, graphs, seeds = self.maker.control.exchange(*numbers)
        if len(set(shapes)) > 1 or len(set(values)) > 1:
            what = "shapes, settings or modes" if len(set(shapes)) > 1 else "values"
            raise RunError(
                f"The ranks called the model with different {what}. Every rank must pass the same whole batch "
                '(inputs="global"); a local batch for each rank, as a DistributedSampler gives, is not supported.'
            )
        return len(set(graphs)) == 1, seeds[0]

    def _run(
        self, call: Call, signature: Signature, sources: Mapping[Key, Tensor], variant: Variant | None, seed: int
    ) -> Execution:
        request = Request()
        while True:
            variant = variant or self._make(call, signature, request)
            if seed < 0 and variant.capture.is_random:
                seed = self.maker.control.exchange(draw_seed())[0][0]
            self._remember(variant)
            run = Execution(self.maker.rank, variant, sources, seed)
            outcomes = run.failed_check()
            if outcomes is None:
                return run
            if len(outcomes) <= len(request.assumed):
                raise CaptureError("A check on activations changes its outcome from one run of a batch to the next.")
            request = Request(assumed=outcomes)
            variant = self._find(signature, sources, request)

    def _replay(
        self, call: Call, then: Snapshot | None, autocast: Any, run: Execution, used: frozenset[str]
    ) -> Execution:
        """Run forward again, as the model was then, for a backward from other outputs."""
        assert then is not None
        sources, now = run.original_sources(), Snapshot(then.tables)
        call = replace(call, tensors={name: sources["input", name] for name in call.tensors})
        request = Request(used, run.variant.capture.assumed)
        try:
            then.restore()
            replace_tensors(then.tables, {id(run.sources[key]): sources[key] for key in run.variant.written})
            with torch.enable_grad(), torch.autocast(self._device, autocast[1]) if autocast[0] else nullcontext():
                variant = self._find(run.variant.signature, sources, request)
                if variant is None or variant.draws != run.variant.draws:
                    variant = self._make(call, run.variant.signature, request, run.variant)
        finally:
            now.restore()
        self._remember(variant)
        again = Execution(self.maker.rank, variant, sources, run.seed)
        again.sources = run.sources | {key: x for key, x in again.sources.items() if key[0] == "constant"}
        return again

    def _make(
        self, call: Call, signature: Signature, request: Request, same_draws_as: Variant | None = None
    ) -> Variant:
        is_provisional = self.maker.first_plan is None
        needs_gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(needs_gradients):
            variant = self.maker.make(self.model, self.original, call, signature, request, same_draws_as)
            if is_provisional and self.stored:
                self.stored = self.stored.moved(self.model, self.maker.layouts)
        if len(self.variants) + 1 == MANY_VARIANTS:
            changed = (new[0] for new, old in zip(signature, self.variants[0].signature, strict=False) if new != old)
            cause = next(changed, "a value that forward reads from a tensor")
            message = f"The model has been traced {MANY_VARIANTS} times, which is slow. What changed last is {cause}."
            warnings.warn(message, Notice, stacklevel=2)
        self._remember(variant)
        return variant

    def _remember(self, variant: Variant) -> None:
        self.variants = [variant, *(other for other in self.variants if other is not variant)][:MOST_VARIANTS]


def _refuse_shared_writes(call: Call, variant: Variant) -> None:
    for kind, name in variant.written:
        others = {other: x for other, x in call.tensors.items() if kind == "input" and call.originals[other] != name}
        for other, tensor in others.items():
            if tensor.untyped_storage().data_ptr() == call.tensors[name].untyped_storage().data_ptr():
                raise RunError(f"Forward writes to {name!r}, which shares memory with {other!r}. Pass a copy.")
