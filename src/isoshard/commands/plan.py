"""``isoshard plan``: layouts ranked by their predicted step time."""

import shlex
from dataclasses import dataclass, replace

from isoshard.commands.launch import as_arguments, likely_precision, open_model
from isoshard.commands.synthetic import step_documents
from isoshard.commands.task import Task, open_teacher
from isoshard.data.cache import piece_length
from isoshard.errors import InputError
from isoshard.mesh.layout import MAX_RANKS, Layout
from isoshard.mesh.machine import choose_device
from isoshard.options import JobOptions, PlanOptions, Strategy
from isoshard.planning.case import Workload
from isoshard.planning.hardware import Hardware, preset, this_machine
from isoshard.planning.search import USABLE, Prediction, best_for, ranked


@dataclass(frozen=True)
class Row:
    layout: str
    micro_tokens: int
    recompute: str
    stage_layers: list[int]
    fits: bool
    step_seconds: float
    tokens_per_second: float
    mfu: float
    memory_mib: dict[str, float]  # the fullest rank's
    bytes_sent: dict[str, float]  # the average rank's, in a step
    command: str


@dataclass(frozen=True)
class Plan:
    hardware: str
    devices: int
    usable_mib: float
    precision: str
    seq_len: int
    tokens: int  # in a step
    rows: list[Row]
    advice: str | None  # if nothing fits


def plan(model: str, options: JobOptions, cluster: PlanOptions) -> Plan:
    folder = open_model(model, replace(options, init="random"))
    task = Task.of(folder, open_teacher(folder, options, with_weights=False), options)
    objective = task.objective
    devices = cluster.devices
    given = Strategy(**options.values(Strategy))
    is_local = cluster.hardware == "local"
    precision = likely_precision(options, choose_device(options.device)) if is_local else options.precision
    precision = "bf16" if precision == "auto" else precision
    length = piece_length(folder, options.seq_len)
    length = options.seq_len or max(2, min(length, options.batch_tokens // objective.made_up_documents))
    documents = step_documents(objective, options.batch_tokens, length)
    work = task.workload(documents, length, precision, options.lora_rank)
    hardware = _hardware(options, cluster, precision, devices)
    if options.layout == "auto":
        predictions = ranked(work, devices, hardware, given, cluster.top)
    elif (layout := Layout.parse(options.layout)).ranks == devices:
        predictions = [best_for(work, layout, hardware, given)]
    else:
        raise InputError(f"layout {layout} has {layout.ranks} ranks, but --devices is {devices}")
    rows = [_row(prediction, work, hardware, model, options) for prediction in predictions]
    advice = None if predictions[0].fits else _advice(work, options, cluster, given)
    return Plan(
        hardware.name, devices, USABLE * hardware.memory / 2**20, precision, length, work.tokens, rows, advice
    )


def _hardware(options: JobOptions, cluster: PlanOptions, precision: str, devices: int) -> Hardware:
    if cluster.hardware == "local":
        hardware = this_machine(choose_device(options.device), precision, devices)
    else:
        hardware = preset(cluster.hardware, precision)
    return replace(
        hardware,
        per_node=cluster.devices_per_node or hardware.per_node,
        memory=cluster.memory_gib * 2**30 if cluster.memory_gib else hardware.memory,
        link=cluster.link_speed * 1e9 if cluster.link_speed else hardware.link,
        network=cluster.network_speed * 1e9 if cluster.network_speed else hardware.network,
    )


def _row(prediction: Prediction, work: Workload, hardware: Hardware, model: str, options: JobOptions) -> Row:
    choice, ranks = prediction.choice, prediction.choice.layout.ranks
    targets = round(work.length * work.longest.target_fraction)
    flops = work.documents * work.arch.traits.cost.model_flops(work.length, targets)
    nodes = -(-ranks // hardware.per_node)
    launcher = (
        f"torchrun --nnodes {nodes} --nproc-per-node {ranks // nodes} ... -m isoshard"
        if nodes > 1
        else "isoshard"
    )
    same = f"--precision {work.precision} --batch-tokens {options.batch_tokens}"
    same += f" --seq-len {options.seq_len}" if options.seq_len else ""  # unasked, it would cut rows short
    for name in ("objective", "beta", "teacher"):
        if (value := getattr(options, name)) not in (None, "auto"):
            same += f" --{name} {shlex.quote(str(value))}"
    lora = f" --lora-rank {work.lora_rank}" if work.lora_rank else ""
    return Row(
        layout=str(choice.layout),
        micro_tokens=choice.micro_tokens,
        recompute=choice.recompute_mode,
        stage_layers=list(map(len, prediction.stages)),
        fits=prediction.fits,
        step_seconds=prediction.seconds,
        tokens_per_second=work.tokens / prediction.seconds,
        mfu=flops / prediction.seconds / (ranks * hardware.peak),
        memory_mib={part: size / 2**20 for part, size in prediction.memory.items()},
        bytes_sent=prediction.traffic,
        command=f"{launcher} train {shlex.quote(model)} DATA --out DIR {as_arguments(choice)} {same}{lora}",
    )


def _advice(work: Workload, options: JobOptions, cluster: PlanOptions, given: Strategy) -> str:
    def fits(work: Workload, devices: int, given: Strategy = given) -> bool:
        return ranked(work, devices, _hardware(options, cluster, work.precision, devices), given, 1)[0].fits

    devices, remedies = cluster.devices, []
    if (options.layout != "auto" or given != Strategy()) and fits(work, devices, Strategy()):
        remedies.append("leaving the layout and the memory options to the plan")
    # More ranks on this machine's cores would bring no more memory.
    if _hardware(options, cluster, work.precision, devices).is_gpu or cluster.memory_gib:
        more = (devices << shift for shift in range(1, 8) if devices << shift <= MAX_RANKS)
        remedies += [
            f"{enough} devices" for enough in [next((n for n in more if fits(work, n)), None)] if enough
        ]
    if not work.lora_rank and fits(replace(work, lora_rank=16), devices):
        remedies.append("--lora-rank 16")
    shorter = (work.length >> shift for shift in range(1, 12) if work.length >> shift >= 128)
    if length := next((n for n in shorter if fits(replace(work, length=n), devices)), None):
        remedies.append(f"--seq-len {length}")
    return f"Nothing fits. It would with {', or '.join(remedies or ['devices that have more memory'])}."
