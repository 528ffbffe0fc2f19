"""Cross-entropy of a chunk of logits, with its gradient, in torch operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.loop import FusedOp
from fixkit.fixes.loss.chunked.positions import Positions
from fixkit.fixes.loss.chunked.transform import Transform, exp_, store_gradient
from fixkit.fixes.loss.torch_utils import at_least_fp32


@dataclass
class CrossEntropyOp(FusedOp):
    """With ``z`` the transformed logits, ``L = logsumexp(z)`` and ``w`` the class weights:

    ``w[y] * ((1 - smoothing) * (L - z[y]) + z_loss * L**2) + smoothing * mean(w * (L - z))``

    Its statistics are the largest ``z``, the factor of ``exp(z - largest)`` in the gradient, and
    the gradient at the label.
    """

    labels: Tensor
    transform: Transform
    smoothing: float = 0.0
    z_loss: float = 0.0
    class_weights: Tensor | None = None

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        return self.transform.is_in_place(dtypes[0])

    def loss_and_statistics(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        z, tanh_grad = self.transform.apply(logits[0], with_grad=grad_output is not None)
        labels = self.labels[positions].unsqueeze(1)
        weights = None if self.class_weights is None else self.class_weights.to(z.dtype)
        label_weight = 1.0 if weights is None else weights[labels]
        on_label = (1.0 - self.smoothing) * label_weight

        z_max, z_label = z.amax(1, keepdim=True), z.gather(1, labels)
        z.sub_(z_max)
        loss = (z_max - z_label).mul_(on_label)
        mass = on_label  # How much of log(sum) is in the loss, and so of softmax in the gradient.
        if self.smoothing:
            spread = z.mean(1) if weights is None else z @ weights / len(weights)
            loss -= self.smoothing * spread.unsqueeze(1)
            mass = mass + self.smoothing * (1.0 if weights is None else weights.mean())
        total = exp_(z).sum(1, keepdim=True)
        log_total = total.log()
        loss += mass * log_total
        if self.z_loss:
            lse = z_max + log_total
            loss += self.z_loss * label_weight * lse.square()
            mass = mass + 2 * self.z_loss * label_weight * lse
        factor = mass / total
        at_label = z.gather(1, labels).mul_(factor)
        at_label -= on_label + label_weight * (self.smoothing / z.shape[1])
        if self.transform.cap:
            at_label *= 1 - (z_label / self.transform.cap).square()

        if grad_output is not None:
            gain = grad_output.unsqueeze(1).to(z.dtype) * self.transform.gain
            z.mul_(gain * factor).scatter_add_(1, labels, gain * -on_label)
            self._subtract_smoothing(z, 0, z.shape[1], gain)
            store_gradient(logits[0], z, tanh_grad)
        return loss.squeeze(1), torch.cat([z_max, factor, at_label], 1)

    def block_gradient(
        self, logits: Sequence[Tensor], start: int, width: int, statistics: Tensor, grad: Tensor
    ) -> None:
        z, tanh_grad = self.transform.apply(logits[0], with_grad=True)
        gain = grad.unsqueeze(1).to(z.dtype) * self.transform.gain
        # A logit that is computed again, by a matmul of another shape, may be rounded upwards.
        exp_(z.sub_(statistics[:, :1]).clamp_(max=0)).mul_(gain * statistics[:, 1:2])
        self._subtract_smoothing(z, start, width, gain)
        store_gradient(logits[0], z, tanh_grad)

    def label_gradient(
        self, positions: Positions, statistics: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.labels[positions], statistics[:, 2] * grad * self.transform.gain

    def _subtract_smoothing(self, grad: Tensor, start: int, width: int, gain: Tensor) -> None:
        if self.smoothing and self.class_weights is None:
            grad.sub_(gain * (self.smoothing / width))
        elif self.smoothing and self.class_weights is not None:
            weights = self.class_weights[start : start + grad.shape[1]].to(grad.dtype)
            grad.addcmul_(gain * (self.smoothing / width), weights, value=-1)


def mean_factor(
    labels: Tensor, keep: Tensor, class_weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return what turns a sum over the label tokens into their mean; zero if there are none."""
    weights = keep if class_weights is None else class_weights[labels[keep]]
    total = weights.sum(dtype=at_least_fp32(dtype))
    return torch.where(total == 0, 0.0, 1 / total)
