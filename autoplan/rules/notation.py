"""The notation of sharding rules, such as `m k+, k+ n -> m n`.

Each operand lists its dimensions. A name is a factor that may be split in all the operands that have it.
`k+` is summed over: an output that lacks it is a pending sum. `_` stays whole, and so does a number.
`(a b)` is one dimension made of two factors. `...` stands for any number of dimensions, which broadcast.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from autoplan.errors import RuleError

ELLIPSIS = "..."
WHOLE = "_"
MAX_LENGTH = 1_000_000
_TOKEN = re.compile(r"\s*(?:([()])|(\.\.\.|[A-Za-z]\w*)(\+?)|(_|[1-9]\d{0,17})(?![\w+]))", re.ASCII)

Dim = tuple[str, ...]
Operand = tuple[Dim, ...]


@dataclass(frozen=True)
class Notation:
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    summed: frozenset[str]

    def __str__(self) -> str:
        def dim(factors: Dim) -> str:
            words = " ".join(name + "+" * (name in self.summed) for name in factors)
            return words if len(factors) == 1 else f"({words})"

        sides = (", ".join(" ".join(map(dim, operand)) for operand in side) for side in (self.inputs, self.outputs))
        return " -> ".join(sides)


def is_named(factor: str) -> bool:
    return factor != WHOLE and not factor.isdigit()


@lru_cache(maxsize=4096)
def parse(text: str) -> Notation:
    if len(text) > MAX_LENGTH:
        raise RuleError(f"A rule may have at most {MAX_LENGTH:,} characters.")
    sides = text.split("->")
    if len(sides) != 2:
        raise RuleError(f"The rule {text!r} needs one '->' between its inputs and outputs, as in 'm k+, k+ n -> m n'.")
    summed: set[str] = set()
    inputs, outputs = (tuple(_operand(part, text, summed) for part in side.split(",")) for side in sides)
    for output in outputs:
        lost = {name for operand in inputs + outputs for name in _names(operand)} - _names(output) - summed
        if lost:
            name = min(lost)
            raise RuleError(
                f"In the rule {text!r}, an output lacks {name!r}. Write '{name}+' if the op sums over it, "
                "or '_' if it must stay whole."
            )
    return Notation(inputs, outputs, frozenset(summed))


def _names(operand: Operand) -> set[str]:
    return {factor for dim in operand for factor in dim if is_named(factor)}


def _operand(part: str, text: str, summed: set[str]) -> Operand:
    dims: list[Dim] = []
    group: list[str] | None = None
    part, at = part.rstrip(), 0
    while at < len(part):
        token = _TOKEN.match(part, at)
        bracket, factor = (token[1], token[2] or token[4]) if token else (None, None)
        if bracket == "(" and group is None:
            group = []
        elif bracket == ")" and group:
            dims.append(tuple(group))
            group = None
        elif factor and group is None:
            dims.append((factor,))
        elif factor and group is not None and factor != ELLIPSIS:
            group.append(factor)
        else:
            raise RuleError(f"The rule {text!r} cannot be read from {part[at:].strip()!r} on.")
        assert token is not None
        if token[3]:
            summed.add(token[2])
        at = token.end()
    if group is not None:
        raise RuleError(f"The rule {text!r} has a '(' that is not closed.")
    named = [factor for dim in dims for factor in dim if is_named(factor)]
    if len(named) != len(set(named)):
        raise RuleError(f"In the rule {text!r}, the operand {part.strip()!r} has a factor twice.")
    return tuple(dims)
