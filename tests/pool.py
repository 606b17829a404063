"""One pool of live ranks for each world size, so that a distributed case costs milliseconds."""

import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import cloudpickle

import isoshard
from isoshard.mesh.layout import Layout


def serve(mesh, address):
    with Client(address) as connection:
        connection.send(mesh.rank)
        while task := connection.recv_bytes():
            main, layout, args, kwargs = pickle.loads(task)
            result = main(isoshard.Mesh(layout, mesh.job), *args, **kwargs)
            connection.send_bytes(cloudpickle.dumps(result))


class Pool:
    def __init__(self, size):
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/pool", backlog=size) as listener:
            self.job = ThreadPoolExecutor(1).submit(
                isoshard.run, serve, f"dp={size}", listener.address, device="cpu"
            )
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
    def __init__(self):
        self.pools = {}

    def run(self, main, layout, *args, **kwargs):
        layout = Layout.parse(layout)
        if layout.ranks == 1:
            return isoshard.run(main, layout, *args, device="cpu", **kwargs)
        if layout.ranks not in self.pools or self.pools[layout.ranks].job.done():
            self.pools[layout.ranks] = Pool(layout.ranks)
        return self.pools[layout.ranks].run(cloudpickle.dumps((main, layout, args, kwargs)))

    def close(self):
        for pool in self.pools.values():
            pool.close()
