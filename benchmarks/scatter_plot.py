"""Predicted against measured seconds on log axes, as an SVG file."""

import itertools
import math
from collections.abc import Mapping, Sequence
from html import escape

_LEFT, _TOP, _SIDE = 64, 40, 420
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")


def scatter_plot(title: str, series: Mapping[str, Sequence[tuple[float, float]]], tolerance: float) -> str:
    """Each point is (measured, predicted). A band marks errors within `tolerance`."""
    values = [value for points in series.values() for point in points for value in point]
    low, high = min(values) / 1.3, max(values) * 1.3
    right, bottom = _LEFT + _SIDE, _TOP + _SIDE

    def place(measured: float, predicted: float) -> tuple[float, float]:
        x, y = (_SIDE * math.log(value / low) / math.log(high / low) for value in (measured, predicted))
        return round(_LEFT + x, 1), round(bottom - y, 1)

    def text(x: float, y: float, words: str, anchor: str = "middle", turn: int = 0) -> str:
        return f'<text transform="translate({x},{y}) rotate({turn})" text-anchor="{anchor}">{escape(words)}</text>'

    over, under = 1 + tolerance, 1 - tolerance
    band = [(low, low), (low, low * over), (high / over, high), (high, high), (high, high * under), (low / under, low)]
    parts = [
        f'<rect width="{right + 20}" height="{bottom + 50}" fill="white"/>',
        '<polygon points="{}" fill="#e4e4e4"/>'.format(" ".join("{},{}".format(*place(*corner)) for corner in band)),
        f'<path d="M{_LEFT},{bottom}L{right},{_TOP}H{_LEFT}V{bottom}H{right}V{_TOP}" fill="none" stroke="#777"/>',
        text(_LEFT + _SIDE / 2, 24, title),
        text(_LEFT + _SIDE / 2, bottom + 40, "measured by others, seconds"),
        text(20, _TOP + _SIDE / 2, "predicted, seconds", turn=-90),
        text(right - 10, bottom - 12, f"grey band: within {tolerance:.0%}", "end"),
    ]
    for tick in (digit * 10.0**power for power in range(-3, 5) for digit in (1, 3)):
        if low < tick < high:
            x, y = place(tick, tick)
            parts.append(f'<path d="M{x},{bottom}v5M{_LEFT},{y}h-5" stroke="#777"/>')
            parts += [text(x, bottom + 19, f"{tick:g}"), text(_LEFT - 8, y + 4, f"{tick:g}", "end")]
    for line, ((name, points), color) in enumerate(zip(series.items(), itertools.cycle(_COLORS)), start=1):
        centres = [*itertools.starmap(place, points), (_LEFT + 16, _TOP + 18 * line)]
        dots = "".join(f'<circle cx="{x}" cy="{y}" r="3"/>' for x, y in centres)
        parts += [
            f'<g fill="{color}" fill-opacity="0.75">{dots}</g>',
            text(_LEFT + 26, _TOP + 18 * line + 4, f"{name} ({len(points)})", "start"),
        ]
    size = f'width="{right + 20}" height="{bottom + 50}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
