"""The calls that initialize a model, in the order in which its constructors would have made them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

# Of each group, a module's first method that needs no argument is called.
RESETS = ("reset_parameters", "_reset_parameters")
MODEL_WIDE = ("init_weights", "initialize_weights", "_init_weights")


class Initializer(NamedTuple):
    module: nn.Module
    method: str
    run: Callable[[], object]
    # The modules that had weights of their own when it would have run, and were tied to others' only later.
    untied: Sequence[nn.Module]


def initializers(model: nn.Module) -> Iterator[Initializer]:
    for module in _children_first(model, set(), lambda _: True):
        if reset := _first_method(module, RESETS):
            yield Initializer(module, reset, partial(_reset, module, reset), [module])
        # Hugging Face's `init_weights` would skip what it has flagged as done, and tie weights anew.
        if not is_hugging_face(module) and (method := _first_method(module, MODEL_WIDE)):
            yield Initializer(module, method, getattr(module, method), [])
        elif _has_visitor(module):
            visit: Any = module._init_weights
            for part in _children_first(module, set(), lambda child: not is_hugging_face(child)):
                untied = list(part.modules()) if is_hugging_face(module) else [part]
                yield Initializer(part, "_init_weights", partial(visit, part), untied)


def _reset(module: nn.Module, method: str) -> None:
    """What is written to a parametrized weight, as under weight norm, goes back to the tensors that it is made of."""
    names = list(getattr(module, "parametrizations", ())) if parametrize.is_parametrized(module) else []
    with parametrize.cached():
        getattr(module, method)()
        written = {name: getattr(module, name) for name in names}
    for name, tensor in written.items():
        setattr(module, name, tensor)


def is_hugging_face(module: nn.Module) -> bool:
    # A model of theirs cannot exist unless the package is imported.
    utilities = sys.modules.get("transformers.modeling_utils")
    return utilities is not None and isinstance(module, utilities.PreTrainedModel)


def _children_first(module: nn.Module, seen: set[int], enter: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    seen.add(id(module))
    for child in module.children():
        if id(child) not in seen and enter(child):
            yield from _children_first(child, seen, enter)
    yield module


def _first_method(module: nn.Module, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if _accepts(getattr(module, name, None))), None)


def _has_visitor(module: nn.Module) -> bool:
    """Whether it has an `_init_weights(module)`, as is passed to `Module.apply`."""
    return _accepts(getattr(module, "_init_weights", None), module)


def _accepts(method: Any, *args: Any) -> bool:
    try:
        inspect.signature(method).bind(*args)
    except (TypeError, ValueError):
        return False
    return not isinstance(method, nn.Module)
