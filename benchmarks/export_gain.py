"""How much of a small fine-tune's gain its export keeps, as Transformers scores it.

python -m benchmarks.export_gain CHATS.jsonl

The last rows of the file are held out. The exact weights are those of ``--export-dtype fp32``.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import isoshard
from benchmarks.harness import run_isoshard, table
from benchmarks.workloads import SMOL


@torch.no_grad()
def held_out_loss(folder, documents, dtype=torch.float32):
    """The weights are rounded to the nearest in ``dtype``, and then computed with in fp32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.copy_(parameter.to(dtype))
    losses = (
        model(torch.tensor(d.ids)[None], labels=torch.tensor(d.labels)[None]).loss.item() * d.targets
        for d in documents
    )
    return sum(losses) / sum(d.targets for d in documents)


def measure(options, scratch):
    rows = options.data.read_text().splitlines(keepends=True)
    (scratch / "train.jsonl").write_text("".join(rows[: -options.held_out_rows]))
    (scratch / "held-out.jsonl").write_text("".join(rows[-options.held_out_rows :]))
    documents = isoshard.load_data(scratch / "held-out.jsonl", options.model)
    base = held_out_loss(options.model, documents)
    for rank, steps in product(options.ranks, options.steps):
        with tempfile.TemporaryDirectory() as name:
            run, exact = Path(name) / "run", Path(name) / "exact"
            training = ["--steps", steps, "--batch-tokens", options.batch_tokens, "--layout", "dp=1"]
            training += ["--lora-rank", rank] if rank else []
            run_isoshard("train", options.model, scratch / "train.jsonl", "--out", run, *training)
            run_isoshard("export", run, exact, "--export-dtype", "fp32")
            gain = base - held_out_loss(exact, documents)
            kept = base - held_out_loss(run / "model", documents)
            nearest = base - held_out_loss(exact, documents, torch.bfloat16)
        shares = f"{kept / gain:.1%}", f"{nearest / gain:.1%}"
        yield [str(rank or "none"), str(steps), f"{base:.5f}", f"{gain:.5f}", *shares]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 0], help="0 is a full fine-tune.")
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 20])
    parser.add_argument("--batch-tokens", type=int, default=512)
    parser.add_argument("--held-out-rows", type=int, default=16)
    with tempfile.TemporaryDirectory() as folder:
        header = ["LoRA rank", "Steps", "Base loss", "Exact gain", "`model/` keeps", "Nearest keeps"]
        table("The export's share of the gain", header, measure(parser.parse_args(), Path(folder)))
