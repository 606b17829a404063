"""The workloads. Each is a model folder and a list of steps, which every contender gets alike."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_LLAMA = {
    "num_hidden_layers": 6,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
    "max_position_embeddings": 8192,
}
OURS = ("isoshard dp=2", "isoshard tp=2")
PEERS = (
    "one process",
    "one process, compiled",
    "DDP",
    "DDP, compiled",
    "FSDP2",
    "DTensor TP",
    "ZeRO-1",
    "AutoTP",
)
# Chats differ in length, so padding costs the peers something: they also get to take one at a time.
CHAT_PEERS = ("one process", "one process, unpadded", "DDP", "DDP, unpadded", "DDP, compiled", "AutoTP")


@dataclass(frozen=True)
class Workload:
    title: str
    precision: str
    peers: tuple[str, ...]
    warmup: int
    steps: int
    is_chat: bool = False

    def write(self, folder: Path, chats: Path | None) -> Path:
        """The job file that the workers read."""
        count = self.warmup + self.steps
        model, steps = _chat_job(chats, count) if self.is_chat else _random_job(folder, count)
        job = {"model": model, "precision": self.precision, "steps": steps}
        (folder / "job.json").write_text(json.dumps(job))
        return folder / "job.json"


WORKLOADS = {
    "A": Workload("small Llama, 2 x 512 tokens, fp32", "fp32", PEERS, warmup=3, steps=8),
    "B": Workload("small Llama, 2 x 512 tokens, bf16", "bf16", PEERS, warmup=3, steps=20),
    "C": Workload("SmolLM2-135M-Instruct, 8 chats a step, bf16", "bf16", CHAT_PEERS, 3, 6, is_chat=True),
}


def _random_job(folder: Path, count: int) -> tuple[str, list]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**SMALL_LLAMA)).save_pretrained(folder / "model")
    ids = np.random.default_rng(0).integers(0, SMALL_LLAMA["vocab_size"], (count, 2, 512)).tolist()
    return str(folder / "model"), [[(document, document) for document in step] for step in ids]


def _chat_job(chats: Path, count: int) -> tuple[str, list]:
    import isoshard

    documents = [
        (d.ids.tolist(), d.labels.tolist()) for d in islice(isoshard.load_data(chats, SMOL), 8 * count)
    ]
    if len(documents) < 8 * count:
        raise SystemExit(f"{chats} has {len(documents)} chats, and the workload needs {8 * count}")
    return SMOL, [documents[start : start + 8] for start in range(0, len(documents), 8)]
