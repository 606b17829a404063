"""These functions tell what this machine offers a job: devices, cores and memory."""

import ctypes
import os
import platform
import resource
import sys

import torch

from isoshard.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # These are from glibc's malloc.h.


def choose_device(requested: str | None) -> str:
    """Check and return ``requested``. Without a request, choose CUDA where it is present."""
    if requested not in (None, "cpu", "cuda"):
        raise InputError(f"device {requested!r} is neither cpu nor cuda")
    if requested == "cuda" and not torch.cuda.is_available():
        raise InputError("device cuda was asked for, but PyTorch finds no GPU here; use cpu")
    return requested or ("cuda" if torch.cuda.is_available() else "cpu")


def require_devices(device: str, local_ranks: int) -> None:
    if device == "cuda" and local_ranks > torch.cuda.device_count():
        raise InputError(
            f"the layout puts {local_ranks} ranks on this machine, which has "
            f"{torch.cuda.device_count()} GPUs; use a smaller layout, or device cpu"
        )


def has_bf16(device: torch.device) -> bool:
    """Return whether the hardware multiplies bf16 itself. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))


def cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def keep_freed_memory(device: torch.device) -> None:
    """Stop glibc from returning large blocks to the system, since every step would fault them in again.

    This cannot be undone, so it is only for processes that are ours: a command, and the ranks that we start.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


class _HeapCounts(ctypes.Structure):
    """This is glibc's ``struct mallinfo2``."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def allocated_bytes(device: torch.device) -> int | None:
    """Return what this process has allocated and not freed, or None if the allocator does not tell."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is None:
        return None
    mallinfo2.restype = _HeapCounts
    counts = mallinfo2()
    return counts.uordblks + counts.hblkhd


def peak_memory_mib(device: torch.device) -> float:
    """Return the most that this process has held: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
