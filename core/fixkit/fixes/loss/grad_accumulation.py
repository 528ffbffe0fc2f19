"""Token-weighted gradient accumulation: microbatches and ranks give one large batch's gradient.

An update's number of label tokens is known only after its last microbatch. So each backward pass
divides its summed loss by a provisional divisor, and the accumulated gradients are then corrected
by one factor. That divisor starts as the trainer's own, so where all microbatches have equally many
label tokens, nothing is multiplied at all.

Ranks exchange their counts before an update's first backward pass that may synchronise gradients
and, unless that is the last, after the last. Every rank must make those passes anyway; others it
may skip. Every decision that changes the number of exchanges is taken from their result.
"""

from __future__ import annotations

import math

from torch import Tensor

from fixkit.common.host_sync import PendingRead
from fixkit.common.token_mean import TokenMeanProof
from fixkit.faults import safety_net
from fixkit.fixes.loss import weighting_findings as findings
from fixkit.fixes.loss.gradients import AccumulatedGrads, ScaleGradient, inspect_graph
from fixkit.fixes.loss.scale_check import LossScaleCheck
from fixkit.fixes.loss.token_counts import SkipReason, Totals, Update, is_one
from fixkit.report.finding import Notify
from fixkit.report.policy import Policy
from fixkit.steps import Microbatch, StepWatcher

_DEFAULT_DIVISOR = 1024.0
_MANUAL_UPDATES_CHECKED = 5


class TokenWeighting(StepWatcher):
    """Weights each microbatch by its number of label tokens, or warns where it must not.

    Args:
        grads: The run's gradients.
        notify: Gets the findings.
        ranks: How many ranks average their gradients: one, or all of the default group.
        policy: Whether it may change the result, and whether it needs proof.
        obstacle: Why the gradients must not be changed, if that is known already.
    """

    fix = "loss"

    def __init__(
        self,
        grads: AccumulatedGrads,
        notify: Notify,
        ranks: int = 1,
        policy: Policy | None = None,
        obstacle: SkipReason | None = None,
    ) -> None:
        self._grads, self._notify, self._ranks = grads, notify, ranks
        self._policy = policy or Policy()
        self._proof = None if findings.SETTING in self._policy.forced else TokenMeanProof()
        self._manual = ManualAccumulation(grads, notify)
        self._scale_check = LossScaleCheck()
        self._update = Update(device=grads.device())
        self._obstacle = obstacle
        self._enabled = True
        self._acts = obstacle is None and self._policy.allows("changed_result")
        self._graph_inspected = obstacle is not None
        self._previous_tokens = 0.0
        self._unweighted = 0.0, False  # The update's state, had the last weight been 1.
        self._reported_scale: float | None = None  # Not None once an update has been changed.

    def begin_window(self, tokens: int | None) -> None:
        self._reset()
        if tokens is not None and self._ranks > 1:
            divisor = self._previous_tokens or float(tokens) or _DEFAULT_DIVISOR
            self._update.provisional_divisor, self._update.agreed = divisor, True

    def before_backward(self, microbatch: Microbatch) -> None:
        if not self._enabled:
            return
        update, share = self._update, microbatch.share
        if share is None:
            self._before_manual_backward(microbatch)
            return
        if microbatch.last and share == self._ranks == 1 and not update.label_tokens:
            return  # It is the whole batch.
        trainer_divisor = 0.0
        with safety_net(self._notify, self.fix, "token weighting") as attempt:
            trainer_divisor = self._count(microbatch, share)
        if attempt.failed:
            update.skip_reasons.add(SkipReason.FAULT)
        if self._scale_check.has_failed:
            update.skip_reasons.add(SkipReason.ALREADY_WEIGHTED)
        if self._acts:
            self._choose_divisor(microbatch, trainer_divisor)
        if microbatch.loss is None:
            return
        weight = 1.0
        if self._acts and not update.skip_reasons:
            weight = trainer_divisor and trainer_divisor / update.provisional_divisor
        self._unweighted = update.applied_scale + share, update.reweighted
        if trainer_divisor or update.skip_reasons:
            update.replaced_scale += share
            update.applied_scale += share * weight
            update.reweighted |= not is_one(weight)
        if not is_one(weight):
            microbatch.loss = ScaleGradient.apply(microbatch.loss, weight)  # type: ignore[no-untyped-call]
        if trainer_divisor and weight:
            # Several ranks have agreed on their weights, and must end the weighting together.
            undo = 1 / weight if self._ranks == 1 else 1.0
            self._scale_check.watch(microbatch.loss, share, update.label_tokens[-1], undo)

    def after_backward(self, microbatch: Microbatch) -> None:
        update = self._update
        if not self._enabled:
            return
        if self._scale_check.has_failed and SkipReason.ALREADY_WEIGHTED not in update.skip_reasons:
            update.skip_reasons.add(SkipReason.ALREADY_WEIGHTED)
            if self._ranks == 1:
                update.applied_scale, update.reweighted = self._unweighted
                update.final_totals = None
        if microbatch.share is None:
            self._manual.after_backward()
        elif microbatch.last:
            if update.label_tokens or self._ranks > 1:
                self._finish(update.final_totals or update.all_reduce(self._ranks, last=True))
            self._reset()
        elif self._obstacle is None:
            expects_grads = microbatch.loss is not None and any(update.label_tokens[-1:])
            if expects_grads and not self._grads.remember():  # An optimizer ran in the pass.
                update.skip_reasons.add(SkipReason.GRADS_CHANGED)

    def after_update(self) -> None:
        self._manual.after_update()

    def _reset(self) -> None:
        self._update = Update(device=self._update.device)
        self._scale_check.reset()
        self._grads.forget()

    def _count(self, microbatch: Microbatch, share: float) -> float:
        """Count a microbatch. Return what the trainer would divide its summed loss by, or 0."""
        update, given = self._update, _read_divisor(microbatch)
        reasons = update.skip_reasons
        if given is not None:
            update.given_divisors.add(given)
        if self._manual.seen:
            reasons.add(SkipReason.MANUAL)
        elif self._grads.were_changed():
            reasons.add(SkipReason.GRADS_CHANGED)
        if microbatch.loss is None:
            return 0.0
        if (info := microbatch.origin) is None:
            update.label_tokens.append(0.0)
            reasons.add(SkipReason.OTHER_LOSS)
            return 0.0
        tokens, scale = float(info.targets), float(info.scale)
        update.label_tokens.append(tokens)
        if not tokens:
            return 0.0
        if share and is_one(scale * tokens):
            trainer_divisor = tokens / share
            if self._proof and not self._proof.holds(info):
                reasons.add(SkipReason.UNPROVED)
        elif given and is_one(scale * share * given):
            trainer_divisor, update.uses_given_divisor = given, True
            if self._ranks in (1, share):  # The trainer has undone DDP's average: it counts all.
                reasons.add(SkipReason.ALREADY_WEIGHTED)
        else:
            reasons.add(SkipReason.OTHER_LOSS)
            return 0.0
        if update.classes not in (0, info.classes):
            reasons.add(SkipReason.SEVERAL_TASKS)
        if not self._graph_inspected and SkipReason.ALREADY_WEIGHTED not in reasons:
            self._graph_inspected, graph = True, inspect_graph(microbatch.loss)
            self._grads.include(graph.leaves)
            if graph.has_aux_loss:
                reasons.add(SkipReason.AUX_LOSS)
        update.classes = info.classes
        update.trainer_divisors.append(trainer_divisor)
        update.trainer_scale += share
        return trainer_divisor

    def _choose_divisor(self, microbatch: Microbatch, trainer_divisor: float) -> None:
        """Set the provisional divisor. Ranks must agree on it before they sum their gradients."""
        update = self._update
        if update.agreed and not (update.skip_reasons and self._ranks == 1):
            return  # Other ranks learn of a reason to skip only after the last backward pass.
        # A divisor far too low would overflow fp16 gradients.
        floor = 0.0 if self._reported_scale is None else self._previous_tokens / 2
        if not microbatch.last and (microbatch.no_sync or self._ranks == 1):
            if trainer_divisor and not update.provisional_divisor:
                update.provisional_divisor = max(trainer_divisor, floor)
                update.agreed = self._ranks == 1
            if self._ranks > 1 or not update.skip_reasons:
                return
        totals = update.all_reduce(self._ranks, microbatch.last)
        if totals.skip_reason:
            self._stop_weighting(totals, totals.skip_reason)
            return
        if totals.complete:
            update.final_totals, divisor = totals, self._right_divisor(totals)
        else:
            divisor = max(totals.trainer_divisor, floor) or _DEFAULT_DIVISOR
        if update.provisional_divisor:
            self._rescale(update.provisional_divisor / divisor)
            update.applied_scale *= update.provisional_divisor / divisor
        update.provisional_divisor, update.agreed = divisor, True

    def _right_divisor(self, totals: Totals) -> float:
        """Return what each summed loss of a complete update must be divided by in the end."""
        # A short update with equal counts may be meant to be a small one, so that each sample of
        # the epoch counts the same. Once others are token means, it must be one too.
        is_short = totals.even and totals.trainer_divisor > totals.label_tokens
        is_left = is_short and not totals.has_empty and self._reported_scale is None
        return totals.trainer_divisor if is_left else totals.label_tokens

    def _finish(self, totals: Totals) -> None:
        """Correct the gradients of a complete update, or say why they are left."""
        update, reason = self._update, totals.skip_reason
        if reason:
            self._stop_weighting(totals, reason)
        if not (self._enabled and totals.trainer_divisor):
            return
        divisor = self._right_divisor(totals)
        if self._acts:
            self._previous_tokens = totals.label_tokens
            self._rescale(update.provisional_divisor / divisor)
        is_unproved = self._obstacle is SkipReason.UNPROVED  # Then its size may be meant, too.
        if totals.even and (is_unproved or is_one(totals.trainer_divisor / divisor)):
            return
        scale = abs(math.log(totals.trainer_scale))
        if self._reported_scale is None or scale > self._reported_scale + 0.01:
            self._reported_scale = scale
            change = findings.weighted(update.label_tokens, totals, self._ranks)
            if not self._acts:
                change = findings.withheld(change, self._obstacle, self._policy)
                self._enabled = False
            self._notify(change)

    def _stop_weighting(self, totals: Totals, reason: SkipReason) -> None:
        """From here on, at most look. Provisional loss scales must add up to the trainer's."""
        if self._acts:
            self._undo_inflation(totals)
        has_changed = self._acts and (totals.reweighted or self._reported_scale is not None)
        self._acts, self._obstacle = False, self._obstacle or reason
        self._enabled = reason.is_obstacle and not has_changed
        self._grads.forget()
        if has_changed:
            self._report_interruption(reason)
        elif reason in (SkipReason.OTHER_LOSS, SkipReason.SEVERAL_TASKS):
            self._notify(findings.not_applicable(reason))

    def _report_interruption(self, reason: SkipReason) -> None:
        changed, warning = findings.interrupted(reason)
        if self._reported_scale is None:
            self._notify(changed)
        self._notify(warning)

    def _undo_inflation(self, totals: Totals | None) -> None:
        """Use ``totals`` if the ranks share their gradients, and else this rank's own scales."""
        update = self._update
        if totals is not None and update.agreed:
            self._rescale(1 / totals.inflation)
        elif update.applied_scale:
            self._rescale(update.replaced_scale / update.applied_scale)

    def _before_manual_backward(self, microbatch: Microbatch) -> None:
        """Leave this pass alone. The other ranks hear of it at the next exchange of counts."""
        update = self._update
        if microbatch.last and (update.label_tokens or update.agreed):
            if update.agreed or self._ranks == 1:
                update.skip_reasons.add(SkipReason.MANUAL)
                self._stop_weighting(update.all_reduce(self._ranks, last=True), SkipReason.MANUAL)
            else:
                self._undo_inflation(None)
                if update.reweighted:
                    self._report_interruption(SkipReason.MANUAL)
            self._reset()
        self._manual.before_backward(microbatch)

    def _rescale(self, factor: float) -> None:
        if not is_one(factor):
            self._grads.multiply(factor)


def _read_divisor(microbatch: Microbatch) -> float | None:
    """Return the trainer's divisor. It shares a host sync with the description of the loss."""
    if not isinstance(divisor := microbatch.divisor, Tensor):
        return None if divisor is None else float(divisor)
    read, _ = PendingRead(divisor.reshape(-1)[0]), microbatch.origin
    return float(read.result())


class ManualAccumulation:
    """Warns if a script's own backward passes add up mean losses over unequal counts.

    It looks at this rank alone, in the first updates.

    Attributes:
        seen: Whether there has been such a backward pass.
    """

    def __init__(self, grads: AccumulatedGrads, notify: Notify) -> None:
        self._grads, self._notify = grads, notify
        self._passes: list[tuple[float, float, int]] = []  # Label tokens, loss scale, classes.
        self._versions: list[tuple[int, int]] | None = None
        self._updates_left = _MANUAL_UPDATES_CHECKED
        self.seen = False

    def before_backward(self, microbatch: Microbatch) -> None:
        self.seen = True
        if not self._updates_left or microbatch.loss is None:
            return
        with safety_net(self._notify, "loss", "the check of gradient accumulation") as attempt:
            if self._grads.were_changed():  # As after a step that a scaler has skipped.
                self._passes.clear()
            if (info := microbatch.origin) is None:
                self._updates_left = 0
            elif tokens := float(info.targets):
                self._passes.append((tokens, tokens * float(info.scale), info.classes))
                self._versions = self._grads.versions()
        if attempt.failed:
            self._updates_left = 0

    def after_backward(self) -> None:
        before, self._versions = self._versions, None
        if before is not None and before == self._grads.versions():  # It was another model's.
            self._passes.pop()
        if self._updates_left:
            self._grads.remember()

    def after_update(self) -> None:
        passes, self._passes, self._versions = self._passes, [], None
        if not (self._updates_left and passes):
            return
        self._updates_left -= 1
        counts, scales, classes = zip(*passes, strict=True)
        count_the_same = all(math.isclose(scale, scales[0], rel_tol=1e-6) for scale in scales)
        if count_the_same and len(set(counts)) > 1 and len(set(classes)) == 1:
            self._updates_left = 0
            self._notify(findings.manual(counts))
        if not self._updates_left:
            self._grads.forget()
