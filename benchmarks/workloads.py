"""The workloads. Each is a model folder and a list of steps, which every contender gets alike."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
SMALL_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
    "max_position_embeddings": 8192,
}
SMALL_MIXTURE = SMALL_LLAMA | {
    "model_type": "mixtral",
    "intermediate_size": 704,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.0,
}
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
# With dropout, PyTorch's CPU attention is not fused, so the eager one may be the faster.
BERT_PEERS = ("one process", "one process, compiled", "DDP", "DDP, eager", "DDP, compiled", "FSDP2", "ZeRO-1")
# Transformers multiplies experts as one grouped product by default, and in a loop if asked.
MIXTURE_PEERS = (
    "one process",
    "one process, looped",
    "one process, compiled",
    "DDP",
    "DDP, looped",
    "DDP, compiled",
)
LONG_PEERS = ("one process", "one process, compiled", "Ulysses", "AutoTP", "DTensor TP")

Job = tuple[str, list]  # a model, and steps of documents, each as its ids and labels


@dataclass(frozen=True)
class Workload:
    title: str
    make: Callable[[Path, int, Path | None], Job]  # from a scratch folder, the steps and the chats' file
    peers: tuple[str, ...]
    steps: int
    warmup: int = 3
    precision: str = "bf16"
    layouts: tuple[str, ...] = ("dp=2", "tp=2")
    lora_rank: int | None = None

    @property
    def contenders(self) -> list[str]:
        return [*(f"isoshard {layout}" for layout in self.layouts), *self.peers]

    def write(self, folder: Path, chats: Path | None) -> Path:
        """The job file that the workers read."""
        model, steps = self.make(folder, self.warmup + self.steps, chats)
        job = {"model": model, "precision": self.precision, "steps": steps, "lora_rank": self.lora_rank}
        (folder / "job.json").write_text(json.dumps(job))
        return folder / "job.json"


def write_model(folder: Path, settings: dict) -> str:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).save_pretrained(folder / "model")
    return str(folder / "model")


def random_job(
    settings: dict, documents: int, length: int, folder: Path, count: int, _: object = None
) -> Job:
    ids = np.random.default_rng(0).integers(0, settings["vocab_size"], (count, documents, length)).tolist()
    return write_model(folder, settings), [[(document, document) for document in step] for step in ids]


def _bert_job(folder: Path, count: int, _: object) -> Job:
    random, mask_id = np.random.default_rng(0), 103
    ids = random.integers(1000, 30_000, (count, 8, 256))
    masked = random.random(ids.shape).argsort() < 0.15 * 256
    pairs = np.stack([np.where(masked, mask_id, ids), np.where(masked, ids, -100)], axis=2)
    return BERT, pairs.tolist()


def _chat_job(folder: Path, count: int, chats: Path) -> Job:
    import isoshard

    documents = [
        (d.ids.tolist(), d.labels.tolist()) for d in islice(isoshard.load_data(chats, SMOL), 8 * count)
    ]
    if len(documents) < 8 * count:
        raise SystemExit(f"{chats} has {len(documents)} chats, and the workload needs {8 * count}")
    return SMOL, [documents[start : start + 8] for start in range(0, len(documents), 8)]


def _untuned(settings: dict, documents: int, length: int, **more) -> Workload:
    title = f"{documents} x {length:,} tokens"
    peers = "one process", "one process, compiled by layer", "DDP" if documents > 1 else "Ulysses"
    return Workload(title, partial(random_job, settings, documents, length), peers, 4, 2, **more)


_SHORT, _LONG = partial(random_job, SMALL_LLAMA, 2, 512), partial(random_job, SMALL_LLAMA, 1, 8192)
WORKLOADS = {
    "A": Workload("small Llama, 2 x 512 tokens", _SHORT, PEERS, 8, precision="fp32"),
    "B": Workload("small Llama, 2 x 512 tokens", _SHORT, PEERS, 20),
    "C": Workload("SmolLM2-135M-Instruct, 8 chats a step", _chat_job, CHAT_PEERS, 6),
    "D": Workload(
        "small Llama, 1 x 8,192 tokens", _LONG, LONG_PEERS, 3, 1, layouts=("cp=2", "ulysses=2", "tp=2")
    ),
    "MoE": Workload(
        "small mixture of experts, 4 x 512 tokens",
        partial(random_job, SMALL_MIXTURE, 4, 512),
        MIXTURE_PEERS,
        8,
        layouts=("ep=2", "dp=2", "tp=2"),
    ),
    "FSDP": Workload(
        "small Llama, 16 x 512 tokens",
        partial(random_job, SMALL_LLAMA, 16, 512),
        ("FSDP2",),
        3,
        1,
        layouts=("fsdp=2",),
    ),
    "BERT": Workload("bert-base, 8 x 256 tokens, dropout on", _bert_job, BERT_PEERS, 4, 2),
}

# Shapes and lengths that no constant was chosen for.
_ODD = SMALL_LLAMA | {
    "num_hidden_layers": 3,
    "hidden_size": 720,
    "intermediate_size": 1900,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "vocab_size": 11_003,
}
_TINY = SMALL_LLAMA | {"hidden_size": 160, "intermediate_size": 420, "vocab_size": 1500}
_WIDE = SMALL_LLAMA | {"num_hidden_layers": 1, "hidden_size": 2304, "intermediate_size": 6000}
_GEMMA = {"model_type": "gemma3_text", "head_dim": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
_EXPERTS = {
    "num_experts": 24,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 240,
    "router_aux_loss_coef": 0.0,
}
_GPT2 = {"model_type": "gpt2", "n_layer": 3, "n_embd": 720, "n_head": 10, "vocab_size": 11_003}
UNTUNED = {
    "A tiny Llama": _untuned(_TINY, 6, 170),
    "A wide Llama": _untuned(_WIDE, 2, 610),
    "Qwen2 in fp32": _untuned(_ODD | {"model_type": "qwen2"}, 4, 290, precision="fp32"),
    "Qwen3 with LoRA": _untuned(_ODD | {"model_type": "qwen3"}, 4, 410, lora_rank=16),
    "Mistral with a window": _untuned(
        _ODD | {"model_type": "mistral", "sliding_window": 700}, 1, 3100, layouts=("cp=2", "ulysses=2")
    ),
    "Gemma 3, 262,144 words": _untuned(_ODD | _GEMMA | {"vocab_size": 262_144}, 2, 370),
    "Qwen3-MoE": _untuned(_ODD | _EXPERTS | {"model_type": "qwen3_moe"}, 4, 410, layouts=("ep=2", "fsdp=2")),
    "GPT-2 with dropout": _untuned(_GPT2, 8, 230, layouts=("tp=2x1", "pp=2")),
}
