"""The timetable of the health check: a close look at the first updates, then only at the loss."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fixkit.fixes.health import losses, modes, tensors, updates, verdict
from fixkit.fixes.health.evidence import Evidence, pooled
from fixkit.fixes.health.wording import warning
from fixkit.steps import Microbatch, StepWatcher

if TYPE_CHECKING:
    from fixkit.run import Run

INTERVAL = 10
"""After the first updates, how many go by between two looks at the losses."""

_MOST_UNREAD = 1000  # Some loops report no update while a scaler skips them.


class HealthWatcher(StepWatcher):
    """Establishes that training trains.

    Ranks talk only here and in ``after_update``, and whether they do never depends on what one
    of them saw.

    Raises:
        FixkitError: If the weights are meta or not finite.
    """

    fix = "health"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._updates = updates.Updates(run.model, run.optimizers)
        self._verdict = verdict.Verdict()
        self._finite = losses.FiniteWatch()
        self._readings: list[losses.Reading] = []
        self._resting: list[tuple[str, nn.Module]] | None = None
        self._handles: list[Any] = []
        self._count = 0
        self._early = True
        self._detached = False
        self._blind = ""
        self._witness = ""
        self._sees_gradients = run.sharding != "deepspeed"
        self._is_pretrained = not run.resuming and (
            run.config.init.weights is not None or losses.was_loaded(run.model)
        )

        own = Evidence()
        with self._looking():
            own.meta = tensors.on_meta(run.model)
            own.non_finite = tensors.non_finite(tensors.numeric_weights(run.model))
        verdict.stop_on_bad_weights(self._pooled(own), 0)
        run.report.add(self._verdict.summary())
        if self._sees_gradients:
            hook = torch.compiler.disable(self._before_step)
            hookable = filter(updates.is_hookable, self._updates.optimizers)
            self._handles = [optimizer.register_step_pre_hook(hook) for optimizer in hookable]
        else:
            seen = "DeepSpeed keeps the gradients and the master weights to itself."
            done = "Only the model's weights, its mode and the loss are checked."
            run.report.add(warning(seen, done, "deepspeed"))

    def before_backward(self, microbatch: Microbatch) -> None:
        with self._looking():
            self._finite.note(microbatch)
            if self._finite.unread >= _MOST_UNREAD:
                self._warn_of_loss()
            if self._early and (reading := losses.read(microbatch)) is not None:
                self._readings.append(reading)
            if not self._count:
                parts = self._resting
                parts = list(modes.in_eval_mode(self._run.model)) if parts is None else parts
                self._resting = [(name, part) for name, part in parts if not part.training]
        loss = microbatch.loss
        self._detached = isinstance(loss, Tensor) and not loss.requires_grad
        if self._detached and not self._count and self._sees_gradients:
            self._stop_if_cut()

    def after_backward(self, microbatch: Microbatch) -> None:
        self._detached = False
        if self._early and self._sees_gradients:
            with self._looking():
                self._updates.note_gradients()

    def after_update(self) -> None:
        self._count += 1
        if self._early:
            self._judge()
        elif self._count % INTERVAL == 0:
            self._glance()

    def on_error(self, error: BaseException) -> None:
        if self._detached and "does not require grad" in str(error):
            self._run.report.add(verdict.detached_loss())
        self._verdict = verdict.Verdict()  # Doubts about a run that was cut short are noise.

    def close(self) -> None:
        if self._early:
            self._settle()
        with self._looking():
            self._warn_of_loss()
        self._say_if_blind(self._blind)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with self._looking():
            self._updates.note_step(optimizer)

    def _stop_if_cut(self) -> None:
        """The backward pass is about to fail, on each rank that gets here."""
        model = self._run.model
        if not updates.are_gradients_used(model) and (names := modes.behind_reentrant(model)):
            raise verdict.cut_by_checkpointing(names)

    def _judge(self) -> None:
        model, report, own = self._run.model, self._run.report, Evidence()
        readings, self._readings = self._readings, []
        with self._looking():
            own.bad_loss = self._finite.saw_non_finite()
            own.non_finite = tensors.non_finite(_trainable(model))
            own.nan_buffers = tensors.nan_buffers(model)
            level = losses.chance_level(model)
            live = [reading for reading in readings if reading.differentiable]
            own.targets = any(r.had_something_to_learn or losses.is_at(r, level) for r in live)
            own.differentiable = any(r.value and math.isfinite(r.value) for r in live)
            if self._sees_gradients:
                self._updates.fill(own)
            else:
                own.trainable = [name for name, _ in _trainable(model)]
        seen = self._pooled(own)
        missing = set(seen.missing)
        trained = [name for name in seen.trainable if name not in missing]
        self._witness = trained[-1] if trained else ""
        with self._looking():
            if self._count == 1:
                report.add(*modes.eval_mode_warning(self._resting or (), trained))
                report.add(*losses.guessing_warning(model, readings) if self._is_pretrained else ())
        with self._settling_on_error():
            verdict.stop_on_bad_weights(seen, self._count)
            if not seen.blind and self._sees_gradients:
                self._verdict.add(seen)
        report.add(self._verdict.summary())
        if seen.bad_loss:
            self._say_loss()
        if seen.blind:
            self._say_if_blind(seen.blind)
            self._verdict = verdict.Verdict()
        if seen.blind or self._verdict.settled or not self._sees_gradients:
            self._settle()

    def _glance(self) -> None:
        """Look at the weights only if there is a sign that they are lost."""
        model, own = self._run.model, Evidence()
        # Replicas hold the same weights, so they agree without talking. They must not talk, as
        # under DDP's join() some may have run out of batches.
        is_replica = self._run.sharding == "ddp"
        with self._looking():
            own.bad_loss = suspect = self._finite.saw_non_finite()
            if is_replica:
                witness = (pair for pair in _trainable(model) if pair[0] == self._witness)
                suspect = bool(tensors.non_finite(witness))
            if suspect:
                own.non_finite = tensors.non_finite(_trainable(model))
        seen = own if is_replica else self._pooled(own)
        verdict.stop_on_bad_weights(seen, self._count)
        if seen.bad_loss:
            self._say_loss()

    def _settle(self) -> None:
        self._early, self._resting = False, None
        for handle in self._handles:
            handle.remove()
        self._handles = []
        self._run.report.add(*self._verdict.warnings())

    def _warn_of_loss(self) -> None:
        if self._finite.saw_non_finite():
            self._say_loss()

    def _say_loss(self) -> None:
        finding, report = losses.non_finite_warning(max(self._count, 1)), self._run.report
        if all((f.fix, f.topic) != (finding.fix, finding.topic) for f in report.findings):
            report.add(finding)

    def _say_if_blind(self, reason: str) -> None:
        if reason:
            done = "Training goes on without it."
            self._run.report.add(warning(f"The health check failed: {reason}.", done, "blind"))

    def _pooled(self, own: Evidence) -> Evidence:
        own.blind = self._blind
        return own if self._run.sharding == "none" else pooled(own)

    @contextlib.contextmanager
    def _settling_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._verdict = verdict.Verdict()
            self._settle()
            raise

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """A failure to look must neither end the run nor keep this rank from the others."""
        try:
            yield
        except Exception as error:
            self._blind = self._blind or f"{type(error).__name__}: {error}"


def _trainable(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in model.named_parameters() if tensor.requires_grad]
