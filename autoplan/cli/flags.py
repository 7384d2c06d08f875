"""The flags that commands share, and their values as people type them."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from autoplan.errors import InputError

MODEL_HELP = "A built-in name such as llama3-8b, a Hugging Face id or folder, or package.module:function."

Model = Annotated[str, typer.Argument(help=MODEL_HELP, metavar="MODEL", show_default=False)]
Mesh = Annotated[str | None, typer.Option(help="The mesh's shape, such as 8,8. The last axis is inside a node.")]
Batch = Annotated[int | None, typer.Option(help="The global batch.")]
Seq = Annotated[int | None, typer.Option(help="The sequence length.")]
Cluster = Annotated[str | None, typer.Option(help="A preset such as h100, or a TOML or JSON file.")]
Memory = Annotated[str | None, typer.Option(help="The limit per device, such as 70GiB. Default: the device's.")]
Optimizer = Annotated[str | None, typer.Option(help="adamw (default), sgd, none, or bytes of state per parameter.")]
Strategy = Annotated[str | None, typer.Option(help="auto (default), ddp, zero1, zero2, fsdp, hsdp, tp, fsdp+tp.")]
Precision = Annotated[str | None, typer.Option(help="bf16 or fp16, with fp32 weights. Default: the model's own.")]
Recompute = Annotated[str | None, typer.Option(help="auto (default), none, selective or full.")]
Pins = Annotated[list[str] | None, typer.Option("--pin", "--pins", help="PATTERN=R,S0. May be repeated.")]
TimeLimit = Annotated[float | None, typer.Option(help="Seconds after which the solver may stop. Default: 40.")]
Gap = Annotated[float | None, typer.Option(help="The share above its bound at which it may stop. Default: 0.005.")]


def mesh_shape(text: str | None) -> tuple[int, ...]:
    if text is None:
        raise InputError("Give the mesh's shape, such as --mesh 8,8.")
    sizes = re.split(r"\s*[,x\u00d7*]\s*|\s+", text.strip().lower().strip("()[]").strip().removesuffix(","))
    if not all(re.fullmatch(r"[0-9]{1,9}", size) for size in sizes):
        raise InputError(f"The mesh {text[:80]!r} is not a shape such as 8 or 8,8.")
    return tuple(map(int, sizes))


def pin_table(texts: list[str] | None) -> dict[str, str] | None:
    pins: dict[str, str] = {}
    for text in texts or ():
        pattern, _, layout = (part.strip() for part in text.rpartition("="))
        if not (pattern and layout):
            raise InputError(f"The pin {text!r} is not of the form PATTERN=R,S0.")
        if pins.setdefault(pattern, layout) != layout:
            raise InputError(f"The pin {pattern!r} is given twice, with different layouts.")
    return pins or None
