"""Reports the backward pass inside a trainer's ``training_step`` to the fixes.

Whether the trainer divides the loss by the number of microbatches depends on its version, on the
model's signature and on subclasses. So it is read from the loss that reaches the accelerator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fixkit import Steps
from fixkit.adapting import Method, Wrapped, may_be_offloaded


def watched_step(trainer: Any, steps: Steps, num_items: Any, step: Callable[[], Any]) -> Any:
    """Return ``step()``, which was given ``num_items`` as the update's number of label tokens."""
    accelerator = trainer.accelerator
    if isinstance(vars(accelerator).get("backward"), Wrapped):
        return step()  # The script has wrapped training_step, and the outer call is watching.
    is_deepspeed = accelerator.distributed_type.value == "DEEPSPEED"
    accelerate_divisor = 1 if is_deepspeed else accelerator.gradient_accumulation_steps
    passes = 0

    def watched_backward(backward: Method, /, loss: Any, **kwargs: Any) -> None:
        nonlocal passes
        passes += 1
        count = _microbatches_divided_by(trainer, loss)
        undivided = loss if count == 1 else loss * count
        weighted = steps.before_backward(
            undivided,
            share=1 / (count * accelerate_divisor) if passes == 1 else None,
            last=accelerator.sync_gradients,
            divisor=_divisor(trainer, num_items),
        )
        backward(loss if weighted is undivided else weighted / count, **kwargs)
        if weighted is not undivided:  # The trainer logs this tensor: 0, not NaN, with no labels.
            loss.data = weighted.detach() / count
        steps.after_backward()

    with Wrapped(accelerator, "backward", watched_backward):
        result = step()
    if not passes:  # A subclass ran the backward pass in another way, or left it out.
        share = 1 / trainer.args.gradient_accumulation_steps
        steps.before_backward(result, share=share, last=accelerator.sync_gradients)
        steps.after_backward()
    return result


def _microbatches_divided_by(trainer: Any, loss: Any) -> int:
    node: Any = getattr(loss, "grad_fn", None)
    if node is None or node.name() != "DivBackward0":
        return 1
    if node.next_functions[1][0] or may_be_offloaded(node._raw_saved_other):
        return 1
    # Unlike a count of label tokens, the trainer's divisor is a Python integer. torch saves that
    # as a tensor, but one that has no say in type promotion.
    other, narrow = node._saved_other, torch.zeros((), dtype=torch.int8)
    if torch.result_type(other, narrow) != narrow.dtype:
        return 1
    counts = (
        getattr(trainer, "current_gradient_accumulation_steps", 1),
        trainer.args.gradient_accumulation_steps,
    )
    return int(other) if int(other) in counts else 1


def _divisor(trainer: Any, num_items: Any) -> Any:
    if num_items is None or not trainer.args.average_tokens_across_devices:
        return num_items
    tensor_parallel = trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1
    return num_items / (trainer.accelerator.num_processes // tensor_parallel)
