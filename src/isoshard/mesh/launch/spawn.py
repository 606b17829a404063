"""This starts a supervisor. It imports no PyTorch, so that a command and its supervisor load it together."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from isoshard.mesh.launch.torchrun import launched_ranks

# What glibc takes only at a process's start: huge pages for the heap, and no caches of small blocks, as
# those pin the slivers that aligning a tensor leaves and so keep freed tensors from being reused.
_MALLOC_TUNABLES = "glibc.malloc.hugetlb=1:glibc.malloc.mxfast=0:glibc.malloc.tcache_count=0"

# oneDNN, and PyTorch's wrapper of it, each cache a kernel for each of the last 1,024 shapes. Varying lengths
# fill both, at half a megabyte a shape. Every layer repeats the same few dozen, so far fewer will do.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}

_waiting: list[tuple["subprocess.Popen[bytes]", socket.socket]] = []


@contextmanager
def small_kernel_caches() -> Iterator[None]:
    """Bound the caches that oneDNN makes in here, and in processes started here, unless the user has."""
    added = _KERNEL_CACHES.keys() - os.environ.keys()
    os.environ.update({name: _KERNEL_CACHES[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def preparing_for_ranks() -> Iterator[None]:
    """Run a command that will start ranks or be one. Its supervisor starts now, if that can save time."""
    with small_kernel_caches(), ExitStack() as stack:
        stack.callback(stop_prestarted)
        if launched_ranks() is not None:
            # PyTorch would warn with a C++ stack for each call to a store that has gone.
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            from isoshard.mesh.launch.join import taking_part

            stack.enter_context(taking_part())
        elif "torch" not in sys.modules:
            _waiting.append(take_supervisor())
        yield


def stop_prestarted() -> None:
    while _waiting:
        unused, channel = _waiting.pop()
        with unused, channel:
            unused.kill()


def take_supervisor() -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Return a supervisor and a channel to it, which takes the job there and brings any failure back.

    The supervisor ends the job when the channel closes, as it does when this process ends.
    """
    if _waiting:
        return _waiting.pop()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {
        "GLIBC_TUNABLES": ":".join(filter(None, [_MALLOC_TUNABLES, os.environ.get("GLIBC_TUNABLES")])),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    # Ctrl-C and a closing terminal are the caller's to handle, even while PyTorch loads.
    code = "import signal as s; s.signal(s.SIGINT, s.SIG_IGN); s.signal(s.SIGHUP, s.SIG_IGN); "
    code += "from isoshard.mesh.launch.supervisor import main; main()"
    command = [sys.executable, "-P", "-c", code, *sys.argv]
    channel, its_end = socket.socketpair()
    with its_end:
        return subprocess.Popen(command, stdin=its_end.fileno(), env=environment), channel
