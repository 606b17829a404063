"""AdamW and SGD on each rank's share of the weights, with clipping by the global norm."""

import math

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from isoshard.errors import NotFiniteError
from isoshard.training.bucket import Bucket
from isoshard.training.model import Model
from isoshard.training.options import OptimizerKind, require_at_least, require_betas, require_choice


class Optimizer:
    """As ``torch.optim``'s after ``clip_grad_norm_``. Norms and biases never decay; ``clip=0`` is off."""

    def __init__(
        self,
        model: Model,
        *,
        lr: float,
        kind: OptimizerKind = "adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        clip: float = 1.0,
    ) -> None:
        require_choice("kind", kind, OptimizerKind)
        require_betas("betas", betas)
        for name, value in (("lr", lr), ("weight_decay", weight_decay), ("clip", clip)):
            require_at_least(name, value, 0)
        self.lr, self._kind, self._betas, self._weight_decay, self._clip = lr, kind, betas, weight_decay, clip
        self.model, self._state = model, model.state
        self.kinds = ["weight", "mean", "mean_square"] if kind == "adamw" else ["weight"]
        # Made now, or they would be strewn among a step's freed activations and fragment the heap for good.
        buckets = self._state.trained if kind == "adamw" else []
        self._moments = {bucket: bucket.master.new_zeros(2, len(bucket.master)) for bucket in buckets}
        self.updates = 0

    def step(self) -> float:
        """Apply the model's gradient at the rate ``self.lr``, and return its norm before clipping.

        Without a gradient nothing changes, and the norm is 0.
        """
        if not self._state.has_gradient:
            return 0.0
        norm = self._state.gradient_norm()
        if not math.isfinite(norm):
            raise NotFiniteError(
                f"the gradient norm is {norm}, so the weights were left alone; try a lower rate"
            )
        scale = min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0
        self._state.update(lambda bucket: self._update(bucket, scale), self._state.trained)
        self.updates += 1
        return norm

    def shares(self, bucket: Bucket) -> dict[str, Tensor]:
        """All that this rank keeps for a bucket from step to step, by kind."""
        return dict(zip(self.kinds, (bucket.master, *self._moments.get(bucket, ())), strict=True))

    def _update(self, bucket: Bucket, scale: float) -> None:
        if self._weight_decay:
            bucket.master[: bucket.decayed].mul_(1 - self.lr * self._weight_decay)
        for stretch in bucket.stretches():
            master = bucket.master[stretch]
            gradient = bucket.gradient()[stretch].to(master)
            if self._kind == "sgd":
                master.add_(gradient, alpha=-self.lr * scale)
            else:
                self._adam(
                    master,
                    gradient.mul_(scale) if scale < 1 else gradient,
                    *self._moments[bucket][:, stretch],
                )

    def _adam(self, master: Tensor, gradient: Tensor, mean: Tensor, mean_square: Tensor) -> None:
        adamw(
            [master],
            [gradient],
            [mean],
            [mean_square],
            [],
            [master.new_full((), self.updates, dtype=torch.float32)],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=self.lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
