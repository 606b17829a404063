"""The models that the GPU's parts take, and how a run shrinks them."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np


def _decoder(kind: str, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, words: int) -> dict:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": words,
        "max_position_embeddings": 1 << 22,
        "tie_word_embeddings": False,
    }


_TIED = {"tie_word_embeddings": True}
QWEN_05B = _decoder("qwen2", 24, 896, 4864, 14, 2, 151_936) | _TIED
QWEN_15B = _decoder("qwen2", 28, 1536, 8960, 12, 2, 151_936) | _TIED
QWEN_7B = _decoder("qwen2", 28, 3584, 18_944, 28, 4, 152_064)
LLAMA_8B = _decoder("llama", 32, 4096, 14_336, 32, 8, 128_256)
LLAMA_70B = _decoder("llama", 80, 8192, 28_672, 64, 8, 128_256)
MIXTURE = _decoder("mixtral", 12, 2048, 768, 16, 4, 32_000) | {
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "router_aux_loss_coef": 0.0,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 50_257}  # its defaults: 124M weights, and dropout of 0.1

_TINY = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
_TINY_DIVISOR = 128


def shape_at(scale: str, shape: dict) -> dict:
    if scale != "tiny":
        return shape
    if shape is GPT2:
        return shape | {"n_layer": 2, "n_embd": 64, "n_head": 8, "vocab_size": 256}
    return shape | _TINY


def tokens_at(scale: str, tokens: int) -> int:
    return max(2, tokens // _TINY_DIVISOR) if scale == "tiny" else tokens


def drawn_lengths(total: int, median: int, sigma: float, longest: int, seed: int) -> list[int]:
    """Log-normal lengths that add up to ``total``."""
    random, lengths = np.random.default_rng(seed), []
    while (left := total - sum(lengths)) > 0:
        lengths.append(min(left, longest, max(2, round(median * random.lognormal(sigma=sigma)))))
    return lengths


@contextmanager
def config_folder(shape: dict):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(shape))
        yield folder


def opened(shape: dict):
    from isoshard.model.hf.folder import ModelFolder

    with config_folder(shape) as folder:
        return ModelFolder.open(folder, with_weights=False)
