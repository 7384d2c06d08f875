"""`compile=True` gives one graph for forward and one for backward, and the same numbers."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import autoplan
from autoplan.verification import train
from tests.architectures import ARCHITECTURES
from tests.ranks import Net, assert_same, mlp, on_mesh, parallel_twin

# Inductor builds C++, which takes a minute. The other backend traces the same graphs.
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def compare_with_uncompiled(shape, backend, build, batches, loss=None, **options):
    def body(mesh):
        model = build()
        if backend != "inductor":
            torch.compiler.set_stance(force_backend=backend)
        plain = parallel_twin(model, mesh, *batches[0], **options)
        compiled = parallel_twin(model, mesh, plan=autoplan.get_plan(plain), compile=True)
        counters.clear()
        assert_same(train(compiled, batches, loss), train(plain, batches, loss))
        assert counters["stats"]["unique_graphs"] == 2 * len(compiled.forward.variants)
        assert not counters["graph_break"]

    on_mesh(shape, body)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["gpt2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("llama", "mixtral"))])
def test_an_architecture(name, backend):
    case = ARCHITECTURES[name]

    def build():
        model = case.build().train()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.2
        return model

    compare_with_uncompiled((2,), backend, build, [case.batch(step) for step in range(2)], case.loss)


@pytest.mark.parametrize("backend", BACKENDS)
def test_uneven_and_empty_pieces_buckets_buffers_and_shapes_that_depend_on_values(backend):
    def forward(m, x):
        return m.b(m.norm(m.a(x)))[x[:, 0] > 0].square().mean()

    def build():
        return Net(forward, a=mlp(*[6] * 20), norm=nn.BatchNorm1d(6), b=mlp(6, 2, 5)).double()

    batches = [((torch.randn(4, 6, dtype=torch.float64),), {})] * 2
    compare_with_uncompiled((3,), backend, build, batches, strategy="fsdp", cluster="h100")


def test_a_compiled_plan_is_costed_with_fused_kernels():
    model, x = Net(lambda m, x: m.a(x).sin().cos().exp().sum(), a=nn.Linear(512, 512)), torch.empty(2**16, 512)
    plain, fused = (autoplan.make_plan(model, (2,), (x,), cluster="h100", compile=each) for each in (False, True))
    assert fused.settings.compile
    assert fused.estimate.step_time_s < 0.95 * plain.estimate.step_time_s
