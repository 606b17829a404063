"""Writing a model as a Hugging Face folder, or its adapters as a PEFT folder, one tensor at a time."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isoshard.errors import RunError
from isoshard.files import appearing_whole
from isoshard.model.hf.config import parse_config
from isoshard.model.hf.end_tokens import read_json, stopping_tokens
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.rounding import round_keeping_update, round_stochastically
from isoshard.model.hf.safetensors import WEIGHT_FILES, Entry, write_safetensors, write_weights
from isoshard.model.hf.whole import WholeModel
from isoshard.options import ExportDtype
from isoshard.parallel.tensor.lora import DOWN, row_of

STAMP_FILE = "isoshard.json"  # It says which step an export holds.
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ADAPTER_PREFIX, _PEFT_ROWS = "base_model.model.", ".token_adapter.trainable_tokens_delta"


def write_model(
    model: WholeModel, out: Path, step: int, dtype: ExportDtype = "source", end_tokens: Collection[int] = ()
) -> None:
    """Write the weights with the source's other files. Generation stops at ``end_tokens``."""
    source, entries = model.source, {}
    shapes = source.file_shapes({name: model.tensors[name].shape for name in model.names()})
    for name, shape in shapes.items():
        original = model.tensors[name].dtype if name in model.tensors else source.dtype_of(name)
        entries[name] = Entry(shape, _DTYPES.get(dtype, original))
    with appearing_whole(out, outdated=WEIGHT_FILES) as folder:
        if isinstance(source, ModelFolder):  # A model of the user's own has only weights.
            source.copy_description(folder)
            _state_dtype(folder / "config.json", entries)
            _add_end_tokens(folder, () if source.label_names else end_tokens)
        write_weights(folder, entries, lambda name: _rounded(model, name, entries[name].dtype))
        _write_json(folder / STAMP_FILE, {"step": step, "dtype": dtype})


def write_adapter(model: WholeModel, out: Path, step: int) -> None:
    """Write the LoRA adapters, unrounded."""
    assert model.lora is not None
    assert isinstance(model.source, ModelFolder)
    arch, names = model.source.architecture, model.names(adapters=True)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if arch.label_names else "CAUSAL_LM" if arch.causal else None,
        "base_model_name_or_path": model.source.name,
        "r": model.lora.rank,
        "lora_alpha": model.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": bool(arch.names.transposed),
        "target_modules": [name.removesuffix(DOWN) for name in names if name.endswith(DOWN)],
        "modules_to_save": list(arch.head_modules) or None,
    }
    # PEFT stacks a table's trained rows in one tensor.
    stacks, tokens = defaultdict[str, list[str]](list), defaultdict[str, list[int]](list)
    for name in names:
        if row := row_of(name):
            tokens[table := row[0].removesuffix(".weight")].append(row[1])
        stacks[_ADAPTER_PREFIX + (table + _PEFT_ROWS if row else name)].append(name)
    entries = {}
    for key, parts in stacks.items():
        height, *rest = model.tensors[parts[0]].shape
        entries[key] = Entry((height * len(parts), *rest), model.like.dtype)
    with appearing_whole(out) as folder:
        _write_json(
            folder / "adapter_config.json", config | ({"trainable_token_indices": tokens} if tokens else {})
        )
        write_safetensors(
            folder / "adapter_model.safetensors",
            entries,
            lambda key: torch.cat([model.trained(name) for name in stacks[key]]),
        )
        _write_json(folder / STAMP_FILE, {"step": step})


def _rounded(model: WholeModel, name: str, dtype: torch.dtype) -> Tensor:
    """A frozen tensor has no update to keep, so it takes the nearest values."""
    if dtype.itemsize > 2 or not model.trained_parts(name):
        rounded = (exact := model.tensor(name)).to(dtype)
    else:
        exact, update = model.merged(name)
        rounded = model.source.oriented(
            name,
            round_stochastically(exact, dtype, name)
            if update is None
            else round_keeping_update(exact, update, dtype, name),
        )
    if rounded.numel() and not torch.stack(rounded.aminmax()).isfinite().all():
        largest = exact.abs().max()
        if not largest.isfinite():
            raise RunError(f"{name} is not finite, so nothing was exported")
        raise RunError(
            f"{name} reaches {largest.item():.3g}, which overflows {dtype}, so nothing was exported; "
            "give --export-dtype bf16 or fp32"
        )
    return rounded


def _state_dtype(path: Path, entries: Mapping[str, Entry]) -> None:
    """Transformers loads a model in its config's dtype, which would round wider files a second time."""
    sizes = Counter[torch.dtype]()
    for entry in entries.values():
        sizes[entry.dtype] += entry.size
    config, name = read_json(path), str(sizes.most_common(1)[0][0]).removeprefix("torch.")
    stated = dict.fromkeys([key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"], name)
    if config | stated != config:
        _write_json(path, config | stated)


def _add_end_tokens(folder: Path, end_tokens: Collection[int]) -> None:
    if not end_tokens:
        return
    path, known = folder / "generation_config.json", stopping_tokens(folder)
    if path.exists():
        generation = read_json(path)
    else:  # Transformers would have derived one from the config, and does not once there is a file.
        from transformers import GenerationConfig

        generation = GenerationConfig.from_model_config(parse_config(folder / "config.json")).to_diff_dict()
    added = sorted(set(end_tokens) - set(known))
    if added or generation.get("eos_token_id") is None or not path.exists():
        generation.pop("_from_model_config", None)
        _write_json(path, generation | {"eos_token_id": known + added})


def _write_json(path: Path, contents: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")
