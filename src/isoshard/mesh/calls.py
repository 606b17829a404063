"""A rank logs what it asks of the others, to count its traffic and to say why a job is stuck."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import torch

from isoshard.errors import RunError

NOTE_BYTES = 128
_KEY_BYTES = 8

# These are a call's name, and its tensor's dtype and shape.
Caller = tuple[str, torch.dtype, tuple[int, ...]]


class Call(NamedTuple):
    """This is call ``number`` among those that ``ranks`` make on the axis called ``axis``."""

    axis: str
    ranks: tuple[int, ...]
    number: int
    note: bytes


@dataclass
class Log:
    sent: int = 0  # In these bytes a sum counts as a reduce-scatter and an all-gather.
    counts: Counter[str] = field(default_factory=Counter)  # It counts the calls by axis.
    latest: Call | None = None
    waiting: Call | None = None
    caller: Caller | None = None  # This public call is in progress, and may make several calls.


@lru_cache(maxsize=4096)
def make_note(caller: Caller, *agreed: object) -> bytes:
    """Return what a rank tells the others of a call: a key that all must match, and words for people."""
    name, dtype, shape = caller
    key = hashlib.blake2b(repr(agreed).encode(), digest_size=_KEY_BYTES).digest()
    words = f"{name}({str(dtype).removeprefix('torch.')} {list(shape)})"
    return (key + words.encode()).ljust(NOTE_BYTES)[:NOTE_BYTES]


def words_of(note: bytes) -> str:
    return note[_KEY_BYTES:NOTE_BYTES].decode().rstrip()


def require_agreement(rank: int, note: bytes, peer: int, reply: bytes) -> None:
    if note[:_KEY_BYTES] != reply[:_KEY_BYTES]:
        own, other = words_of(note), words_of(reply)
        hint = ", but with other sizes or from another call" if own == other else ""
        raise RunError(f"ranks disagree: rank {rank} called {own}, rank {peer} called {other}{hint}")
