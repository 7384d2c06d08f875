"""A model in which no block repeats, so that the search can fold nothing."""

from __future__ import annotations

import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
FEATURES, CLASSES = 1024, 1000


class Block(nn.Module):
    """An MLP with widths of its own, beside a projection or, if the width stays, the identity."""

    def __init__(self, width: int, inner: int, out: int, draw: random.Random) -> None:
        super().__init__()
        self.norm = draw.choice((nn.LayerNorm, nn.RMSNorm))(width)
        self.up, self.down = nn.Linear(width, inner, draw.random() < 0.5), nn.Linear(inner, out, draw.random() < 0.5)
        self.activation = draw.choice(ACTIVATIONS)()
        self.skip = nn.Identity() if width == out else nn.Linear(width, out, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.skip(x) + self.down(self.activation(self.up(self.norm(x))))


class Unrepeated(nn.Module):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        draw, width, self.blocks = random.Random(0), FEATURES, nn.Sequential()
        for inner in draw.sample(range(2048, 2048 + 64 * max(blocks, 256), 64), blocks):
            out = draw.choice((width, draw.randrange(1024, 4096, 64)))
            self.blocks.append(Block(width, inner, out, draw))
            width = out
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.blocks(x)), labels)


def unrepeated(batch: int = 65536, blocks: int = 186) -> tuple[nn.Module, tuple[Any, ...]]:
    """With 186 blocks, its graph has over 5,000 nodes."""
    with torch.device("meta"):
        model = Unrepeated(blocks).bfloat16()
    return model, (
        torch.zeros(1, FEATURES, dtype=torch.bfloat16).expand(batch, -1),
        torch.zeros(batch, dtype=torch.long),
    )
