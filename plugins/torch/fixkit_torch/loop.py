"""Event handlers for one language model and its optimizers.

Until the model is first used, the script may yet give it to a trainer, wrap it, or load it. So
nothing is changed before then.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fixkit import Finding, Run, Session, Steps
from fixkit.adapting import Passes, holds, on_meta, postpone, safety_net, tokenizer_of
from fixkit_torch import claims, ddp
from fixkit_torch.first_call import FirstCall, has_other_weights, settle_hook_order
from fixkit_torch.objects import Objects, entry_points


class Loop:
    """Follows one model. Only its optimizers keep this object alive.

    Args:
        model: The model, unwrapped.
        objects: The other objects of the process.
        new_session: Returns the session for a model that has none.

    Attributes:
        session: None until the model or a loader is used.
        steps: None unless the steps are being watched.
        is_fixing: Whether the fixes are running on this loop's behalf.
        is_distributed: Whether DDP is training the model.
    """

    def __init__(
        self, model: nn.Module, objects: Objects, new_session: Callable[[nn.Module], Session]
    ) -> None:
        self.model = model
        self.session: Session | None = None
        self.steps: Steps | None = None
        self.is_fixing = self.is_distributed = False
        self._objects, self._new_session = objects, new_session
        self._optimizers: list[tuple[weakref.ref[Optimizer], Any]] = []
        self._first_call = FirstCall(self.on_forward)
        self._tokenizer: Any = None
        self._loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_evaluated = self._has_trained = self._has_gradients = self._in_backward = False
        self._last_stepped, self._has_stepped, self._rank = 0, False, 0
        self._passes, self._is_replicated = Passes(), False
        claims.add_loop(self)

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that are still alive."""
        return [one for reference, _ in self._optimizers if (one := reference()) is not None]

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Follow another optimizer of the model, from the next forward pass on."""
        if any(optimizer is known for known in self.optimizers):
            return
        hook = torch.compiler.disable(lambda stepped, *_: self._after_step(stepped))
        self._optimizers = [pair for pair in self._optimizers if pair[0]() is not None]
        self._optimizers.append((weakref.ref(optimizer), optimizer.register_step_post_hook(hook)))
        self.wait()

    def wait(self) -> None:
        """Stop watching until the next forward pass. The watchers keep the optimizers alive."""
        self._stop_watching()
        for module in (*entry_points(self.model), *self._objects.wrappers(self.model)):
            self._first_call.put_on(module)

    def hand_over(self) -> None:
        """Leave the model to a trainer, which takes the session over and prints its report."""
        self._end()
        if self.session is not None:
            claims.handed_over.add(self.session)

    def close(self, error: BaseException | None) -> None:
        """The process ends, perhaps with an error. Print the summary of a loop that was running."""
        steps = self.steps
        if steps is not None and error is not None:
            steps.on_error(error)
        self._end()
        if steps is not None and self._rank == 0:  # By now the process group may be gone.
            steps.close()

    def on_wrapped(self, wrapper: nn.Module, child: Any) -> None:
        """A module has got a child. If it wraps the model, the forward pass will start there."""
        is_ddp = isinstance(wrapper, DistributedDataParallel) and child is not None
        if is_ddp and (self.is_distributed or any(one is self.model for one in child.modules())):
            self.wait()  # The model has been tried out before, or a sweep goes on to the next.
        if self._first_call.is_on(child):
            self._first_call.put_on(wrapper)

    def on_loader(self, loader: Any) -> None:
        """A loader is about to be read."""
        if loader in self._loaders or claims.is_in_a_trainer() or not self._may_fix():
            return
        self._loaders.add(loader)
        tokenizer = tokenizer_of(loader) if self._tokenizer is None else None
        is_training = torch.is_grad_enabled() and self.model.training
        with self._fixing() as session:
            if tokenizer is not None:
                self._tokenizer = tokenizer
            if (run := self._describe_or_end(session)) is None:
                return
            if tokenizer is not None or Session.of(self.model) is None:
                session.fix(postpone(run, "init", "precision"))
            session.wrap_loader(run, loader, training=is_training)

    def on_forward(self) -> None:
        """The model is about to run."""
        trains = torch.is_grad_enabled()
        if self.steps is not None or (self._has_evaluated and not trains) or not self._may_fix():
            return
        if claims.is_in_a_trainer():
            return self.hand_over()
        self._has_evaluated = True
        with self._fixing() as session:
            if (run := self._describe_or_end(session)) is None:
                return
            waiting = [] if self._may_load(run) else ["init"]
            session.fix(postpone(run, *waiting, "precision"))
            if trains:  # Weights that are only evaluated keep their dtype.
                claims.add_loop(self)
                self._first_call.remove()
                self._start_training(session, run)

    def on_compile(self) -> None:
        """A compiled call runs no hook, and is traced with the hooks and dtypes that it finds."""
        is_current = not self._has_trained or self is claims.loops()[-1]
        if is_current and not claims.is_in_a_trainer():
            self.on_forward()

    def before_backward(self, loss: Any, *, is_plain: bool) -> Any:
        """Return the loss to go on with. It is given without a gradient scaler's factor."""
        if self.steps is not None:
            passes = self._passes.next(is_plain=is_plain and self._is_replicated)
            loss = self.steps.before_backward(loss, **passes)
            self._in_backward = True
        return loss

    def on_failed_backward(self) -> None:
        """The script may catch the error and go on. If it does not, ``close`` gets the error."""
        self._in_backward = self._has_stepped = False

    def after_backward(self) -> None:
        """A backward pass has ended."""
        has_stepped, self._has_stepped = self._has_stepped, False
        self._in_backward, self._has_gradients = False, True
        if self.steps is not None:
            self.steps.after_backward()
            if has_stepped:
                self._after_update()

    def on_scaler_update(self) -> None:
        """A step that the scaler has skipped ran no hook."""
        if self._has_gradients:
            self._after_update()

    def _after_step(self, optimizer: Optimizer) -> None:
        """Several optimizers that step on the same gradients make one update."""
        if self._in_backward:
            self._has_stepped = True
        elif self._has_gradients or id(optimizer) == self._last_stepped:
            self._last_stepped = id(optimizer)
            self._after_update()

    def _after_update(self) -> None:
        self._has_gradients = False
        if self.steps is not None:
            self.steps.after_update()

    def _may_fix(self) -> bool:
        if any(loop.is_fixing for loop in claims.loops()):  # A fix is trying the model out.
            return False
        return bool(self.optimizers) and not has_other_weights(self.model)

    @contextlib.contextmanager
    def _fixing(self) -> Iterator[Session]:
        self.session = self.session or Session.of(self.model) or self._new_session(self.model)
        self.is_fixing = True
        try:
            with torch.inference_mode(False):
                yield self.session
        finally:
            self.is_fixing = False

    def _start_training(self, session: Session, run: Run) -> None:
        replica = self._objects.ddp_of(self.model)
        if replica is None or self._has_trained or run.policy.observes:
            session.fix(run, "precision")
        else:
            with ddp.unwrapped(replica) as is_unwrapped:
                session.fix(dataclasses.replace(run, wrapped=not is_unwrapped), "precision")
            if run.config.init.enabled and run.config.init.initialize:  # Each has its own seed.
                ddp.broadcast_parameters(replica)
        for module in self.model.modules():
            if len(module._forward_pre_hooks) > 1:
                settle_hook_order(module)
        if replica is not None:
            self._passes.follow(replica)
        self.is_distributed = replica is not None
        self._is_replicated = run.sharding in ("none", "ddp")
        if not self._loaders:
            seen = "The loop has read no DataLoader so far."
            session.report.add(Finding("collate", "not_needed", seen, setting="collate"))
        self._has_trained, self._has_gradients, self._rank = True, False, run.rank
        self.steps = session.watch_steps(run)

    def _end(self) -> None:
        self._stop_watching()
        self._first_call.remove()
        while self._optimizers:
            self._optimizers.pop()[1].remove()
        claims.remove_loop(self)

    def _stop_watching(self) -> None:
        steps, self.steps = self.steps, None
        if steps is not None:
            steps.stop()

    def _may_load(self, run: Run) -> bool:
        """Whether ``init.weights`` is due. The script's own load may be that of a checkpoint."""
        settings = run.config.init
        if settings.weights is None or not settings.enabled or not run.resuming:
            return True
        if settings.overwrite is not None or on_meta(self.model):
            return True
        fixed = {found.setting for found in run.report.findings if found.status == "fixed"}
        if self._has_trained or "init.weights" in fixed:  # They came first.
            return False
        seen = "The script has loaded weights of its own, so init.weights is not read."
        if any(map(_is_resumed, run.optimizers)):
            run.report.add(Finding("init", "not_needed", seen, topic="waiting"))
        else:
            done = "Unless it resumes a run, set `init.overwrite: true`."
            run.report.add(Finding("init", "warning", seen, done, "init.overwrite", "waiting"))
        return False

    def _describe_or_end(self, session: Session) -> Run | None:
        with safety_net(session.report.add, "plugins", "the fixes for this loop"):
            return self._describe(session)
        self._end()
        session.report.publish()
        return None

    def _describe(self, session: Session) -> Run:
        model, optimizers = self.model, self.optimizers
        is_ddp = self._objects.ddp_of(model) is not None
        others = [other for other in self._objects.language_models() if self._is_teacher(other)]
        is_loaded = any(module in self._objects.loaded for module in model.modules())
        autocast = _autocast_dtype(model)
        # Scripts often make a scaler whatever the dtype, and use it only with fp16.
        uses_fp16 = torch.float16 in (autocast, *(one.dtype for one in model.parameters()))
        return session.describe(
            model,
            training=True,
            optimizers=optimizers,
            scaler=uses_fp16 and any(scaler.is_enabled() for scaler in self._objects.scalers),
            autocast=autocast,
            tokenizer=tokenizer_of(model) if self._tokenizer is None else self._tokenizer,
            datasets=list(self._loaders),
            companions=[("teacher", other) for other in others],
            resuming=is_loaded or any(map(_is_resumed, optimizers)),
            sharding="ddp" if is_ddp else "none",
            wrapped=is_ddp,
            manual_loop=True,
            rank=ddp.rank(),
        )

    def _is_teacher(self, other: nn.Module) -> bool:
        """Whether another model is one that nothing trains, and no other run has."""
        is_trained = any(holds(one, other) for loop in claims.loops() for one in loop.optimizers)
        is_free = Session.of(other) in (None, self.session) and not claims.is_claimed(other)
        return is_free and not is_trained and not on_meta(other)


def _is_resumed(optimizer: Optimizer) -> bool:
    """Whether it has the state of earlier steps. Adagrad has some from the start."""
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return any(state and state.get("step", 1) for state in states)


def _autocast_dtype(model: nn.Module) -> torch.dtype | None:
    kind = next(model.parameters()).device.type
    if hasattr(torch, "get_autocast_dtype"):  # torch 2.4
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if is_on else None
    if kind == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
