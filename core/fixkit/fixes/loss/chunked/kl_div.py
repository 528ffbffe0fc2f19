"""KL and Jensen-Shannon divergence of a chunk of logits, with its gradient, in torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import Positions
from fixkit.fixes.loss.chunked.loop import ChunkOp
from fixkit.fixes.loss.chunked.sizes import slice_rows
from fixkit.fixes.loss.chunked.transform import Transform, store_gradient

Direction = Literal["forward", "reverse", "js"]

# Stands in for a logit of minus infinity, so that a zero probability times its log is zero.
_FLOOR = -1e30


def restore_inf(losses: Tensor) -> Tensor:
    """Turn the losses that only the floor kept finite back into infinity."""
    return losses.masked_fill_(losses > 1e15, torch.inf)


@dataclass
class KLDivOp(ChunkOp):
    """With ``q`` the student's distribution and ``p`` the teacher's, which takes no gradient:

    ``forward`` is KL(p || q) and ``reverse`` is KL(q || p). ``js`` is
    ``beta * KL(p || m) + (1 - beta) * KL(q || m)``, where ``m = beta * p + (1 - beta) * q``.
    """

    student: Transform
    teacher: Transform
    direction: Direction = "forward"
    beta: float = 0.5

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        return (
            self.direction == "forward"
            and dtypes[0] == dtypes[1]
            and all(transform.is_in_place(dtypes[0]) for transform in (self.student, self.teacher))
        )

    def __call__(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> Sequence[Tensor]:
        z, tanh_grad = self.student.apply(logits[0], with_grad=grad_output is not None)
        teacher = self.teacher.apply(logits[1], with_grad=False)[0].to(z.dtype)
        gain = (
            None
            if grad_output is None
            else grad_output.unsqueeze(1).to(z.dtype) * self.student.gain
        )
        if self.direction == "forward":
            loss = _forward_kl(z, teacher, gain)
        else:
            loss = self._reverse_or_js(z, teacher, gain)
        if grad_output is not None:
            store_gradient(logits[0], z, tanh_grad)
        return (loss,)

    def _reverse_or_js(self, z: Tensor, teacher: Tensor, gain: Tensor | None) -> Tensor:
        log_q, log_p = (values.clamp_(min=_FLOOR).log_softmax(1) for values in (z, teacher))
        student_weight = 1.0
        if self.direction == "reverse":
            loss = _reverse_kl(log_q, log_p, out=z)
        else:
            student_weight = 1 - self.beta
            log_m = torch.logaddexp(log_p + math.log(self.beta), log_q + math.log(student_weight))
            loss = student_weight * _reverse_kl(log_q, log_m, out=z)
            loss += self.beta * (log_p - log_m).mul_(log_p.exp_()).sum(1)
        if gain is not None:
            z.mul_(gain * student_weight)
        return restore_inf(loss)


def _forward_kl(z: Tensor, teacher: Tensor, gain: Tensor | None) -> Tensor:
    """Return KL(p || q). Given ``gain``, leave that times ``q - p`` in ``z``."""
    z_max, teacher_max = z.amax(1, keepdim=True), teacher.amax(1, keepdim=True)
    cross, q_total, p_total = z.new_zeros(3, len(z))
    columns = slice_rows(len(z), z.device)
    for q, p in zip(z.split(columns, 1), teacher.split(columns, 1), strict=True):
        gap = p.sub_(teacher_max) - q.sub_(z_max)
        q_total += q.exp_().sum(1)
        p_total += p.exp_().sum(1)
        # A teacher's logit of -inf gives 0 * inf. A NaN in the logits is in the totals.
        cross += gap.mul_(p).nansum(1)
    if gain is not None:
        z.mul_(gain / q_total.unsqueeze(1)).addcmul_(teacher, -gain / p_total.unsqueeze(1))
    return torch.log(q_total / p_total).addcdiv_(cross, p_total)


def _reverse_kl(log_q: Tensor, log_other: Tensor, *, out: Tensor) -> Tensor:
    """Return KL(q || other), and leave its gradient for a fixed ``other`` in ``out``."""
    torch.sub(log_q, log_other, out=out)
    q = log_q.exp_()
    loss = out.mul_(q).sum(1)
    out.addcmul_(q, loss.unsqueeze(1), value=-1)
    return loss
