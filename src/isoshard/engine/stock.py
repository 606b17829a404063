"""Context parallelism for any Transformers decoder, through its attention interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from isoshard.data.documents import IGNORED, Document
from isoshard.errors import InputError
from isoshard.kernels.upload import upload
from isoshard.mesh.job import Job
from isoshard.mesh.layout import Layout
from isoshard.mesh.mesh import Mesh
from isoshard.parallel.context.context import Context

_IMPLEMENTATION = "isoshard"
_HARMLESS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "cache",
    "past_key_values",
    "output_attentions",
    "num_items_in_batch",
}
_PROBE_TOKENS = 13


class ContextParallel:
    """``model`` is a causal language model of Transformers', whole and the same on every rank.

    Its documents are split over the mesh's ``cp`` and ``ulysses`` ranks. Train it with any PyTorch optimizer.
    """

    def __init__(self, model: Any, mesh: Mesh, *, seed: int = 0) -> None:
        from transformers import AttentionInterface

        if mesh.context.size != mesh.size:
            raise InputError(f"layout {mesh.layout}: a stock model is split by cp and ulysses only")
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        self.model, self._mesh, self._seed, self._step = model, mesh, seed, 0
        self._require_honoured()

    def backward(self, documents: Sequence[Document]) -> float | None:
        """Set every ``.grad`` to the gradient of the documents' mean loss, and return any such loss."""
        self.model.zero_grad()
        if not (targets := sum(document.targets for document in documents)):
            return None
        mesh, self._step = self._mesh, self._step + 1
        # Transformers cannot take an empty input, so there are tokens enough for every rank to have some.
        is_short = max(map(len, documents)) < 2 * mesh.size
        spare = np.zeros(2 * mesh.size * is_short, dtype=np.int64)
        documents = [*documents, Document(spare, spare + IGNORED)]
        context = Context(map(len, documents), mesh)
        pairs = np.concatenate(
            [np.stack([d.ids, np.append(d.labels, IGNORED)[1:]], axis=1) for d in documents]
        )
        ids, answers = context.split(upload(pairs, mesh.device)).unbind(1)
        call = _Call(context, f"{self._seed}/{self._step}")
        with _using(self.model, _IMPLEMENTATION):  # gradient checkpointing calls attention again in backward
            logits = self._logits(ids, context.positions, isoshard_call=call)
            loss = cross_entropy(
                logits.to(torch.promote_types(logits.dtype, torch.float32)), answers, reduction="sum"
            )
            (loss / targets).backward()
        for weight in (weight for weight in self.model.parameters() if weight.requires_grad):
            weight.grad = mesh.context.sum(
                torch.zeros_like(weight) if weight.grad is None else weight.grad, True
            ).wait()
        return mesh.context.sum(loss.detach().double()).wait().item() / targets

    def _logits(self, ids: Tensor, positions: Tensor, **more: Any) -> Tensor:
        output = self.model(input_ids=ids[None], position_ids=positions[None], use_cache=False, **more)
        return output.logits[0]

    @torch.no_grad()
    def _require_honoured(self) -> None:
        """Tokens in another order must give the same logits, or something besides attention mixes them."""
        model = self.model
        config = self.model.config.get_text_config()
        device = self._mesh.device
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds:
            _refuse(model, f"has layers of the kind {min(kinds)}")
        if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'")):
            _refuse(model, "has rotary frequencies that depend on the length")
        positions = torch.arange(_PROBE_TOKENS, device=device)
        was_training = model.training
        ids = (positions * 7 + 3) % config.vocab_size
        order = positions * 5 % _PROBE_TOKENS
        call = _Call(Context([_PROBE_TOKENS], Mesh(Layout(), Job(device))), "probe", order)
        try:
            expected = model.eval()(input_ids=ids[None], use_cache=False).logits[0, order].float()
            with _using(model, _IMPLEMENTATION):
                actual = self._logits(ids[order], positions[order], isoshard_call=call).float()
        finally:
            model.train(was_training)
        if not call.windows:
            _refuse(model, "does not use Transformers' attention interface")
        is_sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if is_sliding and getattr(config, "sliding_window", None) and not any(call.windows):
            _refuse(model, "gives its sliding window only as a mask")
        if not (actual - expected).norm() <= max(1e-3, 8 * torch.finfo(model.dtype).eps) * expected.norm():
            _refuse(model, "mixes tokens outside attention, or takes positions from their order")


@dataclass
class _Call:
    """What travels through the model to its attention. ``order`` has shuffled tokens' true places."""

    context: Context
    seed: str
    order: Tensor | None = None
    windows: list[int | None] = field(default_factory=list)  # that the layers have asked for


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    isoshard_call: _Call | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if isoshard_call is None:
        _refuse(module, "does not pass keyword arguments on to its attention")
    for name, value in (others | {"attention_mask": attention_mask}).items():
        if value is not None and value is not False and name not in _HARMLESS:
            _refuse(module, f"gives its attention {name}")
    if (
        not (getattr(module, "is_causal", True) if is_causal is None else is_causal)
        or v.shape[-1] != q.shape[-1]
    ):
        _refuse(module, "has attention that is not causal, or values of another size than its queries")
    call = isoshard_call
    q, k, v = (x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v))
    call.windows.append(sliding_window)
    q = q if scaling is None else q * (scaling * q.shape[-1] ** 0.5)
    if call.order is not None:
        q, k, v = (x[call.order.argsort()] for x in (q, k, v))
    seed = f"{call.seed}/{getattr(module, 'layer_idx', 0)}"
    out = call.context.attend(q, k, v, dropout=dropout, seed=seed, window=sliding_window)
    return (out if call.order is None else out[call.order])[None], None


@contextmanager
def _using(model: Any, implementation: str) -> Iterator[None]:
    before, model.config._attn_implementation = model.config._attn_implementation, implementation
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _refuse(module: Any, reason: str) -> NoReturn:
    raise InputError(f"{type(module).__name__} {reason}, which context parallelism cannot honour")
