"""``isoshard bench``: where a step's time, memory and traffic go."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch

from isoshard.commands.launch import Launch, as_arguments, open_model
from isoshard.commands.synthetic import layers_alone, made_up_rows, random_documents, step_documents
from isoshard.commands.task import Task, open_teacher
from isoshard.data.cache import piece_length
from isoshard.engine.model import Model
from isoshard.engine.optim.optimizer import Optimizer
from isoshard.errors import InputError
from isoshard.mesh.machine import allocated_bytes, peak_memory_mib
from isoshard.mesh.mesh import Mesh
from isoshard.options import BenchOptions, JobOptions

WARMUP_STEPS = 2


@dataclass(frozen=True)
class Seconds:
    median: float
    min: float
    max: float


@dataclass(frozen=True)
class RankReport:
    rank: int
    parameters: int
    activations_mib: float | None  # what a micro-batch's forward leaves allocated, where that can be told
    peak_memory_mib: float
    bytes_sent: int  # in a step


@dataclass(frozen=True)
class Report:
    layout: str
    options: str  # as given or chosen
    device: str
    precision: str
    seq_len: int
    tokens: int  # in a step
    steps: int
    tokens_per_second: float
    mfu: float
    forward: Seconds
    backward: Seconds
    optimizer: Seconds
    step: Seconds
    ranks: list[RankReport]


def benchmark(model: str, options: JobOptions, bench: BenchOptions) -> Report:
    steps, layers_only, trace = bench.timed_steps, bench.layers_only, bench.trace
    folder = open_model(model, replace(options, init="random") if layers_only else options)
    if layers_only and (options.objective not in ("auto", "sft") or options.teacher):
        raise InputError("--layers-only leaves out the head, and so the objective; drop either")
    if layers_only:
        folder = replace(folder, architecture=layers_alone(folder.architecture))
    task = Task.of(folder, open_teacher(folder, options, options.init == "stored"), options)
    length = piece_length(folder, options.seq_len)
    if options.seq_len is None:
        length = max(2, min(length, options.batch_tokens // task.objective.made_up_documents))
    count = step_documents(task.objective, options.batch_tokens, length)
    launch = Launch.plan(options, task, count, length)
    arch = task.folder.architecture
    targets = 0 if layers_only else round(length * launch.data.target_fraction)
    if trace is not None:
        trace.mkdir(parents=True, exist_ok=True)
    precisions, times, ranks = zip(*launch.run(_bench_rank, launch, count, length, steps, trace), strict=True)
    busiest = max(times, key=lambda own: sum(forward for forward, _, _ in own))
    phases = [*zip(*busiest, strict=True), list(map(sum, busiest))]
    forward, backward, optimizer, step = (Seconds(median(phase), min(phase), max(phase)) for phase in phases)
    return Report(
        layout=str(launch.layout),
        options=as_arguments(launch.prediction.choice),
        device=launch.device,
        precision=precisions[0],
        seq_len=length,
        tokens=count * length,
        steps=steps,
        tokens_per_second=count * length / step.median,
        mfu=count * arch.traits.cost.model_flops(length, targets) / step.median / launch.peak,
        forward=forward,
        backward=backward,
        optimizer=optimizer,
        step=step,
        ranks=list(ranks),
    )


class Stopwatch:
    """Sums the time of this rank's forward passes, and watches what each leaves allocated."""

    def __init__(self, model: Model) -> None:
        self._mesh, self._recompute = model.mesh, model.parallelism.recompute
        self.forward = 0.0
        self.activations: int | None = None
        for stage in model.stages:
            stage.register_forward_pre_hook(self._before)
            stage.register_forward_hook(self._after)

    def now(self) -> float:
        """Once every rank and its device have come this far. The meeting is not counted as traffic."""
        sent = self._mesh.job.log.sent
        self._mesh.world.gather_integers([0])
        self._mesh.job.log.sent = sent
        return self._own_now()

    def _own_now(self) -> float:
        # Only the compute stream: a pipeline's sends may be waiting for a pass that comes later.
        if self._mesh.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def _before(self, *_: object) -> None:
        self._allocated = allocated_bytes(self._mesh.device)
        self.forward -= self._own_now()

    def _after(self, *_: object) -> None:
        self.forward += self._own_now()
        if self._allocated is not None:
            grown = (allocated_bytes(self._mesh.device) or 0) - self._allocated + self._recompute.used_bytes
            self.activations = max(self.activations or 0, grown)


def _bench_rank(
    mesh: Mesh, launch: Launch, count: int, length: int, steps: int, trace: Path | None
) -> tuple[str, list[tuple[float, float, float]], RankReport]:
    learner = launch.load_learner(mesh)
    model, objective = learner.model, learner.objective
    optimizer = Optimizer(model, lr=objective.lr)
    watch = Stopwatch(model)
    times = []
    for step in range(WARMUP_STEPS + steps):
        documents = random_documents(model.folder.architecture, count, length, launch.options.seed + step)
        rows = made_up_rows(objective, documents)
        watch.forward, watch.activations, sent = 0.0, None, mesh.job.log.sent
        started = watch.now()
        learner.start_backward(rows, [None] * len(rows))()
        passed = watch.now()
        optimizer.step()
        times.append((watch.forward, passed - started - watch.forward, watch.now() - passed))
    report = RankReport(
        rank=mesh.rank,
        parameters=sum(bucket.parameters for bucket in model.state.buckets),
        activations_mib=None if watch.activations is None else watch.activations / 2**20,
        peak_memory_mib=peak_memory_mib(mesh.device),
        bytes_sent=mesh.job.log.sent - sent,
    )
    if trace is not None:  # a step of its own, as profiling slows it
        with torch.profiler.profile(record_shapes=True) as profile:
            learner.start_backward(rows, [None] * len(rows))()
            optimizer.step()
        profile.export_chrome_trace(str(trace / f"rank-{mesh.rank}.json"))
    return model.precision, times[WARMUP_STEPS:], report
