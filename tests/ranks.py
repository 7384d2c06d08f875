"""Running a test's body on real gloo ranks, and comparing a parallel model with one device."""

import copy
import functools
import itertools
import math

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import autoplan
from autoplan.launch import run_ranks
from autoplan.verification import train


def on_mesh(shape, body):
    """Each rank's result of `body(mesh)`."""
    return run_ranks(math.prod(shape), lambda: body(init_device_mesh("cpu", shape)))


def ranks(*shape):
    """Makes a test run on every rank of a mesh, which it gets in place of the `mesh` fixture."""

    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            on_mesh(shape, lambda mesh: test(**{**fixtures, "mesh": mesh}))

        return run

    return decorate


class Net(nn.Module):
    """A model from a forward function and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def assert_same(got, expected):
    """Two results of `train`. A gradient that is all rounding is judged against the largest one."""
    assert list(got) == list(expected)
    largest = max((float(x.abs().max()) for name, x in expected.items() if "gradient" in name and x.numel()), default=0)
    for name, x in expected.items():
        scale = float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0
        floor = 2e-6 * largest * (1 if "gradient" in name else 1e-3)
        torch.testing.assert_close(
            got[name],
            x,
            rtol=0,
            atol=2e-4 * scale + floor,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def parallel_twin(model, mesh, *example, **options):
    return autoplan.parallelize(copy.deepcopy(model), mesh, *example, **{"cluster": "ideal", **options})


def assert_trains_alike(model, mesh, batches, loss=None, **options):
    """`batches` are (args, kwargs). Returns the plan."""
    twin = parallel_twin(model, mesh, *batches[0], **options)
    assert_same(train(twin, batches, loss), train(copy.deepcopy(model), batches, loss))
    return autoplan.get_plan(twin)


def float_batches(*shape, steps=2):
    return [((torch.randn(shape),), {}) for _ in range(steps)]
