"""An adapter for ``Loop``: at this event, call that hook."""

import sys
from typing import Any

import fixkit


@fixkit.hookimpl
def fixkit_adapt(target: Any, session: "fixkit.Session") -> bool | None:
    module = sys.modules.get("fixkit_tutorial.loop")  # An entry module imports no framework.
    if module is None or not isinstance(target, module.Loop):
        return None
    if not any(isinstance(callback, LoopHooks) for callback in target.callbacks):
        target.callbacks.append(LoopHooks(session))
    return True


class LoopHooks:
    def __init__(self, session: "fixkit.Session") -> None:
        self.session = session

    def on_setup(self, loop: Any, resuming: bool) -> None:
        self.run = self.session.describe(
            loop.model,
            training=True,
            tokenizer=loop.tokenizer,
            scaler=loop.scaler.is_enabled(),
            optimizers=[loop.optimizer],
            resuming=resuming,
        )
        self.session.fix(self.run)
        self.session.wrap_loader(self.run, loop.loader, training=True)

    def on_start(self, loop: Any) -> None:
        self.steps = self.session.watch_steps(self.run)

    def on_loss(self, loop: Any, loss: Any, last: bool) -> Any:
        return self.steps.before_backward(loss, share=1 / loop.accumulate, last=last)

    def on_gradients(self, loop: Any) -> None:
        self.steps.after_backward()

    def on_update(self, loop: Any) -> None:
        self.steps.after_update()

    def on_error(self, loop: Any, error: Exception) -> None:
        self.steps.on_error(error)

    def on_end(self, loop: Any) -> None:
        self.steps.close()
