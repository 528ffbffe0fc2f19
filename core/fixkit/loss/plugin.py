"""Hooks of the loss fix."""

from fixkit.hookspecs import hookimpl
from fixkit.run import Run


@hookimpl
def fixkit_validate(run: Run) -> None:
    from fixkit.loss.deferred.attach import check_head, restore_logits

    settings = run.config.loss
    if not settings.enabled:
        restore_logits(run.model)  # An earlier config may have turned it on.
    elif settings.head is not None and not run.name:
        check_head(run.model, settings.head)


@hookimpl
def fixkit_chunk_loss(run: Run) -> None:
    from fixkit.loss.deferred.attach import defer_logits

    settings = run.config.loss
    defer_logits(
        run.model,
        run.report.add,
        head=settings.head,
        chunk_tokens=settings.chunk_tokens,
        companion=run.name,
    )
