"""A model as whole tensors, fetched one at a time, and the Hugging Face and PEFT folders made of them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from isoshard.files import appearing_whole
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.safetensors import WEIGHT_FILES, Entry, write_safetensors, write_weights
from isoshard.model.initial import initial_values
from isoshard.parallel.tensor.lora import DOWN, UP, Lora, is_adapter
from isoshard.parallel.weights import Fill


class Global(NamedTuple):
    """A tensor of the model. A matrix is ``[outputs, inputs]``."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # that it came in
    frozen: Fill | None  # if it is not trained, how it was made


@dataclass(frozen=True)
class WholeModel:
    """``trained(name)`` gives a tensor that is not frozen, with the dtype and the device of ``like``."""

    source: ModelFolder
    tensors: Mapping[str, Global]
    trained: Callable[[str], Tensor]
    like: Tensor
    seed: int
    lora: Lora | None

    def names(self, adapters: bool = False) -> list[str]:
        return [name for name in self.tensors if is_adapter(name) == adapters]

    def tensor(self, name: str) -> Tensor:
        """As a Hugging Face file has it, with any adapter merged in."""
        if name not in self.tensors:
            return self.source.read(name, ())
        shape, _, fill = self.tensors[name]
        projection = name.removesuffix(".weight")
        if fill is None:
            whole = self.trained(name)
        else:  # what the ranks hold of it may have been rounded
            region = tuple(map(range, shape))
            whole = initial_values(
                self.like.new_empty(shape), self.source, self.seed, name, fill, shape, region
            )
        if self.lora and projection + DOWN in self.tensors:
            whole.addmm_(
                self.trained(projection + UP), self.trained(projection + DOWN), alpha=self.lora.scale
            )
        return self.source.oriented(name, whole).contiguous()

    def write(self, out: Path) -> None:
        """With the source's files, dtypes and spare tensors."""
        shapes = self.source.file_shapes({name: self.tensors[name].shape for name in self.names()})
        entries = {
            name: Entry(
                shape, self.tensors[name].dtype if name in self.tensors else self.source.dtype_of(name)
            )
            for name, shape in shapes.items()
        }
        with appearing_whole(out, outdated=WEIGHT_FILES) as folder:
            self.source.copy_description(folder)
            write_weights(folder, entries, self.tensor)

    def write_adapter(self, out: Path) -> None:
        assert self.lora is not None
        arch = self.source.architecture
        names = self.names(adapters=True)
        prefix = "base_model.model."
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if arch.causal else None,
            "base_model_name_or_path": self.source.name,
            "r": self.lora.rank,
            "lora_alpha": self.lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": bool(arch.names.transposed),
            "target_modules": [name.removesuffix(DOWN) for name in names if name.endswith(DOWN)],
        }
        entries = {prefix + name: Entry(self.tensors[name].shape, self.like.dtype) for name in names}
        with appearing_whole(out) as folder:
            (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
            write_safetensors(
                folder / "adapter_model.safetensors",
                entries,
                lambda key: self.trained(key.removeprefix(prefix)),
            )
