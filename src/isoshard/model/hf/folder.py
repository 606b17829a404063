"""A Hugging Face model folder: finding it, and telling it from any other."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import torch

from isoshard.model.architecture import Architecture
from isoshard.model.hf.chat_template import ChatTemplates, read_chat_templates, write_chat_templates
from isoshard.model.hf.config import read_config
from isoshard.model.hf.hub import download
from isoshard.model.hf.source import WeightSource
from isoshard.model.hf.stored import WEIGHTS_INDEX, has_weights, stored_tensors
from isoshard.model.hf.tokenizer import TOKENIZER_FILES, MaskTokens, read_mask_tokens

_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16
_HASHING_THREADS = 4

# These files describe a model besides its weights, and so go into its export.
_DESCRIPTION = ("config.json", "generation_config.json", *TOKENIZER_FILES)


@dataclass(frozen=True, kw_only=True)
class ModelFolder(WeightSource):
    """This is a model as Hugging Face stores it, with its config and its tokenizer."""

    path: Path
    architecture: Architecture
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
        return cls(
            name=name,
            stored=stored,
            names=architecture.names,
            default_dtype=dtype,
            init_std=architecture.init_std,
            residual_init_std=architecture.init_std * architecture.residual_init_scale,
            path=path,
            architecture=architecture,
            mask_tokens=mask_tokens,
            commit=commit,
        )

    def with_chat_template(self, source: str | PathLike[str] | None) -> "ModelFolder":
        """Return this model with the chat template of ``source``, a Jinja file or another model."""
        return (
            self if source is None else replace(self, chat_templates=read_chat_templates(source, self.path))
        )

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
