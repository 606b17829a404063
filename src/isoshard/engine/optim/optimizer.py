"""AdamW and SGD on each rank's share of the weights, with clipping by the global norm."""

import math
from typing import Any

import torch
from torch import Tensor

from isoshard.engine.model import Model
from isoshard.engine.state.bucket import Bucket
from isoshard.errors import NotFiniteError
from isoshard.kernels.precision import wide
from isoshard.options import OptimizerKind, OptimizerOptions
from isoshard.torch_private import fused_adamw_, fused_sgd_

_SGD: dict[str, Any] = {
    "momentum": 0,
    "dampening": 0,
    "nesterov": False,
    "maximize": False,
    "is_first_step": False,
}
_ADAMW: dict[str, Any] = {"eps": 1e-8, "amsgrad": False, "maximize": False}


class Optimizer:
    """It steps as ``torch.optim``'s do after ``clip_grad_norm_``, but norms and biases never decay."""

    def __init__(
        self, model: Model, *, lr: float, kind: OptimizerKind = OptimizerOptions.optimizer, **options: Any
    ) -> None:
        self.lr, self._options = lr, OptimizerOptions(optimizer=kind, lr=lr, **options)
        self.model, self._state = model, model.state
        self.kinds = ["weight", "mean", "mean_square"] if kind == "adamw" else ["weight"]
        # Made now, or they would be strewn among a step's freed activations and fragment the heap for good.
        buckets = self._state.trained if kind == "adamw" else []
        self._moments = {bucket: bucket.master.new_zeros(2, len(bucket.master)) for bucket in buckets}
        self.updates = 0

    @classmethod
    def of(cls, model: Model, options: OptimizerOptions) -> "Optimizer":
        values = options.values(OptimizerOptions)
        return cls(model, kind=values.pop("optimizer"), **values)

    def step(self) -> float:
        """Apply the model's gradient at the rate ``self.lr``, and return its norm before clipping.

        Without a gradient nothing changes, and the norm is 0.
        """
        if not self._state.has_gradient:
            return 0.0
        # The device decides for itself whether to update, and the host reads the norm afterwards.
        norm, home = self._state.gradient_norm(), self._state.home
        scale = (
            (self._options.clip / (norm + 1e-6)).clamp_(max=1)
            if self._options.clip
            else torch.ones_like(norm)
        )
        scale = scale.to(home, wide(self._state.dtype))
        is_unsound = (~norm.isfinite()).to(home, torch.float32)
        self._state.update(lambda bucket: self._update(bucket, scale, is_unsound), self._state.trained)
        if not math.isfinite(value := norm.item()):
            raise NotFiniteError(
                f"the gradient norm is {value}, so the weights were left alone; try a lower rate"
            )
        self.updates += 1
        return value

    def shares(self, bucket: Bucket) -> dict[str, Tensor]:
        """Return all that this rank keeps for a bucket from step to step, by kind."""
        return dict(zip(self.kinds, (bucket.master, *self._moments.get(bucket, ())), strict=True))

    def _update(self, bucket: Bucket, scale: Tensor, is_unsound: Tensor) -> None:
        """Update a bucket's share by the kernels of ``torch.optim``'s fused optimizers."""
        number = is_unsound.new_full((), self.updates + 1)
        for stretch in bucket.stretches():
            master = bucket.master[stretch]
            gradient = bucket.gradient()[stretch].to(master).mul_(scale)
            decay = self._options.weight_decay if stretch.start < bucket.decayed else 0.0
            shared: dict[str, Any] = {"lr": self.lr, "weight_decay": decay, "found_inf": is_unsound}
            if self._options.optimizer == "sgd":
                fused_sgd_([master], [gradient], [], **shared, **_SGD)
            else:
                mean, mean_square = self._moments[bucket][:, stretch]
                shared["beta1"], shared["beta2"] = self._options.betas
                fused_adamw_([master], [gradient], [mean], [mean_square], [], [number], **shared, **_ADAMW)
            bucket.round(stretch)  # It is still in the cache.
