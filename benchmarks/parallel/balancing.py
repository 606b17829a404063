"""What balancing tokens by kind gains on a lopsided batch, what it costs on an even one, and its planning."""

import argparse
import time
from statistics import median

from benchmarks.harness import table

TOKENS, HIDDEN, WORDS, CODES = 1024, 512, 512, 16_384  # tokens on each of two ranks


def compare(options: argparse.Namespace) -> None:
    import isoshard

    rows = [
        [batch, f"{1000 * plain:,.1f}", f"{1000 * balanced:,.1f}", f"{ratio:.3f}"]
        for batch, (plain, balanced, ratio) in isoshard.run(
            _time_heads, "cp=2", 10 * options.rounds, device="cpu"
        )[0].items()
    ]
    title = f"balance: a text head of {WORDS} and an image head of {CODES:,}, 2 x {TOKENS:,} tokens, bf16"
    table(title, ["batch", "ms as it comes", "ms balanced", "times faster"], rows)
    print(f"\nPlanning for 1,024 ranks and 8 kinds takes {1000 * _time_planning():.2f} ms.")


def _time_heads(mesh, repeats):
    import torch

    import isoshard

    torch.manual_seed(0)
    heads = [torch.nn.Linear(HIDDEN, size).bfloat16() for size in (WORDS, CODES)]
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, requires_grad=True)

    def timed(kinds, is_balanced):
        mesh.world.gather_integers([0])
        started, rows, answers = time.perf_counter(), x, torch.arange(TOKENS) % WORDS
        if is_balanced:
            plan = isoshard.balance(kinds, mesh.cp)
            rows, answers, kinds = plan.apply(rows), plan.apply(answers), plan.kinds
        losses = [
            torch.nn.functional.cross_entropy(
                head(rows[kinds == kind]), answers[kinds == kind], reduction="sum"
            )
            for kind, head in enumerate(heads)
        ]
        sum(losses).backward()
        mesh.world.gather_integers([0])
        return time.perf_counter() - started

    batches = {
        "all image tokens on one rank": torch.full((TOKENS,), mesh.rank),
        "even": torch.arange(TOKENS) % 2,
    }
    results = {}
    for name, kinds in batches.items():
        pairs = [(timed(kinds, False), timed(kinds, True)) for _ in range(2 + repeats)][2:]
        results[name] = (
            *map(median, zip(*pairs, strict=True)),
            median(plain / balanced for plain, balanced in pairs),
        )
    return results


def _time_planning() -> float:
    import numpy as np

    from isoshard.parallel.balancing.transfers import fair_quotas, transfers

    seconds = []
    for seed in range(20):
        counts, started = np.random.default_rng(seed).integers(0, 1000, (1024, 8)), time.perf_counter()
        transfers(counts, fair_quotas(counts), 500)
        seconds.append(time.perf_counter() - started)
    return median(seconds)
