"""How long `autoplan plan` takes for Hugging Face's Llama-3 8B, beside a process that only traces it with `make_fx`.

Usage: python benchmarks/planning.py
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from autoplan import Plan
from cost_models import format_bytes

BATCH, LENGTH = 16, 8192
# The shape that Meta published.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": LENGTH,
    "dtype": "bfloat16",
}


def trace(folder: str) -> None:
    import torch
    import transformers
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        ids = torch.zeros(BATCH, LENGTH, dtype=torch.long)

    def step(state: dict[str, torch.Tensor], ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        loss = torch.func.functional_call(model, state, (ids,), {"labels": ids, "use_cache": False}).loss
        return torch.autograd.grad(loss, [tensor for tensor in state.values() if tensor.requires_grad])

    make_fx(step, tracing_mode="fake")(dict(model.named_parameters()) | dict(model.named_buffers()), ids)


def measure(*words: str) -> tuple[float, int]:
    """The seconds and peak resident bytes of a Python process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(words)} failed.")
    return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        baseline, baseline_bytes = measure(__file__, folder)
        job = f"--cluster h100 --mesh 8,8 --batch {BATCH} --seq {LENGTH} -o".split()
        seconds, peak = measure("-m", "autoplan", "plan", folder, *job, f"{folder}/plan.json")
        solver = Plan.load(f"{folder}/plan.json").solver
    print(f"make_fx alone  measured {baseline:5.1f} s, {format_bytes(baseline_bytes)}")
    print(f"autoplan plan  measured {seconds:5.1f} s, {format_bytes(peak)}: {seconds / baseline:.2f} times as long")
    print(f"The plan is {solver.status}, within {solver.gap:.2%} of its bound.")


if __name__ == "__main__":
    trace(sys.argv[1]) if len(sys.argv) > 1 else main()
