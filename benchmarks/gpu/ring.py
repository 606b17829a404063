"""I: each rank of a ring computes its attention in turn, on one device and without transfers."""

from statistics import mean, median

import torch

from benchmarks.engine.step import timed
from benchmarks.gpu.shapes import LLAMA_8B, drawn_lengths, opened, shape_at, tokens_at
from benchmarks.harness import table
from benchmarks.mesh.lone_rank import lone_mesh
from isoshard.kernels.choice import PLAIN, TUNED
from isoshard.mesh.layout import Layout
from isoshard.parallel.context.interface import Heads
from isoshard.parallel.context.partition import place
from isoshard.parallel.context.ring import Ring

RANKS, TOKENS, SEEDS, WARMUP, REPEATS = 8, 65_536, 5, 2, 3


def compare(runner) -> None:
    tokens = tokens_at(runner.scale, TOKENS)
    title = (
        f"I: attention's forward and backward under cp={RANKS}, {tokens:,} tokens, Llama-3 8B's heads, bf16. "
        "Ideal is an eighth of one device's time with the same kernels"
    )
    header = ["", "documents", "one device, ms", "slowest rank, ms", "of ideal", "worst seed", "target"]
    table(title, header, _rows(runner, tokens))


def _rows(runner, tokens: int):
    arch, middle = opened(shape_at(runner.scale, LLAMA_8B)).architecture, tokens_at(runner.scale, 1000)
    mixes = [drawn_lengths(tokens, middle, 1.5, tokens, seed) for seed in range(SEEDS)]
    for contender in filter(runner.wants, ("isoshard", "isoshard, tuned")):
        for name, packings, target in (("one", [[tokens]], "92%"), (f"the mix, {SEEDS} seeds", mixes, "90%")):
            times, failure = runner.run(_time, arch, packings, contender.endswith("tuned"), runner.device)
            if failure:
                yield [contender, name, failure, "", "", "", target]
                continue
            shares = [whole / RANKS / slowest for whole, slowest in times]
            means = (f"{1000 * mean(seconds):,.2f}" for seconds in zip(*times, strict=True))
            yield [contender, name, *means, f"{mean(shares):.1%}", f"{min(shares):.1%}", target]


def _time(arch, packings: list[list[int]], is_tuned: bool, device: str):
    kernels = TUNED if is_tuned else PLAIN
    for lengths in packings:
        slowest = max(_seconds(arch, lengths, RANKS, rank, device, kernels) for rank in range(RANKS))
        yield _seconds(arch, lengths, 1, 0, device, kernels), slowest


def _seconds(arch, lengths: list[int], ranks: int, rank: int, device: str, kernels) -> float:
    """By the host's clock, so that a rank which cannot keep its device busy shows as slow."""
    attention = arch.layers[0].residuals[0].branch
    ring, window_size = (
        Ring(lone_mesh(Layout(cp=ranks), device, rank, fills=False).ring, kernels),
        attention.window_size,
    )
    ring_spans = place(dict(enumerate(lengths)), ranks, [window_size])
    heads = Heads(0, (attention.heads // attention.kv_heads,) * attention.kv_heads)
    grad, *inputs = (
        torch.randn(len(ring_spans[rank]), count, attention.head_size, dtype=torch.bfloat16, device=device)
        for count in (attention.heads, attention.heads, attention.kv_heads, attention.kv_heads)
    )
    q, k, v = (x.requires_grad_() for x in inputs)

    def step(_):
        torch.autograd.grad(ring(q, k, v, ring_spans, heads, window_size, None), (q, k, v), grad)
        torch.get_device_module(device).synchronize()

    return median([seconds for seconds, _ in timed(step, range(WARMUP + REPEATS))][WARMUP:])
