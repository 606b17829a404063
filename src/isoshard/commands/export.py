"""``isoshard export``: a run's checkpoint as a Hugging Face folder, one tensor at a time."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from isoshard.commands.run_folder import RunFolder
from isoshard.commands.run_record import RunRecord
from isoshard.engine.checkpoint.format import Checkpoint, newest_sound, saved_steps
from isoshard.errors import InputError
from isoshard.files import is_used
from isoshard.model.hf.export import write_adapter, write_model
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.stored import list_tensors
from isoshard.model.hf.whole import WholeModel
from isoshard.options import ExportDtype
from isoshard.parallel.tensor.lora import Lora, is_adapter


def export(
    run: Path, out: Path, as_adapter: bool, step: int | None, dtype: ExportDtype, note: Callable[[str], None]
) -> None:
    """Export the checkpoint of ``step``, or else the newest sound one."""
    folder = RunFolder(run)
    record, steps = folder.find_record(), saved_steps(folder.checkpoints)
    if record is None and not steps:
        raise InputError(f"{run} is not a run's folder; give the --out of isoshard train")
    if is_used(out):
        raise InputError(f"{out} is already in use; export to a new or empty folder")
    if step is not None and step not in steps:
        raise InputError(f"{run} has no checkpoint of step {step}; it keeps the steps {sorted(steps)}")
    if as_adapter and dtype != "source":
        raise InputError("an adapter is exported unrounded; leave out --export-dtype or --adapter")
    checkpoint = newest_sound(folder.checkpoints, steps if step is None else [step], _verified, note)

    kept = ModelFolder.open(folder.source, with_weights=False)
    source = replace(kept, stored={tensor.key: tensor for tensor in list_tensors(folder.spare)})
    like = torch.empty(0, dtype=checkpoint.dtype)
    whole = WholeModel(source, checkpoint.tensors, checkpoint.whole, like, 0, None)
    if any(map(is_adapter, checkpoint.tensors)):
        if record is None:
            raise InputError(f"{run / 'run.json'} is damaged, and only it says what the adapters belong to")
        whole = _with_lora(whole, record, needs_base=not as_adapter)
    elif as_adapter:
        raise InputError(f"{run} was not trained with --lora-rank, so it has no adapter; leave out --adapter")
    if as_adapter:
        write_adapter(whole, out.resolve(), checkpoint.step)
    else:
        write_model(whole, out.resolve(), checkpoint.step, dtype, checkpoint.end_tokens)
    note(f"step {checkpoint.step} is in {out}")


def _verified(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint.verify()
    return checkpoint


def _with_lora(whole: WholeModel, record: RunRecord, needs_base: bool) -> WholeModel:
    """Frozen weights are in no checkpoint, so they come from the model that the run began with."""
    settings = record.settings
    stored = record.open_model("pass --adapter").stored if needs_base and record.has_stored_model else None
    source = replace(whole.source, name=record.model, stored=stored)
    lora = Lora.of(settings["--lora-rank"], settings["--lora-alpha"])
    return replace(whole, source=source, seed=settings["--seed"], lora=lora)
