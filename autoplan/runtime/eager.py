"""Runs what no plan covers, such as a call to a submodule, whole on every rank with gathered weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from autoplan.capture.module_state import read_state, replace_tensors
from autoplan.lowering.randomness import shared_draws
from autoplan.runtime.control import Control, draw_seed

_calls: list[ExitStack] = []


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Inside, a parallel model's parameters are whole, differentiable tensors. Every rank must enter."""
    tables = read_state(module).tables
    parameters = [parameter for parameter in module.parameters() if isinstance(parameter, DTensor)]
    wholes = [parameter.full_tensor() for parameter in parameters]
    with ExitStack() as stack:
        if parameters and any(part.training for part in module.modules()):
            [seeds] = Control(parameters[0].device_mesh).exchange(draw_seed())
            stack.enter_context(shared_draws(wholes[0].device, seeds[0]))
        stack.callback(replace_tensors, tables, dict(zip(map(id, wholes), parameters, strict=True)))
        replace_tensors(tables, dict(zip(map(id, parameters), wholes, strict=True)))
        yield


def allow_submodule_calls(model: nn.Module) -> None:
    for module in model.modules():
        if module is not model and next(module.parameters(), None) is not None:
            module.register_forward_pre_hook(_enter, prepend=True)
            module.register_forward_hook(_leave, always_call=True)


def _enter(module: nn.Module, _: Any) -> None:
    _calls.append(ExitStack())
    if isinstance(next(module.parameters(), None), DTensor):
        _calls[-1].enter_context(gathered(module))


def _leave(*_: Any) -> None:
    _calls.pop().close()
