"""Hooks of the loss fix."""

from fixkit.hookspecs import hookimpl
from fixkit.run import Run


@hookimpl
def fixkit_validate(run: Run) -> None:
    from fixkit.loss.deferred.attach import find_head

    if run.config.loss.enabled:
        find_head(run.model, run.config.loss.head)


@hookimpl
def fixkit_chunk_loss(run: Run) -> None:
    from fixkit.loss.deferred.attach import defer_logits

    settings = run.config.loss
    defer_logits(run.model, run.report.add, head=settings.head, chunk_tokens=settings.chunk_tokens)
