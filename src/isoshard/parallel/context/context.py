"""``isoshard.Context`` splits packed documents for a user's own model, and attends across the split."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isoshard import collectives
from isoshard.errors import InputError
from isoshard.kernels.attention.interface import WindowSize
from isoshard.kernels.choice import PLAIN
from isoshard.kernels.dropout import DropoutSite
from isoshard.kernels.random import key_of
from isoshard.kernels.upload import upload
from isoshard.mesh.mesh import Mesh
from isoshard.parallel.context.interface import Heads
from isoshard.parallel.context.partition import TokenSpans, place
from isoshard.parallel.context.ring import Ring
from isoshard.parallel.context.ulysses import Ulysses


class Context:
    """A context lays documents of ``lengths`` end to end, and splits them over ``cp`` and ``ulysses``.

    The split evens out the work of attention with this ``causal`` and ``window``. This rank's tokens are
    ``indices`` of the whole, and ``positions`` of their documents.
    """

    def __init__(
        self, lengths: Iterable[int], mesh: Mesh, *, causal: bool = True, window: int | None = None
    ) -> None:
        lengths = [_whole_number("a length", length, 0) for length in lengths]
        window = None if window is None else _whole_number("window", window, 1)
        self._causal = causal
        self._mesh = mesh
        self._window_size = WindowSize.of(causal, window)
        self._tokens = sum(lengths)
        self._ring_spans = place(dict(enumerate(lengths)), mesh.cp.size, [self._window_size])
        self._parts = self._ring_spans[mesh.cp.rank].split(mesh.ulysses.size)
        self._starts = upload(np.cumsum([0, *lengths]), mesh.device)
        own = self._parts[mesh.ulysses.rank]
        self.indices = self._indices(own)
        self.positions = own.coordinates(mesh.device)[1].clone()

    def split(self, x: Tensor) -> Tensor:
        """Return this rank's rows of ``x``, which has a row for every token."""
        if len(x) != self._tokens:
            raise InputError(f"the tensor has {len(x)} rows, but the documents have {self._tokens} tokens")
        return x[self.indices]

    def gather(self, x: Tensor) -> Tensor:
        """Return all ranks' rows in the documents' order, for every rank to use alike."""
        x = collectives.all_gather(x, self._mesh.ulysses, 0, sizes=list(map(len, self._parts)))
        x = collectives.all_gather(x, self._mesh.cp, 0, sizes=list(map(len, self._ring_spans)))
        return x[torch.cat([self._indices(token_spans) for token_spans in self._ring_spans]).argsort()]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        dropout: float = 0.0,
        seed: int | str | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Attend with this rank's queries. All tensors are ``[tokens, heads, d]``; GQA has fewer KV heads.

        Dropout's masks are a function of ``seed``, which must be the same on all ranks and new for each call.
        A ``window`` takes the place of the context's own, for this call.
        """
        mesh, tokens = self._mesh, len(self.indices)
        fits = q.dim() == k.dim() == 3 and k.shape == v.shape and len(q) == len(k) == tokens
        if not (fits and q.shape[2] == k.shape[2] and k.shape[1] and q.shape[1] % k.shape[1] == 0):
            raise InputError(
                f"q, k and v are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, but must be "
                f"[{tokens}, heads, d] on this rank, with q's heads a multiple of k's and v's"
            )
        if not q.dtype == k.dtype == v.dtype:
            raise InputError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}, but must have one dtype")
        if q.shape[1] < mesh.ulysses.size:
            raise InputError(
                f"ulysses={mesh.ulysses.size} would leave a rank none of {q.shape[1]} heads; use cp"
            )
        if not 0 <= dropout < 1 or (dropout and seed is None):
            raise InputError(f"dropout is {dropout}, but must be from 0 to below 1, and above 0 needs a seed")
        site = DropoutSite(dropout, key_of(str(seed))) if dropout else None
        window_size = (
            self._window_size
            if window is None
            else WindowSize.of(self._causal, _whole_number("window", window, 1))
        )
        heads = Heads(0, (q.shape[1] // k.shape[1],) * k.shape[1])
        with torch.autocast(q.device.type, enabled=False):
            return Ulysses(mesh.ulysses, Ring(mesh.cp, PLAIN))(
                q, k, v, self._ring_spans, heads, window_size, site
            )

    def _indices(self, token_spans: TokenSpans) -> Tensor:
        documents, positions = token_spans.coordinates(self._mesh.device)
        return self._starts[documents] + positions


def _whole_number(name: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise InputError(f"{name} is {value!r:.60}, but must be an integer of at least {least}")
