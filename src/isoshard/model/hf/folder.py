"""A Hugging Face model folder: finding it, and telling it from any other."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from isoshard.errors import InputError
from isoshard.model.architecture import Architecture
from isoshard.model.blocks.scoring import ScoringHead
from isoshard.model.hf.chat_template import ChatTemplates, read_chat_templates, write_chat_templates
from isoshard.model.hf.config import parse_config, read_config, scoring_class
from isoshard.model.hf.hub import download
from isoshard.model.hf.source import WeightSource
from isoshard.model.hf.stored import WEIGHTS_INDEX, has_weights, stored_tensors
from isoshard.model.hf.tokenizer import TOKENIZER_FILES, MaskTokens, read_mask_tokens, read_padding_id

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
    config_changes: Mapping[str, Any] | None = None  # These go into each copy of the config.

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

    @property
    def label_names(self) -> tuple[str, ...]:
        """Name the outputs of the scoring head. A language model has none."""
        return self.architecture.label_names

    def with_scoring_head(self, label_names: Sequence[str]) -> "ModelFolder":
        """Return this model with a score for each of ``label_names``. A head that it came with is kept."""
        names, arch = _checked(label_names, self.label_names, self.name), self.architecture
        changes = dict(self.config_changes or {}) | {
            "id2label": dict(enumerate(names)),
            "label2id": {name: number for number, name in enumerate(names)},
        }
        if isinstance(arch.head, ScoringHead):
            arch = replace(arch, head=replace(arch.head, label_names=names))
        else:
            config = parse_config(self.path / "config.json")
            if (padding_id := config.pad_token_id) is None:  # Transformers scores no batch without one.
                padding_id = read_padding_id(self.path, arch.vocabulary)
            arch = arch.with_scoring_head(names, padding_id)
            new = "|".join(rf"{re.escape(module)}\.(weight|bias)" for module in arch.head_modules)
            arch = replace(arch, names=replace(arch.names, new=new))
            changes |= {"architectures": [scoring_class(config)], "pad_token_id": padding_id}
            changes |= {"num_labels": len(names), "problem_type": None}
        return replace(self, architecture=arch, names=arch.names, config_changes=changes)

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
        if self.config_changes:
            config = json.loads((folder / "config.json").read_bytes()) | dict(self.config_changes)
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if self.chat_templates:
            write_chat_templates(self.chat_templates, folder)

    def description_files(self) -> list[Path]:
        return sorted(file for pattern in _DESCRIPTION for file in self.path.glob(pattern) if file.is_file())


def _checked(label_names: Sequence[str], known: tuple[str, ...], model: str) -> tuple[str, ...]:
    """Refuse names that no head can have, or that do not suit one that has the ``known`` ones."""
    names = tuple(label_names)
    are_strings = not isinstance(label_names, str) and all(isinstance(name, str) for name in names)
    if not (names and are_strings and len(set(names)) == len(names)):
        raise InputError(f"the labels are {label_names!r:.80}, but must be one or more different names")
    if known and len(known) != len(names):
        raise InputError(
            f"{model} has a scoring head of {len(known)} outputs, but {len(names)} are needed; "
            "start from a language model, or from a head of that size"
        )
    if any(name in known and name != old for name, old in zip(names, known, strict=False)):
        raise InputError(f"{model} has learnt the labels {list(known)!r:.200}; give them in that order")
    return names
