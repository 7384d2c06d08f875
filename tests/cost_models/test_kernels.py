from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cost_models import PRESETS, Attention, Matmul, Streaming, kernel_time, load_cluster, with_overrides

SIZES = st.integers(0, 300) | st.integers(0, 100_000)
DTYPES = st.sampled_from(["bfloat16", "float16", "float32", "float64", "int64"])
MATMULS = st.builds(Matmul, SIZES, SIZES, SIZES, SIZES, DTYPES)
ATTENTIONS = st.builds(Attention, *[SIZES] * 6, st.booleans(), st.booleans(), DTYPES)
ATTENTION = Attention(2, 8, 2, 1024, 1024, 64, causal=False, backward=False, dtype="bfloat16")


def test_flops():
    assert Matmul(2, 3, 5, 7, "float32").flops == 420
    assert ATTENTION.flops == 2**32
    assert replace(ATTENTION, causal=True).flops == 2**31
    assert replace(ATTENTION, backward=True).flops == 2.5 * 2**32


@pytest.mark.parametrize(
    ("dtype", "peak"), [("bfloat16", 2e14), ("float16", 1e14), ("float32", 2e13), ("float64", 1e13), ("int8", 2e13)]
)
def test_a_matmul_pays_for_whole_tiles_at_its_dtypes_rate(lab, dtype, peak):
    assert kernel_time(lab, Matmul(3, 65, 1000, 512, dtype)) == pytest.approx(4e-6 + 6 * 128 * 1024 * 512 / (peak / 2))


def test_a_thin_matmul_is_bound_by_reading_its_weight(lab):
    cluster = with_overrides(lab, {"kernels": {"operand_passes": 1, "tile": 1}})
    assert kernel_time(cluster, Matmul(1, 1, 10**4, 10**4, "bfloat16")) == pytest.approx(4e-6 + 2e8 / 1e12, rel=1e-3)


def test_attention_and_streaming(lab):
    assert kernel_time(lab, ATTENTION) == pytest.approx(8e-6 + 2**32 / 1e14)
    assert kernel_time(lab, replace(ATTENTION, causal=True)) == pytest.approx(8e-6 + 2**31 / 1e14)
    assert kernel_time(lab, replace(ATTENTION, backward=True)) == pytest.approx(8e-6 + 2.5 * 2**32 / 5e13)
    assert kernel_time(lab, Streaming(10**9)) == pytest.approx(4e-6 + 1e-3)


def test_one_head_cannot_fill_a_gpu():
    many = Attention(1, 64, 64, 2048, 2048, 128, causal=True, backward=False, dtype="bfloat16")
    cluster = with_overrides(load_cluster("h100"), {"kernels": {"launch_time": 0}})
    assert kernel_time(cluster, replace(many, heads=1, kv_heads=1)) > 4 * kernel_time(cluster, many) / 64


@settings(derandomize=True, deadline=None)
@given(MATMULS | ATTENTIONS)
def test_ideal_runs_every_shape_at_the_peak(kernel):
    assert kernel_time(load_cluster("ideal"), kernel) == pytest.approx(kernel.flops / 1e15, rel=1e-12, abs=0)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(PRESETS), MATMULS | ATTENTIONS | st.builds(Streaming, SIZES))
def test_a_smaller_kernel_is_never_slower(preset, kernel):
    cluster = load_cluster(preset)
    for name in (field.name for field in fields(kernel) if field.type is int):
        size = getattr(kernel, name)
        for smaller in (0, size // 2, max(size - 1, 0)):
            assert 0 <= kernel_time(cluster, replace(kernel, **{name: smaller})) <= kernel_time(cluster, kernel)


@pytest.mark.parametrize(("length", "share"), [(256, 1), (512, 1), (1024, 0.75), (4096, 0.5625)])
def test_causal_attention_skips_only_whole_blocks(length, share):
    cpu = with_overrides(load_cluster("cpu"), {"kernels": {"launch_time": 0, "operand_passes": 0, "causal_block": 512}})
    full = Attention(2, 8, 8, length, length, 64, False, False, "float32")
    assert kernel_time(cpu, replace(full, causal=True)) == pytest.approx(share * kernel_time(cpu, full))
