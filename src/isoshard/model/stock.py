"""A Transformers decoder as a stage, with our attention put in through its attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from isoshard.errors import InputError
from isoshard.kernels.attention.interface import CAUSAL, WindowSize
from isoshard.kernels.precision import wide
from isoshard.model.network import Cost, Stage, Traits
from isoshard.parallel.context.context import Context
from isoshard.parallel.context.interface import Heads
from isoshard.parallel.parallelism import Parallelism
from isoshard.parallel.tokens import Tokens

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

# It takes q, k and v of ``[tokens, heads, d]``, the window, the dropout rate and the layer's number.
_Attend = Callable[[Tensor, Tensor, Tensor, int | None, float, int], Tensor]


class StockStage(Stage):
    """It runs the whole of ``model``, and refuses one that mixes tokens where our attention cannot."""

    def __init__(self, model: Any, parallelism: Parallelism) -> None:
        from transformers import AttentionInterface

        super().__init__()
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        self.model, self._mesh, self._attend = model, parallelism.mesh, parallelism.attend
        self._require_honoured()
        self.traits = Traits(
            vocabulary=model.get_input_embeddings().num_embeddings,
            causal=True,
            cost=Cost(model.num_parameters(), {CAUSAL: 1}, 0),
            moves_targets=False,
        )

    def forward(self, x: Tensor | None, tokens: Tokens) -> Tensor:
        """Map this rank's tokens to the loss, through logits of ``[tokens, vocabulary]``."""
        count, ranks = len(tokens.ids), self._mesh.ulysses.size

        def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float, layer: int) -> Tensor:
            if q.shape[1] < ranks:
                raise InputError(f"ulysses={ranks} would leave a rank none of {q.shape[1]} heads; use cp")
            heads, site = Heads(0, (q.shape[1] // k.shape[1],) * k.shape[1]), tokens.site(f"{layer}", dropout)
            with torch.autocast(q.device.type, enabled=False):
                mask = tokens.ring_spans, heads, WindowSize.of(True, window), site
                return pad(
                    self._attend(q[:count], k[:count], v[:count], *mask), (0, 0, 0, 0, 0, int(not count))
                )

        # Transformers cannot take an empty input, so a rank without tokens gives it one that nothing sees.
        ids, positions = (pad(values, (0, int(not count))) for values in (tokens.ids, tokens.positions))
        logits = self._logits(ids, positions, attend).index_select(0, tokens.target_rows)
        return tokens.loss(_WholeLogits(logits.to(wide(logits.dtype)), tokens.target_ids))

    def _logits(self, ids: Tensor, positions: Tensor, attend: _Attend) -> Tensor:
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "isoshard_attend": attend}
        with our_attention(self.model):
            return self.model(**inputs, use_cache=False).logits[0]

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
        context, windows = Context([_PROBE_TOKENS], self._mesh.alone(device)), []

        def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, *_: float) -> Tensor:
            windows.append(window)
            return context.attend(*(x[order.argsort()] for x in (q, k, v)), window=window)[order]

        try:
            expected = model.eval()(input_ids=ids[None], use_cache=False).logits[0, order].float()
            actual = self._logits(ids[order], positions[order], attend).float()
        finally:
            model.train(was_training)
        if not windows:
            _refuse(model, "does not use Transformers' attention interface")
        is_sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if is_sliding and getattr(config, "sliding_window", None) and not any(windows):
            _refuse(model, "gives its sliding window only as a mask")
        if not (actual - expected).norm() <= max(1e-3, 8 * torch.finfo(model.dtype).eps) * expected.norm():
            _refuse(model, "mixes tokens outside attention, or takes positions from their order")


class _WholeLogits(NamedTuple):
    """These ``Logits`` are ``[targets, vocabulary]``, as the model's own head gave them."""

    logits: Tensor
    target_ids: Tensor

    def summed_loss(self, scale: float) -> Tensor:
        return self.logprobs().sum() * -scale

    def logprobs(self) -> Tensor:
        return -cross_entropy(self.logits, self.target_ids, reduction="none")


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
    isoshard_attend: _Attend | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if isoshard_attend is None:
        _refuse(module, "does not pass keyword arguments on to its attention")
    for name, value in (others | {"attention_mask": attention_mask}).items():
        if value is not None and value is not False and name not in _HARMLESS:
            _refuse(module, f"gives its attention {name}")
    if (
        not (getattr(module, "is_causal", True) if is_causal is None else is_causal)
        or v.shape[-1] != q.shape[-1]
    ):
        _refuse(module, "has attention that is not causal, or values of another size than its queries")
    q, k, v = (x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v))
    q = q if scaling is None else q * (scaling * q.shape[-1] ** 0.5)
    return isoshard_attend(q, k, v, sliding_window, dropout, getattr(module, "layer_idx", 0))[None], None


@contextmanager
def our_attention(model: Any) -> Iterator[None]:
    before, model.config._attn_implementation = model.config._attn_implementation, _IMPLEMENTATION
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _refuse(module: Any, reason: str) -> NoReturn:
    raise InputError(f"{type(module).__name__} {reason}, which context parallelism cannot honour")
