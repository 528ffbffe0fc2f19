"""Runs the health checks until the model learns, and from then on reads one loss in ten.

Nothing here talks to another rank, so ranks may skip steps, run out of data or fail unevenly. Each
judges what it can be certain of alone.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import nn

from fixkit.common.host_sync import is_capturing
from fixkit.faults import safety_net
from fixkit.fixes.health import checks, findings, model_info
from fixkit.fixes.health.observations import LossValue, UpdateTracker, backward_may_have_run
from fixkit.fixes.health.weights import MetaCheck, NonFiniteCheck
from fixkit.steps import Microbatch, StepWatcher

if TYPE_CHECKING:
    from fixkit.run import Run

_Handler = TypeVar("_Handler", bound=Callable[..., None])


def _until_it_raises(handler: _Handler) -> _Handler:
    """End the watching at a stop or a fault: the run may go on, and must hear of it only once."""

    @functools.wraps(handler)
    def guarded(watcher: HealthWatcher, *args: Any) -> None:
        if watcher._has_ended:
            return
        try:
            handler(watcher, *args)
        except BaseException:
            watcher._end()
            raise

    return cast(_Handler, guarded)


class HealthWatcher(StepWatcher):
    """Verifies that the model is learning.

    Raises:
        FixkitError: If all the parameters are on the meta device.
    """

    fix = "health"
    checks = "the health check"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sees_gradients = run.sharding != "deepspeed"
        self._is_pretrained = not run.resuming and (
            run.config.init.weights is not None or model_info.is_from_pretrained(run.model)
        )
        self._tracker = UpdateTracker(run.model, run.optimizers)
        sharded = run.sharding == "fsdp"
        self._learning = checks.LearningCheck(run.model, self._tracker, sharded=sharded)
        self._non_finite = NonFiniteCheck(run.model, run.report.add, alone=run.sharding == "none")
        self._first_losses: list[LossValue] = []
        self._eval_modules: list[tuple[str, nn.Module]] | None = None
        self._doubt_topic = ""
        self._is_first_update = self._awaits_learning = True
        self._has_ended = False
        self._summarize()
        self._meta = MetaCheck(run.model)
        hook = torch.compiler.disable(self._before_step)
        optimizers = self._tracker.hookable_optimizers() if self._sees_gradients else []
        self._handles = [optimizer.register_step_pre_hook(hook) for optimizer in optimizers]

    @_until_it_raises
    def before_backward(self, microbatch: Microbatch) -> None:
        if self._awaits_learning:
            self._meta.check()
            if self._learning.needs_gradients and (loss := LossValue.read(microbatch)) is not None:
                self._learning.add_loss(loss)
                if self._is_first_update:
                    self._record_first_loss(loss, is_detached=not microbatch.loss.requires_grad)
            if self._is_first_update:
                self._record_eval_modules()
        self._non_finite.before_backward(microbatch)

    @_until_it_raises
    def after_backward(self, microbatch: Microbatch) -> None:
        self._non_finite.after_backward()
        if self._awaits_learning and self._sees_gradients and self._learning.needs_gradients:
            self._tracker.record_gradients()

    @_until_it_raises
    def after_update(self) -> None:
        self._non_finite.after_update()
        if not self._awaits_learning:
            return
        if self._is_first_update:
            self._check_setup()
        if not self._sees_gradients:
            self._stop_awaiting()
        elif self._learning.add_update():
            self._judge(ended=False)

    @_until_it_raises
    def on_error(self, error: BaseException) -> None:
        self._meta.explain(error, self._run.report.add)
        if self._awaits_learning:  # Doubts about a run that was cut short are noise.
            self._end()

    @_until_it_raises
    def close(self) -> None:
        if self._awaits_learning and not self._is_first_update:
            self._tracker.record_weights()
            self._judge(ended=True)
        self._end()
        self._non_finite.close()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._awaits_learning or is_capturing():
            return
        with safety_net(self._run.report.add, self.fix, self.checks) as attempt:
            self._tracker.record_step(optimizer, gradients=self._learning.needs_gradients)
        if attempt.failed:  # torch is iterating over the hooks, so they cannot be removed here.
            self._awaits_learning = False

    def _record_first_loss(self, loss: LossValue, *, is_detached: bool) -> None:
        self._first_losses.append(loss)
        # A constant in place of the loss of a batch that the script skips is zero or NaN.
        will_raise = is_detached and loss.is_nonzero and self._sees_gradients
        if not will_raise or backward_may_have_run(self._run.model):
            return
        if cut := model_info.params_in_reentrant_checkpoints(self._run.model):
            raise checks.reentrant_checkpointing_error(cut)

    def _record_eval_modules(self) -> None:
        """Keep the modules that have been in eval mode for every microbatch so far."""
        known = self._eval_modules
        modules = model_info.modules_in_eval_mode(self._run.model) if known is None else known
        self._eval_modules = [(name, module) for name, module in modules if not module.training]

    def _check_setup(self) -> None:
        model, report = self._run.model, self._run.report
        trained = self._tracker.with_grad()
        if not self._sees_gradients:
            trained = [name for name, p in model.named_parameters() if p.requires_grad]
        report.add(*checks.check_eval_mode(self._eval_modules or (), trained))
        if self._is_pretrained:
            report.add(*checks.check_pretrained_loss(model, self._first_losses))
        self._is_first_update, self._eval_modules, self._first_losses = False, None, []

    def _judge(self, *, ended: bool) -> None:
        learning, report = self._learning, self._run.report
        is_settled = learning.is_learning or learning.is_blind()
        doubt = None if is_settled else learning.doubt(ended=ended)
        if self._doubt_topic and (doubt is None or doubt.topic != self._doubt_topic):
            report.add(findings.all_clear(self._doubt_topic, "Later updates settled a doubt."))
        if doubt is not None and (ended or doubt.topic != self._doubt_topic):
            report.add(doubt)
        self._doubt_topic = "" if doubt is None else doubt.topic
        self._summarize()
        if is_settled:
            self._stop_awaiting()
        if learning.is_learning:
            report.add(*learning.partial_faults())

    def _summarize(self) -> None:
        summary = self._learning.summary(self._non_finite.bad_tensors())
        if not self._sees_gradients:
            seen = f"{summary.seen} DeepSpeed hides the gradients, so they are not checked."
            summary = dataclasses.replace(summary, seen=seen)
        self._run.report.add(summary)

    def _stop_awaiting(self) -> None:
        self._awaits_learning = False
        self._meta.close()
        for handle in self._handles:
            handle.remove()

    def _end(self) -> None:
        self._has_ended = True
        self._stop_awaiting()
