"""What a plan assumes of the devices: a preset, or a short cached measurement of this machine."""

import json
import os
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from isoshard.data.cache import cache_root
from isoshard.kernels.gemm.matmul import matmul
from isoshard.kernels.precision import PRECISIONS
from isoshard.mesh.machine import cores

_THREADS_EFFICIENCY = 0.85  # One rank on several cores is this fast, beside a rank on each.


@dataclass(frozen=True)
class Hardware:
    """Rates are one rank's, in FLOPs or bytes a second."""

    name: str
    is_gpu: bool
    per_node: int
    memory: float
    peak: float  # Model-FLOPs utilisation is a fraction of this.
    products: float  # Large products reach this.
    attention: float
    bandwidth: float  # This is the memory's.
    link: float  # This is one way, within a node.
    network: float  # This is one way, between nodes.
    latency: float  # A collective takes at least this many seconds.
    launch: float  # The host takes this many seconds for a layer's forward and backward.


def _gpu(name: str, memory: float, peak: float, bandwidth: float, link: float, network: float) -> Hardware:
    return Hardware(
        name, True, 8, memory, peak, 0.7 * peak, 0.35 * peak, bandwidth, link, network, 30e-6, 3e-3
    )


# The SXM models' data sheets, with about three quarters of the links' and the memory's rated speeds.
# Wider precisions have these shares of the rate in bf16, which fp8 is planned as.
_PRESETS = {
    "h100": (
        _gpu("H100", 80e9, 989e12, 2.5e12, 340e9, 40e9),
        {"fp32": 67 / 989, "fp64": 67 / 989},
    ),
    "a100": (
        _gpu("A100", 80e9, 312e12, 1.5e12, 225e9, 20e9),
        {"fp32": 19.5 / 312, "fp64": 19.5 / 312},
    ),
}


def preset(name: str, precision: str) -> Hardware:
    hardware, shares = _PRESETS[name]
    rates = {
        field: getattr(hardware, field) * shares.get(precision, 1)
        for field in ("peak", "products", "attention")
    }
    return replace(hardware, **rates)


def this_machine(device: str, precision: str, ranks: int) -> Hardware:
    """Describe this machine, with ``ranks`` sharing its cores and memory, or on a GPU each."""
    if device == "cuda":
        properties = torch.cuda.get_device_properties()
        count = torch.cuda.device_count()
        if known := [name for name in _PRESETS if name in properties.name.lower()]:
            return replace(preset(known[0], precision), memory=properties.total_memory, per_node=count)
        rate, bandwidth = _measured(device, properties.name, precision)
        unknown = _gpu(properties.name, properties.total_memory, rate, bandwidth, 20e9, 10e9)  # As on PCIe.
        return replace(unknown, products=rate, per_node=count)
    rate, bandwidth = _measured(device, platform.node(), precision)
    share = cores() / ranks
    speed = share if share <= 1 else share // 1 * _THREADS_EFFICIENCY
    return Hardware(
        name="this machine",
        is_gpu=False,
        per_node=ranks,
        memory=host_memory() / ranks,
        peak=rate * share,
        products=0.9 * rate * speed,
        attention=0.42 * rate * speed,
        bandwidth=0.45 * bandwidth * speed,  # The copy that is measured partly stays in the cache.
        link=bandwidth * min(share, 1) / 6,
        network=1e9,
        latency=100e-6 / min(share, 1),
        launch=2e-3 / min(share, 1),
    )


def host_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container may have less.
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _measured(device: str, name: str, precision: str) -> tuple[float, float]:
    """Return the rates of a product and of a copy, on one core or one GPU."""
    file = cache_root() / "hardware.json"
    key = f"{name}/{device}/{precision}/{torch.__version__}"
    known: dict[str, list[float]] = {}
    with suppress(OSError, ValueError):
        known = json.loads(file.read_bytes())
    if key not in known:
        known[key], threads = [], torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            side = 768 if device == "cpu" else 4096
            a = torch.ones(side, side, dtype=PRECISIONS[precision], device=device)
            x = torch.ones(2, 1 << 22, device=device)
            known[key] = [
                2 * side**3 / _best(lambda: matmul(a, a), device),
                x.nbytes / _best(lambda: x[0].copy_(x[1]), device),
            ]
        finally:
            torch.set_num_threads(threads)
        with suppress(OSError):  # Then it is measured again next time.
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.write_text(json.dumps(known))
    return known[key][0], known[key][1]


def _best(work: Callable[[], torch.Tensor], device: str) -> float:
    # The result is cached for good, so it must not count the time that other programs took from this core.
    clock = time.thread_time if device == "cpu" else time.perf_counter
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds) < 0.1 and len(seconds) < 20):
        started = clock()
        work().view(-1)[0].item()  # This waits for the device.
        seconds.append(clock() - started)
    return min(seconds)
