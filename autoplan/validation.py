"""Pydantic's errors, in the user's words."""

from __future__ import annotations

import difflib
from typing import Any

from pydantic import BaseModel, ValidationError

from autoplan.report.text import printable

MOST_PROBLEMS = 8


def describe_problems(error: ValidationError, model: type[BaseModel]) -> str:
    lines = []
    for problem in error.errors()[:MOST_PROBLEMS]:
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            known = _fields_at(model, problem["loc"][:-1])
            close = difflib.get_close_matches(str(problem["loc"][-1]).lower(), known, n=1)
            message = f"unknown; did you mean {close[0]!r}?" if close else f"unknown; use {', '.join(known)}"
        elif problem["type"] not in ("missing", "value_error") and isinstance(problem["input"], (str, int, float)):
            message += f", not {repr(problem['input'])[:60]}"
        lines.append(printable(f"  {'.'.join(map(str, problem['loc']))[:200]}: {message[:400]}"))
    if error.error_count() > MOST_PROBLEMS:
        lines.append(f"  and {error.error_count() - MOST_PROBLEMS} more")
    return "\n".join(lines)


def _fields_at(model: Any, path: tuple[Any, ...]) -> list[str]:
    for key in path:
        model = model.model_fields[key].annotation if isinstance(key, str) else model.__args__[0]
    return list(model.model_fields)
