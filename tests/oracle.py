"""Awkward little models, and what Transformers computes for them: one process, one document at a time."""

import json

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from isoshard import Document

VOCABULARY = 97
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 30,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 512,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "pad_token_id": 2},
    "mistral": {"sliding_window": 5, "num_attention_heads": 9, "num_key_value_heads": 3},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"attention_bias": True, "num_attention_heads": 5, "num_key_value_heads": 1},
}


def make_model(folder, family="llama", dtype=torch.float64, save=None, **settings):
    """Weights are large enough to matter, and norms and biases are random too."""
    config = AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder, **save or {})
    return folder


def edit_config(folder, remove=(), **settings):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept | settings))


def make_documents(lengths=(1, 13, 17, 3, 29, 8), seed=0, vocabulary=VOCABULARY):
    """About a third of the labels are ignored, and the id 2 (Llama's padding here) is common."""
    random = np.random.default_rng(seed)
    documents = []
    for length in lengths:
        ids = np.where(random.random(length) < 0.1, 2 % vocabulary, random.integers(0, vocabulary, length))
        ignored = (random.random(length) < 0.3) & (np.arange(length) < length - 1)
        documents.append(Document(ids, np.where(ignored, -100, ids)))
    return documents


def load_reference(folder, dtype=torch.float64):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def reference_loss(model, documents):
    total = 0
    for document in documents:
        logits = model(torch.tensor(document.ids)[None]).logits[0, :-1].double()
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(document.labels[1:]), reduction="sum")
    return total / sum(int((document.labels[1:] != -100).sum()) for document in documents)


def reference_step(folder, documents, dtype=torch.float64):
    model = load_reference(folder, dtype)
    loss = reference_loss(model, documents)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return loss.item(), torch.cat([g.flatten() for g in gradients.values()]).double().norm().item(), gradients


def assert_tensors_match(actual, expected, tolerance):
    """Each tensor within ``tolerance`` of its own largest element, or of the noise of the largest of all."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(tensor.abs().max().item() for tensor in expected.values())
    for name, tensor in expected.items():
        error = (actual[name].double() - tensor).abs().max().item()
        assert error <= tolerance * max(tensor.abs().max().item(), floor), name


def assert_steps_match(actual, expected, tolerance):
    np.testing.assert_allclose(actual[:2], expected[:2], rtol=tolerance)
    assert_tensors_match(actual[2], expected[2], tolerance)
