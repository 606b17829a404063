"""Whole training steps on one device, beside Transformers' own: E, F, G and the untuned workloads."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

import isoshard
from benchmarks.engine.step import LEARNING_RATE, isoshard_step, parse_contender, timed
from benchmarks.gpu import shapes
from benchmarks.gpu.runner import OUT_OF_MEMORY
from benchmarks.gpu.shapes import config_folder, drawn_lengths, opened, shape_at, tokens_at
from benchmarks.harness import table
from isoshard.mesh.machine import peak_memory_mib

OURS, PEER, COMPILED = "isoshard dp=1", "one process", ", compiled by layer"
CHECKPOINTED = (f"{PEER}, checkpointed", f"{PEER}, checkpointed{COMPILED}")
_QUICK_TOKENS, _CHAT_MEDIAN, _CHAT_SIGMA = 131_072, 200, 0.8


@dataclass(frozen=True, eq=False)
class Workload:
    title: str
    shape: dict
    tokens: int  # in a step
    length: int  # of a document, or of the longest chat
    peers: tuple[str, ...] = (PEER,)
    ours: tuple[str, ...] = (OURS, f"{OURS}, tuned")
    target: str = ""
    peer_micro_tokens: int = 16_384  # halved until it fits
    lora_rank: int | None = None
    is_chat: bool = False
    warmup: int = 2
    steps: int = 3


_E = Workload(
    "Qwen2.5-1.5B's shape",
    shapes.QWEN_15B,
    524_288,
    1024,
    (PEER, PEER + COMPILED),
    target="60,000 tokens/s, and 2x Transformers' eager step",
    warmup=1,
    steps=2,
)
_G = replace(_E, tokens=131_072, length=131_072, peers=CHECKPOINTED, target="435 TFLOP/s", steps=1)
PARTS = {
    "E": [_E],
    "F": [replace(_E, peers=(), ours=(f"{OURS}, fp8, tuned", f"{OURS}, fp8"), target="75,000 tokens/s")],
    "G": [replace(_G, ours=tuple(f"{ours}, recompute=most" for ours in _E.ours))],
    "untuned": [
        Workload("Qwen2.5-0.5B's shape", shapes.QWEN_05B, 32_768, 2048, peer_micro_tokens=8192),
        Workload(
            "Qwen2.5-7B's shape, LoRA of rank 16",
            shapes.QWEN_7B,
            8192,
            2048,
            ours=(f"{OURS}, micro_tokens=4096", f"{OURS}, tuned, micro_tokens=4096"),
            peer_micro_tokens=4096,
            lora_rank=16,
        ),
        Workload(
            "Qwen2.5-0.5B's shape, chats", shapes.QWEN_05B, 32_768, 2048, peer_micro_tokens=8192, is_chat=True
        ),
        Workload("a mixture of 32 experts, 4 for each token", shapes.MIXTURE, 32_768, 2048),
        Workload("GPT-2 with dropout", shapes.GPT2, 65_536, 1024, peer_micro_tokens=32_768),
    ],
}


class Step(NamedTuple):
    seconds: float
    loss: float
    peak_gib: float


def compare(part: str, runner) -> None:
    for workload in PARTS[part]:
        tokens = workload.tokens if runner.scale == "full" else min(workload.tokens, _QUICK_TOKENS)
        tokens, length = (tokens_at(runner.scale, count) for count in (tokens, workload.length))
        middle, seeds = tokens_at(runner.scale, _CHAT_MEDIAN), range(workload.warmup + workload.steps)
        if workload.is_chat:
            steps = [drawn_lengths(tokens, middle, _CHAT_SIGMA, length, seed) for seed in seeds]
        else:
            steps = [[length] * (tokens // length) for _ in seeds]
        documents = f"a median of {middle:,}" if workload.is_chat else f"{length:,}"
        title = f"{part}: {workload.title}, documents of {documents} tokens, {tokens:,} tokens a step"
        if runner.scale == "quick" and tokens < workload.tokens:
            title += f" (--scale full takes the workload's {workload.tokens:,})"
        header = [
            "",
            "tokens/s",
            "useful TFLOP/s",
            "x eager",
            "x best peer",
            "peak GiB",
            "last loss",
            "target",
        ]
        table(title, header, _rows(runner, workload, steps))


def _rows(runner, workload: Workload, steps: list[list[int]]):
    shape, peers = shape_at(runner.scale, workload.shape), {}
    arch, counted = opened(shape).architecture, steps[workload.warmup :]
    flops = [sum(arch.traits.cost.model_flops(length, length - 1) for length in step) for step in counted]
    for contender in filter(runner.wants, (*workload.peers, *workload.ours)):
        is_peer, options = contender in workload.peers, {"lora_rank": workload.lora_rank}
        name, target = contender.replace(PEER, "Transformers"), "" if is_peer else workload.target
        if is_peer:
            options["micro_tokens"] = tokens_at(runner.scale, workload.peer_micro_tokens)
        while True:
            results, failure = runner.run(train, contender, shape, steps, options, runner.device)
            if not is_peer or failure != OUT_OF_MEMORY or options["micro_tokens"] <= max(steps[0]):
                break
            options["micro_tokens"] //= 2
        if is_peer and len(steps[0]) > 1:
            name += f", {options['micro_tokens']:,} tokens at once"
        if failure:
            yield [name, failure, "", "", "", "", "", target]
            continue
        seconds = [step.seconds for step in results[workload.warmup :]]
        rate, speed = (median(np.divide(work, seconds)) for work in (list(map(sum, counted)), flops))
        if is_peer:
            peers[contender] = rate
        yardsticks = peers.get(next(iter(workload.peers), None)), max(peers.values(), default=None)
        yield [
            *(name, f"{rate:,.0f}", "" if workload.lora_rank else f"{speed / 1e12:,.1f}"),
            *(f"{rate / theirs:.2f}" if theirs and not is_peer else "" for theirs in yardsticks),
            *(f"{results[-1].peak_gib:.1f}", f"{results[-1].loss:.3f}", target),
        ]


def train(contender: str, shape: dict, steps: list[list[int]], options: dict, device: str):
    """A ``Step`` for each of ``steps``, which are lists of documents' lengths."""
    random = np.random.default_rng(0)
    drawn = ([random.integers(0, shape["vocab_size"], length) for length in step] for step in steps)
    with config_folder(shape) as folder:
        if contender.startswith("isoshard"):
            layout, named = parse_contender(contender)
            options = {"precision": "bf16", "init": "random"} | options | named
            stepping = nullcontext(*isoshard.run(isoshard_step, layout, folder, options, device=device))
        else:
            from benchmarks.engine.peers import training_step

            stepping = training_step(contender, folder, "bf16", LEARNING_RATE, device, "random", **options)
        with stepping as step:

            def whole_step(documents):
                loss = step(documents)
                torch.get_device_module(device).synchronize()
                return loss

            for seconds, loss in timed(whole_step, ([(ids, ids) for ids in some] for some in drawn)):
                yield Step(seconds, loss, peak_memory_mib(torch.device(device)) / 1024)
