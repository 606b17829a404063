"""A vocabulary-parallel table, which the embedding and the head share under every layout.

Its rows are cut over all tensor ranks. It stays where it is, and the tokens visit it, a chunk at a time.
"""

import torch
from torch import Tensor, nn

from isoshard.mesh.layout import even_sizes
from isoshard.parallel.tensor.interface import Cut, Hidden, TensorParallel, Vocabulary, Whole
from isoshard.parallel.tensor.lora import row_name
from isoshard.parallel.weights import Scope


class VocabularyTable(nn.Module):
    """In a frozen table, the rows of ``trained_tokens`` can be trained, as a small weight apart."""

    def __init__(
        self,
        tp: TensorParallel,
        name: str,
        vocabulary: int,
        hidden: Hidden,
        scope: Scope,
        trained_tokens: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.exchange, self.kernels, self.trained_tokens = tp.exchange(hidden), tp.kernels, trained_tokens
        self.ids = Cut.evenly(vocabulary, self.exchange.axis.size, self.exchange.axis.rank)
        self.weight = tp.weight([(f"{name}.weight", (Vocabulary(vocabulary), hidden))], "normal", scope)
        rows = [(row_name(name, token), (Whole(1), Whole(hidden.total))) for token in trained_tokens]
        self.trained = tp.weight(rows, "normal", scope) if rows else self.weight

    def value(self) -> Tensor:
        """Return this rank's ``[ids, hidden]``, outside autograd, with the trained rows in their places."""
        value, own = self.weight.value.data, self.ids.own
        for index, token in enumerate(self.trained_tokens):
            if token in own:
                value[token - own.start] = self.trained.value.data[index]
        return value

    def trained_columns(self, logits: Tensor) -> Tensor:
        """Return those of ``[tokens, this rank's ids]`` that belong to the rows of ``self.trained``."""
        own, absent = self.ids.own, logits.new_zeros(len(logits))
        columns = [logits[:, token - own.start] if token in own else absent for token in self.trained_tokens]
        return torch.stack(columns, dim=1) if columns else logits


def in_chunks(ids: Tensor, sizes: list[int], count: int) -> list[tuple[Tensor, list[int]]]:
    """Return the ids and sizes of each chunk, largest first. Chunk i has slice i of every holder's tokens."""
    slices = zip(*(held.split(even_sizes(len(held), count)) for held in ids.split(sizes)), strict=True)
    return [(torch.cat(chunk), list(map(len, chunk))) for chunk in slices]
