"""Writing a Hugging Face folder, one tensor at a time."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from isoshard.model.folder import DTYPES, WEIGHTS, WEIGHTS_INDEX, ModelFolder

FILE_BYTES = 5 * 10**9

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def write_folder(
    out: Path, source: ModelFolder, shapes: Mapping[str, tuple[int, ...]], tensor_of: Callable[[str], Tensor]
) -> None:
    """Write the tensors of ``shapes``, fetched in that order, in ``source``'s dtypes and with its files.

    The source's spare tensors go along. ``out`` appears whole or not at all.
    """
    with appearing_whole(out) as folder:
        for file in source.description_files():
            copy = folder / file.relative_to(source.path)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        _write_weights(folder, source, shapes, tensor_of)


@contextmanager
def appearing_whole(out: Path) -> Iterator[Path]:
    """A folder to fill, which then becomes ``out``."""
    partial = out.with_name(f".{out.name}-{uuid.uuid4().hex[:8]}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(out)
    except BaseException:
        shutil.rmtree(partial)
        raise


def _write_weights(
    folder: Path,
    source: ModelFolder,
    shapes: Mapping[str, tuple[int, ...]],
    tensor_of: Callable[[str], Tensor],
) -> None:
    def stored_form(name: str) -> Tensor:
        tensor = tensor_of(name) if name in shapes else source.read(name, ())
        return tensor.to("cpu", source.dtype_of(name)).contiguous().view(torch.uint8)

    headers: list[dict[str, dict[str, object]]] = [{}]
    used = total = 0
    for name, shape in source.file_shapes(shapes).items():
        dtype = source.dtype_of(name)
        size = math.prod(shape) * dtype.itemsize
        if used and used + size > FILE_BYTES:
            headers.append({})
            used = 0
        headers[-1][name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (used, used + size)}
        used, total = used + size, total + size

    files: dict[str, str] = {}
    for number, header in enumerate(headers, start=1):
        file = WEIGHTS if len(headers) == 1 else f"model-{number:05}-of-{len(headers):05}.safetensors"
        files |= dict.fromkeys(header, file)
        # The safetensors library writes only from memory, which would put a whole file on one rank.
        text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / file, "wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            for name in header:
                stream.write(stored_form(name).numpy().data)
            stream.flush()
            os.fsync(stream.fileno())
    if len(headers) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))
