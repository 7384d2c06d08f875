"""torch.distributed.checkpoint saves on one mesh, and training goes on unchanged on another or on one device."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Shard

import autoplan
from tests.ranks import Net, on_mesh, parallel_twin, ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BATCHES = torch.randint(13, (4, 6, 5), generator=torch.Generator().manual_seed(0))
# Uneven pieces, ranks with an empty one, and two axes on one dimension in either order.
PINS = {
    (2, 2): {
        "embed.weight": ["S0", "S0"],
        "up.weight": ["S0@1", "S0@0"],
        "down.weight": ["S1", "S0"],
        "gain": ["S0", "S0"],
    },
    (3,): {"embed.weight": ["S1"], "up.weight": ["S0"], "down.weight": ["R"], "gain": ["S0"]},
}


def forward(m, ids):
    hidden = m.norm(m.down(m.up(m.frozen(m.embed(ids))).tanh()).flatten(0, 1))
    return F.cross_entropy(m.head(hidden * m.gain) * m.scalar, ids.flatten())


def build(seed):
    torch.manual_seed(seed)
    model = Net(
        forward,
        embed=nn.Embedding(13, 7),
        frozen=nn.Linear(7, 7).requires_grad_(False),
        up=nn.Linear(7, 8),
        down=nn.Linear(8, 7, bias=False),
        norm=nn.BatchNorm1d(7),
        head=nn.Linear(7, 13),
        gain=nn.Parameter(torch.rand(1) + 1),
        scalar=nn.Parameter(torch.rand(()) + 1),
    )
    model.head.weight = model.embed.weight
    return model


def optimizer_of(model):
    groups = [[x for x in model.parameters() if (x.ndim > 1) == decays] for decays in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=0.01)


def run(model, optimizer, batches):
    for ids in batches:
        model(ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def started(mesh, seed, planned=True):
    model = build(seed)
    if mesh is not None:
        model = parallel_twin(model, mesh, *[(BATCHES[0],)] * planned, pins=PINS[tuple(mesh.shape)])
    return model, optimizer_of(model)


def state_of(model, optimizer, **options):
    return dict(
        zip(("model", "optimizer"), get_state_dict(model, optimizer, options=StateDictOptions(**options)), strict=True)
    )


def assert_goes_on_alike(model, optimizer):
    expected, _ = run(*started(None, 0), BATCHES)
    run(model, optimizer, BATCHES[2:])
    torch.testing.assert_close(autoplan.full_state_dict(model, every_rank=True), expected.state_dict())


def somewhere(shape, body):
    return body(None) if shape is None else on_mesh(shape, body)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By where it was made, the folder of a checkpoint after two steps."""

    def save(mesh, folder):
        model, optimizer = run(*started(mesh, 0), BATCHES[:2])
        assert mesh is None or type(model.up.weight.placements[0]) is not Shard
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)

    folders = {shape: tmp_path_factory.mktemp("checkpoint") for shape in ((2, 2), None)}
    for shape, folder in folders.items():
        somewhere(shape, lambda mesh, folder=folder: save(mesh, folder))
    return folders


@pytest.mark.parametrize(
    ("source", "target", "planned"),
    [((2, 2), (3,), True), ((2, 2), None, False), (None, (2, 2), True), ((2, 2), (2, 2), False)],
)
def test_training_resumes_anywhere_also_before_the_first_plan(source, target, planned, saved):
    def resume(mesh):
        model, optimizer = started(mesh, 1, planned)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=saved[source])
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_goes_on_alike(model, optimizer)

    somewhere(target, resume)


@ranks(2, 2)
def test_whole_state_dicts_go_in_and_out(mesh, tmp_path):
    plain, plain_optimizer = run(*started(None, 0), BATCHES[:2])
    whole = copy.deepcopy(state_of(plain, plain_optimizer))

    model, optimizer = started(mesh, 1, planned=False)
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain_optimizer.state_dict()))
    assert_goes_on_alike(model, optimizer)

    given = copy.deepcopy(whole) if dist.get_rank() == 0 else {"model": {}, "optimizer": {}}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, given["model"], options=options)
    set_optimizer_state_dict(model, optimizer, given["optimizer"], options=options)
    again = state_of(model, optimizer, full_state_dict=True)
    torch.testing.assert_close(again["model"], whole["model"])
    torch.testing.assert_close(again["optimizer"]["state"], whole["optimizer"]["state"])
    assert_goes_on_alike(model, optimizer)


@ranks(3)
def test_plain_state_dicts_are_saved_while_training_goes_on(mesh, tmp_path):
    model, optimizer = run(*started(mesh, 0, planned=False), BATCHES[:2])
    dcp.async_save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path).result()
    run(model, optimizer, BATCHES[:1])
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert list(get_model_state_dict(model)) == list(build(0).state_dict())
    assert_goes_on_alike(model, optimizer)


@ranks(2)
def test_a_part_of_the_model_loads_alone(mesh):
    model, other = parallel_twin(build(0), mesh), build(1)
    model.up.load_state_dict(other.up.state_dict())
    torch.testing.assert_close(autoplan.full_state_dict(model.up, every_rank=True), other.up.state_dict())
