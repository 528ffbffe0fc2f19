"""KL and Jensen-Shannon divergence of a chunk of logits, with its gradient, in torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.loop import FusedOp
from fixkit.fixes.loss.chunked.positions import Positions
from fixkit.fixes.loss.chunked.sizes import slice_rows
from fixkit.fixes.loss.chunked.transform import Transform, exp_, store_gradient

Direction = Literal["forward", "reverse", "js"]

# Stands in for a logit of minus infinity, so that a zero probability times its log is zero.
_FLOOR = -1e30


def restore_inf(losses: Tensor) -> Tensor:
    """Turn the losses that only the floor kept finite back into infinity."""
    return losses.masked_fill_(losses > 1e15, torch.inf)


@dataclass
class KLDivOp(FusedOp):
    """With ``q`` the student's distribution and ``p`` the teacher's, which takes no gradient:

    ``forward`` is KL(p || q) and ``reverse`` is KL(q || p). ``js`` is
    ``beta * KL(p || m) + (1 - beta) * KL(q || m)``, where ``m = beta * p + (1 - beta) * q``.

    Its statistics are the largest logit and the log of the sum of ``exp(logit - largest)``, for the
    student and then the teacher; and KL(q || p) or KL(q || m), if the gradient needs it.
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

    def loss_and_statistics(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        z, tanh_grad = self.student.apply(logits[0], with_grad=grad_output is not None)
        teacher = self.teacher.apply(logits[1], with_grad=False)[0].to(z.dtype)
        gain = None if grad_output is None else self._gain(grad_output, z.dtype)
        if self.direction == "forward":
            loss, statistics = _forward_kl(z, teacher, gain)
        else:
            loss, statistics = self._reverse_or_js(z, teacher, gain)
        if grad_output is not None:
            store_gradient(logits[0], z, tanh_grad)
        return loss, torch.cat(statistics, 1)

    def block_gradient(
        self, logits: Sequence[Tensor], start: int, width: int, statistics: Tensor, grad: Tensor
    ) -> None:
        z, tanh_grad = self.student.apply(logits[0], with_grad=True)
        teacher = self.teacher.apply(logits[1], with_grad=False)[0].to(z.dtype)
        q_max, q_log_total, p_max, p_log_total, student_side = statistics.split(1, 1)
        # A logit that is computed again, by a matmul of another shape, may be rounded upwards.
        log_q = z.sub_(q_max).clamp_(_FLOOR, 0).sub_(q_log_total)
        log_p = teacher.sub_(p_max).clamp_(_FLOOR, 0).sub_(p_log_total)
        if self.direction == "forward":
            exp_(log_q).sub_(exp_(log_p))
        else:
            gap = (log_q - self._log_other(log_p, log_q)).sub_(student_side)
            exp_(log_q).mul_(gap)
        store_gradient(logits[0], z.mul_(self._gain(grad, z.dtype)), tanh_grad)

    def _gain(self, grad_output: Tensor, dtype: torch.dtype) -> Tensor:
        student_weight = 1 - self.beta if self.direction == "js" else 1
        return grad_output.unsqueeze(1).to(dtype) * (self.student.gain * student_weight)

    def _log_other(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        """Return the log of the distribution that the student's is compared with."""
        if self.direction == "reverse":
            return log_p
        return torch.logaddexp(log_p + math.log(self.beta), log_q + math.log(1 - self.beta))

    def _reverse_or_js(
        self, z: Tensor, teacher: Tensor, gain: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        log_q, log_p = (values.clamp_(min=_FLOOR).log_softmax(1) for values in (z, teacher))
        statistics = [
            part.amax(1, keepdim=True).mul_(sign)
            for part, sign in ((z, 1), (log_q, -1), (teacher, 1), (log_p, -1))
        ]
        log_other = self._log_other(log_p, log_q)
        torch.sub(log_q, log_other, out=z)
        q = exp_(log_q)
        student_side = z.mul_(q).sum(1, keepdim=True)
        loss = student_side.squeeze(1).clone()
        if self.direction == "js":
            loss.lerp_((log_p - log_other).mul_(exp_(log_p)).sum(1), self.beta)
        if gain is not None:
            z.addcmul_(q, student_side, value=-1).mul_(gain)
        return restore_inf(loss), [*statistics, student_side]


def _forward_kl(z: Tensor, teacher: Tensor, gain: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """Return KL(p || q) and its statistics. Given ``gain``, leave that times ``q - p`` in ``z``."""
    z_max, teacher_max = z.amax(1, keepdim=True), teacher.amax(1, keepdim=True)
    cross, q_total, p_total, unused = z.new_zeros(4, len(z), 1)
    columns = slice_rows(len(z), z.device)
    for q, p in zip(z.split(columns, 1), teacher.split(columns, 1), strict=True):
        gap = p.sub_(teacher_max) - q.sub_(z_max)
        q_total += exp_(q).sum(1, keepdim=True)
        p_total += exp_(p).sum(1, keepdim=True)
        # A teacher's logit of -inf gives 0 * inf. A NaN in the logits is in the totals.
        cross += gap.mul_(p).nansum(1, keepdim=True)
    if gain is not None:
        z.mul_(gain / q_total).addcmul_(teacher, -gain / p_total)
    loss = torch.log(q_total / p_total).addcdiv_(cross, p_total).squeeze(1)
    return loss, [z_max, q_total.log(), teacher_max, p_total.log(), unused]
