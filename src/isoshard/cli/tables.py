"""Reports as plain-text tables."""

from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from isoshard.commands.bench import Report
    from isoshard.commands.plan import Plan


def evaluation_line(figures: dict[str, float]) -> str:
    forms = {"loss": ".6f", "targets": ","}
    return "  ".join(f"{name} {value:{forms.get(name, '.4f')}}" for name, value in figures.items())


def bench_tables(report: "Report") -> str:
    times = _table("ms", "median", "min", "max")
    for phase in ("forward", "backward", "optimizer", "step"):
        seconds = getattr(report, phase)
        times.add_row(phase, *(f"{1000 * x:,.1f}" for x in (seconds.median, seconds.min, seconds.max)))
    ranks = _table("rank", "parameters", "activations MiB", "peak memory MiB", "bytes sent a step")
    for rank in report.ranks:
        activations = "-" if rank.activations_mib is None else f"{rank.activations_mib:,.1f}"
        peak = f"{rank.peak_memory_mib:,.0f}"
        ranks.add_row(str(rank.rank), f"{rank.parameters:,}", activations, peak, f"{rank.bytes_sent:,}")
    title = (
        f"layout {report.layout}, {report.device}, {report.precision}: {report.steps} steps of "
        f"{report.tokens // report.seq_len:,} x {report.seq_len:,} tokens"
    )
    speed = f"{report.tokens_per_second:,.0f} tokens/s, {report.mfu:.0%} model-FLOPs utilisation"
    return _text(title, report.options, "", times, "", speed, "", ranks)


def plan_tables(plan: "Plan") -> str:
    parts, axes = (
        list(dict.fromkeys(key for row in plan.rows for key in getattr(row, field)))
        for field in ("memory_mib", "bytes_sent")
    )
    speeds = _table("", "layout", "micro tokens", "recompute", "step s", "tokens/s", "MFU")
    memory = _table("", "GiB a rank", *parts)
    traffic = _table("", *(f"{axis} MiB a step" for axis in axes))
    for number, row in enumerate(plan.rows, start=1):
        rates = f"{row.step_seconds:.3g}", f"{row.tokens_per_second:,.0f}", f"{row.mfu:.0%}"
        speeds.add_row(str(number), row.layout, f"{row.micro_tokens:,}", row.recompute, *rates)
        sizes = sum(row.memory_mib.values()), *(row.memory_mib[part] for part in parts)
        memory.add_row(str(number), *(f"{size / 1024:,.2f}" for size in sizes))
        traffic.add_row(str(number), *(f"{row.bytes_sent.get(axis, 0) / 2**20:,.1f}" for axis in axes))
    title = (
        f"Predictions for {plan.devices} ranks on {plan.hardware}, "
        f"with {plan.usable_mib / 1024:.1f} GiB to use on each: "
        f"{plan.precision}, {plan.tokens // plan.seq_len:,} x {plan.seq_len:,} tokens a step"
    )
    commands = [f"{number}  {row.command}" for number, row in enumerate(plan.rows, start=1)]
    sent: list[str | Table] = [traffic, ""] if axes else []
    return _text(
        title,
        "",
        speeds,
        "",
        memory,
        "",
        *sent,
        *([plan.advice] if plan.advice else commands),
    )


def _text(*parts: str | Table) -> str:
    console = Console(width=160, color_system=None, markup=False, emoji=False)
    with console.capture() as shown:
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, str))
    return shown.get().rstrip()


def _table(*headers: str) -> Table:
    return Table(*(Column(header, justify="right") for header in headers), box=None, pad_edge=False)
