"""``isoshard verify``: one step on a layout, against one device and against Transformers' own model."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from isoshard.commands.launch import Launch, open_model
from isoshard.commands.shrink import shrink
from isoshard.commands.synthetic import random_documents
from isoshard.commands.verdict import TOLERANCES, Outcome, Verdict, compare, errors, lone_mesh
from isoshard.data.cache import piece_length, prepare
from isoshard.data.documents import IGNORED, Document
from isoshard.engine.model import Model
from isoshard.engine.optim.optimizer import Optimizer
from isoshard.errors import InputError
from isoshard.mesh.launch.torchrun import launched_ranks
from isoshard.mesh.layout import Layout
from isoshard.mesh.mesh import Mesh
from isoshard.model.architecture import Architecture
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.stored import Stored, by_current_names
from isoshard.objectives.examples import to_example
from isoshard.options import JobOptions
from isoshard.planning.hardware import host_memory

_BYTES_A_PARAMETER = 64  # several runs' weights and gradients, some in fp64
_NOISE_MARGIN = 8
_WIDER = {"fp8": "fp32", "bf16": "fp32", "fp32": "fp64"}


@dataclass(frozen=True)
class Report:
    notes: list[str]
    verdicts: list[Verdict]

    @property
    def passed(self) -> bool:
        return all(self.verdicts)


def verify_layout(model: str, files: list[Path], options: JobOptions) -> Report:
    if launched_ranks():
        raise InputError("verify starts its own ranks, on this machine; run it without torchrun")
    options = replace(options, precision="fp32" if options.precision == "auto" else options.precision)
    original = open_model(model, replace(options, init="random"))
    layout = Layout() if options.layout == "auto" else Layout.parse(options.layout)
    room = host_memory() / (_BYTES_A_PARAMETER + 8 * layout.ranks / (layout.tp * layout.pp))
    with tempfile.TemporaryDirectory() as scratch:
        notes, size = [], original.architecture.parameters
        if size <= room:
            folder = open_model(model, options)
        else:
            folder = shrink(original, room, layout.pp * options.interleave, Path(scratch))
            small = folder.architecture
            notes.append(
                f"The model's {size:,} parameters are too many for this machine, "
                f"so it was shrunk: random weights, {len(small.layers)} layers, hidden size {small.hidden}, "
                f"vocabulary {small.vocabulary}, the same head counts."
            )
        documents = _documents(options, files, original, folder.architecture)
        launch = Launch.plan(options, folder, len(documents), max(map(len, documents)))
        notes.append(
            f"One step of {len(documents)} documents, "
            f"{sum(map(len, documents))} tokens, in {options.precision}."
        )
        return Report(
            notes,
            [_against_one_device(launch, documents), _against_transformers(launch, documents, Path(scratch))],
        )


def _documents(
    options: JobOptions, files: list[Path], original: ModelFolder, arch: Architecture
) -> list[Document]:
    """The data's first step that has a target, or random documents of uneven lengths."""
    if not files:
        longest = min(piece_length(original, options.seq_len), options.seq_len or options.batch_tokens // 2)
        lengths = [max(2, longest * share // 100) for share in (100, 47, 23, 11, 1)]
        return [random_documents(arch, 1, length, options.seed + length)[0] for length in lengths]
    for step in prepare(files, original, options.seq_len).steps(options.batch_tokens):
        # A masked model's documents are masked once, for every run.
        examples = [
            to_example(one, 0, original.architecture.traits, original.mask_tokens, None) for one in step
        ]
        if any(example.targets for example in examples):
            pairs = [
                (e.ids, d.labels if arch.causal else e.answers) for e, d in zip(examples, step, strict=True)
            ]
            return [
                Document(ids % arch.vocabulary, np.where(x < 0, x, x % arch.vocabulary)) for ids, x in pairs
            ]
    raise InputError(f"{files[0]}: the text is so short that no token was masked")


def _outcome(model: Model, documents: list[Document], dropout: bool = True) -> Outcome:
    if model.lora:  # until B has moved, A's gradient is 0
        model.backward(documents)
        Optimizer(model, lr=0.1, kind="sgd").step()
    loss = model.backward(documents, dropout=dropout) or 0.0
    gradients = ((name, gradient.cpu()) for name, gradient in model.gradients())
    return loss, {name: gradient for name, gradient in gradients if model.mesh.rank == 0}


def _on_layout(mesh: Mesh, launch: Launch, documents: list[Document]) -> Outcome:
    return _outcome(launch.load_model(mesh), documents)


def _against_one_device(launch: Launch, documents: list[Document]) -> Verdict:
    """The noise to be expected is how far one device is from itself in the next wider precision."""
    options = launch.options

    def on_one_device(precision: Any) -> Outcome:
        same: dict[str, Any] = {
            "seed": options.seed,
            "lora_rank": options.lora_rank,
            "lora_alpha": options.lora_alpha,
        }
        return _outcome(
            Model(launch.folder, lone_mesh(launch.device), precision=precision, **same), documents
        )

    actual = launch.run(_on_layout, launch, documents)[0]
    expected = on_one_device(options.precision)
    noise = dict.fromkeys(["loss", *expected[1]], TOLERANCES[torch.float64] / _NOISE_MARGIN)
    if options.precision in _WIDER:
        noise = errors(expected, on_one_device(_WIDER[options.precision]))
    typical = max(median(noise.values()), 1e-15)
    title = f"{launch.layout} against one device"
    return compare(title, actual, expected, lambda name: _NOISE_MARGIN * max(noise.get(name, 0), typical))


def _against_transformers(launch: Launch, documents: list[Document], scratch: Path) -> Verdict:
    """Compare in fp32, and without dropout, the balancing loss or adapters, where Transformers differs."""
    folder, arch = launch.folder, launch.folder.architecture
    path = launch.folder.path
    model = Model(folder, lone_mesh(launch.device), precision="fp32", seed=launch.options.seed)
    if folder.stored is None:  # in fp32, whatever dtype the config names
        model.export(path := scratch / "random", dtype="fp32")
    actual = _outcome(model, documents, dropout=False)
    del model
    expected = _transformers_outcome(path, arch, documents, launch.device)
    return compare("one device against Transformers", actual, expected, lambda _: TOLERANCES[torch.float32])


def _transformers_outcome(path: Path, arch: Architecture, documents: list[Document], device: str) -> Outcome:
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    kind: Any = AutoModelForCausalLM if arch.causal else AutoModelForMaskedLM
    model = kind.from_pretrained(
        path, dtype=torch.float32, use_safetensors=True, experts_implementation="eager"
    )
    model.to(device).eval()
    labels = [torch.tensor(document.labels[arch.causal :], device=device) for document in documents]
    targets, losses = sum(int((own != IGNORED).sum()) for own in labels), []
    for document, own in zip(documents, labels, strict=True):
        logits = model(torch.tensor(document.ids, device=device)[None]).logits[0, : len(own)]
        loss = cross_entropy(logits, own, reduction="sum") / targets
        loss.backward()
        losses.append(loss.item())
    held = {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}
    stored = by_current_names(
        [Stored(path, key, tuple(x.shape), x.dtype) for key, x in held.items()], arch.names
    )
    return math.fsum(losses), {name: held[tensor.key][tensor.index()] for name, tensor in stored.items()}
