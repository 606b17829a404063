"""A step on Transformers' own model, one document at a time, for ``isoshard verify`` to compare with."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from isoshard.commands.verdict import Outcome
from isoshard.data.documents import IGNORED, Document
from isoshard.model.architecture import Architecture
from isoshard.model.hf.stored import Stored, by_current_names
from isoshard.objectives.objective import StepLoss


class TransformersModel:
    """This is the model at ``path``, in fp32 and without dropout."""

    def __init__(self, path: Path, arch: Architecture, device: str) -> None:
        from transformers import (
            AutoModelForCausalLM,
            AutoModelForMaskedLM,
            AutoModelForSequenceClassification,
        )
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        kind: Any = AutoModelForCausalLM if arch.causal else AutoModelForMaskedLM
        kind = AutoModelForSequenceClassification if arch.label_names else kind
        model = kind.from_pretrained(
            path, dtype=torch.float32, use_safetensors=True, experts_implementation="eager"
        )
        self._model, self._path, self._arch, self._device = model.to(device).eval(), path, arch, device

    def outcome(self, step: StepLoss, teacher: "TransformersModel | None") -> Outcome:
        losses = []
        for loss in self._losses(step, teacher):
            loss.backward()
            losses.append(loss.item())
        held = {name: x.grad.cpu() for name, x in self._model.named_parameters() if x.grad is not None}
        stored = by_current_names(
            [Stored(self._path, key, tuple(x.shape), x.dtype) for key, x in held.items()], self._arch.names
        )
        return math.fsum(losses), {name: held[tensor.key][tensor.index()] for name, tensor in stored.items()}

    def output(self, document: Document) -> Tensor:
        """Return the document's ``[labels]`` scores, or else its ``[targets]`` log-probabilities."""
        if self._arch.label_names:
            return self._logits(document)
        labels = self._labels(document)
        return self._distributions(document).gather(1, labels[labels != IGNORED][:, None])[:, 0]

    def _losses(self, step: StepLoss, teacher: "TransformersModel | None") -> Iterator[Tensor]:
        """Yield each group's part of the loss."""
        if step.totals is not None:
            for group, totals in zip(step.groups, step.totals, strict=True):
                yield totals(list(map(self.output, group)))["loss"] / step.counts["loss"]
            return
        targets = sum(int((self._labels(document) != IGNORED).sum()) for (document,) in step.groups)
        for (document,) in step.groups:
            yield (self._divergence(document, teacher) if teacher else -self.output(document).sum()) / targets

    def _divergence(self, document: Document, teacher: "TransformersModel") -> Tensor:
        """Sum KL(teacher, model) over the targets. The teacher's ids beyond the model's are padding."""
        own = self._distributions(document)
        with torch.no_grad():
            taught = teacher._distributions(document)[:, : own.shape[1]].log_softmax(1)
        return kl_div(own[:, : taught.shape[1]], taught, reduction="sum", log_target=True)

    def _distributions(self, document: Document) -> Tensor:
        """Return ``[targets, vocabulary]`` log-probabilities."""
        is_target = self._labels(document) != IGNORED
        return self._logits(document)[: len(is_target)][is_target].log_softmax(1)

    def _logits(self, document: Document) -> Tensor:
        logits: Tensor = self._model(torch.tensor(document.ids, device=self._device)[None]).logits
        return logits[0]

    def _labels(self, document: Document) -> Tensor:
        return torch.tensor(document.labels[self._arch.causal :], device=self._device)
