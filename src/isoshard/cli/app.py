"""The ``isoshard`` command."""

import json
import os
import sys
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from isoshard.cli.tables import bench_tables
from isoshard.cli.terminal import Terminal
from isoshard.errors import InputError, PeerLostError, RunError
from isoshard.mesh.orphans import end_with_torchrun
from isoshard.training import options
from isoshard.training.options import BATCH_TOKENS, ModelOptions, TrainOptions, default_lr

app = typer.Typer(
    help="Train transformers across many devices: any layout, any shape, the same run as one device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face name or folder.")]
Data = Annotated[
    list[Path],
    Argument(metavar="DATA", help=".jsonl, .json, .parquet or .txt files, gzipped or not, or folders."),
]
Layout = Annotated[
    str, Option(help="Such as tp=2, cp=4 or dp=2,tp=2x2. auto is dp over the GPUs, or one CPU rank.")
]
Device = Annotated[options.Device | None, Option(help="Default: cuda where present.")]
Precision = Annotated[options.Precision, Option(help="auto is bf16 where the hardware has it, else fp32.")]
BatchTokens = Annotated[int, Option(help="A step takes the next whole documents that fit in this.")]
MicroTokens = Annotated[
    int | None,
    Option(help="Tokens a replica takes at once. Default: 2048 (GPUs: 8192) times cp, ulysses and rows."),
]
SeqLen = Annotated[
    int | None, Option(help="Longest document: text is cut into pieces, other rows lose their end.")
]
NoSequenceParallel = Annotated[
    bool, Option("--no-sequence-parallel", help="Under tp, keep whole activations between the products.")
]
Init = Annotated[options.Init, Option(help="random ignores any stored weights.")]
Seed = Annotated[int, Option(help="For the shuffle, dropout, masking and random weights.")]
Recompute = Annotated[
    options.Recompute | None,
    Option(help="What backward computes again: nothing (default), cheap operations, all but attention, all."),
]
Offload = Annotated[
    bool, Option("--offload", help="Keep saved inputs in host memory. Implies --recompute full unless given.")
]
ShardWeights = Annotated[
    bool, Option("--shard-weights", help="Split weights and gradients over all that share them, except dp.")
]
OffloadOptimizer = Annotated[
    bool, Option("--offload-optimizer", help="Keep master weights and optimizer state in host memory.")
]
Interleave = Annotated[int, Option(help="Under pp, the stages on each rank.")]
LoraRank = Annotated[int | None, Option(help="Freeze the model and train adapters of this rank.")]
LoraAlpha = Annotated[
    float | None, Option(help="Adapters are scaled by this over the rank. Default: the rank.")
]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]


@app.command()
def train(
    model: Model,
    data: Data,
    out: Annotated[Path, Option(help="The run's folder: a new one, or one to resume.")],
    layout: Layout = "auto",
    device: Device = None,
    precision: Precision = "auto",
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
) -> None:
    """Train or fine-tune a model. The same command again resumes."""
    given = locals() | {"betas": _pair(betas), "lr": default_lr(init) if lr is None else lr}
    common, specific = _pick(ModelOptions, given), _pick(TrainOptions, given)
    from isoshard.training.train import train

    train(common, data, specific, Terminal())


@app.command("eval")
def evaluate(
    model: Model,
    data: Data,
    layout: Layout = "auto",
    device: Device = None,
    precision: Precision = "auto",
    batch_tokens: BatchTokens = BATCH_TOKENS,
    micro_tokens: MicroTokens = None,
    seq_len: SeqLen = None,
    no_sequence_parallel: NoSequenceParallel = False,
    shard_weights: ShardWeights = False,
    interleave: Interleave = 1,
    init: Init = "stored",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Measure loss and perplexity, weighted by targets."""
    common = _pick(ModelOptions, locals())
    from isoshard.training import runs

    result = runs.evaluate(common, data, Terminal())
    text = f"loss {result.loss:.6f}  perplexity {result.perplexity:.4f}  targets {result.targets:,}"
    _print_once(json.dumps(asdict(result)) if as_json else text)


@app.command()
def bench(
    model: Model,
    layout: Layout = "auto",
    device: Device = None,
    precision: Precision = "auto",
    batch_tokens: BatchTokens = BATCH_TOKENS,
    micro_tokens: MicroTokens = None,
    seq_len: Annotated[
        int | None, Option(help="The documents' length. Default: 2048, or the model's limit if lower.")
    ] = None,
    steps: Annotated[int, Option(help="Steps to time, after two of warm-up.")] = 5,
    layers_only: Annotated[
        bool, Option("--layers-only", help="Leave out the embedding and the head.")
    ] = False,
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
) -> None:
    """Time forward, backward and optimizer on random tokens, with each rank's memory and traffic."""
    common = _pick(ModelOptions, locals())
    from isoshard.tools.bench import benchmark

    report = benchmark(common, steps, layers_only)
    _print_once(json.dumps(asdict(report)) if as_json else bench_tables(report))


@app.command()
def export(
    run: Annotated[Path, Argument(metavar="RUN_DIR", help="The --out of isoshard train.")],
    out: Annotated[Path, Argument(metavar="OUT_DIR", help="A new or empty folder.")],
    adapter: Annotated[bool, Option("--adapter", help="Write only the LoRA adapter, for PEFT.")] = False,
) -> None:
    """Write a run's newest checkpoint as a Hugging Face folder."""
    from isoshard.tools.export import export

    export(run, out, adapter, Terminal().note)


def main() -> None:
    end_with_torchrun()
    try:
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
