"""What isoshard sets for a whole process, and in which processes."""

import platform
import subprocess
import sys
import textwrap

import pytest

glibc_only = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's allocator")


def output_of(script):
    return subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True, timeout=200)


@glibc_only
def test_only_our_own_ranks_keep_freed_memory():
    script = """
        import os, torch, isoshard

        def keeps_freed_memory(mesh=None):
            resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
            before = resident()
            torch.ones(2**25)
            return resident() - before > 2**26

        inside = isoshard.run(keeps_freed_memory, "dp=1", device="cpu")
        print(inside, isoshard.run(keeps_freed_memory, "dp=2", device="cpu"), keeps_freed_memory())
    """
    assert output_of(script) == "[False] [True, True] False\n"


@glibc_only
def test_varying_lengths_do_not_fill_memory_with_kernels():
    """PyTorch gives the exact GELU to oneDNN on any x86 processor. Unbounded, these shapes take 600 MiB."""
    script = """
        import os, torch, isoshard

        # The suite's own ranks may be running, and this process inherits their settings.
        for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
            os.environ.pop(name, None)

        def resident_mib():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20

        def growth(mesh):
            torch.set_num_threads(1)
            torch.nn.functional.gelu(torch.ones(1100, 128))
            before = resident_mib()
            for tokens in range(1, 1100):
                torch.nn.functional.gelu(torch.ones(tokens, 128))
            return resident_mib() - before

        print(*isoshard.run(growth, "dp=1", device="cpu"), *isoshard.run(growth, "dp=2", device="cpu"))
        assert "LRU_CACHE_CAPACITY" not in os.environ
    """
    assert max(map(float, output_of(script).split())) < 150
