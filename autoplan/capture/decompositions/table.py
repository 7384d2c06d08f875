from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from autoplan.torch_private import decomposition

F = TypeVar("F", bound=Callable[..., Any])
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def rewrites(*overloads: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(overloads, function))
        return function

    return register


def use_torchs(*overloads: Any) -> None:
    DECOMPOSITIONS.update({overload: decomposition(overload) for overload in overloads})
