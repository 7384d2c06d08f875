import pytest
import torch
import torch.nn.functional as F

from autoplan.ops import attention_dropout, attention_kernels, keep_mask

MASKS = {
    "none": lambda: None,
    "with an empty row": lambda: (torch.rand(2, 1, 5, 7) < 0.7).index_fill_(2, torch.tensor(1), False),
    "learned": lambda: torch.randn(1, 4, 5, 7, dtype=torch.float64, requires_grad=True),
}


@pytest.mark.parametrize(("name", "causal"), [*((name, False) for name in MASKS), ("none", True)])
def test_attention_with_dropout_is_torchs_given_the_same_mask(name, causal, monkeypatch):
    q, k, v = (torch.randn(2, *size, 3, dtype=torch.float64, requires_grad=True) for size in ((4, 5), (2, 7), (2, 7)))
    mask, dropped, grad = MASKS[name](), torch.rand(2, 4, 5, 7) < 0.3, torch.randn(2, 4, 5, 3, dtype=torch.float64)
    monkeypatch.setattr(attention_dropout, "_dropped", lambda *_: dropped)
    identity = torch.eye(7, dtype=torch.float64).expand(2, 2, 7, 7)
    weights = F.scaled_dot_product_attention(q, k, identity, mask, is_causal=causal, enable_gqa=True)
    expected = (weights * ~dropped / 0.7) @ v.repeat_interleave(2, 1)
    leaves = [q, k, v, *[mask] * (name == "learned")]
    with torch.no_grad():
        out = attention_dropout.forward(q, k, v, mask, causal, None, 0.3, 0)
        gradients = attention_dropout.backward(grad, q, k, v, mask, causal, None, 0.3, name == "learned", 0)
    torch.testing.assert_close((out, gradients), (expected, torch.autograd.grad(expected, leaves, grad)))


@pytest.mark.parametrize("keep", [0.0, 0.005, 0.1, 0.9, 1.0])
def test_a_mask_keeps_its_share_at_every_place_in_a_draw(keep):
    mask = keep_mask([100_001, 4], keep, device=torch.device("cpu"))
    torch.testing.assert_close(
        mask.float().mean(0), torch.full((4,), keep), rtol=0, atol=0.015 * min(keep, 1 - keep) ** 0.5
    )


@pytest.mark.parametrize("length", [127, 128, 201])
@pytest.mark.parametrize("heads_innermost", [False, True])
def test_causal_attention_in_halves_is_torchs(length, heads_innermost):
    def tensor(heads):
        x = torch.randn(2, length, heads, 8, dtype=torch.float64).transpose(1, 2)
        return (x if heads_innermost else x.contiguous()).requires_grad_()

    q, k, v, grad = map(tensor, (4, 2, 2, 4))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    with torch.no_grad():
        out, lse = attention_kernels.forward(q, k, v, None, True, 0.3, 0.0)
        gradients = attention_kernels.backward(grad, q, k, v, out, lse, None, True, 0.3, 0.0, False)
    torch.testing.assert_close((out, gradients), (expected, torch.autograd.grad(expected, (q, k, v), grad)))
