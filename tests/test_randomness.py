import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.ranks import Net, on_mesh, parallel_twin, ranks


def seed_each_rank(differently):
    torch.manual_seed(dist.get_rank() if differently else 7)


@pytest.mark.parametrize("differently", [False, True])
@pytest.mark.parametrize("layout", [["R", "R"], ["S0", "R"], ["S0", "S1"]])
def test_replicas_share_a_mask_and_shards_do_not(layout, differently):
    def body(mesh):
        model = Net(lambda m, x: m.drop(m.weight * x), drop=nn.Dropout(0.5), weight=nn.Parameter(torch.ones(64, 64)))
        twin = parallel_twin(model, mesh, pins={"weight": layout, "drop": layout})
        seed_each_rank(differently)
        first, second = twin(torch.ones(())), twin(torch.ones(()))
        first.sum().backward()
        return first.detach(), second.detach(), twin.weight.grad.full_tensor()

    results = on_mesh((2, 2), body)
    first, second, gradient = results[0]
    assert all(torch.equal(result[0], first) for result in results)
    assert torch.equal(gradient, first)
    assert set(first.unique().tolist()) == {0, 2}
    blocks = [block for rows in first.chunk(2) for block in rows.chunk(2, 1)] + [second[:32, :32]]
    for index, block in enumerate(blocks):
        assert all(0.4 < (block == other).float().mean() < 0.6 for other in blocks[:index])


def attend(m, x):
    q = m.project(x).unflatten(-1, (4, 4)).transpose(1, 2)
    return F.dropout(F.scaled_dot_product_attention(q, q, q, dropout_p=0.3, is_causal=True), 0.2).sin()


FORWARDS = {
    "plain": lambda m, x: (attend(m, x).sum(), x),
    "checkpointed": lambda m, x: (checkpoint(attend, m, x, use_reentrant=False).sum(), x),
    "replayed": lambda m, x: ((y := attend(m, x)).sum(), y * torch.randn_like(y)),
}


@pytest.mark.parametrize("name", FORWARDS)
@ranks(2, 2)
def test_backward_uses_the_masks_of_forward(name, mesh):
    """With the seed fixed the model is a smooth function, so its gradient must match a finite difference."""
    twin = parallel_twin(Net(FORWARDS[name], project=nn.Linear(16, 16)).double(), mesh)
    x, direction = torch.randn(2, 2, 6, 16, dtype=torch.float64)

    def loss(at):
        seed_each_rank(differently=True)
        first, second = twin(at)
        return first + second.sum() * (name == "replayed")

    loss(x.requires_grad_()).backward()
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert (x.grad * direction).sum().item() == pytest.approx(slope.item(), rel=1e-6)


@ranks(2)
def test_the_first_ranks_seed_decides_the_masks(mesh):
    twin = parallel_twin(nn.Sequential(nn.Linear(8, 64), nn.Dropout()), mesh)
    x, outputs = torch.randn(8, 8), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(twin(x))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
