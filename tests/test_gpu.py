"""The CUDA kernels and NCCL. These skip without a GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh

import autoplan
from autoplan.models import load_job
from autoplan.verification import TOLERANCE, differences, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def compare_on_gpus(rank, count, store, dtype, strategy):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store, world_size=count, rank=rank)
    job = load_job("tiny-llama", 8, 64, weights=True)
    model = job.model.to("cuda", dtype)
    batches = [((job.args[0].cuda(),), {"labels": job.kwargs["labels"].cuda()})] * 2
    twin = autoplan.parallelize(copy.deepcopy(model), init_device_mesh("cuda", (count,)), strategy=strategy)
    assert differences(train(twin, batches), train(model, batches), TOLERANCE[dtype]) == []
    dist.destroy_process_group()


@pytest.mark.parametrize("strategy", ["auto", "fsdp", "tp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gpus_train_as_one_does(dtype, strategy, tmp_path):
    count = min(torch.cuda.device_count(), 4)
    mp.spawn(compare_on_gpus, (count, (tmp_path / "store").as_uri(), dtype, strategy), count)
