"""``Teacher``: a frozen model on its student's mesh, each of whose stages runs beside the student's."""

from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from isoshard.data.documents import Document
from isoshard.engine.state.bucket import Bucket
from isoshard.engine.state.sharded import ShardedState
from isoshard.errors import InputError
from isoshard.kernels.random import key_of
from isoshard.model.architecture import BlockStage
from isoshard.model.blocks.head import Head
from isoshard.model.hf.folder import ModelFolder
from isoshard.model.initial import initial_values
from isoshard.objectives.distill import require_teacher
from isoshard.objectives.examples import require_fit
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.tensor.interface import own_features
from isoshard.parallel.tokens import Logits, TeacherLogits, Tokens
from isoshard.planning.limits import require_layout
from isoshard.planning.placement import stage_layers

if TYPE_CHECKING:
    from isoshard.engine.model import Model


class Teacher:
    """Given as the ``loss`` of ``student``, it makes that the targets' mean KL(teacher, student).

    All ranks make it together. It takes the student's precision and strategy, and never drops out.
    """

    def __init__(self, source: str | PathLike[str] | ModelFolder, student: "Model") -> None:
        self.folder = source if isinstance(source, ModelFolder) else ModelFolder.open(source)
        self.student, mesh, own = student, student.mesh, self.folder.architecture
        require_teacher(student.folder, self.folder)
        require_layout(mesh.layout, student.folder.architecture, student.options.interleave, own)
        assert isinstance(own.head, Head)
        # Its tables are cut or padded to the student's size, so that a rank has the same ids of both.
        words, head_words = (
            replace(table, vocabulary=student.traits.vocabulary)
            for table in (own.embedding.words, own.head.words)
        )
        arch = replace(
            own, embedding=replace(own.embedding, words=words), head=replace(own.head, words=head_words)
        )
        options = replace(student.options, lora_rank=None, lora_alpha=None)
        parallelism = Parallelism(mesh, options, arch.hidden, is_frozen=True)
        placement = stage_layers(arch, student.data, mesh.pp.size, options.interleave)
        self.stages = [BlockStage(arch, parallelism, x) for x in placement[mesh.pp.rank :: mesh.pp.size]]
        self.features = len(own_features(parallelism.tp, parallelism.hidden))
        self.state = ShardedState(self.stages, parallelism, offload=False)

        by_id = {f"{words.name}.weight", f"{head_words.name}.weight", f"{own.head.bias_name}.bias"}
        self._shapes = {
            name: (own.vocabulary, *shape[1:]) if name in by_id else shape
            for name, shape in self.state.shapes.items()
        }
        self.folder.require_tensors(self._shapes)
        self.state.update(self._fill, self.state.buckets)

    def require_fit(self, document: Document) -> None:
        try:
            require_fit(document, self.folder.architecture.traits)
        except InputError as error:
            raise InputError(f"the teacher {self.folder.name} cannot take this: {error}") from None

    @torch.no_grad()
    def forward(self, chunk: int, x: Tensor | None, tokens: Tokens) -> tuple[Tensor, Tokens]:
        """Map ``[tokens, hidden]``, or in the first stage None, to the same, and give the student's tokens.

        After the last stage those carry the teacher's logits, which are formed a chunk at a time when used.
        """
        kept: list[TeacherLogits] = []

        def keep(logits: Logits | Tensor) -> Tensor:
            assert not isinstance(logits, Tensor)
            kept.append(TeacherLogits(logits, self.folder.architecture.vocabulary))
            return torch.zeros(())

        out = self.stages[chunk](x, replace(tokens, loss=keep, step_key=None, tallies={}))
        return out, replace(tokens, teacher=kept.pop() if kept else None)

    def _fill(self, bucket: Bucket) -> None:
        """Rows beyond the teacher's own vocabulary stay zero. Random weights differ from the student's."""
        seed = key_of(self.student.options.seed, "teacher")
        for piece in bucket.pieces():
            shape, (rows, *rest) = self._shapes[piece.name], piece.region
            if rows := rows[: max(shape[0] - rows.start, 0)]:
                out = piece.within(bucket.master)[: len(rows)]
                initial_values(out, self.folder, seed, piece.name, piece.weight.fill, shape, (rows, *rest))
