"""Hooks of the tokenizer fix."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from fixkit.hookspecs import hookimpl
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from torch import nn

    from fixkit.config.section import Section
    from fixkit.fixes.tokenizer.normalize import Normalizer
    from fixkit.run import Run


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``tokenizer``."""
    from fixkit.fixes.tokenizer.config import TokenizerConfig

    return {"tokenizer": TokenizerConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Stop a run that is certain to use a token for which the model cannot get an embedding."""
    if run.config.tokenizer.enabled and (normalizer := _normalizer(run)) is not None:
        normalizer.check()


@hookimpl
def fixkit_normalize_tokenizer(run: Run) -> None:
    """Make the run's tokenizer and model agree."""
    from fixkit.fixes.tokenizer.normalize import WARNING_TOPICS

    if "tokenizer" in run.called_again:
        return
    if (normalizer := _normalizer(run)) is not None:
        sizes = _vocab_sizes(run.model)
        findings = normalizer.run()
        # A teacher or a reference model must keep the same vocabulary size as the student.
        for _, other in run.companions if _vocab_sizes(run.model) != sizes else ():
            companion = dataclasses.replace(run, model=other)
            if _vocab_sizes(other) == sizes and (second := _normalizer(companion)):
                findings += second.run()
    elif run.tokenizer is None:
        findings = [Finding("tokenizer", "not_needed", "No tokenizer was given.", "", "tokenizer")]
    else:
        seen = f"{type(run.tokenizer).__name__} is not a transformers tokenizer."
        findings = [Finding("tokenizer", "warning", seen, "Nothing was checked.", "tokenizer")]
    if normalizer is not None:
        # Withdraws the warnings of an earlier call whose cause has gone.
        for topic in sorted(WARNING_TOPICS - {finding.topic for finding in findings}):
            run.report.add(Finding("tokenizer", "not_needed", "Resolved.", topic=topic))
    run.report.add(*findings)


def _vocab_sizes(module: nn.Module) -> list[int]:
    from fixkit.fixes.tokenizer.model import describe, find_models

    described = (describe(model, 0) for model in find_models(module))
    return [model.vocab_size for model in described if model is not None]


def _normalizer(run: Run) -> Normalizer | None:
    from fixkit.fixes.tokenizer.normalize import Normalizer, Options
    from fixkit.fixes.tokenizer.vocabulary import find_tokenizer

    if find_tokenizer(run.tokenizer) is None:
        return None
    return Normalizer(
        run.tokenizer,
        run.model,
        Options(**run.config.tokenizer.model_dump(exclude={"enabled"})),
        optimizers=run.optimizers,
        wrapped=run.sharding == "ddp" and run.wrapped,
        training=run.training is not False,
        materializes=run.materializes,
    )
