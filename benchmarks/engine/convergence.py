"""Real runs of ``isoshard train``: layouts beside a plain Transformers loop, and fp8 beside bf16."""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from statistics import mean

from benchmarks.harness import run_isoshard, table
from benchmarks.workloads import SMALL_LLAMA, SMOL

STEPS, BATCH_TOKENS, LEARNING_RATE, EVAL_EVERY, HELD_OUT_CHATS = 100, 1024, 5e-5, 20, 32
PIECE, HELD_OUT_PIECES = 256, 200
BYTE_LLAMA = SMALL_LLAMA | {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 704,
    "vocab_size": 256,
}

Run = list[dict]  # the lines of metrics.jsonl


def layouts(options: argparse.Namespace) -> None:
    variants = [
        "--layout tp=2 --precision bf16",
        "--layout cp=2 --shard-weights --recompute most --precision bf16",
        "--layout dp=2 --precision fp8",
    ]
    common = f"--steps {STEPS} --batch-tokens {BATCH_TOKENS} --lr {LEARNING_RATE} --eval-every {EVAL_EVERY}"
    common += " --schedule constant --warmup 0"
    with tempfile.TemporaryDirectory() as scratch:
        files = split_rows(options.chats.read_text().splitlines(), HELD_OUT_CHATS, Path(scratch))
        runs = {"Transformers, bf16 autocast": _plain_loop(*files)}
        runs |= {variant: _train(SMOL, *files, f"{common} {variant}") for variant in variants}
    _report("convergence", "SmolLM2-135M-Instruct on chats", runs, options.plots)


def fp8(options: argparse.Namespace) -> None:
    """Another seed shows how much of a difference is chance."""
    text = options.text.read_bytes()
    rows = [json.dumps({"input_ids": list(text[at : at + PIECE])}) for at in range(0, len(text), PIECE)]
    common = (
        "--layout dp=2 --init random --steps 400 --batch-tokens 2048 --lr 2e-3 --warmup 40 --eval-every 50"
    )
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.json").write_text(json.dumps(BYTE_LLAMA))
        files = split_rows(rows, HELD_OUT_PIECES, Path(scratch))
        variants = "--precision bf16", "--precision fp8", "--precision bf16 --seed 1"
        runs = {variant: _train(scratch, *files, f"{common} {variant}") for variant in variants}
    _report("fp8", "a 3M Llama from scratch, on the bytes of a text", runs, options.plots)


def split_rows(rows: list[str], held_out: int, folder: Path) -> list[Path]:
    files = {folder / "train.jsonl": rows[:-held_out], folder / "held-out.jsonl": rows[-held_out:]}
    for file, own in files.items():
        file.write_text("\n".join(own))
    return list(files)


def _train(model: str, data: Path, held_out: Path, options: str) -> Run:
    with tempfile.TemporaryDirectory() as out:
        run_isoshard("train", model, data, "--eval-data", held_out, "--out", out, *options.split())
        return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def _plain_loop(data: Path, held_out: Path) -> Run:
    import torch
    from transformers import AutoModelForCausalLM

    import isoshard

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)

    def mean_loss(documents):
        targets = sum(document.targets for document in documents)
        pairs = (torch.tensor([[d.ids.tolist()], [d.labels.tolist()]]) for d in documents)
        with torch.autocast("cpu", torch.bfloat16):
            return sum(model(ids, labels=labels, num_items_in_batch=targets).loss for ids, labels in pairs)

    run, steps = [], isoshard.load_data(data, SMOL).steps(BATCH_TOKENS, seed=0)
    for step, documents in enumerate(islice(steps, STEPS), start=1):
        loss = mean_loss(documents)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.append({"step": step, "loss": loss.item()})
        if step % EVAL_EVERY == 0:
            with torch.no_grad():
                run[-1]["eval_loss"] = mean_loss(isoshard.load_data(held_out, SMOL)).item()
    return run


def _report(part: str, title: str, runs: dict[str, Run], plots: Path) -> None:
    from matplotlib.figure import Figure

    figure, first, rows = Figure(figsize=(10, 4), layout="constrained"), next(iter(runs.values())), []
    panels = dict(zip(("loss", "eval_loss"), figure.subplots(1, 2), strict=True))
    for (name, run), style in zip(runs.items(), ("-", "--", ":", "-."), strict=False):
        for key, panel in panels.items():
            points = [(line["step"], line[key]) for line in run if key in line]
            panel.plot(*zip(*points, strict=True), style, label=name, linewidth=1.2)
        gap = mean(abs(own["loss"] - other["loss"]) for own, other in zip(run, first, strict=True))
        rows.append([name, f"{run[-1]['eval_loss']:.4f}", f"{gap:.4f}"])
    panels["loss"].set(xlabel="step", ylabel="training loss")
    panels["eval_loss"].set(xlabel="step", ylabel="held-out loss")
    figure.legend(handles=panels["loss"].lines, loc="outside lower center", ncols=2, fontsize="small")
    figure.suptitle(title)
    figure.savefig(plots / f"{part}.png")
    table(f"{part}: {title}", ["", "last held-out loss", "mean gap to the first row's training loss"], rows)
