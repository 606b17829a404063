"""The limit of a step: its necessary FLOPs at the best rate of any matrix product on both ranks at once."""

import json
import sys
import time
from statistics import median

import torch

import isoshard
from benchmarks.harness import run_python
from isoshard.kernels.gemm.matmul import matmul
from isoshard.kernels.precision import PRECISIONS
from isoshard.model.hf.folder import ModelFolder

SIDES, REPEATS = (512, 768, 1024, 1536), 20


def most_tokens_a_second(job: dict) -> float:
    arch = ModelFolder.open(job["model"], with_weights=False).architecture
    documents = [isoshard.Document(*document) for step in job["steps"] for document in step]
    flops = sum(arch.traits.cost.model_flops(len(document.ids), document.targets) for document in documents)
    rate = json.loads(run_python("-m", __name__, job["precision"]))
    return rate * sum(len(document.ids) for document in documents) / flops


def _product_rate(mesh, precision: str) -> None:
    def rate(side: int) -> float:
        a, seconds = torch.randn(side, side, dtype=PRECISIONS[precision]), []
        for _ in range(REPEATS):
            mesh.world.sum(torch.zeros(1)).wait()  # the ranks start together
            started = time.perf_counter()
            matmul(a, a)
            seconds.append(time.perf_counter() - started)
        return 2 * side**3 / median(seconds)

    total = mesh.world.sum(torch.tensor(max(map(rate, SIDES)))).wait()
    if mesh.rank == 0:
        print(total.item())


if __name__ == "__main__":
    isoshard.run(_product_rate, "dp=2", sys.argv[1], device="cpu")
