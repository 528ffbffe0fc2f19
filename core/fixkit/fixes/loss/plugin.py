"""Hooks of the loss fix."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fixkit.hookspecs import hookimpl

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.run import Run
    from fixkit.steps import StepWatcher


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``loss``."""
    from fixkit.fixes.loss.config import LossConfig

    return {"loss": LossConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    from fixkit.fixes.loss.deferred.install import check_head, restore_logits

    settings = run.config.loss
    if not settings.enabled:
        restore_logits(run.model)  # An earlier config may have turned it on.
    elif settings.head is not None and not run.name:
        check_head(run.model, settings.head)


@hookimpl
def fixkit_chunk_loss(run: Run) -> None:
    from fixkit.fixes.loss.deferred.install import defer_logits

    settings = run.config.loss
    defer_logits(
        run.model,
        run.report.add,
        head=settings.head,
        chunk_tokens=settings.chunk_tokens,
        companion=run.name,
    )


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    import torch.distributed as dist

    from fixkit.fixes.loss.accumulation import TokenWeighting
    from fixkit.fixes.loss.gradients import Gradients

    if not (run.config.loss.enabled and run.config.loss.weigh_by_tokens):
        return None
    models, optimizers = [run.model, *(model for _, model in run.companions)], run.optimizers

    def parameters() -> Iterator[Any]:
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        held = (group["params"] for group in groups)
        return itertools.chain(*held, *(model.parameters() for model in models))

    is_spread = run.sharding != "none" and dist.is_available() and dist.is_initialized()
    return TokenWeighting(
        Gradients(parameters, sharded=run.sharding == "fsdp"),
        run.report.add,
        ranks=dist.get_world_size() if is_spread else 1,
        obstacle="DeepSpeed keeps the gradients to itself" if run.sharding == "deepspeed" else None,
    )
