"""The ``isoshard`` command."""

import atexit
import gc
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from isoshard.cli.flags import with_flags
from isoshard.cli.tables import bench_tables, evaluation_line, plan_tables
from isoshard.cli.terminal import Terminal
from isoshard.errors import InputError, PeerLostError, RunError
from isoshard.mesh.launch.spawn import preparing_for_ranks
from isoshard.mesh.launch.torchrun import end_with_torchrun
from isoshard.options import BenchOptions, EvalOptions, ExportOptions, JobOptions, PlanOptions, TrainOptions

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face name or folder.")]
Data = Annotated[
    list[Path],
    Argument(metavar="DATA", help=".jsonl, .json, .parquet or .txt files, gzipped or not, or folders."),
]
SomeData = Annotated[list[Path] | None, Argument(metavar="[DATA]...", help="Default: random documents.")]
Json = Annotated[bool, Option("--json", help="Print JSON and nothing else.")]

app = typer.Typer(
    help="Train transformers across many devices: any layout, any shape, the same run as one device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def command(name: str) -> Callable[[Callable[..., None]], object]:
    return lambda function: app.command(name)(with_flags(function, name))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"isoshard {version('isoshard')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


@command("train")
def train(model: Model, data: Data, options: TrainOptions, job: JobOptions) -> None:
    """Train or fine-tune a model. The same command again resumes."""
    from isoshard.commands.train import train

    train(model, data, job, options, Terminal())


@command("eval")
def evaluate(model: Model, data: Data, options: EvalOptions, job: JobOptions, as_json: Json = False) -> None:
    """Measure the loss, with the perplexity or the objective's own figures."""
    from isoshard.commands.evaluate import evaluate

    result = evaluate(model, data, job, options, Terminal())
    _print_once(json.dumps(result) if as_json else evaluation_line(result))


@command("bench")
def bench(model: Model, options: BenchOptions, job: JobOptions, as_json: Json = False) -> None:
    """Time forward, backward and optimizer on random tokens, with each rank's memory and traffic."""
    from isoshard.commands.bench import benchmark

    report = benchmark(model, job, options)
    _print_once(json.dumps(asdict(report)) if as_json else bench_tables(report))


@command("verify")
def verify(model: Model, job: JobOptions, data: SomeData = None, as_json: Json = False) -> None:
    """Compare a step on this layout with one device's and Transformers'. Exits with 1 if they differ.

    The precision auto is fp32 here, which shows more.
    """
    from isoshard.commands.verify import verify_layout

    report = verify_layout(model, data or [], job)
    text = "\n".join([*report.notes, *map(str, report.verdicts)])
    print(json.dumps({"passed": report.passed} | asdict(report)) if as_json else text)
    raise typer.Exit(0 if report.passed else 1)


@command("plan")
def plan(model: Model, options: PlanOptions, job: JobOptions, as_json: Json = False) -> None:
    """Rank layouts by predicted step time, with their memory and traffic. It needs only the config."""
    from isoshard.commands.plan import plan

    result = plan(model, job, options)
    print(json.dumps(asdict(result)) if as_json else plan_tables(result))


@command("export")
def export(
    run: Annotated[Path, Argument(metavar="RUN_DIR", help="The --out of isoshard train.")],
    out: Annotated[Path, Argument(metavar="OUT_DIR", help="A new or empty folder.")],
    options: ExportOptions,
    adapter: Annotated[bool, Option("--adapter", help="Write only the LoRA adapter, for PEFT.")] = False,
    step: Annotated[int | None, Option(help="A kept checkpoint. Default: the newest.")] = None,
) -> None:
    """Write a run's checkpoint as a Hugging Face folder."""
    from isoshard.commands.export import export

    export(run, out, adapter, step, options.export_dtype, Terminal().note)


def main() -> None:
    end_with_torchrun()
    atexit.register(gc.freeze)  # or the interpreter spends a second collecting PyTorch's modules
    starts_ranks = sys.argv[1:2] in (["train"], ["eval"], ["bench"], ["verify"])
    try:
        with preparing_for_ranks() if starts_ranks else nullcontext():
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
