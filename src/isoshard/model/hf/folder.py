"""A Hugging Face model folder: finding it, and reading parts of its tensors."""

import hashlib
import json
import re
import shutil
from collections.abc import Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture
from isoshard.model.hf.chat_template import ChatTemplates, read_chat_templates, write_chat_templates
from isoshard.model.hf.config import read_config
from isoshard.model.hf.hub import download
from isoshard.model.hf.stored import WEIGHTS_INDEX, Stored, has_weights, stored_tensors
from isoshard.model.hf.tokenizer import TOKENIZER_FILES, MaskTokens, read_mask_tokens
from isoshard.parallel.weights import Region

_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16
_HASHING_THREADS = 4

# These files describe a model besides its weights, and so go into its export.
_DESCRIPTION = ("config.json", "generation_config.json", *TOKENIZER_FILES)


@dataclass(frozen=True)
class ModelFolder:
    """A model as Hugging Face stores it. ``stored`` is None when its weights are to be ignored."""

    name: str  # This is its name on the hub, or else its path.
    path: Path
    architecture: Architecture
    config_dtype: torch.dtype
    stored: Mapping[str, Stored] | None
    mask_tokens: MaskTokens | None  # A masked language model has them, if its tokenizer does.
    commit: str | None = None  # A model from the hub has one.
    chat_templates: ChatTemplates | None = None  # These take the place of the folder's own.

    @classmethod
    def open(
        cls, model: str | PathLike[str], with_weights: bool = True, commit: str | None = None
    ) -> "ModelFolder":
        """Open a folder, or else a model on the Hugging Face hub at ``commit``, by default its newest."""
        is_local = Path(model).is_dir()
        path = Path(model).resolve() if is_local else download(str(model), commit, _DESCRIPTION)
        name, commit = (str(path), None) if is_local else (str(model), path.name)
        architecture, dtype = read_config(path / "config.json")
        mask_tokens = None if architecture.causal else read_mask_tokens(path, architecture.vocabulary)
        if with_weights and not is_local:  # The weights wait until we know that we can train them.
            download(name, commit, ["model*.safetensors", WEIGHTS_INDEX], not has_weights(path))
        stored = stored_tensors(path, architecture) if with_weights else None
        return cls(name, path, architecture, dtype, stored, mask_tokens, commit)

    def with_chat_template(self, source: str | PathLike[str] | None) -> "ModelFolder":
        """Return this model with the chat template of ``source``, a Jinja file or another model."""
        return (
            self if source is None else replace(self, chat_templates=read_chat_templates(source, self.path))
        )

    def read(self, name: str, region: Region) -> Tensor:
        """Read part of a stored tensor. A matrix is ``[outputs, inputs]``, however the file has it."""
        assert self.stored is not None
        return self.oriented(name, self.stored[name].read(region[::-1] if self._is_turned(name) else region))

    def oriented(self, name: str, tensor: Tensor) -> Tensor:
        """Turn a tensor between the layers' orientation and the files'."""
        return tensor.t() if self._is_turned(name) else tensor

    def file_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """List what the files hold for a model of ``shapes``: those, oriented, and the spare tensors."""
        turned = {name: shape[::-1] if self._is_turned(name) else shape for name, shape in shapes.items()}
        return turned | self.spare_shapes(shapes)

    def spare_shapes(self, used: Container[str]) -> dict[str, tuple[int, ...]]:
        """List the stored tensors that training has no use for, such as a pooler, but an export keeps."""
        pattern, stored = self.architecture.names.spare, self.stored or {}
        return {
            name: x.shape for name, x in stored.items() if name not in used and re.fullmatch(pattern, name)
        }

    def fingerprint(self) -> str:
        """Hash the config and samples of the weights, which is quick. Runs record it, so it is fixed."""
        config = json.loads((self.path / "config.json").read_bytes())
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        for file in sorted({tensor.file for tensor in (self.stored or {}).values()}):
            size = file.stat().st_size
            with file.open("rb") as stream:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    stream.seek(start)
                    digest.update(stream.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def weights_digest(self, part: int = 0, parts: int = 1) -> int:
        """Hash every byte of one of ``parts`` shares of the tensors. The shares' hashes sum to the whole's.

        Runs record it, so it is fixed.
        """

        def digest(name: str) -> int:
            assert self.stored is not None
            hashed = hashlib.sha256(name.encode())
            hashed.update(self.stored[name].read().flatten().view(torch.uint8).numpy().data)
            return int.from_bytes(hashed.digest())

        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            return sum(threads.map(digest, sorted(self.stored or ())[part::parts]))

    def copy_description(self, folder: Path) -> None:
        for file in self.description_files():
            copy = folder / file.relative_to(self.path)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        if self.chat_templates:
            write_chat_templates(self.chat_templates, folder)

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
