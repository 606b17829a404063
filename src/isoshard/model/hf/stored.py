"""The tensors in a model's safetensors files: listing them by name, and reading parts of them."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture, Names
from isoshard.model.blocks.head import Head
from isoshard.parallel.weights import Region, as_slices

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    """This tensor lies in a safetensors file, perhaps as one expert's part of the stack under ``key``."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # Its bytes start here in the file.
    within: tuple[int, int] | None = None  # In a stack, these are its expert and its first row.

    def index(self, region: Region = ()) -> tuple[Any, ...]:
        """Give the index of a ``region`` of it in the tensor under its key."""
        if self.within is None:
            return (*as_slices(region), ...)
        expert, first = self.within
        rows = region[0] if region else range(self.shape[0])
        return (expert, slice(first + rows.start, first + rows.stop), *as_slices(region[1:]), ...)

    def read(self, region: Region = ()) -> Tensor:
        """Map only this tensor's bytes, so that no header is parsed and no pages pile up in this process."""
        if not (size := math.prod(self.shape) * self.dtype.itemsize):
            return torch.empty(self.shape, dtype=self.dtype)
        with _reading(self.file):
            data = np.memmap(str(self.file), np.uint8, "c", self.offset, size)
        aligned = data.copy() if self.offset % self.dtype.itemsize else data
        return torch.from_numpy(aligned).view(self.dtype).view(self.shape)[as_slices(region)]


def stored_tensors(folder: Path, architecture: Architecture) -> dict[str, Stored]:
    """List the weights in a model's folder, under the names that the model uses."""
    names = architecture.names
    found = [tensor for file in _weight_files(folder) for tensor in list_tensors(file, names.derived)]
    return _resolve_tying(by_current_names(found, names), architecture)


def has_weights(folder: Path) -> bool:
    with suppress(InputError):
        return all(file.exists() for file in _weight_files(folder))
    return False


def list_tensors(file: Path, ignored: str = "") -> Iterator[Stored]:
    """List a file's tensors, but for those whose keys match ``ignored``."""
    # The library checks the header, but does not tell where each tensor lies.
    with _reading(file), safe_open(file, framework="pt"), file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data_start = stream.tell()
    for key, entry in sorted(header.items()):
        if key == "__metadata__" or re.fullmatch(ignored, key):
            continue
        if entry["dtype"] not in DTYPES:
            raise InputError(f"{file}: {key!r} is {entry['dtype']}; quantised weights cannot train")
        offset = data_start + entry["data_offsets"][0]
        yield Stored(file, key, tuple(entry["shape"]), DTYPES[entry["dtype"]], offset)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(f"{file} is missing or damaged: {error}") from None


def by_current_names(found: list[Stored], names: Names) -> dict[str, Stored]:
    """Name tensors as Transformers does today, whichever version or class of it saved them."""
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
    rows, row_bytes = tensor.shape[1] // len(parts), tensor.shape[2] * tensor.dtype.itemsize
    return {
        f"{match[1]}{names.experts}.{expert}.{part}.weight": replace(
            tensor,
            shape=(rows, tensor.shape[2]),
            offset=tensor.offset + (expert * tensor.shape[1] + number * rows) * row_bytes,
            within=(expert, number * rows),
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
    if not isinstance(architecture.head, Head):
        return stored
    names = architecture.names
    twins = {f"{names.head}.weight": f"{architecture.head.words.name}.weight"}
    if architecture.head.bias_name:
        twins[f"{names.head}.bias"] = f"{architecture.head.bias_name}.bias"
    for head, name in twins.items():
        if architecture.head.words.is_tied and head in stored:
            twin = stored.pop(head)
            if stored.setdefault(name, twin) is not twin and not stored[name].read().equal(twin.read()):
                raise InputError(
                    f"{twin.file}: {head} differs from {name}, but the config ties them; "
                    "set tie_word_embeddings to false"
                )
    return stored
