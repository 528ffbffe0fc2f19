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
        policy=run.policy,
    )


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    from torch import distributed

    from fixkit.common.distributed import is_initialized
    from fixkit.common.optimizers import optimizer_params
    from fixkit.fixes.loss.grad_accumulation import TokenWeighting
    from fixkit.fixes.loss.gradients import AccumulatedGrads
    from fixkit.fixes.loss.running_mean import RunningMean
    from fixkit.fixes.loss.token_counts import SkipReason
    from fixkit.fixes.loss.weighting_findings import SETTING, chosen_by_user

    if not (run.config.loss.enabled and run.config.loss.weigh_by_tokens):
        return None
    if run.own_weighting and SETTING not in run.policy.forced:
        run.report.add(chosen_by_user(run.own_weighting))
        return None
    models, optimizers = [run.model, *(model for _, model in run.companions)], run.optimizers

    def parameters() -> Iterator[Any]:
        return itertools.chain(optimizer_params(optimizers), *(m.parameters() for m in models))

    is_distributed = run.sharding != "none" and is_initialized()
    ranks = distributed.get_world_size() if is_distributed else 1
    grads = AccumulatedGrads(parameters, sharded=run.sharding == "fsdp")
    if run.manual_loop and run.sharding in ("none", "ddp"):
        held = AccumulatedGrads(lambda: optimizer_params(optimizers))
        return RunningMean(grads, held, run.report.add, ranks, run.policy)
    return TokenWeighting(
        grads,
        run.report.add,
        ranks=ranks,
        policy=run.policy,
        obstacle=SkipReason.DEEPSPEED if run.sharding == "deepspeed" else None,
    )
