"""``isoshard.run``: starting, failing and ending."""

import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from ranks import gloo_axis

import isoshard
from isoshard import collectives

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "helper.py").write_text("FACTOR = 10")
    (tmp_path / "script.py").write_text("""
import sys, torch, isoshard
torch.ones(999, 999) @ torch.ones(999, 999)  # after this, a plain fork would hang

def main(mesh, base, *, extra):
    import helper
    return (base + extra + mesh.rank * helper.FACTOR).item(), mesh.tp.size, sys.argv[1]

print(isoshard.run(main, "tp=2", torch.tensor(1), extra=2, device="cpu"))
""")
    output = subprocess.check_output([sys.executable, tmp_path / "script.py", "word"], text=True, timeout=120)
    assert output == "[(3, 2, 'word'), (13, 2, 'word')]\n"


def fail(mesh, how):
    if mesh.rank == 1:
        if how == "raises":
            raise KeyError("only here")
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "starves":
            torch.empty(2**60, dtype=torch.uint8)
        if how == "differs":
            collectives.reduce_scatter(torch.ones(6), mesh.tp, 0)
        return
    collectives.all_reduce(torch.ones(6), mesh.tp)


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("raises", KeyError, r"(?s)only here.*Raised on rank 1"),
        ("dies", isoshard.RunError, "rank 1 was killed by SIGKILL"),
        (
            "skips",
            isoshard.RunError,
            r"rank 1 ended while rank [02] waited for it in all_reduce\(float32 \[6\]\)",
        ),
        (
            "differs",
            isoshard.RunError,
            r"(?=.*rank 1 called reduce_scatter\(float32 \[6\]\))(?=.*called all_reduce)",
        ),
        ("starves", RuntimeError, "(?s)allocate.*Raised on rank 1"),
    ],
)
def test_one_ranks_failure_ends_the_job_with_its_cause(how, error, message):
    with pytest.raises(error, match=message):
        isoshard.run(fail, "tp=3", how, device="cpu")


@pytest.mark.parametrize("what", ["its own file", "its result"])
def test_a_rank_that_cannot_write_files_still_reports_the_cause(tmp_path, what):
    def main(mesh):
        if mesh.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
            if what == "its own file":
                (tmp_path / "file").write_bytes(bytes(100))
        return bytes(100)

    with pytest.raises(OSError, match=r"(?s)File too large.*Raised on rank 1"):
        isoshard.run(main, "dp=2", device="cpu")


def test_an_error_longer_than_a_pipe_arrives_whole():
    def main(mesh):
        raise KeyError("x" * 10**6)

    with pytest.raises(KeyError) as raised:
        isoshard.run(main, "dp=2", device="cpu")
    assert raised.value.args == ("x" * 10**6,)


@linux_only
@pytest.mark.parametrize("victim", ["caller", "supervisor"])
def test_no_rank_outlives_its_launcher(victim):
    script = """
import os, time, isoshard
def main(mesh):
    os.write(1, f"{os.getpid()} {os.getppid()}\\n".encode())
    time.sleep(300)
isoshard.run(main, "dp=2", device="cpu")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as caller:
        (first, supervisor), (second, _) = (map(int, caller.stdout.readline().split()) for _ in range(2))
        os.kill(caller.pid if victim == "caller" else supervisor, signal.SIGKILL)
        assert caller.communicate(timeout=60)[0] == b""  # ends only once every process has let go of the pipe
    time.sleep(0.2)
    for pid in (first, second, supervisor):
        status = Path(f"/proc/{pid}/status")
        assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.parametrize("is_handled", [True, False])
def test_a_hang_up_is_the_callers_to_handle(tmp_path, is_handled):
    """If it survives, its ranks go on and can save. If it does not, they end with it."""
    script = f"""
import os, pathlib, signal, time, isoshard
asked = pathlib.Path({str(tmp_path / "asked")!r})
if {is_handled}:
    signal.signal(signal.SIGHUP, lambda *_: asked.touch())
else:
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
def main(mesh):
    os.write(1, b"ready\\n")
    while not asked.exists():
        time.sleep(0.05)
    return "saved"
print(*isoshard.run(main, "dp=2", device="cpu"))
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        assert [job.stdout.readline() for _ in range(2)] == [b"ready\n"] * 2
        os.killpg(job.pid, signal.SIGHUP)
        assert job.communicate(timeout=60)[0] == b"saved saved\n" * is_handled
    assert job.returncode == (0 if is_handled else -signal.SIGHUP)


@linux_only
def test_a_local_job_opens_no_network_socket_and_names_no_shared_memory():
    def main(mesh):
        collectives.all_reduce(torch.ones(1), mesh.tp)
        paths = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
        sockets = {path.split("socket:[")[1][:-1] for path in paths if "socket:[" in path}
        local = {line.split()[6] for line in Path("/proc/net/unix").read_text().splitlines()[1:]}
        return len(sockets), sockets - local, "/dev/shm" in Path("/proc/self/maps").read_text()

    assert isoshard.run(main, "tp=2", device="cpu") == [(1, set(), False)] * 2


def test_impossible_jobs_are_refused():
    with pytest.raises(isoshard.InputError, match="neither cpu nor cuda"):
        isoshard.run(print, "tp=2", device="gpu")
    with pytest.raises(isoshard.InputError, match="at most 256"):
        isoshard.run(print, "dp=1000", device="cpu")


@pytest.mark.parametrize("over_gloo", [False, True])
def test_ranks_that_disagree_on_a_shape_are_named(on_ranks, over_gloo):
    def main(mesh):
        axis = gloo_axis(mesh) if over_gloo else mesh.tp
        with pytest.raises(isoshard.RunError) as raised:
            collectives.all_reduce(torch.ones((2, 3) if mesh.rank else (3, 2)), axis)
        return str(raised.value)

    expected = (
        "ranks disagree: rank 0 called all_reduce(float32 [3, 2]), rank 1 called all_reduce(float32 [2, 3])"
    )
    assert on_ranks(main, "tp=2")[0] == expected


def test_ranks_that_wait_for_each_other_on_different_axes_are_ended():
    def main(mesh):
        collectives.all_reduce(torch.ones(mesh.rank + 1), mesh.tp if mesh.rank in (0, 3) else mesh.dp)

    circle = (
        r"(?=.*rank 0 is in all_reduce\(float32 \[1\]\) with ranks \[0, 1\])(?=.*rank 1 is in .* \[1, 3\])"
    )
    with pytest.raises(isoshard.RunError, match=circle):
        isoshard.run(main, "dp=2,tp=2", device="cpu")


def test_a_rank_that_never_arrives_is_named(monkeypatch, capfd):
    def main(mesh):
        collectives.all_reduce(torch.ones(2), mesh.tp)
        time.sleep(300 * mesh.rank)
        collectives.all_gather(torch.ones(4, 3), mesh.tp, 1)

    monkeypatch.setenv("ISOSHARD_TIMEOUT", "3")
    message = r"rank 0 is in all_gather\(float32 \[4, 3\]\) .* for ranks \[1\]; rank 1 last called all_reduce"
    with pytest.raises(isoshard.RunError, match=message):
        isoshard.run(main, "tp=2", device="cpu")
    assert capfd.readouterr().err.count("has waited") == 1


def test_no_rank_outlives_torchrun(tmp_path):
    (tmp_path / "script.py").write_text("""
import time, isoshard
isoshard.run(lambda mesh: (print("ready", flush=True), time.sleep(120)), "dp=1", device="cpu")
""")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with subprocess.Popen([sys.executable, *launcher, tmp_path / "script.py"], stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"ready\n"
        job.kill()
        assert job.communicate(timeout=60)[0] == b""  # ends only once the rank has let go of the pipe
