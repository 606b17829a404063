"""A rank that is missing is named in one line, and one that is only slow is waited for.

Each rank is a machine of its own on loopback. The test hosts the store, as torchrun's agent does.
"""

import multiprocessing
import os
import signal
import sys
import time
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import isoshard
from isoshard import collectives

TIMEOUT = 2
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["isoshard.mesh.launch.run", "isoshard.cli.app", "isoshard.data.cache", "pytest"]
)


def be_machine(work, environment, log):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    # The command's own start and end, around ``work`` in place of a subcommand.
    from isoshard.cli import app

    sys.argv = ["isoshard", "train"]
    with mock.patch.object(app, "app", side_effect=lambda **_: cloudpickle.loads(work)()):
        app.main() if environment["AS_COMMAND"] else app.app()


@pytest.fixture
def machines(tmp_path):
    """``machines(*works)`` runs a function as each rank, but for None. It gives statuses and error lines."""
    started = []

    def run(*works, as_command=True, then=lambda stores: None):
        stores = [dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)]
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(stores[0].port),
            "WORLD_SIZE": str(len(works)),
        }
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "ISOSHARD_TIMEOUT": str(TIMEOUT)}
        shared |= {
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "AS_COMMAND": "1" * as_command,
        }
        logs = [tmp_path / str(rank) for rank, work in enumerate(works) if work]
        for log in logs:
            own = shared | {"RANK": log.name, "GROUP_RANK": log.name, "LOCAL_RANK": "0"}
            started.append(
                PROCESSES.Process(target=be_machine, args=(cloudpickle.dumps(works[int(log.name)]), own, log))
            )
            started[-1].start()
        then(stores)
        for process in started:
            process.join(60)
        return [process.exitcode for process in started], [log.read_text().splitlines() for log in logs]

    yield run
    for process in started:
        process.kill()


def meet():
    size = os.environ["WORLD_SIZE"]
    assert len(isoshard.run(lambda mesh: mesh.rank, f"dp={size}", device="cpu")) == int(size)


def test_machines_that_never_come_are_named(machines):
    statuses, errors = machines(meet, None, meet, None)
    assert statuses == [1, 1]
    for (line,) in errors:
        assert line.startswith("isoshard: ranks [1, 3] have given no sign of life for 2 s")


def test_a_failure_at_start_up_reaches_the_others_with_its_cause(machines):
    def fail():
        raise isoshard.InputError("data.jsonl does not exist")

    assert machines(meet, fail) == (
        [1, 2],
        [
            ["isoshard: rank 1 failed at start-up: data.jsonl does not exist"],
            ["isoshard: data.jsonl does not exist"],
        ],
    )


def test_a_command_may_prepare_for_longer_than_the_timeout(machines):
    assert machines(meet, lambda: (time.sleep(2 * TIMEOUT + 1), meet())) == ([0, 0], [[], []])


def test_a_script_may_load_data_for_longer_than_the_timeout(machines):
    def load_slowly():
        with mock.patch("isoshard.data.cache.load_data", side_effect=lambda: time.sleep(2 * TIMEOUT + 1)):
            isoshard.load_data()
        meet()

    assert machines(meet, load_slowly, as_command=False) == ([0, 0], [[], []])


@pytest.mark.parametrize("call", ["ours", "pytorchs"])
def test_a_machine_that_dies_is_named(machines, call):
    def main(mesh):
        if mesh.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        collectives.all_reduce(torch.ones(3), mesh.dp) if call == "ours" else dist.all_reduce(torch.ones(3))

    statuses, errors = machines(*[lambda: isoshard.run(main, "dp=3", device="cpu")] * 3)
    assert statuses == [1, -signal.SIGKILL, 1]
    for (line,) in errors[::2]:
        assert line.startswith("isoshard: ranks [1] have ")


def test_the_loss_of_the_first_machine_and_its_store_is_named(machines):
    def end_store(stores):
        stores[0].wait(["isoshard/0/arrived"])
        stores.clear()

    statuses, (errors,) = machines(None, meet, then=end_store)
    assert statuses == [1]
    assert "rank 0's machine has ended" in errors[-1]


def test_a_local_rank_that_is_stopped_as_it_starts_is_named(monkeypatch):
    class Stopping:
        """Unpickled by each rank before it joins the job."""

        def __reduce__(self):
            return lambda: os.environ["RANK"] == "1" and os.kill(os.getpid(), signal.SIGSTOP), ()

    monkeypatch.setenv("ISOSHARD_TIMEOUT", str(TIMEOUT))
    with pytest.raises(isoshard.RunError, match=r"ranks \[1\] have given no sign of life"):
        isoshard.run(print, "dp=3", Stopping(), device="cpu")


def test_a_local_rank_may_finish_long_before_the_others(monkeypatch):
    monkeypatch.setenv("ISOSHARD_TIMEOUT", "1")
    assert isoshard.run(lambda mesh: time.sleep(4 * mesh.rank), "dp=2", device="cpu") == [None, None]
