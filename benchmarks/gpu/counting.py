"""A GPU's memory without a GPU: tensors that have no data take its branches, and their bytes are counted.

What a kernel takes for itself within a call, and cuBLAS's workspace, are not seen.
"""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isoshard.engine.model import Model
from isoshard.kernels.attention.flash import Flash


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0  # a loss or a norm
        result = func(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.is_meta:
                self.note(x.untyped_storage())
        return result

    def note(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


@contextmanager
def counted_as_on_a_gpu():
    live, resize = LiveBytes(), torch.UntypedStorage.resize_

    def resize_and_note(storage, size):  # sharded weights come and go this way, which no operator sees
        resize(storage, size)
        live.note(storage)

    def skip_filling(*_):
        live.peak = live.now  # until now, the weights' placeholders have looked like memory

    with (
        mock.patch.object(torch.UntypedStorage, "resize_", resize_and_note),
        mock.patch.object(Flash, "takes", staticmethod(lambda q: len(q) > 0)),
        mock.patch.object(Model, "_fill", skip_filling),
        mock.patch("torch.get_device_module", return_value=torch.cpu),  # whose streams do nothing
        live,
    ):
        yield live
