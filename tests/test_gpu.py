"""The CUDA kernels and NCCL. These skip without a GPU."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

import autoplan
from autoplan.models import load_job
from autoplan.verification import TOLERANCE, differences, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpus(body, folder, *args):
    count = min(torch.cuda.device_count(), 4)
    mp.spawn(one_rank, (count, (folder / "store").as_uri(), body, args), count)


def one_rank(rank, count, store, body, args):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store, world_size=count, rank=rank)
    body(init_device_mesh("cuda", (count,)), *args)
    dist.destroy_process_group()


def llama(dtype=torch.float32):
    job = load_job("tiny-llama", 8, 64, weights=True)
    return job.model.to("cuda", dtype), job.args[0].cuda()


def whole(model):
    return autoplan.full_state_dict(model, every_rank=True)


def train_alike(mesh, dtype, options):
    model, ids = llama(dtype)
    batches = [((ids,), {"labels": ids})] * 2
    twin = autoplan.parallelize(copy.deepcopy(model), mesh, **options)
    tolerance = TOLERANCE[torch.bfloat16 if "precision" in options else dtype]
    assert differences(train(twin, batches), train(model, batches), tolerance) == []


@pytest.mark.parametrize("strategy", ["auto", "fsdp", "tp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gpus_train_as_one_does(dtype, strategy, tmp_path):
    on_gpus(train_alike, tmp_path, dtype, {"strategy": strategy})


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"compile": True}, {"recompute": "full"}], ids=str)
def test_so_they_do_with_an_option(options, tmp_path):
    on_gpus(train_alike, tmp_path, torch.float32, options)


def scale_and_clip(mesh, fused):
    model, ids = llama()
    results = []
    for net in (autoplan.parallelize(copy.deepcopy(model), mesh, strategy="fsdp"), model):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, foreach=not fused, fused=fused)
        scaler = torch.amp.GradScaler(mesh.device_type, init_scale=1024)
        for step in range(3):
            scaler.scale(net(ids, labels=ids)).backward()
            if step == 1 and (net is model or dist.get_rank() == 0):
                gradient = net.lm_head.weight.grad
                (gradient if net is model else gradient.to_local()).fill_(torch.inf)
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append((scaler.get_scale(), whole(net)))
    assert results[0][0] == 512
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_and_clipping(fused, tmp_path):
    on_gpus(scale_and_clip, tmp_path, fused)


def initialize_and_load(mesh, folder):
    def build(device):
        torch.manual_seed(0)
        with torch.device(device):
            return torch.nn.Sequential(torch.nn.Linear(30, 50), torch.nn.BatchNorm1d(50))

    expected = whole(build("cuda"))
    torch.testing.assert_close(whole(autoplan.parallelize(build("meta"), mesh)), expected, rtol=0, atol=0)
    save_file({name: x + 1 for name, x in expected.items()}, path := folder / f"{dist.get_rank()}.safetensors")
    loaded = whole(autoplan.parallelize(build("meta"), mesh, weights=path))
    torch.testing.assert_close(loaded, {name: x + 1 for name, x in expected.items()}, rtol=0, atol=0)


def test_a_meta_model_is_initialized_or_loaded(tmp_path):
    on_gpus(initialize_and_load, tmp_path, tmp_path)


def resume(mesh, folder):
    results = []
    for strategy in ("fsdp", "tp"):
        model, ids = llama()
        autoplan.parallelize(model, mesh, (ids,), {"labels": ids}, strategy=strategy)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True)
        if strategy == "fsdp":
            autoplan.step(model, (ids,), {"labels": ids})
            optimizer.step()
            optimizer.zero_grad()
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        (dcp.save if strategy == "fsdp" else dcp.load)(state, checkpoint_id=folder / "checkpoint")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        autoplan.step(model, (ids,), {"labels": ids})
        optimizer.step()
        results.append(whole(model))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_a_checkpoint_resumes_under_another_plan(tmp_path):
    on_gpus(resume, tmp_path, tmp_path)


def test_bench_runs_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"]
    command = [*launcher, "-m", "autoplan", "bench", "tiny-llama", "--steps=3", "--json"]
    rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout)
    assert all(row["step_time_s"] > 0 and row["peak_memory_bytes"] > 0 for row in rows[:4])
