import contextlib
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cost_models import ClusterError, format_bytes, format_seconds, parse_bytes
from cost_models.units import parse_bandwidth, parse_flop_rate, parse_seconds


@pytest.mark.parametrize(
    ("parse", "spellings", "expected"),
    [
        (parse_bytes, ["70GiB", "70 gib", " 70\u00a0GiB ", "71680 MiB", "70Gi"], 70 * 2**30),
        (parse_bytes, ["80 GB", "80gb", "80G", "0.08 TB", "8e10", "80_000 MB", 8e10, 80 * 10**9], 80 * 10**9),
        (parse_bytes, ["4.1 MB"], 4_100_000),
        (parse_bandwidth, ["400 Gb/s", "400Gbps", "400 gbps", "400 Gbit/s", "50 GB/s", "50 GBps", "50 GB/S"], 50e9),
        (parse_flop_rate, ["989 TFLOPS", "989 tflop/s", "0.989 PFLOPs", 989e12], 989e12),
        (parse_seconds, ["5 us", "5\u00b5s", "5 \u03bcs", "0.005 ms", "5000 ns", "5e-6", 5e-6], 5e-6),
    ],
)
def test_spellings_of_one_quantity(parse, spellings, expected):
    assert [parse(spelling) for spelling in spellings] == pytest.approx([expected] * len(spellings), rel=1e-12)


@pytest.mark.parametrize(
    ("parse", "value", "cause"),
    [
        (parse_bytes, 0, "less than one byte"),
        (parse_bytes, "-1 GB", "negative"),
        (parse_bytes, math.nan, "not a finite number"),
        (parse_bytes, "1e999", "not a finite number"),
        (parse_bytes, "1e30", "more than 8 EiB"),
        (parse_bytes, True, "not a size"),
        (parse_bytes, "", "not a size"),
        (parse_bytes, "80 GB/s", "unknown unit"),
        (parse_bytes, "1,5 GB", "comma"),
        (parse_bandwidth, "400 gb/s", "bits or bytes"),
        (parse_bandwidth, "400 GBPS", "bits or bytes"),
        (parse_bandwidth, "400 GB", "unknown unit"),
    ],
)
def test_bad_quantities_name_the_cause(parse, value, cause):
    with pytest.raises(ClusterError, match=cause):
        parse(value)


def test_an_integer_too_long_to_print_is_refused():
    with pytest.raises(ClusterError, match="a huge number"):
        parse_bytes(10**5000)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text() | st.text("0123456789.e-+_, GgiBb/sup") | st.floats() | st.integers())
def test_any_input_gives_a_finite_amount_or_a_cluster_error(value):
    for parse in (parse_bytes, parse_bandwidth, parse_flop_rate, parse_seconds):
        with contextlib.suppress(ClusterError):
            assert 0 <= parse(value) < math.inf


def test_formats():
    sizes = [0, 1023, 1024, 2**20 - 1, int(52.3 * 2**30), -(2**30)]
    assert list(map(format_bytes, sizes)) == ["0 B", "1023 B", "1.0 KiB", "1.0 MiB", "52.3 GiB", "-1.0 GiB"]
    times = [0, 3.2e-9, 5e-6, 0.4123, 0.99999, 12.34, 4000]
    assert list(map(format_seconds, times)) == ["0 s", "3.20 ns", "5.00 us", "412 ms", "1.00 s", "12.3 s", "4000 s"]
