"""Divergence between rows of a student's and a teacher's logits, in torch operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fixkit.loss.head import Ids
from fixkit.loss.job import RowStep
from fixkit.loss.steps.transform import Transform, store_gradient

Direction = Literal["forward", "reverse", "js"]

# Stands in for a logit of minus infinity, so that a zero probability times its log is zero.
FLOOR = -1e30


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

    def __call__(
        self, logits: Sequence[Tensor], ids: Ids, upstream: Tensor | None
    ) -> Sequence[Tensor]:
        z, bend = self.student.apply(logits[0], slope=upstream is not None)
        log_q = torch.log_softmax(z.clamp_(min=FLOOR), 1)
        teacher, _ = self.teacher.apply(logits[1], slope=False)
        log_p = torch.log_softmax(teacher.clamp_(min=FLOOR), 1, dtype=z.dtype)

        if self.direction == "forward":
            torch.exp(log_q, out=z)
            gap = torch.sub(log_p, log_q, out=log_q)
            p = log_p.exp_()
            loss = gap.mul_(p).sum(1)
            z.sub_(p)
        elif self.direction == "reverse":
            loss = _reverse(log_q, log_p, out=z)
        else:
            log_m = torch.logaddexp(log_p + math.log(self.beta), log_q + math.log1p(-self.beta))
            loss = (1 - self.beta) * _reverse(log_q, log_m, out=z)
            loss += self.beta * (log_p - log_m).mul_(log_p.exp_()).sum(1)
            z.mul_(1 - self.beta)

        if upstream is not None:
            z.mul_(upstream.unsqueeze(1).to(z.dtype) * self.student.gain)
            store_gradient(logits[0], z, bend)
        return (loss,)


def _reverse(log_q: Tensor, log_other: Tensor, *, out: Tensor) -> Tensor:
    """Return KL(q || other), and leave its gradient for a fixed ``other`` in ``out``."""
    torch.sub(log_q, log_other, out=out)
    q = log_q.exp_()
    loss = out.mul_(q).sum(1)
    out.addcmul_(q, loss.unsqueeze(1), value=-1)
    return loss
