"""memory: the fullest rank of 64 GPUs takes two steps by itself, beside what the plan predicts for it."""

from dataclasses import replace

import torch

import isoshard
from benchmarks.gpu.counting import counted_as_on_a_gpu
from benchmarks.gpu.shapes import LLAMA_8B, LLAMA_70B, opened, shape_at, tokens_at
from benchmarks.harness import table
from benchmarks.mesh.lone_rank import lone_mesh
from isoshard.commands.launch import as_arguments
from isoshard.commands.synthetic import random_documents
from isoshard.mesh.layout import Layout
from isoshard.mesh.machine import peak_memory_mib
from isoshard.options import Strategy
from isoshard.planning.case import Case, Choice, Workload
from isoshard.planning.hardware import preset
from isoshard.planning.search import best_for, predict, ranked

DEVICES, DOCUMENTS, LENGTH = 64, 512, 8192
MODELS = {  # None is the plan's first choice
    "Llama-3 8B": (LLAMA_8B, (None, "tp=2,cp=2,dp=16", "pp=4,dp=16")),
    "Llama-3 70B": (LLAMA_70B, (None, "tp=8,pp=4,dp=2", "tp=4,cp=2,fsdp=8")),
}


def compare(runner) -> None:
    measure = {"cuda": "allocated", "meta": "counted", "cpu": "resident"}[runner.device]
    title = (
        f"memory: the fullest of {DEVICES} H100s, documents of {tokens_at(runner.scale, LENGTH):,} tokens, "
        "bf16, two steps of just enough micro-batches to reach the peak"
    )
    header = ["model", "options", f"GiB {measure}", "GiB predicted", f"predicted / {measure}", "target"]
    table(title, header, _rows(runner))


def _rows(runner):
    hardware = preset("h100", "bf16")
    for name, (shape, layouts) in MODELS.items():
        folder = opened(shape_at(runner.scale, shape))
        work = Workload(folder.architecture, DOCUMENTS, tokens_at(runner.scale, LENGTH), "bf16")
        for layout in filter(lambda layout: runner.wants(f"{name} {layout or 'first'}"), layouts):
            if layout is None:
                choice = ranked(work, DEVICES, hardware, Strategy(), 1)[0].choice
            else:
                choice = best_for(work, Layout.parse(layout), hardware, Strategy()).choice
            short = shortened(work, choice)
            predicted = predict(short, choice, hardware).total_memory
            ranks = fullest_ranks(choice.layout)
            runs = [runner.run(peak_bytes, folder, short, choice, rank, runner.device) for rank in ranks]
            cells = [name, f"`{as_arguments(choice)}`" + " (the plan's first)" * (layout is None)]
            if failures := [run.failure for run in runs if run.failure]:
                yield [*cells, failures[0], f"{predicted / 2**30:.1f}", "", ""]
                continue
            peak = max(run.results[0] for run in runs)
            sizes = (f"{size / 2**30:.1f}" for size in (peak, predicted))
            yield [*cells, *sizes, f"{predicted / peak:.2f}", "0.90 to 1.10"]


def fullest_ranks(layout: Layout) -> set[int]:
    """A pipeline's early stages have the most activations, and its last has the loss."""
    stages = layout.peers(0, "pp")
    return {*stages[:2], stages[-1]}


def shortened(work: Workload, choice: Choice) -> Workload:
    """More micro-batches than a pipeline holds at once, and one besides, would only take longer."""
    case = Case(work, choice, is_gpu=True)
    enough = (choice.layout.pp + 1) * case.micro_documents * case.replicas
    return replace(work, documents=min(work.documents, enough))


def peak_bytes(folder, work: Workload, choice: Choice, rank: int, device: str):
    if device == "meta":
        with counted_as_on_a_gpu() as live:
            _two_steps(folder, work, choice, rank, device)
        yield live.peak
    else:
        _two_steps(folder, work, choice, rank, device)
        yield peak_memory_mib(torch.device(device)) * 2**20


def _two_steps(folder, work: Workload, choice: Choice, rank: int, device: str) -> None:
    options = choice.values(Strategy)
    mesh = lone_mesh(choice.layout, device, rank)
    model = isoshard.Model(folder, mesh, precision=work.precision, lora_rank=work.lora_rank, **options)
    optimizer = isoshard.Optimizer(model, lr=0)
    for step in range(2):
        model.backward(random_documents(work.arch, work.documents, work.length, step))
        optimizer.step()
