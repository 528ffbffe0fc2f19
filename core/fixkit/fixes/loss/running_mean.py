"""Token weighting in a hand-written loop, which does not say which microbatch is the last.

So the gradients are right after every backward pass: they are a running mean over the label tokens
so far, and the script may clip, unscale or step whenever it likes. Before each pass they are
rescaled to the new count. While the counts are equal, nothing is multiplied.

The script must be seen to average: each loss is a token mean divided by the same whole number, an
update has no more passes than that, and they come from one line and one loader. The loss scales of
an update always add up to the script's, which may correct a short one itself. Ranks exchange their
counts before each pass that synchronises gradients, and end the weighting only on what they learn
there.
"""

from __future__ import annotations

import dataclasses
import sys
import traceback
from typing import Any

from fixkit.common.loss_graph import cross_entropy_info, without_loss_scale
from fixkit.common.token_mean import TokenMeanProof
from fixkit.faults import safety_net
from fixkit.fixes.loss import weighting_findings as findings
from fixkit.fixes.loss.grad_accumulation import ManualAccumulation
from fixkit.fixes.loss.gradients import AccumulatedGrads, ScaleGradient, inspect_graph
from fixkit.fixes.loss.one_loader import OneLoaderProof
from fixkit.fixes.loss.token_counts import SkipReason, Totals, Update, is_one
from fixkit.report.finding import Notify
from fixkit.report.policy import Policy
from fixkit.steps import Microbatch, StepWatcher

_STEP_COUNTS = range(1, 1 << 16)


class RunningMean(StepWatcher):
    """Weights each microbatch by its number of label tokens, or warns where it must not.

    Args:
        grads: The run's gradients.
        held: Those of them that the optimizers hold, and so that the script clears.
        notify: Gets the findings.
        ranks: How many ranks average their gradients: one, or all of the default group.
        policy: Whether it may change the result, and whether it needs proof.
    """

    fix = "loss"

    def __init__(
        self,
        grads: AccumulatedGrads,
        held: AccumulatedGrads,
        notify: Notify,
        ranks: int,
        policy: Policy,
    ) -> None:
        self._grads, self._held, self._notify = grads, held, notify
        self._ranks, self._policy = ranks, policy
        self._proof = None if findings.SETTING in policy.forced else TokenMeanProof()
        self._loader_proof = OneLoaderProof()
        self._fallback: ManualAccumulation | None = ManualAccumulation(held, notify)
        self._acts = policy.allows("changed_result")
        self._enabled = self._is_first_pass = True
        self._has_changed = self._in_backward = False
        self._reasons: set[SkipReason] = set()
        self._share = 0.0
        self._totals: Totals | None = None
        self._reset()

    def before_backward(self, microbatch: Microbatch) -> None:
        if self._fallback is not None:
            self._fallback.before_backward(microbatch)
        if not self._enabled:
            return
        divisor = 0.0
        with safety_net(self._notify, self.fix, "token weighting") as attempt:
            divisor = self._count(microbatch)
        if attempt.failed:
            self._reasons.add(SkipReason.FAULT)
        self._in_backward = True
        is_local = self._ranks > 1 and (microbatch.no_sync or microbatch.share is None)
        self._update.skip_reasons = self._reasons
        totals = self._update.all_reduce(1 if is_local else self._ranks, last=True)
        self._totals = totals
        if totals.skip_reason and not is_local:
            self._stop(totals, totals.skip_reason)
        elif self._acts and not totals.skip_reason:
            self._weigh(microbatch, divisor, totals)

    def after_backward(self, microbatch: Microbatch) -> None:
        self._in_backward = False
        if self._fallback is not None:
            self._fallback.after_backward()
        if self._enabled and not self._grads.remember() and any(self._update.label_tokens):
            self._reasons.add(SkipReason.GRADS_CHANGED)  # An optimizer ran in the pass.

    def after_update(self) -> None:
        if self._totals is not None and _differs(self._totals):
            self._report(self._totals)
        if self._fallback is not None:
            self._fallback.after_update()
        if self._enabled:
            self._reset()

    def _reset(self) -> None:
        self._update = Update(device=self._grads.device())
        self._totals = None
        self._divisor = 0.0  # What the summed losses in the gradients have been divided by.
        self._first_call: tuple[bool, Any] = (False, None)
        self._grads.forget()

    def _count(self, microbatch: Microbatch) -> float:
        """Count a microbatch. Return what the script divides its summed loss by, or 0."""
        reasons, is_first, self._is_first_pass = self._reasons, self._is_first_pass, False
        if microbatch.share is None:
            reasons.add(SkipReason.MANUAL)
        elif not self._update.label_tokens or self._grads.were_changed() or self._in_backward:
            if self._held.are_clear():  # A script may also give an update up, as after an error.
                self._reset()
            else:
                reasons.add(SkipReason.GRADS_CHANGED)
        if reasons - {SkipReason.UNPROVED}:
            return 0.0
        if (info := microbatch.origin) is None:
            reasons.add(SkipReason.OTHER_LOSS)
            return 0.0
        update, tokens = self._update, float(info.targets)
        share = tokens * float(info.scale) if tokens else self._share_of_empty(microbatch)
        is_same = not update.label_tokens or is_one(share / self._share)
        if not (0 < share <= 1.001 and is_one(share * round(1 / share)) and is_same):
            reasons.add(SkipReason.OTHER_LOSS)
            return 0.0
        share = self._share = 1 / round(1 / share)
        is_whole_batch = is_first and share == self._ranks == 1
        if is_whole_batch or update.trainer_scale + share > 1 + share / 2:
            reasons.add(SkipReason.MANUAL)
        if not self._is_one_loop(microbatch):
            reasons.add(SkipReason.MANUAL)
        if update.classes not in (0, info.classes):
            reasons.add(SkipReason.SEVERAL_TASKS)
        if tokens and not self._is_token_mean(microbatch):
            reasons.add(SkipReason.UNPROVED)
        index = len(update.label_tokens)
        if self._proof is not None and not self._loader_proof.may_hold(index, round(1 / share)):
            reasons.add(SkipReason.UNPROVED)
        if is_first and not is_whole_batch:
            graph = inspect_graph(microbatch.loss)
            self._grads.include(graph.leaves)
            if graph.has_aux_loss:
                reasons.add(SkipReason.AUX_LOSS)
        update.classes = info.classes
        update.label_tokens.append(tokens)
        update.trainer_scale += share
        if tokens:
            update.trainer_divisors.append(tokens / share)
        return tokens / share

    def _share_of_empty(self, microbatch: Microbatch) -> float:
        """A mean over no label token shows no loss scale, but the division after it may."""
        if self._update.label_tokens:
            return self._share
        own, share = without_loss_scale(microbatch.loss, _STEP_COUNTS)
        return share if own is not microbatch.loss else self._share or 1.0

    def _is_token_mean(self, microbatch: Microbatch) -> bool:
        if self._proof is None or (microbatch.origin and self._proof.holds(microbatch.origin)):
            return True
        own, _ = without_loss_scale(microbatch.loss, {round(1 / self._share)})
        info = None if own is microbatch.loss else cross_entropy_info(own)
        return info is not None and self._proof.holds(info)

    def _is_one_loop(self, microbatch: Microbatch) -> bool:
        """False if the first two passes come from different lines: they may be two objectives."""
        if self._proof is None or len(self._update.label_tokens) > 1:
            return True
        lines = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
        if not self._update.label_tokens:
            self._first_call = microbatch.no_sync, lines
        # A pass inside no_sync is often written out a second time.
        return self._first_call[0] != microbatch.no_sync or self._first_call[1] == lines

    def _weigh(self, microbatch: Microbatch, script_divisor: float, totals: Totals) -> None:
        """Give the gradients so far, and this loss, the divisor of all the label tokens so far."""
        if not totals.label_tokens:
            return
        divisor = totals.label_tokens / totals.trainer_scale
        factor, self._divisor = (self._divisor or divisor) / divisor, divisor
        if not is_one(factor):
            self._grads.multiply(factor)
        if script_divisor and not is_one(script_divisor / divisor):
            microbatch.loss = ScaleGradient.apply(microbatch.loss, script_divisor / divisor)  # type: ignore[no-untyped-call]
            self._update.reweighted = True
        self._update.reweighted |= not is_one(factor)

    def _report(self, totals: Totals) -> None:
        """Say, once, that an update was changed or would have been."""
        if self._fallback is None or totals.skip_reason not in (None, SkipReason.UNPROVED):
            return
        self._fallback = None
        counts, whole = self._update.label_tokens, dataclasses.replace(totals, trainer_scale=1.0)
        change = findings.weighted(counts, whole, self._ranks)
        if self._acts and totals.skip_reason is None:
            self._has_changed = True
        else:
            change = findings.withheld(change, totals.skip_reason, self._policy)
            self._enabled = self._ranks > 1  # Other ranks may not have stepped, and would wait.
        self._notify(change)

    def _stop(self, totals: Totals, reason: SkipReason) -> None:
        """Leave this pass and all later ones to the script."""
        self._enabled = reason is SkipReason.UNPROVED  # Then the counts may be worth a warning.
        acted, self._acts = self._acts, False
        if acted and (self._has_changed or totals.reweighted):
            changed, warning = findings.interrupted(reason)
            if not self._has_changed:
                self._notify(changed)
            self._notify(warning)
            self._fallback = None


def _differs(totals: Totals) -> bool:
    """Whether the script's own weighting is not that of one large batch."""
    return bool(totals.trainer_divisor) and (totals.has_empty or not totals.even)
