"""``isoshard train``: a whole run, from its start or from its newest checkpoint."""

import gc
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from isoshard.commands.metrics import Metrics
from isoshard.commands.run_folder import RunFolder, read_stamp, stamp_if_unstamped
from isoshard.commands.run_record import RunRecord, weights_hash
from isoshard.commands.setup import Reporter, Setup
from isoshard.commands.stop import StoppedError, StopRequest
from isoshard.commands.train_loop import DivergedError, Run, RunData, TrainingLoop
from isoshard.engine.checkpoint.checkpoints import Checkpoints
from isoshard.engine.checkpoint.format import saved_steps
from isoshard.engine.model import Model
from isoshard.engine.optim.optimizer import Optimizer
from isoshard.errors import InputError, RunError
from isoshard.files import Json, scratch_path
from isoshard.mesh.job import Job
from isoshard.mesh.mesh import Mesh
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.hf.stored import stored_tensors
from isoshard.options import JobOptions, TrainOptions

_DEFAULT_KEEP = 2
_LR_FROM_SCRATCH = 6e-4
# With these values, an option is settled later: by the hardware, or by the data.
_UNSETTLED = {"--precision": "auto", "--objective": "auto", "--beta": None, "--lr": None}


def train(model: str, files: list[Path], job: JobOptions, options: TrainOptions, reporter: Reporter) -> None:
    folder = RunFolder(options.out)
    record = folder.read_record()
    if record and job.precision == "auto":  # On other hardware too, it stays what it first came to.
        job = replace(job, precision=record.settings["--precision"])
    given = job.recorded() | options.recorded()
    settings = dict(setting for setting in given.items() if setting not in _UNSETTLED.items())
    folder.require_same_run(settings)
    commit = record.commit if record and record.model == model else None
    teacher_commit = record.teacher_commit if record and record.teacher == job.teacher else None
    setup = Setup.prepare(
        model, files, job, reporter, held_out=options.eval_data, commit=commit, teacher_commit=teacher_commit
    )
    source, objective = setup.launch.task.folder, setup.launch.task.objective
    if options.lr is None:
        options = replace(options, lr=_LR_FROM_SCRATCH if job.init == "random" else objective.lr)
    settings |= {"--objective": setup.data.objective, "--beta": objective.beta, "--lr": options.lr}
    # The template is recorded by its text, so that its file may move.
    settings |= {
        "model": source.fingerprint(),
        "chat template": source.chat_templates,
        "data": setup.data.digest,
    }
    folder.require_same_run(settings)

    seed = job.seed if options.shuffle else None
    steps = options.steps or setup.count_steps(options.epochs or 1, seed)
    run = Run(setup, options, folder, steps, seed, StopRequest())
    with run.stop.listening(is_launcher=True):
        done, is_finished = _launch(run, settings)
    if is_finished:
        return
    if done == steps:
        raise RunError(f"stopped before {folder.model} was evaluated; the same command does that")
    stamp = read_stamp(folder.model)
    outdated = f", and until then {folder.model} holds step {stamp.get('step') or 'unknown'}" if stamp else ""
    raise RunError(f"stopped after step {done} of {steps}; the same command resumes from there{outdated}")


def _launch(run: Run, settings: Json) -> tuple[int, bool]:
    while True:
        with suppress(DivergedError):
            return run.setup.launch.run(_train_rank, run, settings)[0]
        gc.collect()  # If this process is a rank, its model must go before the next is loaded.


def _train_rank(mesh: Mesh, run: Run, settings: Json) -> tuple[int, bool]:
    """Return the steps that are done, and whether the run is finished."""
    folder, note = run.folder, run.setup.reporter_of(mesh).note
    with run.stop.listening(is_launcher=False), folder.claimed(mesh):
        learner = run.setup.load_learner(mesh)
        model = learner.model
        model.end_tokens.update(run.setup.data.end_tokens)
        record = _updated_record(run, model, settings | {"--precision": model.precision})
        assert record.keep is not None
        if mesh.rank == 0 and learner.objective.needs_starting_scores:
            folder.write_record(record)  # The record makes the folder a run's, and says whose the scores are.
        try:
            data = RunData(run, learner)
        except StoppedError:
            return folder.saved_step(), False
        optimizer = Optimizer.of(model, run.options)
        with Checkpoints(folder.checkpoints, optimizer, keep=record.keep, note=note) as checkpoints:
            progress = checkpoints.restore() or {"steps": run.steps, "epoch": 0, "step_in_epoch": 0}
            _admit_changes(run, record, settings, model.step)
            first_step = model.step
            if model.step:
                note(f"resuming after step {model.step}")
            if (planned := progress["steps"]) != run.steps:
                note(f"the run had {planned} steps; the rest now follow the schedule for {run.steps}")
            metrics = _begin(run, record, model, planned) if mesh.rank == 0 else None
            loop = TrainingLoop(run, record, learner, data, optimizer, checkpoints, metrics)
            loop.train(progress["epoch"], progress["step_in_epoch"])

        is_finished = model.step == run.steps
        if is_finished:
            _export(run, model, has_trained=model.step > first_step)
            held_out = run.setup.held_out
            if held_out is not None and record.evaluated != (wanted := [model.step, held_out.digest]):
                _load_export(model, folder)
                if (is_finished := loop.evaluate()) and mesh.rank == 0:
                    folder.write_record(replace(record, evaluated=wanted))
        if metrics:
            metrics.plot(learner.objective.figures)
    return model.step, is_finished


def _updated_record(run: Run, model: Model, settings: Json) -> RunRecord:
    """Check that the folder holds this run or none, and bring its record up to date, in memory only."""
    folder, job, source = run.folder, model.mesh.job, model.folder
    weights = _weights_hash(source, job)
    if teacher := run.setup.launch.task.teacher:
        settings = settings | {"teacher": [teacher.fingerprint(), _weights_hash(teacher, job)]}
    found = folder.read_record(), saved_steps(folder.checkpoints), folder.model.exists()
    record, saved, has_model = job.gather_objects(found)[0]
    if record is None:
        record = RunRecord(settings)
    else:  # Another job may have had the folder since the launcher looked.
        record.require_same_run(settings, folder.path, max(saved, default=0))
    if record.weights not in (None, weights):
        raise InputError(
            f"{folder.path} holds another run: the model differs in its weights; "
            "change that back, or give a new --out"
        )
    if has_model and not saved:
        raise InputError(f"{folder.path} has a trained model but no checkpoint to resume; give a new --out")
    # An earlier release recorded no --keep, but its checkpoints show it.
    keep = run.options.keep or record.keep or max(_DEFAULT_KEEP, len(saved))
    if teacher:
        record = replace(record, teacher=teacher.name, teacher_commit=teacher.commit)
    return replace(record, model=source.name, commit=source.commit, weights=weights, keep=keep)


def _weights_hash(model: ModelFolder, job: Job) -> str:
    """Each rank hashes a share of the tensors."""
    return weights_hash(job.gather_objects(model.weights_digest(job.rank, job.size)))


def _admit_changes(run: Run, record: RunRecord, settings: Json, done: int) -> None:
    """Check the run's length and its skipped steps against the steps that are ``done``, and record them."""
    if done > run.steps:
        raise InputError(f"{run.folder.path} is at step {done}, past the {run.steps} asked for; ask for more")
    for step in sorted(set(run.options.skip_step or ()) - set(record.skipped_steps)):
        if not done < step <= run.steps:
            raise InputError(f"--skip-step is {step}, but {done} of the run's {run.steps} steps are done")
        record.skipped_steps.append(step)
    record.take_rates(settings, done)


def _begin(run: Run, record: RunRecord, model: Model, planned_steps: int) -> Metrics:
    """On rank 0, make the folder ready for the steps after ``model.step``."""
    folder = run.folder
    folder.write_record(record)  # This comes first, as it makes the folder a run's.
    folder.keep_source(model.folder, model.folder.spare_shapes(model.state.shapes))
    folder.write_record(record)  # Now its copy has a place too.
    if not model.step == planned_steps == run.steps:
        for export in (folder.model, folder.adapter):
            stamp_if_unstamped(export, model.step if model.step == planned_steps else None)
    return Metrics(folder, model.step, run.setup.reporter.note)


def _load_export(model: Model, folder: RunFolder) -> None:
    """Give the ranks the weights as they were exported. The exact ones are safe in their checkpoint."""
    stored = stored_tensors(folder.model, model.folder.architecture)
    scratch = scratch_path(folder.model, "in-bf16")
    if model.state.dtype is torch.bfloat16 and any(x.dtype is not torch.bfloat16 for x in stored.values()):
        # Loading would round to the nearest bf16, and so undo the small updates that the export has kept.
        model.export(scratch, dtype="bf16", replace=True)
        stored = stored_tensors(scratch, model.folder.architecture)
    exported = replace(model.folder, stored=stored)
    exported.require_tensors({name: model.state.shapes[name] for name in model.whole.names()})
    model.load_weights(exported)
    model.mesh.job.gather_objects(None)
    if model.mesh.rank == 0:
        shutil.rmtree(scratch, ignore_errors=True)


def _export(run: Run, model: Model, has_trained: bool) -> None:
    """Write ``adapter/`` and ``model/``, unless they hold this step already and so may have edits."""
    folder, dtype, note = run.folder, run.options.export_dtype, run.setup.reporter_of(model.mesh).note

    def current_stamp(export: Path) -> Json | None:
        stamp = (read_stamp(export) or {"step": model.step}) if export.is_dir() else {}
        stamp = model.mesh.job.gather_objects(stamp)[0]
        return stamp if stamp.get("step") == model.step and not has_trained else None

    if model.lora and not current_stamp(folder.adapter):
        model.export_adapter(folder.adapter, replace=True)
    if (stamp := current_stamp(folder.model)) is None:
        model.export(folder.model, dtype=dtype, replace=True)
        note(f"the trained model is in {folder.model}")
    elif dtype in ("source", stamp.get("dtype")):
        note(f"the run is finished, so {folder.model} is left as it is")
    else:
        raise InputError(
            f"the run is finished, so {folder.model} is left as it is; for another dtype, run "
            f"`isoshard export {folder.path} OUT_DIR --export-dtype {dtype}`"
        )
