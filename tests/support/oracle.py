"""Awkward little models, and what Transformers computes for them: one process, one document at a time."""

import json
import re
from itertools import cycle, islice

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from isoshard import Document
from isoshard.model.hf.folder import ModelFolder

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
    "mixtral": {"num_local_experts": 5, "router_aux_loss_coef": 0.0, "sliding_window": 9},
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 11,
        "mlp_only_layers": [0],
        "router_aux_loss_coef": 0.0,
    },
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 6,
        "query_pre_attn_scalar": 7,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
        },
    },
    "gpt2": {"bos_token_id": 0, "eos_token_id": 1},
    "bert": {"pad_token_id": 2},
}
DROPOUT_KEYS = {
    "gpt2": ("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    "bert": ("attention_probs_dropout_prob", "hidden_dropout_prob"),
}


def make_model(folder, family="llama", dtype=torch.float64, save=None, dropout=0.0, labels=0, **settings):
    """Weights are large enough to matter, and norms and biases are random too.

    With ``labels`` the model has a scoring head.
    """
    settings = SHAPE | FAMILIES[family] | settings
    if labels:  # Saving puts the class's whole name there.
        settings |= {"num_labels": labels, "architectures": ["ForSequenceClassification"]}
    for index, key in enumerate(DROPOUT_KEYS.get(family, ["attention_dropout"])):
        settings[key] = dropout / (index + 1)  # all different, so that a mix-up shows
    if family in DROPOUT_KEYS:
        del settings["num_key_value_heads"], settings["head_dim"]
    if family == "gpt2":
        settings["n_inner"] = settings.pop("intermediate_size")
    if "layer_types" in settings:
        settings["layer_types"] = list(islice(cycle(settings["layer_types"]), settings["num_hidden_layers"]))
    config = AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = _model_class(config).from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = re.search(r"(norm|ln_.)\.weight", name.lower()) and family != "gemma3_text"
            parameter.normal_(1.0 if is_gain else 0.0, 0.2)
    model.save_pretrained(folder, **save or {})
    return folder


def _model_class(config):
    if "ForSequenceClassification" in str(config.architectures):
        return AutoModelForSequenceClassification
    return AutoModelForMaskedLM if config.model_type == "bert" else AutoModelForCausalLM


def config_only(folder, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return ModelFolder.open(folder, with_weights=False)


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


def load_reference(folder, dtype=torch.float64, **options):
    kind = _model_class(AutoConfig.from_pretrained(folder))
    options = {"experts_implementation": "eager"} | options  # the grouped product has no fp64
    model, report = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    spare = ("bert.pooler.", "cls.seq_relationship.")
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not key.startswith(spare)]
    assert not any(report.values()), report
    return model


class AtLeast(TorchFunctionMode):
    """Transformers takes norms, softmaxes and rotary angles in fp32 even for an fp64 model.

    An awkward model magnifies that rounding to 1e-3, so what asks for fp32 gets ``dtype`` if it is wider.
    """

    def __init__(self, dtype):
        self.dtype = torch.promote_types(dtype, torch.float32)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return self.dtype if value is torch.float32 else value

        if function is torch.Tensor.float:
            return args[0].to(self.dtype)
        return function(*map(widened, args), **{key: widened(value) for key, value in (kwargs or {}).items()})


def reference_loss(model, documents):
    total, targets, shift = 0, 0, int(model.config.model_type != "bert")
    for document in documents:
        labels = torch.tensor(document.labels[shift:])
        with AtLeast(model.dtype):
            logits = model(torch.tensor(document.ids)[None]).logits[0, : len(labels)].double()
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        targets += int((labels != -100).sum())
    return total / targets


def reference_scores(model, documents):
    with AtLeast(model.dtype):
        return [model(torch.tensor(document.ids)[None]).logits[0] for document in documents]


def reference_step(folder, documents, dtype=torch.float64):
    return step_of(load_reference(folder, dtype), documents)


def step_of(model, documents):
    return step_with_loss(model, reference_loss(model, documents))


def step_with_loss(model, loss):
    loss.backward()
    gradients = as_stored(model, {name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    return loss.item(), torch.cat([g.flatten() for g in gradients.values()]).double().norm().item(), gradients


def as_stored(model, tensors):
    """Transformers holds a layer's experts in two stacks, and stores them one by one."""
    is_mixtral, stored = model.config.model_type == "mixtral", {}
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    for name, tensor in tensors.items():
        name = name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name
        if tensor.dim() < 3:
            stored[name] = tensor
            continue
        prefix, kind = name.rsplit(".", 1)
        parts = [down] if kind == "down_proj" else [gate, up]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                stored[f"{prefix}.{expert}.{part}.weight"] = rows
    return stored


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
