"""One pool of live ranks for each world size, so that a distributed case costs milliseconds."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import cloudpickle
import torch
from torch.utils._pytree import tree_map_only

import isoshard
from isoshard.mesh.layout import Layout


def serve(mesh, address):
    with Client(address) as connection:
        connection.send(mesh.rank)
        while task := connection.recv_bytes():
            main, layout, args, kwargs = pickle.loads(task)
            result = main(isoshard.Mesh(layout, mesh.job), *args, **kwargs)
            if mesh.device.type != "cpu":
                result = tree_map_only(torch.Tensor, torch.Tensor.cpu, result)
            connection.send_bytes(cloudpickle.dumps(result))


def one_machine(size, address):
    isoshard.run(serve, f"dp={size}", address, device="cpu")


def separate_machines(device, gpus, size, address):
    """Each rank believes that it has a machine to itself, which lets NCCL put them all on one GPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    shared |= {"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": "1", "ISOSHARD_TIMEOUT": "180"}
    shared |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, device, address],
            env=shared | {"RANK": str(rank), "GROUP_RANK": str(rank), "NCCL_HOSTID": f"rank-{rank}"},
        )
        for rank in range(size)
    ]
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(0.1)
    for rank in ranks:
        rank.kill()
        rank.wait()
    assert not any(statuses), f"the ranks ended with {statuses}; see their standard error"


class Pool:
    def __init__(self, size, start):
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/pool", backlog=size) as listener:
            self.job = ThreadPoolExecutor(1).submit(start, size, listener.address)
            listener._listener._socket.settimeout(120)  # a rank that cannot start must not hang the suite
            self.connections = sorted((listener.accept() for _ in range(size)), key=lambda c: c.recv())

    def run(self, task):
        for connection in self.connections:
            connection.send_bytes(task)
        try:
            return [pickle.loads(connection.recv_bytes()) for connection in self.connections]
        except EOFError:
            raise self.job.exception() from None

    def close(self):
        if not self.job.done():
            for connection in self.connections:
                connection.send_bytes(b"")
            self.job.result()


class Pools:
    def __init__(self, start=one_machine, is_own_process=False):
        self.pools, self.start, self.is_own_process = {}, start, is_own_process

    def run(self, main, layout, *args, **kwargs):
        layout = Layout.parse(layout)
        if layout.ranks == 1 and not self.is_own_process:
            return isoshard.run(main, layout, *args, device="cpu", **kwargs)
        if layout.ranks not in self.pools or self.pools[layout.ranks].job.done():
            self.pools[layout.ranks] = Pool(layout.ranks, self.start)
        return self.pools[layout.ranks].run(cloudpickle.dumps((main, layout, args, kwargs)))

    def close(self):
        for pool in self.pools.values():
            pool.close()


if __name__ == "__main__":
    isoshard.run(serve, f"dp={os.environ['WORLD_SIZE']}", sys.argv[2], device=sys.argv[1])
