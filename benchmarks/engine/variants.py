"""isoshard against itself. The variants take turns step by step in the same processes, so drift cancels."""

import argparse
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.harness import table
from benchmarks.workloads import SMALL_LLAMA

BERT_BASE = {"model_type": "bert"}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
WARMUP = 2


@dataclass(frozen=True)
class Variant:
    title: str
    layout: str
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    title: str
    config: dict
    documents: int
    length: int
    steps: int
    variants: tuple[Variant, ...]  # all on as many ranks; the first is the yardstick


def _recompute(layout: str) -> tuple[Variant, ...]:
    return tuple(Variant(mode, layout, {"recompute": mode}) for mode in ("none", "selective", "most", "full"))


_SHARDING = (
    Variant("dp=2", "dp=2"),
    Variant("fsdp=2", "fsdp=2"),
    Variant("pp=2, 8 micro-batches", "pp=2", {"micro_tokens": 1024}),
    Variant("the same, --interleave 2", "pp=2", {"micro_tokens": 1024, "interleave": 2}),
    Variant("dp=2, --lora-rank 16", "dp=2", {"lora_rank": 16}),
)
COMPARISONS = {
    "sharding": Comparison("small Llama, 16 x 512 tokens", SMALL_LLAMA, 16, 512, 3, _SHARDING),
    "grid": Comparison(
        "bert-base, 8 x 256 tokens, four ranks",
        BERT_BASE,
        8,
        256,
        6,
        (Variant("tp=4", "tp=4"), Variant("tp=2x2", "tp=2x2")),
    ),
    "dropout": Comparison(
        "bert-base, 8 x 256 tokens, dp=2",
        BERT_BASE,
        8,
        256,
        6,
        (Variant("no dropout", "dp=2", config=NO_DROPOUT), Variant("dropout 0.1", "dp=2")),
    ),
    "kernels": Comparison(
        "small Llama, 2 x 512 tokens, dp=2",
        SMALL_LLAMA,
        2,
        512,
        20,
        (Variant("plain", "dp=2"), Variant("tuned", "dp=2", {"kernels": "tuned"})),
    ),
    "recompute-dp": Comparison(
        "small Llama, 2 x 512 tokens, dp=2", SMALL_LLAMA, 2, 512, 20, _recompute("dp=2")
    ),
    "recompute-tp": Comparison(
        "small Llama, 2 x 512 tokens, tp=2", SMALL_LLAMA, 2, 512, 20, _recompute("tp=2")
    ),
    "recompute-long": Comparison(
        "small Llama, 1 x 4,096 tokens, cp=2", SMALL_LLAMA, 1, 4096, 4, _recompute("cp=2")
    ),
}


def compare(name: str, options: argparse.Namespace) -> None:
    import isoshard
    from isoshard.model.hf.folder import ModelFolder

    comparison, folders = COMPARISONS[name], []
    with tempfile.TemporaryDirectory() as scratch:
        for variant in comparison.variants:
            (Path(scratch) / "config.json").write_text(json.dumps(comparison.config | variant.config))
            folders.append(ModelFolder.open(scratch, with_weights=False))
    layout, steps = comparison.variants[0].layout, comparison.steps * options.rounds
    reports = isoshard.run(_take_turns, layout, comparison, folders, steps, device="cpu")
    times, tokens = reports[0][0], comparison.documents * comparison.length
    rows = [
        [
            variant.title,
            f"{tokens / median(times[index]):,.0f}",
            f"{median(own / first for own, first in zip(times[index], times[0], strict=True)):.2f}",
            f"{max(activations[index] for _, activations in reports) / 2**20:,.0f}",
        ]
        for index, variant in enumerate(comparison.variants)
    ]
    table(
        f"{name}: {comparison.title}, bf16", ["", "tokens/s", "step time", "MiB of activations a rank"], rows
    )


def _take_turns(mesh, comparison, folders, steps):
    import isoshard
    from isoshard.commands.bench import Stopwatch
    from isoshard.commands.synthetic import random_documents
    from isoshard.mesh.layout import Layout

    trainers = []
    for variant, folder in zip(comparison.variants, folders, strict=True):
        own_mesh = isoshard.Mesh(Layout.parse(variant.layout), mesh.job)
        model = isoshard.Model(folder, own_mesh, precision="bf16", **variant.options)
        trainers.append((model, isoshard.Optimizer(model, lr=2e-5), Stopwatch(model), []))
    for step in range(WARMUP + steps):
        documents = random_documents(folders[0].architecture, comparison.documents, comparison.length, step)
        for model, optimizer, watch, times in trainers:
            watch.activations, started = None, watch.now()
            model.backward(documents)
            optimizer.step()
            times.append(watch.now() - started)
    return [times[WARMUP:] for *_, times in trainers], [watch.activations for _, _, watch, _ in trainers]
