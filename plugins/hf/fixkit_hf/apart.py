"""Runs a batch whose samples will not stack through a ``Trainer``, one part at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import send_to_device
from torch import Tensor

from fixkit import Report, Run
from fixkit.adapting import Apart, Method, SplitBatch, Wrapped, can_run_apart, may_be_offloaded
from fixkit_hf import private_api
from fixkit_hf.overrides import unpatched_method

_INPUTS_FOR_METRICS = ("include_for_metrics", "include_inputs_for_metrics")


def can_train_apart(trainer: Any, run: Run, loader: Any) -> bool:
    """Whether this training loader's batches reach ``training_step`` by a way that is known."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    is_data_parallel = trainer.accelerator.distributed_type.value.startswith(("NO", "MULTI_"))
    return (
        can_run_apart(run)
        and is_data_parallel
        and getattr(parallelism, "non_data_parallel_size", 1) == 1
        and trainer.args.n_gpu <= 1  # DataParallel.
        and not isinstance(loader, DataLoaderDispatcher)  # It slices each batch for the ranks.
        and (
            _is_unchanged(trainer, "get_batch_samples")
            if private_api.counts_tokens()
            else not getattr(trainer.args, "include_num_input_tokens_seen", False)
        )
    )


def can_evaluate_apart(trainer: Any, run: Run, loader: Any) -> bool:
    """Whether only the loss is wanted, on one process: each prediction step can be a collective."""
    return (
        can_train_apart(trainer, run, loader)
        and trainer.accelerator.num_processes == 1
        and trainer.compute_metrics is None
        and not any(getattr(trainer.args, name, None) for name in _INPUTS_FOR_METRICS)
        and _is_unchanged(trainer, "evaluation_loop")
    )


class LoaderApart:
    """Runs the split batches of one loader."""

    def __init__(self, report: Report, loader: Any) -> None:
        self._apart = Apart(report, private_api.inner_loader(loader))
        self._device = getattr(loader, "device", None)

    def batch_samples(
        self, get: Method, iterator: Iterator[Any], count: int, *args: Any, **kwargs: Any
    ) -> tuple[list[Any], Any]:
        """Do ``get_batch_samples``, which counts the label tokens of every part."""
        batches = [
            _Inputs(self._moved(batch)) if isinstance(batch, SplitBatch) else batch
            for batch in itertools.islice(iterator, count)
        ]
        parts = [part for batch in batches for part in parts_of(batch)]
        return batches, get(iter(parts), len(parts), *args, **kwargs)[1]

    def training_step(
        self, trainer: Any, step: Callable[[Any], Any], model: Any, batch: SplitBatch
    ) -> Any:
        """Return the batch's loss. ``step`` runs ``training_step`` on a part."""
        accelerator = trainer.accelerator
        counter, syncs = accelerator.step, accelerator.sync_gradients
        losses: list[list[Tensor]] = []

        def run_part(part: Any, submit: Callable[[Tensor], Tensor | None]) -> Any:
            def deferred(backward: Method, /, loss: Tensor, **kwargs: Any) -> None:
                self._apart.retain_graph = bool(kwargs.get("retain_graph"))
                # Token weighting reads the trainer's scale from the end of the loss's graph.
                ranks, count = (1, 1) if self._apart.is_testing else _loss_scale(trainer, loss)
                if (total := submit(loss * (count / ranks))) is not None:
                    total = total if ranks == 1 else total * ranks
                    total = total if count == 1 else total / count
                    backward(total, **kwargs)
                    losses.append([loss.detach(), total.detach()])

            # `accelerator.accumulate` in the step would count each part as a microbatch.
            accelerator.step, accelerator.sync_gradients = counter, syncs
            with _around_backward(accelerator, deferred), _muted(trainer, self._apart.is_testing):
                return step(part)

        outcome = self._apart.train(
            self._moved(batch), run_part, model, prepare=self._move, owners=[trainer, trainer.state]
        )
        sums: list[Any] = [sum(values) for values in zip(*losses, strict=True)]
        own, whole = sums
        if torch.isclose(outcome.outputs[-1], own, equal_nan=True).all():
            return whole
        return outcome.weighted(outcome.outputs)

    def prediction_step(
        self, trainer: Any, step: Callable[[Any], Any], model: Any, batch: SplitBatch
    ) -> tuple[Tensor | None, None, None]:
        """Return the batch's loss. ``step`` runs ``prediction_step`` on a part."""

        def run_part(part: Any) -> tuple[Tensor | None, dict[str, Tensor]]:
            with _muted(trainer, self._apart.is_testing):
                loss, *predictions = step(part)
            if any(each is not None for each in predictions):
                self._apart.refuse(batch, "Their predictions would not stack either.")
            return loss, {} if loss is None else {"eval_loss": loss}

        losses, means = self._apart.evaluate(
            self._moved(batch), run_part, model, prepare=self._move, owners=[trainer]
        )
        self._apart.report_evaluation(batch)
        if means or any(loss is None for loss in losses):
            return means.get("eval_loss"), None, None
        each = [loss.repeat(size) for loss, size in zip(losses, batch.sizes, strict=True)]
        return torch.cat(each).mean(), None, None

    def _moved(self, batch: SplitBatch) -> SplitBatch:
        batch.parts = [self._move(part) for part in batch.parts]
        return batch

    def _move(self, part: Any) -> Any:
        return part if self._device is None else send_to_device(part, self._device)


def parts_of(batch: Any) -> list[Any]:
    """Return the ordinary batches that ``batch`` consists of."""
    return batch.parts if isinstance(batch, SplitBatch) else [batch]


class _Inputs(SplitBatch):
    """Lets the training loop count the input tokens: a field is the parts' values, flattened."""

    def __init__(self, batch: SplitBatch) -> None:
        vars(self).update(vars(batch))

    def __contains__(self, name: str) -> bool:
        return all(name in part for part in self.parts)

    def __getitem__(self, name: str) -> Tensor:  # type: ignore[override]
        return torch.cat([part[name].flatten() for part in self.parts])


@contextlib.contextmanager
def _around_backward(accelerator: Any, wrapper: Method) -> Iterator[None]:
    """Wrap ``accelerator.backward`` around an earlier ``Wrapped``, without replacing it."""
    attributes = vars(accelerator)
    earlier = attributes.get("backward")
    attributes["backward"] = functools.partial(accelerator.backward)
    try:
        with Wrapped(accelerator, "backward", wrapper):
            yield
    finally:
        del attributes["backward"]
        if earlier is not None:
            attributes["backward"] = earlier


def _muted(trainer: Any, is_muted: bool) -> Any:
    """Drop what the step logs while it is tested."""
    return Wrapped(trainer, "log", lambda *_, **__: None) if is_muted else contextlib.nullcontext()


def _loss_scale(trainer: Any, loss: Tensor) -> tuple[int, int]:
    """Return the numbers in the trainer's ``loss * ranks / microbatches``, or 1 for each."""
    counts = (
        getattr(trainer, "current_gradient_accumulation_steps", 1),
        trainer.args.gradient_accumulation_steps,
    )
    node: Any = loss.grad_fn
    count = _integer_operand(node, "DivBackward0", counts)
    node = node.next_functions[0][0] if count else node
    return _integer_operand(
        node, "MulBackward0", [trainer.accelerator.num_processes]
    ) or 1, count or 1


def _integer_operand(node: Any, name: str, candidates: Container[int]) -> int | None:
    if node is None or node.name() != name:
        return None
    if node.next_functions[1][0] or may_be_offloaded(node._raw_saved_other):
        return None
    # torch saves a Python integer as a tensor, but one that has no say in type promotion.
    other, narrow = node._saved_other, torch.zeros((), dtype=torch.int8)
    is_integer = torch.result_type(other, narrow) == narrow.dtype
    with torch._C._DisableTorchDispatch():  # A dispatch mode would be given the integer again.
        return int(other) if is_integer and int(other) in candidates else None


def _is_unchanged(trainer: Any, name: str) -> bool:
    method = unpatched_method(trainer, name) if hasattr(trainer, name) else None
    return getattr(method, "__module__", None) == "transformers.trainer"
