"""What a module tree holds: its tensors, and the plain attributes that forward may read or write."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoplan.errors import CaptureError
from autoplan.torch_private import module_hooks, module_tables

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}
_PLAIN = (bool, int, float, str, type(None))
# These libraries' hooks only compute, so tracing them once is the same as running them on each step.
_TRACEABLE_HOOKS = ("torch.nn.utils.", "transformers.")


@dataclass(frozen=True)
class ModuleState:
    """Tensors under their first names. Tensors kept as plain attributes count as buffers."""

    parameters: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]
    # Equal for two states that trace to the same graph.
    key: list[Any]


def read_state(model: nn.Module) -> ModuleState:
    state = ModuleState({}, {}, [])
    first_names: dict[int, str] = {}
    for prefix, module in model.named_modules():
        parameters, buffers, attributes = module_tables(module)
        state.key.append((prefix, type(module), module is model or len(_foreign_hooks(module))))
        for table in (parameters, buffers, attributes):
            for key, item in table.items():
                if isinstance(item, torch.Tensor):
                    name = f"{prefix}.{key}" if prefix else key
                    first = first_names.setdefault(id(item), name)
                    if first == name:
                        (state.parameters if table is parameters else state.buffers)[name] = item
                    state.key.append((first, describe(item)))
                elif key not in _TORCH_ATTRIBUTES and is_plain(item):
                    state.key.append((key, copy.copy(item) if isinstance(item, list) else item))
    return state


def describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.requires_grad


def is_plain(item: Any) -> bool:
    return isinstance(item, _PLAIN) or (type(item) in (tuple, list) and all(isinstance(x, _PLAIN) for x in item))


def _home(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def _foreign_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in module_hooks(module) if not _home(hook).startswith("autoplan.")]


def refuse_hooks(model: nn.Module) -> None:
    found = [
        f"{name} ({getattr(hook, '__name__', type(hook).__name__)})"
        for name, module in model.named_modules()
        if module is not model
        for hook in _foreign_hooks(module)
        if not _home(hook).startswith(_TRACEABLE_HOOKS)
    ]
    if found:
        raise CaptureError(
            f"Hooks on submodules would fire once, while tracing, and not on each step: {', '.join(found[:5])}. "
            "Move their work into forward, or return what they collect. Hooks on the model itself do fire."
        )


class Snapshot:
    """The attributes of a module tree at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self.tables = [
            (name, table, dict(table)) for name, module in model.named_modules() for table in module_tables(module)
        ]
        self.containers = [
            (f"{name}.{key}".lstrip("."), item, copy.copy(item))
            for name, table, _ in self.tables
            for key, item in table.items()
            if type(item) in (list, dict, deque) and key not in _TORCH_ATTRIBUTES
        ]

    def assigned(self) -> dict[tuple[str, str], Any]:
        """What has been assigned since, by module name and attribute."""
        return {
            (name, key): item
            for name, table, before in self.tables
            for key, item in table.items()
            if key not in before or item is not before[key]
        }

    def filled(self) -> dict[str, Any]:
        """The lists and dicts whose contents have changed since."""
        return {name: item for name, item, before in self.containers if _ids(item) != _ids(before)}

    def restore(self) -> None:
        for _, item, before in self.containers:
            if _ids(item) != _ids(before):
                item.clear()
                (item.update if isinstance(item, dict) else item.extend)(before)
        for _, table, before in self.tables:
            for key in table.keys() - before.keys():
                del table[key]
            table.update(before)


def _ids(container: Any) -> list[int]:
    return [id(item) for item in (container.values() if isinstance(container, dict) else container)]


def replace_tensors(model: nn.Module, replacements: Mapping[int, torch.Tensor]) -> None:
    """Replace tensors by their ids, under every name that they have."""
    for module in model.modules():
        for table in module_tables(module):
            for key, item in table.items():
                if id(item) in replacements:
                    table[key] = replacements[id(item)]


@contextmanager
def stand_ins(model: nn.Module, replacements: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Run with other tensors in the model, and leave it exactly as it was."""
    snapshot = Snapshot(model)
    try:
        replace_tensors(model, replacements)
        yield
    finally:
        snapshot.restore()
