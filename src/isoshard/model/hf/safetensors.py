"""Writing safetensors files, one tensor at a time."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.model.hf.stored import DTYPES, WEIGHTS, WEIGHTS_INDEX

FILE_BYTES = 5 * 10**9
WEIGHT_FILES = r"model\.safetensors(\.index\.json)?|model-\d{5}-of-\d{5}\.safetensors"
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_weights(folder: Path, entries: Mapping[str, Entry], tensor_of: Callable[[str], Tensor]) -> None:
    """Write one file or several, as Hugging Face has them. The tensors are fetched in order."""
    parts: list[dict[str, Entry]] = [{}]
    used = 0
    for name, entry in entries.items():
        if used and used + entry.size > FILE_BYTES:
            parts.append({})
            used = 0
        parts[-1][name], used = entry, used + entry.size
    files: dict[str, str] = {}
    for number, part in enumerate(parts, start=1):
        file = WEIGHTS if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
        files |= dict.fromkeys(part, file)
        write_safetensors(folder / file, part, tensor_of)
    if len(parts) > 1:
        index = {
            "metadata": {"total_size": sum(entry.size for entry in entries.values())},
            "weight_map": files,
        }
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))


def write_safetensors(path: Path, entries: Mapping[str, Entry], tensor_of: Callable[[str], Tensor]) -> str:
    """Write a file and return its SHA-256. The library would need all of it in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    used, digest = 0, hashlib.sha256()
    for name, entry in entries.items():
        header[name] = {
            "dtype": CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": (used, used + entry.size),
        }
        used += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as stream:

        def write(data: bytes | memoryview) -> None:
            stream.write(data)
            digest.update(data)

        write(len(text).to_bytes(8, "little") + text)
        for name, entry in entries.items():
            write(tensor_of(name).to("cpu", entry.dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
        stream.flush()
        os.fsync(stream.fileno())
    return digest.hexdigest()
