"""A Hugging Face model spread over a mesh: loading it, its step and its export."""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from isoshard.data.documents import Document
from isoshard.data.plan import plan_step, to_tokens
from isoshard.errors import InputError, RunError
from isoshard.kernels.random import fill_normal_
from isoshard.mesh.layout import Layout
from isoshard.mesh.machine import has_bf16
from isoshard.mesh.mesh import Mesh
from isoshard.model.architecture import Architecture
from isoshard.model.export import write_folder
from isoshard.model.folder import ModelFolder
from isoshard.model.transformer import Transformer
from isoshard.parallel.attention import local_attention
from isoshard.parallel.tensor1d import Tensor1D
from isoshard.parallel.tokens import Tokens
from isoshard.training.bucket import Bucket
from isoshard.training.options import Init, Precision, require_at_least, require_choice
from isoshard.training.state import ShardedState

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


class Model:
    """Every rank of the mesh makes the same calls with the same arguments, and gets the same results."""

    def __init__(
        self,
        source: str | PathLike[str] | ModelFolder,
        mesh: Mesh,
        *,
        precision: Precision = "auto",
        micro_tokens: int | None = None,
        sequence_parallel: bool = True,
        init: Init = "stored",
        seed: int = 0,
    ) -> None:
        require_choice("precision", precision, Precision)
        require_choice("init", init, Init)
        require_at_least("micro_tokens", micro_tokens, 1)
        self.folder = (
            source if isinstance(source, ModelFolder) else ModelFolder.open(source, init == "stored")
        )
        self.mesh, self._arch = mesh, self.folder.architecture
        require_layout(mesh.layout, self._arch)
        if precision == "auto":
            precision = "bf16" if all(mesh.job.gather_objects(has_bf16(mesh.device))) else "fp32"
        self.precision = precision
        self._micro_tokens = micro_tokens or (2048 if mesh.device.type == "cpu" else 8192)

        self.module = Transformer(self._arch, Tensor1D(mesh.tp, sequence_parallel), local_attention)
        self.state = ShardedState(self.module.units(), mesh, _DTYPES[precision])
        self.folder.require_tensors(self.state.shapes)
        self.state.update(lambda bucket: self._fill(bucket, seed))

    def backward(self, documents: Sequence[Document]) -> float | None:
        """Take the gradient of a step's mean loss, in place of any earlier one, and return the loss.

        A step without targets has neither.
        """
        targets = sum(document.targets for document in documents)
        *earlier, last = self._micro_batches(documents)
        self.state.clear_gradient(len(earlier) + 1)
        if not targets:
            return None
        with torch.enable_grad():
            losses = [self._forward_backward(tokens, 1 / targets) for tokens in earlier]
            with self.state.reducing():
                losses.append(self._forward_backward(last, 1 / targets))
        return self._sum_over_replicas(losses)

    @torch.no_grad()
    def evaluate(self, documents: Sequence[Document]) -> float | None:
        """The mean loss over the documents' targets, or None if there is none."""
        targets = sum(document.targets for document in documents)
        losses = [self.module(tokens, 1.0) for tokens in self._micro_batches(documents)]
        return self._sum_over_replicas(losses) / targets if targets else None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole weight in turn, under its Hugging Face name."""
        return ((name, self._weight(name)) for name in self.state.shapes)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """As ``weights``, for the gradients that ``backward`` took."""
        if not self.state.has_gradient:
            raise RunError("there are no gradients: they last from backward() until the optimizer's step")
        return ((name, self.state.whole(name, Bucket.gradient)) for name in self.state.shapes)

    def export(self, out: str | PathLike[str]) -> None:
        """Write a Hugging Face folder, in the dtypes that the weights came in, to a new or empty ``out``."""
        path = Path(out).resolve()
        if self.mesh.job.gather_objects(is_used(path))[0]:
            raise InputError(f"{out} is already in use; export to a new or empty folder")
        if self.mesh.rank == 0:
            write_folder(path, self.folder, self.state.shapes, self._weight)
        else:
            for name in self.state.shapes:
                self._weight(name)
        self.mesh.job.gather_objects(None)  # on return, any rank may read the folder

    def _weight(self, name: str) -> Tensor:
        return self.state.whole(name, lambda bucket: bucket.master)

    def _fill(self, bucket: Bucket, seed: int) -> None:
        for piece in bucket.pieces():
            values = piece.within(bucket.master)
            if self.folder.stored is not None:
                values.copy_(self.folder.stored[piece.name].read(piece.region))
            elif piece.weight.fill == "normal":
                fill_normal_(values, seed, piece.name, *piece.region).mul_(self._arch.init_std)
            else:
                values.fill_(1 if piece.weight.fill == "ones" else 0)

    def _micro_batches(self, documents: Sequence[Document]) -> list[Tokens]:
        for document in documents:
            document.require_vocabulary(self._arch.vocabulary)
        plan = plan_step(documents, self._arch, self.mesh.dp.size, self._micro_tokens)
        return [to_tokens(batch, self.mesh.device) for batch in plan[self.mesh.dp.rank]]

    def _forward_backward(self, tokens: Tokens, scale: float) -> Tensor:
        loss = self.module(tokens, scale)
        loss.backward()
        return loss.detach()

    def _sum_over_replicas(self, losses: list[Tensor]) -> float:
        return self.mesh.dp.sum(torch.stack(losses).double().sum()).wait().item()


def require_layout(layout: Layout, arch: Architecture) -> None:
    """Refuse a layout that this model cannot train under, naming some that it can."""
    if layout != Layout(tp=layout.tp, dp=layout.dp):
        cause = "models train under dp=N and tp=N only so far"
    elif layout.tp > arch.heads:
        cause = f"the model has {arch.heads} query heads, so tp={layout.tp} would leave a rank with none"
    else:
        return
    sizes = [tp for tp in range(min(arch.heads, layout.ranks), 0, -1) if layout.ranks % tp == 0]
    working = [Layout(tp=tp, dp=layout.ranks // tp) for tp in sizes[:3]]
    raise InputError(
        f"layout {layout}: {cause}; on {layout.ranks} ranks use {' or '.join(map(str, working))}"
    )


def is_used(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))
