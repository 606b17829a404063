"""A Hugging Face model folder: finding it, and reading parts of its tensors."""

import hashlib
import json
import re
import shutil
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture, Names
from isoshard.model.hf.config import read_config
from isoshard.model.hf.tokenizer import MaskTokens, read_mask_tokens
from isoshard.parallel.weights import Region, as_slices

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16

# All that describes a model besides its weights, and so goes into its export.
_DESCRIPTION = (
    *("config.json", "generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "tekken.json", "chat_template.*", "additional_chat_templates/*"),
)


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


@dataclass(frozen=True)
class ModelFolder:
    """``stored`` is None when the weights are to be ignored."""

    name: str  # on the hub, or else the path
    path: Path
    architecture: Architecture
    config_dtype: torch.dtype
    stored: Mapping[str, Stored] | None
    mask_tokens: MaskTokens | None  # for a masked language model whose tokenizer has them

    @classmethod
    def open(cls, model: str | PathLike[str], with_weights: bool = True) -> "ModelFolder":
        """``model`` is a folder, or the name of a model on the Hugging Face hub."""
        is_local = Path(model).is_dir()
        path = Path(model).resolve() if is_local else _download(str(model), *_DESCRIPTION)
        name = str(path if is_local else model)
        architecture, dtype = read_config(path / "config.json")
        mask_tokens = None if architecture.causal else read_mask_tokens(path, architecture.vocabulary)
        if not with_weights:
            return cls(name, path, architecture, dtype, None, mask_tokens)
        if not is_local:  # only now that we know we can train it
            path = _download(str(model), *_DESCRIPTION, "model*.safetensors", WEIGHTS_INDEX, is_large=True)
        names = architecture.names
        found = [tensor for file in _weight_files(path) for tensor in list_tensors(file, names.derived)]
        stored = _resolve_tying(by_current_names(found, names), architecture)
        return cls(name, path, architecture, dtype, stored, mask_tokens)

    def read(self, name: str, region: Region) -> Tensor:
        """Part of a stored tensor. A matrix is ``[outputs, inputs]``, however the file has it."""
        assert self.stored is not None
        return self.oriented(name, self.stored[name].read(region[::-1] if self._is_turned(name) else region))

    def oriented(self, name: str, tensor: Tensor) -> Tensor:
        """Turns a tensor between the layers' orientation and the files'."""
        return tensor.t() if self._is_turned(name) else tensor

    def file_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """What a file holds for a model of ``shapes``: those in its orientation, and the spare tensors."""
        turned = {name: shape[::-1] if self._is_turned(name) else shape for name, shape in shapes.items()}
        return turned | self.spare_shapes(shapes)

    def spare_shapes(self, used: Container[str]) -> dict[str, tuple[int, ...]]:
        pattern, stored = self.architecture.names.spare, self.stored or {}
        return {
            name: x.shape for name, x in stored.items() if name not in used and re.fullmatch(pattern, name)
        }

    def fingerprint(self) -> str:
        """Of the config and of samples spread through the weights. Run folders keep it, so it is fixed."""
        config = json.loads((self.path / "config.json").read_bytes())
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        for file in sorted({tensor.file for tensor in (self.stored or {}).values()}):
            size = file.stat().st_size
            with file.open("rb") as stream:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    stream.seek(start)
                    digest.update(stream.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def copy_description(self, folder: Path) -> None:
        for file in self.description_files():
            copy = folder / file.relative_to(self.path)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)

    def description_files(self) -> list[Path]:
        return sorted(file for pattern in _DESCRIPTION for file in self.path.glob(pattern) if file.is_file())

    def dtype_of(self, name: str) -> torch.dtype:
        return self.config_dtype if self.stored is None else self.stored[name].dtype

    def require_tensors(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse stored weights that are not exactly ``shapes``."""
        if self.stored is None:
            return
        shapes = self.file_shapes(shapes)
        for name, shape in shapes.items():
            if name not in self.stored:
                raise InputError(f"{self.path}: the config calls for {name}, which the weights lack")
            if self.stored[name].shape != shape:
                raise InputError(
                    f"{self.stored[name].file}: {name} has shape {list(self.stored[name].shape)}, "
                    f"but the config calls for {list(shape)}"
                )
        for name in sorted(self.stored.keys() - shapes.keys()):
            raise InputError(f"{self.stored[name].file}: the config has no place for {name!r}")

    def _is_turned(self, name: str) -> bool:
        return bool(re.fullmatch(self.architecture.names.transposed, name))


def _download(name: str, *patterns: str, is_large: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if is_large and sys.stderr.isatty() else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except HFValidationError:
        raise InputError(f"model {name!r} is neither a folder nor a name on the Hugging Face hub") from None
    except OSError as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"model {name!r} is not a folder, and the Hugging Face hub says: {reason}") from None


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
