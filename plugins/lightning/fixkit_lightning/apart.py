"""Runs a batch whose samples will not stack through a ``Trainer``, one part at a time.

The last part stands in for the batch, so that hooks and callbacks see an ordinary one. The others
run inside the strategy's step.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fixkit import Report, Run
from fixkit.adapting import Apart, Method, SplitBatch, Unchanged, Wrapped, can_run_apart
from fixkit_lightning import private_api
from fixkit_lightning.logs import PartLogs, logged_losses

_STEPS = {
    "train": "training_step",
    "sanity_check": "validation_step",
    "validate": "validation_step",
    "test": "test_step",
}
_MAX_LOADERS = 64  # A longer list holds samples, and every batch is searched.


@dataclass
class _Current:
    """The newest split batch.

    Attributes:
        nest: What the loop got: the batch itself, or a container that holds it.
        index: Its ``dataloader_idx``.
        stand_in: Its last part, as the step will get it.
        is_unchanged: None once the step has.
    """

    split: SplitBatch
    nest: Any
    index: int
    apart: Apart
    stand_in: Any
    is_unchanged: Unchanged | None


class ApartHooks:
    """Follows the batches of one run. ``training_step`` must go around the strategy's."""

    def __init__(self, trainer: Any, report: Report) -> None:
        self._trainer, self._report = trainer, report
        self._runners: dict[tuple[Any, str | None], Apart] = {}
        self._arriving: tuple[SplitBatch, Any] | None = None
        self._current: _Current | None = None
        strategy = trainer.strategy
        self.wrapped = [
            Wrapped(trainer.precision_plugin, "convert_input", self._convert_input),
            Wrapped(strategy, "batch_to_device", self._batch_to_device),
            Wrapped(strategy, "validation_step", self._evaluation_step),
            Wrapped(strategy, "test_step", self._evaluation_step),
        ]

    def can_run(self, run: Run) -> bool:
        """Whether the samples of the loader that is being prepared can be run apart."""
        module, name = self._trainer.lightning_module, self._step_name()
        if (
            name is None
            or not can_run_apart(run)
            or not private_api.can_prepare_batches(self._trainer)
        ):
            return False
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            return False
        return module.automatic_optimization or name != "training_step"

    def training_step(self, step: Method, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the output of the last part, with the loss of the whole batch."""
        if (current := self._ready(batch)) is None:
            return step(batch, *args, **kwargs)
        split, model = current.split, self._trainer.strategy.model
        logs, totals = PartLogs(self._trainer.lightning_module), []

        def run_part(part: Any, submit: Callable[[Tensor | None], Tensor | None]) -> Any:
            with logs.recording() as logged:
                output = step(part, *args, **kwargs)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            totals.append(submit(loss))
            return output, logged, None if loss is None else loss.detach()

        outcome = current.apart.train(split, run_part, model, prepare=self._prepare, passes=1)
        outputs, logged, losses = zip(*outcome.outputs, strict=True)
        total = totals[-1]
        logs.replay(logged, split.sizes, logged_losses(logged, losses, total))
        output = next((output for output in reversed(outputs) if output is not None), None)
        return {**output, "loss": total} if isinstance(output, Mapping) else total

    def _evaluation_step(self, step: Method, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if (current := self._ready(batch)) is None:
            return step(batch, *args, **kwargs)
        split, apart, model = current.split, current.apart, self._trainer.strategy.model
        logs = PartLogs(self._trainer.lightning_module)

        def run_part(part: Any) -> tuple[Any, dict[str, Tensor]]:
            with logs.recording() as logged:
                output = step(part, *args, **kwargs)
            values = {name: call["value"] for name, call in logged.items()}
            return (output, logged), {k: v for k, v in values.items() if isinstance(v, Tensor)}

        results, means = apart.evaluate(split, run_part, model, prepare=self._prepare)
        outputs, logged = zip(*results, strict=True)
        if outputs[-1] is not None and _reads_outputs(self._trainer):
            apart.refuse(split, "A hook reads the step's output, which would be one part's.")
        logs.replay(logged, split.sizes, means)
        apart.report_evaluation(split)
        return outputs[-1]

    def _convert_input(self, convert: Method, /, batch: Any) -> Any:
        """This is the first that Lightning does with a batch."""
        split = _split_batch_in(batch)
        if split is None:
            return convert(batch)
        self._arriving = split, batch
        return convert(_with_part(batch, split.parts[-1]))

    def _batch_to_device(self, move: Method, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """This is the last, before the hooks and callbacks get the batch."""
        arriving, self._arriving = self._arriving, None
        moved = move(batch, *args, **kwargs)
        if arriving is not None:
            split, nest = arriving
            index = kwargs.get("dataloader_idx", 0)
            loaders = private_api.running_loaders(self._trainer)
            is_nested = nest is not split
            loader = loaders[0 if is_nested else index]
            key = loader, self._step_name()
            if key not in self._runners:
                self._runners[key] = Apart(self._report, loader)
            if is_nested and len(loaders) > 1:
                self._runners[key].refuse(split, "The step gets the batches of several loaders.")
            self._current = _Current(
                split, nest, index, self._runners[key], moved, Unchanged(moved)
            )
        return moved

    def _ready(self, batch: Any) -> _Current | None:
        """If ``batch`` stands in for a split one, prepare its other parts as this one was."""
        current = self._current
        if current is None or current.stand_in is not batch:
            return None
        if current.is_unchanged is not None:  # An optimizer's closure can run the step again.
            if not current.is_unchanged(batch):
                reason = "A hook or callback changes the batch, and would change only one part."
                current.apart.refuse(current.split, reason)
            current.is_unchanged = None
            current.split.parts = [*map(self._prepare, current.split.parts[:-1]), batch]
        return current

    def _prepare(self, part: Any) -> Any:
        current: Any = self._current
        return private_api.prepare_batch(
            self._trainer, _with_part(current.nest, part), current.index
        )

    def _step_name(self) -> str | None:
        return _STEPS.get(getattr(self._trainer.state.stage, "value", ""))


def _split_batch_in(batch: Any) -> SplitBatch | None:
    """Find one, also in the lists and dicts in which a ``CombinedLoader`` puts its batches."""
    if type(batch) not in (dict, list, tuple):
        return batch if isinstance(batch, SplitBatch) else None
    items = batch.values() if isinstance(batch, dict) else batch
    found = map(_split_batch_in, itertools.islice(items, _MAX_LOADERS))
    return next((split for split in found if split is not None), None)


def _with_part(nest: Any, part: Any) -> Any:
    if isinstance(nest, SplitBatch):
        return part
    if type(nest) is dict:
        return {key: _with_part(item, part) for key, item in nest.items()}
    return (
        type(nest)(_with_part(item, part) for item in nest) if type(nest) in (list, tuple) else nest
    )


def _reads_outputs(trainer: Any) -> bool:
    """Whether a hook of the user's gets what an evaluation step returns."""
    name = "on_test_batch_end" if trainer.testing else "on_validation_batch_end"
    hooks = [getattr(owner, name) for owner in (trainer.lightning_module, *trainer.callbacks)]
    packages = {getattr(hook, "__module__", "").partition(".")[0] for hook in hooks}
    return not packages <= {"lightning", "pytorch_lightning", "fixkit_lightning"}
