"""A Hugging Face model spread over a mesh: loading it, its step and its export."""

from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from isoshard.data.documents import Document
from isoshard.data.objective import to_examples
from isoshard.data.plan import plan_step, to_tokens
from isoshard.errors import InputError, RunError
from isoshard.kernels.random import fill_normal_, key_of
from isoshard.mesh.machine import has_bf16
from isoshard.mesh.mesh import Mesh
from isoshard.model.export import write_folder
from isoshard.model.folder import ModelFolder
from isoshard.model.transformer import Seams, Transformer
from isoshard.parallel.tokens import Tokens
from isoshard.training.bucket import Bucket
from isoshard.training.options import (
    Init,
    Precision,
    Recompute,
    choose_recompute,
    require_at_least,
    require_choice,
)
from isoshard.training.seams import choose_seams, require_layout
from isoshard.training.state import ShardedState

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


class Model:
    """Every rank of the mesh makes the same calls with the same arguments, and gets the same results.

    ``step`` counts the calls of ``backward``. With the seed, it decides the next one's dropout and masking.
    ``targets`` is the number that the last ``backward`` or ``evaluate`` had.
    """

    def __init__(
        self,
        source: str | PathLike[str] | ModelFolder,
        mesh: Mesh,
        *,
        precision: Precision = "auto",
        micro_tokens: int | None = None,
        sequence_parallel: bool = True,
        recompute: Recompute | None = None,
        offload: bool = False,
        init: Init = "stored",
        seed: int = 0,
    ) -> None:
        require_choice("precision", precision, Precision)
        require_choice("init", init, Init)
        recompute = choose_recompute(recompute, offload)
        require_choice("recompute", recompute, Recompute)
        require_at_least("micro_tokens", micro_tokens, 1)
        self.folder = (
            source if isinstance(source, ModelFolder) else ModelFolder.open(source, init == "stored")
        )
        self.mesh, self._arch = mesh, self.folder.architecture
        require_layout(mesh.layout, self._arch)
        if precision == "auto":
            precision = "bf16" if all(mesh.job.gather_objects(has_bf16(mesh.device))) else "fp32"
        self.precision = precision
        token_ranks = mesh.ring.size * mesh.ulysses.size
        self._micro_tokens = micro_tokens or token_ranks * (2048 if mesh.device.type == "cpu" else 8192)
        self._seed, self.step, self.targets = seed, 0, 0

        self.seams, self._seat = choose_seams(mesh, sequence_parallel, recompute, offload)
        self.module, units = self._build(self.seams)
        self.state = ShardedState(units, mesh, _DTYPES[precision])
        self.folder.require_tensors(self.state.shapes)
        self.state.update(self._fill)

    def backward(self, documents: Sequence[Document]) -> float | None:
        """Take the gradient of a step's mean loss, in place of any earlier one, and return the loss.

        A step without targets has neither.
        """
        *earlier, last = self._micro_batches(documents, key_of(self._seed, self.step))
        self.step, targets = self.step + 1, self.targets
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
        """The mean loss over the documents' targets, without dropout, or None if there is none."""
        losses = [self.module(tokens, 1.0) for tokens in self._micro_batches(documents, None)]
        return self._sum_over_replicas(losses) / self.targets if self.targets else None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole weight in turn, under its Hugging Face name."""
        return ((name, self._weight(name)) for name in self.state.shapes)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """As ``weights``, for the gradients that ``backward`` took."""
        if not self.state.has_gradient:
            raise RunError("there are no gradients: they last from backward() until the optimizer's step")
        return ((name, self._whole(name, Bucket.gradient)) for name in self.state.shapes)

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

    def _build(self, seams: Seams) -> tuple[nn.Module, list[nn.Module]]:
        """The module that takes tokens and a scale to a loss, and its units."""
        module = Transformer(self._arch, seams)
        return module, module.units()

    def _weight(self, name: str) -> Tensor:
        return self._whole(name, lambda bucket: bucket.master)

    def _whole(self, name: str, share_of: Callable[[Bucket], Tensor]) -> Tensor:
        return self.folder.oriented(name, self.state.whole(name, share_of)).contiguous()

    def _fill(self, bucket: Bucket) -> None:
        for piece in bucket.pieces():
            values, fill = piece.within(bucket.master), piece.weight.fill
            if self.folder.stored is not None:
                values.copy_(self.folder.read(piece.name, piece.region))
            elif fill in ("ones", "zeros"):
                values.fill_(fill == "ones")
            else:
                std = self._arch.init_std * (self._arch.residual_init_scale if fill == "residual" else 1)
                fill_normal_(values, self._seed, piece.name, *piece.region).mul_(std)

    def _micro_batches(self, documents: Sequence[Document], step_key: int | None) -> list[Tokens]:
        examples, mesh = to_examples(documents, self.folder, step_key), self.mesh
        self.targets = sum(example.targets for example in examples)
        plan = plan_step(examples, self._arch, mesh.dp.size, self._micro_tokens)
        return [
            to_tokens(batch, self._arch, self._seat, step_key, mesh.device) for batch in plan[mesh.dp.rank]
        ]

    def _forward_backward(self, tokens: Tokens, scale: float) -> Tensor:
        loss = self.module(tokens, scale)
        loss.backward()
        return loss.detach()

    def _sum_over_replicas(self, losses: list[Tensor]) -> float:
        return self.mesh.replicas.sum(torch.stack(losses).double().sum()).wait().item()


def is_used(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))
