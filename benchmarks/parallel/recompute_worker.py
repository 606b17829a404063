"""Time one library's partitioned checkpoints on a stack of one function. ``recompute.py`` starts it."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
import torch.distributed as dist

import isoshard
from isoshard.mesh.machine import allocated_bytes, peak_memory_mib

LAYERS, TOKENS, HIDDEN, PASSES = 12, 2048, 512, 8
CPU = torch.device("cpu")


def measure(checkpoint, rank: int, result: str) -> None:
    torch.manual_seed(0)
    blocks = [
        torch.nn.Sequential(
            torch.nn.LayerNorm(HIDDEN),
            torch.nn.Linear(HIDDEN, HIDDEN),
            torch.nn.GELU(),
            torch.nn.Linear(HIDDEN, HIDDEN),
        ).bfloat16()
        for _ in range(LAYERS)
    ]
    start, seconds = peak_memory_mib(CPU), []
    for _ in range(PASSES):
        before, started = allocated_bytes(CPU), time.perf_counter()
        x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, requires_grad=True) * 1
        for block in blocks:
            x = checkpoint(lambda x, block=block: x + block(x), x)
        saved = allocated_bytes(CPU) - before
        x.float().square().mean().backward()
        seconds.append(time.perf_counter() - started)
        del x
    report = {
        "ms": 1000 * median(seconds[2:]),
        "saved_mib": saved / 2**20,
        "peak_mib": peak_memory_mib(CPU) - start,
    }
    (Path(result) / f"{rank}.json").write_text(json.dumps(report))


def main(contender: str, result: str) -> None:
    if contender == "isoshard":
        isoshard.run(
            lambda mesh: measure(partial(isoshard.recompute, partition=mesh.tp), mesh.rank, result),
            "tp=2",
            device="cpu",
        )
        return
    import deepspeed

    deepspeed.init_distributed("gloo")
    groups = SimpleNamespace(
        get_model_parallel_rank=dist.get_rank,
        get_model_parallel_world_size=dist.get_world_size,
        get_model_parallel_group=lambda: dist.group.WORLD,
    )
    deepspeed.checkpointing.configure(groups, partition_activations=True)
    measure(deepspeed.checkpointing.checkpoint, dist.get_rank(), result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
