"""LoRA adapters as whole tensors: merged into their weights, or written as PEFT stores them."""

import json
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from isoshard.model.export import appearing_whole
from isoshard.model.folder import ModelFolder
from isoshard.parallel.lora import DOWN, UP, Lora


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def merged(name: str, names: Container[str], tensor_of: Callable[[str], Tensor], lora: Lora | None) -> Tensor:
    weight, projection = tensor_of(name), name.removesuffix(".weight")
    if lora is None or projection + DOWN not in names:
        return weight
    return weight.addmm_(tensor_of(projection + UP), tensor_of(projection + DOWN), alpha=lora.scale)


def write_adapter(
    out: Path,
    source: ModelFolder,
    shapes: Mapping[str, tuple[int, ...]],
    tensor_of: Callable[[str], Tensor],
    lora: Lora,
) -> None:
    tensors = {f"base_model.model.{name}": tensor_of(name).cpu() for name in shapes}
    projections = [name.removesuffix(DOWN) for name in shapes if name.endswith(DOWN)]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if source.architecture.causal else None,
        "base_model_name_or_path": source.name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": bool(source.architecture.names.transposed),
        "target_modules": projections,
    }
    with appearing_whole(out) as folder:
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
