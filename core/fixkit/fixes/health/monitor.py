"""Runs the health checks: all of them in the first updates, and then only the one on the loss."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fixkit.fixes.health import checks, model_info, tensors
from fixkit.fixes.health.observations import (
    FiniteLossFlag,
    LossValue,
    Observations,
    UpdateTracker,
    backward_may_have_run,
    merge_across_ranks,
)
from fixkit.steps import Microbatch, StepWatcher

if TYPE_CHECKING:
    from fixkit.run import Run

_LOSS_CHECK_INTERVAL = 10  # In updates, after the first ones.
_MAX_UNREAD_LOSSES = 1000  # Some loops report no update while a scaler skips them.


class HealthWatcher(StepWatcher):
    """Verifies that the model is learning.

    It runs collectives only in its constructor and in ``after_update``, and whether it does never
    depends on what a single rank saw.

    Raises:
        FixkitError: If the weights are meta or not finite.
    """

    fix = "health"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tracker = UpdateTracker(run.model, run.optimizers)
        self._learning = checks.LearningChecks()
        self._finite_flag = FiniteLossFlag()
        self._losses: list[LossValue] = []
        self._eval_modules: list[tuple[str, nn.Module]] | None = None
        self._handles: list[Any] = []
        self._updates = 0
        self._in_first_updates = True
        self._loss_is_detached = False
        self._error = ""
        self._sentinel_param = ""
        self._sees_gradients = run.sharding != "deepspeed"
        self._is_pretrained = not run.resuming and (
            run.config.init.weights is not None or model_info.is_from_pretrained(run.model)
        )

        local = Observations()
        with self._recording_errors():
            local.meta = tensors.meta_tensors(run.model)
            local.non_finite = tensors.non_finite(tensors.unpacked_parameters(run.model))
        checks.check_weights(self._merged(local), 0)
        run.report.add(self._learning.summary())
        if self._sees_gradients:
            hook = torch.compiler.disable(self._before_step)
            optimizers = self._tracker.hookable_optimizers()
            self._handles = [optimizer.register_step_pre_hook(hook) for optimizer in optimizers]
        else:
            run.report.add(checks.deepspeed_warning())

    def before_backward(self, microbatch: Microbatch) -> None:
        with self._recording_errors():
            self._finite_flag.record(microbatch)
            if self._finite_flag.unread >= _MAX_UNREAD_LOSSES:
                self._read_finite_flag()
            if self._in_first_updates and (value := LossValue.read(microbatch)) is not None:
                self._losses.append(value)
            if not self._updates:
                self._record_eval_modules()
        loss = microbatch.loss
        self._loss_is_detached = isinstance(loss, Tensor) and not loss.requires_grad
        if self._loss_is_detached and not self._updates and self._sees_gradients:
            self._stop_if_checkpointing_detached_loss()

    def after_backward(self, microbatch: Microbatch) -> None:
        self._loss_is_detached = False
        if self._in_first_updates and self._sees_gradients:
            with self._recording_errors():
                self._tracker.record_gradients()

    def after_update(self) -> None:
        self._updates += 1
        if self._in_first_updates:
            self._check_everything()
        elif self._updates % _LOSS_CHECK_INTERVAL == 0:
            self._check_loss()

    def on_error(self, error: BaseException) -> None:
        if self._loss_is_detached and "does not require grad" in str(error):
            self._run.report.add(checks.detached_loss_finding())
        self._learning = checks.LearningChecks()  # Doubts about a run that was cut short are noise.

    def close(self) -> None:
        if self._in_first_updates:
            self._end_first_updates()
        with self._recording_errors():
            self._read_finite_flag()
        if self._error:
            self._run.report.add(checks.check_failed_warning(self._error))

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with self._recording_errors():
            self._tracker.record_step(optimizer)

    def _record_eval_modules(self) -> None:
        """Keep the modules that have been in eval mode for every microbatch so far."""
        known = self._eval_modules
        modules = model_info.modules_in_eval_mode(self._run.model) if known is None else known
        self._eval_modules = [(name, module) for name, module in modules if not module.training]

    def _stop_if_checkpointing_detached_loss(self) -> None:
        """The backward pass is about to fail, on each rank that gets here."""
        if backward_may_have_run(self._run.model):
            return
        if names := model_info.params_in_reentrant_checkpoints(self._run.model):
            raise checks.reentrant_checkpointing_error(names)

    def _check_everything(self) -> None:
        model, report = self._run.model, self._run.report
        losses, self._losses = self._losses, []
        seen = self._merged(self._observe(losses))
        no_grad = set(seen.no_grad)
        trained = [name for name in seen.trainable if name not in no_grad]
        self._sentinel_param = trained[-1] if trained else ""
        with self._recording_errors():
            if self._updates == 1:
                report.add(*checks.check_eval_mode(self._eval_modules or (), trained))
                if self._is_pretrained:
                    report.add(*checks.check_pretrained_loss(model, losses))
        try:
            checks.check_weights(seen, self._updates)
            if not seen.error and self._sees_gradients:
                self._learning.add(seen)
        except BaseException:
            self._learning = checks.LearningChecks()
            self._end_first_updates()
            raise
        report.add(self._learning.summary())
        if seen.non_finite_loss:
            self._warn_of_loss_once()
        if seen.error:
            report.add(checks.check_failed_warning(seen.error))
            self._learning = checks.LearningChecks()
        if seen.error or self._learning.finished or not self._sees_gradients:
            self._end_first_updates()

    def _observe(self, losses: list[LossValue]) -> Observations:
        model, local = self._run.model, Observations()
        with self._recording_errors():
            local.non_finite_loss = self._finite_flag.saw_non_finite()
            local.non_finite = tensors.non_finite(_trainable(model))
            local.nan_buffers = tensors.nan_buffers(model)
            uniform = model_info.uniform_loss(model)
            attached = [loss for loss in losses if loss.requires_grad]
            local.has_labels = any(x.has_labels_to_learn or x.is_uniform(uniform) for x in attached)
            local.differentiable = any(x.value and math.isfinite(x.value) for x in attached)
            if self._sees_gradients:
                self._tracker.fill(local)
            else:
                local.trainable = [name for name, _ in _trainable(model)]
        return local

    def _check_loss(self) -> None:
        """Read all the weights only if there is a sign that they are no longer finite."""
        model, local = self._run.model, Observations()
        # DDP's replicas hold the same weights, so one parameter gives them all the same sign. They
        # must run no collective: under join(), some may have run out of batches.
        is_replica = self._run.sharding == "ddp"
        with self._recording_errors():
            local.non_finite_loss = is_suspect = self._finite_flag.saw_non_finite()
            if is_replica:
                sentinel = (pair for pair in _trainable(model) if pair[0] == self._sentinel_param)
                is_suspect = bool(tensors.non_finite(sentinel))
            if is_suspect:
                local.non_finite = tensors.non_finite(_trainable(model))
        seen = local if is_replica else self._merged(local)
        checks.check_weights(seen, self._updates)
        if seen.non_finite_loss:
            self._warn_of_loss_once()

    def _end_first_updates(self) -> None:
        self._in_first_updates, self._eval_modules = False, None
        for handle in self._handles:
            handle.remove()
        self._handles = []
        self._run.report.add(*self._learning.warnings())

    def _read_finite_flag(self) -> None:
        if self._finite_flag.saw_non_finite():
            self._warn_of_loss_once()

    def _warn_of_loss_once(self) -> None:
        finding, report = checks.non_finite_loss_warning(max(self._updates, 1)), self._run.report
        if all((f.fix, f.topic) != (finding.fix, finding.topic) for f in report.findings):
            report.add(finding)

    def _merged(self, local: Observations) -> Observations:
        local.error = self._error
        return local if self._run.sharding == "none" else merge_across_ranks(local)

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        """A check that raises must neither end the run nor make this rank miss a collective."""
        try:
            yield
        except Exception as error:
            self._error = self._error or f"{type(error).__name__}: {error}"


def _trainable(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in model.named_parameters() if tensor.requires_grad]
