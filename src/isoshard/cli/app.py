"""The ``isoshard`` command."""

import atexit
import gc
import json
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from isoshard import options
from isoshard.cli.arguments import (
    BatchTokens,
    Config,
    Data,
    Device,
    Init,
    Interleave,
    Json,
    Kernels,
    Layout,
    LoraAlpha,
    LoraRank,
    MicroTokens,
    Model,
    NoSequenceParallel,
    Offload,
    OffloadOptimizer,
    Precision,
    Recompute,
    Seed,
    SeqLen,
    ShardWeights,
)
from isoshard.cli.tables import bench_tables, plan_tables
from isoshard.cli.terminal import Terminal
from isoshard.errors import InputError, PeerLostError, RunError
from isoshard.mesh.launch.spawn import prestarted_supervisor
from isoshard.mesh.launch.torchrun import end_with_torchrun
from isoshard.options import BATCH_TOKENS, Cluster, ModelOptions, TrainOptions, default_lr

app = typer.Typer(
    help="Train transformers across many devices: any layout, any shape, the same run as one device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def train(
    model: Model,
    data: Data,
    out: Annotated[Path, Option(help="The run's folder: a new one, or one to resume.")],
    layout: Layout = "auto",
    device: Device = None,
    precision: Precision = "auto",
    kernels: Kernels = "plain",
    batch_tokens: BatchTokens = BATCH_TOKENS,
    micro_tokens: MicroTokens = None,
    seq_len: SeqLen = None,
    steps: Annotated[int | None, Option(help="Steps to take, going round the data as needed.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data. Default: 1.")] = None,
    optimizer: Annotated[options.OptimizerKind, Option(help="sgd has no momentum.")] = "adamw",
    betas: Annotated[str, Option(metavar="A,B", help="AdamW's betas.")] = "0.9,0.999",
    lr: Annotated[float | None, Option(help="Peak rate. Default: 2e-5, or 6e-4 with --init random.")] = None,
    min_lr: Annotated[float, Option(help="The rate that the schedule decays to.")] = 0.0,
    schedule: Annotated[options.Schedule, Option(help="How the rate decays after the warm-up.")] = "cosine",
    warmup: Annotated[int | None, Option(help="Warm-up steps. Default: 3% of the steps.")] = None,
    weight_decay: Annotated[float, Option(help="Norms and biases never decay.")] = 0.0,
    clip: Annotated[float, Option(help="Largest global gradient norm; 0 turns clipping off.")] = 1.0,
    save_every: Annotated[
        int | None, Option(help="Steps between checkpoints. Default: every 15 minutes.")
    ] = None,
    keep: Annotated[int, Option(help="How many checkpoints to keep.")] = 2,
    eval_data: Annotated[list[Path] | None, Option(help="Held-out data, evaluated at the end.")] = None,
    eval_every: Annotated[int | None, Option(help="Also evaluate every this many steps.")] = None,
    no_sequence_parallel: NoSequenceParallel = False,
    shard_weights: ShardWeights = False,
    interleave: Interleave = 1,
    recompute: Recompute = None,
    offload: Offload = False,
    offload_optimizer: OffloadOptimizer = False,
    lora_rank: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    init: Init = "stored",
    seed: Seed = 0,
    no_shuffle: Annotated[bool, Option("--no-shuffle", help="Take the documents in file order.")] = False,
    config: Config = None,
) -> None:
    """Train or fine-tune a model. The same command again resumes."""
    given = locals() | {"betas": _pair(betas), "lr": default_lr(init) if lr is None else lr}
    common = _pick(ModelOptions, given)
    specific = _pick(TrainOptions, given)
    from isoshard.commands.train import train

    train(common, data, specific, Terminal())


@app.command("eval")
def evaluate(
    model: Model,
    data: Data,
    layout: Layout = "auto",
    device: Device = None,
    precision: Precision = "auto",
    kernels: Kernels = "plain",
    batch_tokens: BatchTokens = BATCH_TOKENS,
    micro_tokens: MicroTokens = None,
    seq_len: SeqLen = None,
    no_sequence_parallel: NoSequenceParallel = False,
    shard_weights: ShardWeights = False,
    interleave: Interleave = 1,
    init: Init = "stored",
    seed: Seed = 0,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Measure loss and perplexity, weighted by targets."""
    common = _pick(ModelOptions, locals())
    from isoshard.commands import evaluate as evaluation

    result = evaluation.evaluate(common, data, Terminal())
    text = f"loss {result.loss:.6f}  perplexity {result.perplexity:.4f}  targets {result.targets:,}"
    _print_once(json.dumps(asdict(result)) if as_json else text)


@app.command()
def bench(
    model: Model,
    layout: Layout = "auto",
    device: Device = None,
    precision: Precision = "auto",
    kernels: Kernels = "plain",
    batch_tokens: BatchTokens = BATCH_TOKENS,
    micro_tokens: MicroTokens = None,
    seq_len: Annotated[
        int | None, Option(help="The documents' length. Default: 2048, or the model's limit if lower.")
    ] = None,
    steps: Annotated[int, Option(help="Steps to time, after two of warm-up.")] = 5,
    layers_only: Annotated[
        bool, Option("--layers-only", help="Leave out the embedding and the head.")
    ] = False,
    trace: Annotated[
        Path | None, Option(help="A folder for each rank's profiler timeline of a step.")
    ] = None,
    no_sequence_parallel: NoSequenceParallel = False,
    shard_weights: ShardWeights = False,
    interleave: Interleave = 1,
    recompute: Recompute = None,
    offload: Offload = False,
    offload_optimizer: OffloadOptimizer = False,
    lora_rank: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    init: Annotated[options.Init, Option(help="stored loads the model's weights.")] = "random",
    seed: Seed = 0,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Time forward, backward and optimizer on random tokens, with each rank's memory and traffic."""
    common = _pick(ModelOptions, locals())
    from isoshard.commands.bench import benchmark

    report = benchmark(common, steps, layers_only, trace)
    _print_once(json.dumps(asdict(report)) if as_json else bench_tables(report))


@app.command()
def verify(
    model: Model,
    data: Annotated[
        list[Path] | None, Argument(metavar="[DATA]...", help="Default: random documents.")
    ] = None,
    layout: Layout = "auto",
    device: Device = None,
    precision: Annotated[options.Precision, Option(help="auto is fp32, which shows more.")] = "auto",
    kernels: Kernels = "plain",
    batch_tokens: BatchTokens = 256,
    micro_tokens: MicroTokens = None,
    seq_len: SeqLen = None,
    no_sequence_parallel: NoSequenceParallel = False,
    shard_weights: ShardWeights = False,
    interleave: Interleave = 1,
    recompute: Recompute = None,
    offload: Offload = False,
    lora_rank: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    init: Init = "stored",
    seed: Seed = 0,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Compare a step on this layout with one device's and Transformers'. Exits with 1 if they differ."""
    common = _pick(ModelOptions, locals())
    from isoshard.commands.verify import verify_layout

    report = verify_layout(common, data or [])
    text = "\n".join([*report.notes, *map(str, report.verdicts)])
    print(json.dumps({"passed": report.passed} | asdict(report)) if as_json else text)
    raise typer.Exit(0 if report.passed else 1)


@app.command()
def plan(
    model: Model,
    devices: Annotated[int, Option(help="How many ranks to plan for.")],
    hardware: Annotated[
        options.Hardware, Option(help="A preset, or a measurement of this machine.")
    ] = "local",
    devices_per_node: Annotated[int | None, Option(help="Default: 8 for a preset.")] = None,
    memory_gib: Annotated[float | None, Option(help="Of each device.")] = None,
    link_speed: Annotated[float | None, Option(help="GB/s one way, between a node's devices.")] = None,
    network_speed: Annotated[
        float | None, Option(help="GB/s one way for each device, between nodes.")
    ] = None,
    top: Annotated[int, Option(help="How many layouts to show.")] = 5,
    layout: Annotated[str, Option(help="Predict only this one.")] = "auto",
    device: Device = None,
    precision: Precision = "auto",
    batch_tokens: BatchTokens = BATCH_TOKENS,
    micro_tokens: MicroTokens = None,
    seq_len: Annotated[int | None, Option(help="The documents' length. Default: as for bench.")] = None,
    no_sequence_parallel: NoSequenceParallel = False,
    shard_weights: ShardWeights = False,
    interleave: Interleave = 1,
    recompute: Recompute = None,
    offload: Offload = False,
    offload_optimizer: OffloadOptimizer = False,
    lora_rank: LoraRank = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Rank layouts by predicted step time, with their memory and traffic. It needs only the config."""
    given = locals() | {"init": "random", "seed": 0}
    common, cluster = _pick(ModelOptions, given), _pick(Cluster, given)
    options.require_at_least("--top", top, 1)
    from isoshard.commands.plan import plan

    result = plan(common, cluster, top)
    print(json.dumps(asdict(result)) if as_json else plan_tables(result))


@app.command()
def export(
    run: Annotated[Path, Argument(metavar="RUN_DIR", help="The --out of isoshard train.")],
    out: Annotated[Path, Argument(metavar="OUT_DIR", help="A new or empty folder.")],
    adapter: Annotated[bool, Option("--adapter", help="Write only the LoRA adapter, for PEFT.")] = False,
) -> None:
    """Write a run's newest checkpoint as a Hugging Face folder."""
    from isoshard.commands.export import export

    export(run, out, adapter, Terminal().note)


def main() -> None:
    end_with_torchrun()
    atexit.register(gc.freeze)  # or the interpreter spends a second collecting PyTorch's modules
    starts_ranks = sys.argv[1:2] in (["train"], ["eval"], ["bench"], ["verify"])
    try:
        with prestarted_supervisor() if starts_ranks else nullcontext():
            app(prog_name="isoshard")
    except InputError as error:
        _fail(error, status=2)
    except (RunError, OSError) as error:
        _fail(error, status=1)


def _print_once(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text)


def _fail(error: Exception, status: int) -> NoReturn:
    # If another rank has the same to say, or knows the cause, torchrun ends us before we say it.
    if "LOCAL_RANK" in os.environ:
        time.sleep(5 if isinstance(error, PeerLostError) else 3 * (os.environ["LOCAL_RANK"] != "0"))
    Terminal().note(f"isoshard: {error}")
    sys.exit(status)


def _pick(kind: Any, arguments: dict[str, Any]) -> Any:
    """The dataclass ``kind``, from the command's arguments of the same names."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind) if field.name in arguments})


def _pair(text: str) -> tuple[float, float]:
    try:
        first, second = map(float, text.split(","))
    except ValueError:
        raise InputError(f"--betas is {text!r}, but must be two numbers, such as 0.9,0.95") from None
    return first, second
