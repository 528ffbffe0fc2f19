"""Reports the backward pass inside a trainer's ``training_step`` to the fixes.

Whether the trainer divides the loss by the number of microbatches, or multiplies it by the number
of ranks, depends on its version, on the model's signature and on subclasses. So it is read from the
loss that reaches the accelerator.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from transformers.trainer_utils import has_length

from fixkit import Steps
from fixkit.adapting import Method, Wrapped, skips_sync, without_loss_scale
from fixkit_hf import private_api
from fixkit_hf.overrides import unpatched_method


def watched_step(
    trainer: Any, steps: Steps, num_items: Any, earlier: int, step: Callable[[], Any]
) -> Any:
    """Return ``step()``, which was given ``num_items`` as the update's number of label tokens.

    ``earlier`` is the number of microbatches since training began.
    """
    accelerator = trainer.accelerator
    if isinstance(vars(accelerator).get("backward"), Wrapped):
        return step()  # The script has wrapped training_step, and the outer call is watching.
    is_deepspeed = accelerator.distributed_type.value == "DEEPSPEED"
    accelerate_divisor = 1 if is_deepspeed else accelerator.gradient_accumulation_steps
    accumulation_steps = trainer.args.gradient_accumulation_steps
    counts = (getattr(trainer, "current_gradient_accumulation_steps", 1), accumulation_steps)
    averages = getattr(trainer.args, "average_tokens_across_devices", False)
    is_averaged = num_items is not None and averages
    ranks = _data_parallel_size(trainer) if is_averaged else 1
    is_whole_batch = accumulation_steps == accelerator.num_processes == 1
    passes = 0

    def watched_backward(backward: Method, /, loss: Any, **kwargs: Any) -> None:
        nonlocal passes
        passes += 1
        own, scale = loss, 1.0
        if not is_whole_batch:
            own, scale = without_loss_scale(loss, counts, [ranks] if is_averaged else [])
        weighted = steps.before_backward(
            own,
            share=scale / accelerate_divisor if passes == 1 else None,
            last=_ends_update(trainer, earlier),
            divisor=num_items if ranks == 1 else num_items / ranks,
            no_sync=skips_sync(trainer.model_wrapped),
        )
        backward(loss if weighted is own else weighted * scale, **kwargs)
        if weighted is not own:  # The trainer logs this tensor: 0, not NaN, with no labels.
            loss.data = weighted.detach() * scale
        steps.after_backward()

    with Wrapped(accelerator, "backward", watched_backward):
        result = step()
    if not passes:  # A subclass ran the backward pass in another way, or left it out.
        steps.before_backward(
            result,
            share=1 / accumulation_steps,
            last=_ends_update(trainer, earlier),
            no_sync=skips_sync(trainer.model_wrapped),
        )
        steps.after_backward()
    return result


def own_weighting(trainer: Any) -> str:
    """Return the user's setting that decides how microbatches or ranks are weighted, if any."""
    args, has_ranks = trainer.args, trainer.accelerator.num_processes > 1
    if not has_ranks and args.gradient_accumulation_steps == 1:
        return ""
    averages_by_default = getattr(type(args), "average_tokens_across_devices", False)
    if has_ranks and averages_by_default and not args.average_tokens_across_devices:
        return "`average_tokens_across_devices=False`"
    if any(getattr(trainer, size, lambda: 1)() > 1 for size in ("get_cp_size", "get_sp_size")):
        return "context or sequence parallelism"
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_scaled:
        return "`loss_is_scaled_for_ga=True`"
    # With a compute_loss of one's own, the flags below only say that it returns a mean.
    compute_loss = unpatched_method(trainer, "compute_loss")
    if getattr(compute_loss, "__module__", None) != "transformers.trainer":
        return ""
    if is_scaled is not None:
        return "`loss_is_scaled_for_ga=False`"
    accepts = getattr(trainer, "model_accepts_loss_kwargs", None)
    if accepts is not None and not accepts and _class_takes_loss_kwargs(trainer):
        return "`model_accepts_loss_kwargs=False`"
    return ""


def _ends_update(trainer: Any, earlier: int) -> bool:
    """Whether the optimizer steps after this microbatch."""
    if private_api.counts_tokens():
        return bool(trainer.accelerator.sync_gradients)
    # The old loop counts across epochs, and by itself: a step can advance Accelerate's count.
    size = trainer.args.gradient_accumulation_steps
    loader = trainer.callback_handler.train_dataloader
    short_epoch = [len(loader)] if has_length(loader) and 0 < len(loader) <= size else []
    return any((earlier + 1) % count == 0 for count in (size, *short_epoch))


def _class_takes_loss_kwargs(trainer: Any) -> bool:
    """Return what the trainer would have found, had nobody set a flag on it or on the model."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    model = getattr(model, "_orig_mod", model)
    kind = type(model.get_base_model() if hasattr(model, "get_base_model") else model)
    parameters = inspect.signature(kind.forward).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return bool(getattr(kind, "accepts_loss_kwargs", takes_any))


def _data_parallel_size(trainer: Any) -> int:
    tensor_parallel = trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1
    return int(trainer.accelerator.num_processes // tensor_parallel)
