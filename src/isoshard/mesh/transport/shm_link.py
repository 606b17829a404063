"""A link is the memory that one machine's CPU ranks share, with the barrier that orders access to it.

The memory has no name in any file system, so nothing is left behind however a job ends, and it does
not count against a container's ``/dev/shm``. The barrier is a short note over a Unix socket between each
pair of ranks: the kernel orders memory on any processor, and a rank that ends closes its sockets.
"""

import mmap
import os
import select
import shutil
import socket
import sys
import tempfile
import time
from datetime import timedelta
from typing import Any

import torch

from isoshard.errors import PeerLostError, RunError
from isoshard.mesh.calls import NOTE_BYTES, make_note, require_agreement, words_of
from isoshard.mesh.machine import cores

_SPIN_SECONDS = 0.005  # Waking from sleep takes longer than a small collective.


class Link:
    def __init__(self, store: Any, rank: int, ranks: list[int], size: int, timeout: timedelta) -> None:
        """Connect member ``rank`` to the rest of the global ``ranks`` and share ``size`` bytes."""
        self._name = ranks[rank]
        self._timeout = timeout
        crowded = int(os.environ.get("LOCAL_WORLD_SIZE", len(ranks))) > cores()
        self._spin_seconds = 0.0 if crowded else _SPIN_SECONDS

        sockets = _connect(store, rank, len(ranks))
        self.memory = torch.frombuffer(_share_memory(sockets, rank, size), dtype=torch.uint8)
        self._peers = {}
        for member, connection in sorted(sockets.items()):
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            self._peers[member] = ranks[member], connection, poller

        self.meet(make_note(("connect", torch.uint8, (size,))))
        if rank == 0:
            shutil.rmtree(store.get("folder").decode())

    def meet(self, note: bytes, more: bool = False) -> bool:
        """Wait until every member has come with the same call. Return whether any needs ``more`` rounds."""
        note += b"\1" if more else b"\0"
        try:
            for peer, connection, _ in self._peers.values():  # noqa: B007 (the handler names the peer)
                connection.sendall(note)
            for peer, connection, poller in self._peers.values():
                if not poller.poll(0):
                    self._wait(poller, peer, note)
                reply = connection.recv(NOTE_BYTES + 1, socket.MSG_WAITALL)
                if reply != note:
                    self._check(note, reply, peer)
                    more = more or bool(reply[-1])
        except ConnectionError:
            raise self._lost(peer, note) from None
        return more

    def post(self, member: int, note: bytes, data: memoryview) -> None:
        """Leave ``data`` for one member, in memory of its own, and go on."""
        peer, connection, _ = self._peers[member]
        with open(_nameless_file(), "wb") as file:
            file.write(data)
            file.flush()
            try:
                socket.send_fds(connection, [note], [file.fileno()])
            except ConnectionError:
                raise self._lost(peer, note) from None

    def collect(self, member: int, note: bytes, data: memoryview) -> None:
        """Fill ``data`` with the next that ``member`` posts."""
        peer, connection, poller = self._peers[member]
        self._wait(poller, peer, note)
        try:
            reply, descriptors, _, _ = socket.recv_fds(connection, NOTE_BYTES, 1)
            self._check(note, reply, peer)
        except ConnectionError:
            raise self._lost(peer, note) from None
        with open(descriptors[0], "rb") as file:
            file.seek(0)
            file.readinto(data)

    def close(self) -> None:
        for _, connection, _ in self._peers.values():
            connection.close()

    def _lost(self, peer: int, note: bytes) -> PeerLostError:
        return PeerLostError(f"rank {peer} ended while rank {self._name} waited for it in {words_of(note)}")

    def _wait(self, poller: "select.poll", peer: int, note: bytes) -> None:
        deadline = time.perf_counter() + self._spin_seconds
        while time.perf_counter() < deadline:
            if poller.poll(0):
                return
            os.sched_yield()
        if not poller.poll(self._timeout.total_seconds() * 1000):
            raise RunError(f"rank {self._name} waited {self._timeout} for rank {peer} in {words_of(note)}")

    def _check(self, note: bytes, reply: bytes, peer: int) -> None:
        if not reply:
            raise ConnectionError
        require_agreement(self._name, note, peer, reply)


def _connect(store: Any, rank: int, members: int) -> dict[int, socket.socket]:
    """Return a socket to every other member, made in a folder that only this user can enter."""
    if rank == 0:
        # Not TMPDIR: a socket's path is limited to about 100 bytes.
        store.set("folder", tempfile.mkdtemp(prefix="isoshard-", dir="/tmp"))
    folder = store.get("folder").decode()
    sockets = {}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/{rank}")
        listener.listen(members)
        store.set(f"listening/{rank}", "")
        for lower in range(rank):
            store.wait([f"listening/{lower}"])
            sockets[lower] = socket.socket(socket.AF_UNIX)
            sockets[lower].connect(f"{folder}/{lower}")
            sockets[lower].sendall(rank.to_bytes(4))
        for _ in range(rank + 1, members):
            connection, _ = listener.accept()
            sockets[int.from_bytes(connection.recv(4, socket.MSG_WAITALL))] = connection
    return sockets


def _share_memory(sockets: dict[int, socket.socket], rank: int, size: int) -> mmap.mmap:
    if rank == 0:
        descriptor = _nameless_file()
        os.ftruncate(descriptor, size)
        for connection in sockets.values():
            socket.send_fds(connection, [b"m"], [descriptor])
    else:
        _, (descriptor,), _, _ = socket.recv_fds(sockets[0], 1, 1)
    memory = mmap.mmap(descriptor, size)
    os.close(descriptor)
    return memory


def _nameless_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("isoshard")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
