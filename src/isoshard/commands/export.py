"""``isoshard export``: a run's newest checkpoint as a Hugging Face folder, one tensor at a time."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from isoshard.commands.run_folder import RunFolder
from isoshard.engine.checkpoint.format import Checkpoint, newest_sound, saved_steps
from isoshard.errors import InputError
from isoshard.files import is_used
from isoshard.model.hf.export import write_adapter, write_model
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.stored import list_tensors
from isoshard.model.hf.whole import WholeModel
from isoshard.parallel.tensor.lora import Lora


def export(run: Path, out: Path, as_adapter: bool, note: Callable[[str], None]) -> None:
    folder = RunFolder(run)
    if not (run / "run.json").exists() or (record := folder.read()) is None:
        raise InputError(f"{run} is not a run's folder; give the --out of isoshard train")
    if is_used(out):
        raise InputError(f"{out} is already in use; export to a new or empty folder")
    settings = record["settings"]
    lora = Lora.of(settings["--lora-rank"], settings["--lora-alpha"])
    if as_adapter and lora is None:
        raise InputError(f"{run} was not trained with --lora-rank, so it has no adapter; leave out --adapter")
    checkpoint = newest_sound(folder.checkpoints, saved_steps(folder.checkpoints), _verified, note)
    source = _source(folder, record, needs_weights=lora is not None and not as_adapter)
    like = torch.empty(0, dtype=checkpoint.dtype)
    whole = WholeModel(source, checkpoint.tensors, checkpoint.whole, like, settings["--seed"], lora)
    if as_adapter:
        write_adapter(whole, out.resolve(), checkpoint.step)
    else:
        write_model(whole, out.resolve(), checkpoint.step, end_tokens=checkpoint.end_tokens)
    note(f"step {checkpoint.step} is in {out}")


def _verified(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint.verify()
    return checkpoint


def _source(folder: RunFolder, record: dict[str, Any], needs_weights: bool) -> ModelFolder:
    """Frozen weights are in no checkpoint, so they come from the model that the run began with."""
    kept = replace(ModelFolder.open(folder.source, with_weights=False), name=record["model"])
    if record["settings"]["--init"] == "random":
        return kept
    if not needs_weights:
        return replace(kept, stored={tensor.key: tensor for tensor in list_tensors(folder.spare)})
    original = ModelFolder.open(record["model"])
    if original.fingerprint() != record["settings"]["model"]:
        raise InputError(f"{record['model']} has changed since the run began; put it back, or pass --adapter")
    return original
