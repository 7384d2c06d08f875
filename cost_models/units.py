"""Quantities as people write them, to and from bytes, seconds and rates."""

import math
import re
import unicodedata
from collections.abc import Mapping

from cost_models.errors import ClusterError, quoted

_QUANTITY = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([^\d.,]*)", re.IGNORECASE | re.ASCII)
_LONGEST_QUANTITY = 64
_MOST_BYTES = 2**63

_DECIMAL = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15, "e": 1e18}
_PREFIXES = _DECIMAL | {f"{letter}i": 1024.0**power for power, letter in enumerate("kmgtpe", start=1)}


def _prefixed(prefixes: Mapping[str, float], units: tuple[str, ...], scale: float = 1.0) -> dict[str, float]:
    return {prefix + unit: factor * scale for prefix, factor in prefixes.items() for unit in units}


_SIZES = _prefixed(_PREFIXES, ("", "b", "byte", "bytes"))
_FLOP_RATES = {"": 1.0} | _prefixed(_DECIMAL, ("flops", "flop/s", "flops/s", "flop"))
_BANDWIDTHS = (
    {"": 1.0}
    | _prefixed(_PREFIXES, ("byte/s", "bytes/s"))
    | _prefixed(_PREFIXES, ("bit/s", "bits/s", "bit"), scale=1 / 8)
)
_TIMES = {"": 1.0} | _prefixed({"": 1.0, "m": 1e-3, "u": 1e-6, "μ": 1e-6, "n": 1e-9}, ("s", "sec"))


def parse_bytes(value: str | int | float) -> int:
    """A positive size in bytes, from `"70GiB"`, `"80 GB"`, `"1e9"` or a number. GB is 10^9 and GiB is 2^30."""
    size = parse_size(value)
    if size < 1:
        raise ClusterError(f"{quoted(value)} is less than one byte. Give a positive size, such as '70 GiB'.")
    return size


def parse_size(value: object) -> int:
    """Bytes, zero included."""
    size = _scaled(value, *_split(value, "size", "70 GiB"), _SIZES, "70 GiB")
    if size > _MOST_BYTES:
        raise ClusterError(f"{quoted(value)} is more than 8 EiB. Give a size such as '70 GiB'.")
    return value if isinstance(value, int) else math.floor(round(size, 3))


def parse_flop_rate(value: object) -> float:
    """Floating-point operations per second."""
    return _scaled(value, *_split(value, "compute rate", "989 TFLOPS"), _FLOP_RATES, "989 TFLOPS")


def parse_seconds(value: object) -> float:
    return _scaled(value, *_split(value, "time", "5 us"), _TIMES, "5 us")


def parse_bandwidth(value: object) -> float:
    """Bytes per second. Here letter case has a meaning: `GB/s` is bytes and `Gb/s` is bits."""
    number, unit = _split(value, "bandwidth", "50 GB/s")
    if short := re.fullmatch(r"([a-z]{0,2})(b)(/s|/sec|ps)", unit, re.IGNORECASE):
        prefix, letter, per_second = short.groups()
        # A unit typed all in one case says nothing by its case, except for the customary "gbps" and "GB/S".
        if (unit.islower() and per_second != "ps") or (unit.isupper() and per_second == "PS"):
            raise ClusterError(f"{quoted(value)} may be bits or bytes. Write 'Gb/s' for bits or 'GB/s' for bytes.")
        unit = prefix + ("byte/s" if letter == "B" else "bit/s")
    return _scaled(value, number, unit, _BANDWIDTHS, "50 GB/s")


def _split(value: object, what: str, example: str) -> tuple[float, str]:
    """The number in a quantity, and its unit without spaces."""
    if isinstance(value, float):
        return value, ""
    if isinstance(value, int) and not isinstance(value, bool):
        return float(value) if value.bit_length() < 1000 else math.inf, ""
    if isinstance(value, str) and len(value) <= _LONGEST_QUANTITY:
        # NFKC turns no-break spaces, the micro sign and full-width digits into their plain forms.
        if match := _QUANTITY.fullmatch(unicodedata.normalize("NFKC", value).strip()):
            return float(match[1]), match[2].replace(" ", "")
        if "," in value:
            raise ClusterError(f"{quoted(value)} has a comma. Use a point for decimals and no thousands separator.")
    raise ClusterError(f"{quoted(value)} is not a {what}. Write a number and a unit, such as '{example}'.")


def _scaled(value: object, number: float, unit: str, units: Mapping[str, float], example: str) -> float:
    if unit.lower() not in units:
        raise ClusterError(f"{quoted(value)} has an unknown unit. Write it like '{example}'.")
    amount = number * units[unit.lower()]
    if not math.isfinite(amount):
        raise ClusterError(f"{quoted(value)} is not a finite number. Write it like '{example}'.")
    if amount < 0:
        raise ClusterError(f"{quoted(value)} is negative. Write it like '{example}'.")
    return amount


def format_bytes(n: float) -> str:
    """`"52.3 GiB"`."""
    if abs(n) < 1023.5:
        return f"{n:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        n /= 1024
        if abs(n) < 1023.95:  # Anything more would print as 1024.0.
            return f"{n:.1f} {unit}"
    return f"{n / 1024:.1f} PiB"


def format_seconds(s: float) -> str:
    """Three significant digits, such as `"412 ms"`."""
    if abs(s) >= 99.95 or s == 0:
        return f"{s:.0f} s"
    units = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))
    scale, unit = next((pair for pair in units if abs(s) >= 0.9995 * pair[0]), units[-1])
    return f"{f'{s / scale:#.3g}'.rstrip('.')} {unit}"
