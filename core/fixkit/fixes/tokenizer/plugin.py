"""Hooks of the tokenizer fix."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from fixkit.hookspecs import hookimpl
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from torch import nn

    from fixkit.config.section import Section
    from fixkit.fixes.tokenizer.normalize import Job
    from fixkit.run import Run


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``tokenizer``."""
    from fixkit.fixes.tokenizer.config import TokenizerConfig

    return {"tokenizer": TokenizerConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Stop a run that is certain to use a token for which the model cannot get a row."""
    if run.config.tokenizer.enabled and (job := _job(run)) is not None:
        job.check()


@hookimpl
def fixkit_normalize_tokenizer(run: Run) -> None:
    """Make the run's tokenizer and model agree."""
    from fixkit.fixes.tokenizer.normalize import WARNING_TOPICS

    if (job := _job(run)) is not None:
        rows = _rows(run.model)
        findings = job.run()
        # A teacher or a reference model must stay as wide as the model that it is compared with.
        for _, other in run.companions if _rows(run.model) != rows else ():
            if _rows(other) == rows and (twin := _job(dataclasses.replace(run, model=other))):
                findings += twin.run()
    elif run.tokenizer is None:
        findings = [Finding("tokenizer", "not_needed", "No tokenizer was given.", "", "tokenizer")]
    else:
        seen = f"{type(run.tokenizer).__name__} is not a transformers tokenizer."
        findings = [Finding("tokenizer", "warning", seen, "Nothing was checked.", "tokenizer")]
    if job is not None:
        # Withdraws the warnings of an earlier call whose cause has gone.
        for topic in sorted(WARNING_TOPICS - {finding.topic for finding in findings}):
            run.report.add(Finding("tokenizer", "not_needed", "Resolved.", topic=topic))
    run.report.add(*findings)


def _rows(module: nn.Module) -> list[int]:
    from fixkit.fixes.tokenizer.model import describe, find_models

    described = (describe(model, 0) for model in find_models(module))
    return [model.rows for model in described if model is not None]


def _job(run: Run) -> Job | None:
    from fixkit.fixes.tokenizer.normalize import Job, Switches
    from fixkit.fixes.tokenizer.vocabulary import find_tokenizer

    if find_tokenizer(run.tokenizer) is None:
        return None
    return Job(
        run.tokenizer,
        run.model,
        Switches(**run.config.tokenizer.model_dump(exclude={"enabled"})),
        optimizers=run.optimizers,
        wrapped=run.sharding == "ddp" and run.wrapped,
        training=run.training is not False,
        materializes=run.materializes,
    )
