"""Divergence between rows of a student's and a teacher's logits, in torch operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import Ids
from fixkit.fixes.loss.chunked.sizes import slice_rows
from fixkit.fixes.loss.chunked.transform import Transform, store_gradient
from fixkit.fixes.loss.job import RowStep

Direction = Literal["forward", "reverse", "js"]

# Stands in for a logit of minus infinity, so that a zero probability times its log is zero.
_FLOOR = -1e30


def unfloored(losses: Tensor) -> Tensor:
    """Turn the losses that only the floor kept finite back into infinity."""
    return losses.masked_fill_(losses > 1e15, torch.inf)


@dataclass
class DivergenceStep(RowStep):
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
        self, logits: Sequence[Tensor], ids: Ids, upstream: Tensor | None
    ) -> Sequence[Tensor]:
        z, bend = self.student.apply(logits[0], slope=upstream is not None)
        teacher = self.teacher.apply(logits[1], slope=False)[0].to(z.dtype)
        gain = None if upstream is None else upstream.unsqueeze(1).to(z.dtype) * self.student.gain
        if self.direction == "forward":
            loss = _forward(z, teacher, gain)
        else:
            loss = self._toward_student(z, teacher, gain)
        if upstream is not None:
            store_gradient(logits[0], z, bend)
        return (loss,)

    def _toward_student(self, z: Tensor, teacher: Tensor, gain: Tensor | None) -> Tensor:
        log_q, log_p = (values.clamp_(min=_FLOOR).log_softmax(1) for values in (z, teacher))
        share = 1.0
        if self.direction == "reverse":
            loss = _reverse(log_q, log_p, out=z)
        else:
            share = 1 - self.beta
            log_m = torch.logaddexp(log_p + math.log(self.beta), log_q + math.log(share))
            loss = share * _reverse(log_q, log_m, out=z)
            loss += self.beta * (log_p - log_m).mul_(log_p.exp_()).sum(1)
        if gain is not None:
            z.mul_(gain * share)
        return unfloored(loss)


def _forward(z: Tensor, teacher: Tensor, gain: Tensor | None) -> Tensor:
    """Return KL(p || q). Given ``gain``, leave that times ``q - p`` in ``z``."""
    z_top, teacher_top = z.amax(1, keepdim=True), teacher.amax(1, keepdim=True)
    cross, q_total, p_total = z.new_zeros(3, len(z))
    columns = slice_rows(len(z), z.device)
    for q, p in zip(z.split(columns, 1), teacher.split(columns, 1), strict=True):
        gap = p.sub_(teacher_top) - q.sub_(z_top)
        q_total += q.exp_().sum(1)
        p_total += p.exp_().sum(1)
        # A token that the teacher bans gives 0 * inf. A NaN in the logits is in the totals.
        cross += gap.mul_(p).nansum(1)
    if gain is not None:
        z.mul_(gain / q_total.unsqueeze(1)).addcmul_(teacher, -gain / p_total.unsqueeze(1))
    return torch.log(q_total / p_total).addcdiv_(cross, p_total)


def _reverse(log_q: Tensor, log_other: Tensor, *, out: Tensor) -> Tensor:
    """Return KL(q || other), and leave its gradient for a fixed ``other`` in ``out``."""
    torch.sub(log_q, log_other, out=out)
    q = log_q.exp_()
    loss = out.mul_(q).sum(1)
    out.addcmul_(q, loss.unsqueeze(1), value=-1)
    return loss
