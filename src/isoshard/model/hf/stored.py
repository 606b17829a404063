"""The tensors in a model's safetensors files: listing them by name, and reading parts of them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture, Names
from isoshard.parallel.weights import Region, as_slices

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    within: tuple[int, int] | None = None  # the expert and first row, if the file stacks all experts

    def index(self, region: Region = ()) -> tuple[Any, ...]:
        """Where a ``region`` of it lies in the tensor under its key."""
        if self.within is None:
            return (*as_slices(region), ...)
        expert, first = self.within
        rows = region[0] if region else range(self.shape[0])
        return (expert, slice(first + rows.start, first + rows.stop), *as_slices(region[1:]), ...)

    def read(self, region: Region = ()) -> Tensor:
        # Opened anew each time, so that the pages read do not pile up in this process.
        with _open(self.file) as file:
            return file.get_slice(self.key)[self.index(region)]


def stored_tensors(folder: Path, architecture: Architecture) -> dict[str, Stored]:
    """List the weights in a model's folder, under the names that the model uses."""
    names = architecture.names
    found = [tensor for file in _weight_files(folder) for tensor in list_tensors(file, names.derived)]
    return _resolve_tying(by_current_names(found, names), architecture)


@contextmanager
def _open(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as opened:
            yield opened
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is missing or damaged: {error}") from None


def list_tensors(file: Path, ignored: str = "") -> Iterator[Stored]:
    with _open(file) as opened:
        for key in opened.keys():  # noqa: SIM118 (not a dict)
            if re.fullmatch(ignored, key):
                continue
            tensor = opened.get_slice(key)
            if tensor.get_dtype() not in DTYPES:
                raise InputError(f"{file}: {key!r} is {tensor.get_dtype()}; quantised weights cannot train")
            yield Stored(file, key, tuple(tensor.get_shape()), DTYPES[tensor.get_dtype()])


def by_current_names(found: list[Stored], names: Names) -> dict[str, Stored]:
    is_bare = not any(tensor.key.startswith(f"{names.base}.") for tensor in found)
    stored: dict[str, Stored] = {}
    for tensor in found:
        name = (
            f"{names.base}.{tensor.key}" if is_bare and not tensor.key.startswith(names.head) else tensor.key
        )
        for old, new in names.old_endings:
            name = name.removesuffix(old) + new if name.endswith(old) else name
        stored |= _unstacked(name, tensor, names)
    return stored


def _unstacked(name: str, tensor: Stored, names: Names) -> dict[str, Stored]:
    """Transformers can save a layer's experts as it holds them, in two stacks."""
    match = re.fullmatch(r"(.*\.)mlp\.experts\.(gate_up|down)_proj", name)
    if match is None or len(tensor.shape) != 3:
        return {name: tensor}
    parts = names.expert_projections[:2] if match[2] == "gate_up" else names.expert_projections[2:]
    rows = tensor.shape[1] // len(parts)
    return {
        f"{match[1]}{names.experts}.{expert}.{part}.weight": replace(
            tensor, shape=(rows, tensor.shape[2]), within=(expert, number * rows)
        )
        for expert in range(tensor.shape[0])
        for number, part in enumerate(parts)
    }


def _weight_files(path: Path) -> list[Path]:
    if (path / WEIGHTS).exists():
        return [path / WEIGHTS]
    if not (path / WEIGHTS_INDEX).exists():
        raise InputError(
            f"{path} has no {WEIGHTS}, and pickled weights are never opened; "
            "save the model as safetensors, or pass --init random to train from scratch"
        )
    try:
        files = json.loads((path / WEIGHTS_INDEX).read_bytes())["weight_map"].values()
        return [path / file for file in sorted(set(files))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path / WEIGHTS_INDEX} is damaged: {error!r}") from None


def _resolve_tying(stored: dict[str, Stored], architecture: Architecture) -> dict[str, Stored]:
    """A tied weight may be stored under either name, or both."""
    names = architecture.names
    twins = {f"{names.head}.weight": f"{names.embedding}.weight"}
    if names.head_bias:
        twins[f"{names.head}.bias"] = f"{names.head_bias}.bias"
    for head, name in twins.items():
        if architecture.tied and head in stored:
            twin = stored.pop(head)
            if stored.setdefault(name, twin) is not twin and not stored[name].read().equal(twin.read()):
                raise InputError(
                    f"{twin.file}: {head} differs from {name}, but the config ties them; "
                    "set tie_word_embeddings to false"
                )
    return stored
