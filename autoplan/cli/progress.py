"""Shows a terminal that a command is at work."""

from contextlib import AbstractContextManager

from rich.console import Console


def working(what: str) -> AbstractContextManager[object]:
    return Console(stderr=True).status(what)
