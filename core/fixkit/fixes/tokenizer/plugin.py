"""Hooks of the tokenizer fix."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from fixkit.faults import safety_net
from fixkit.hookspecs import CollateFn, hookimpl
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from contextlib import AbstractContextManager
    from types import ModuleType

    from fixkit.config.section import Section
    from fixkit.fixes.tokenizer.in_run import RunFix
    from fixkit.run import Run
    from fixkit.steps import StepWatcher

_GROW = "tokenizer.grow_embeddings"


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``tokenizer``."""
    from fixkit.fixes.tokenizer.config import TokenizerConfig

    return {"tokenizer": TokenizerConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Stop a run whose embeddings were asked to grow for a token that it needs, and cannot."""
    from fixkit.fixes.tokenizer.early_pad import in_a_run
    from fixkit.fixes.tokenizer.vocabulary import find_tokenizer

    with _safety_net(run):
        if (tokenizer := find_tokenizer(run.tokenizer)) is not None:
            in_a_run.add(tokenizer)
    keys = {*run.needs, *run.policy.forced}
    if run.config.tokenizer.enabled and keys & {_GROW, "tokenizer.add_pad_token"}:
        with _safety_net(run):
            if (fix := _fix_of(run)) is not None:
                fix.normalizer.check()


@hookimpl
def fixkit_normalize_tokenizer(run: Run) -> None:
    """Make the run's tokenizer and model agree, where that is asked for or ends a crash."""
    from fixkit.fixes.tokenizer.normalize import WARNING_TOPICS

    if "tokenizer" in run.called_again:
        return
    with _safety_net(run):
        if (fix := _fix_of(run)) is not None:
            findings = fix.apply()
            # Withdraws the warnings of an earlier call whose cause has gone.
            for topic in sorted(WARNING_TOPICS - {finding.topic for finding in findings}):
                run.report.add(Finding("tokenizer", "not_needed", "Resolved.", topic=topic))
            seen = "The run has needed no change to the tokenizer or the model so far."
        elif run.tokenizer is None:
            findings, seen = [], "No tokenizer was given."
        else:
            kind = type(run.tokenizer).__name__
            findings, seen = [], f"{kind} is not a transformers tokenizer, so it is not checked."
        run.report.add(*findings or [Finding("tokenizer", "not_needed", seen, "", "tokenizer")])


@hookimpl(tryfirst=True)
def fixkit_wrap_collator(run: Run, collate_fn: CollateFn) -> None:
    """Set a missing pad token that the collator will read. The collator is not replaced."""
    from fixkit.fixes.tokenizer.in_run import pad_for_collator
    from fixkit.fixes.tokenizer.vocabulary import find_tokenizer

    with _safety_net(run):
        pad_for_collator(find_tokenizer(run.tokenizer), collate_fn, run.report.add)


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    """Check where generation stops, now that the trainer has made its own changes to the ids."""
    from fixkit.fixes.tokenizer.growth import Growth
    from fixkit.fixes.tokenizer.in_run import LateChanges
    from fixkit.fixes.tokenizer.missing_pad import PadOnDemand

    with _safety_net(run):
        if run.config.tokenizer.enabled and (fix := _fix_of(run)) is not None:
            run.report.add(*fix.ends_of_text())
            model = fix.normalizer.model
            waiting = PadOnDemand.of(fix.normalizer.vocabulary.tokenizer)
            growth = None if model is None else Growth.of(model.module)
            if waiting is not None or growth is not None:
                return LateChanges(run, waiting, growth)
    return None


@hookimpl(specname="fixkit_watch_steps")
def fixkit_watch_padding(run: Run) -> StepWatcher | None:
    """Report a pad token that was set for preprocessing, and check the labels made with it."""
    from fixkit.fixes.tokenizer.early_pad import EarlyPad, PaddingCheck
    from fixkit.fixes.tokenizer.missing_pad import pools_by_pad
    from fixkit.fixes.tokenizer.model import describe, find_models
    from fixkit.fixes.tokenizer.vocabulary import find_tokenizer

    with _safety_net(run):
        if (pad := EarlyPad.of(find_tokenizer(run.tokenizer))) is not None:
            run.report.add(pad.finding)
            models = (describe(module, 0) for module in find_models(run.model))
            return PaddingCheck(run, pad, next((m for m in models if m and pools_by_pad(m)), None))
    return None


@hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Give a tokenizer a pad token when a script pads its data before a trainer exists."""
    return {"transformers.tokenization_utils_base": _patch_tokenizers}


def _patch_tokenizers(module: ModuleType) -> None:
    from fixkit.config.load import load_config
    from fixkit.fixes.tokenizer.early_pad import patch_class
    from fixkit.report.terminal import print_findings

    def show(finding: Finding) -> None:  # The script may never start a run.
        if load_config().report.enabled and os.environ.get("LOCAL_RANK", "0") == "0":
            print_findings([finding], title="fixkit")

    patch_class(module.PreTrainedTokenizerBase, load_config, show)


def _fix_of(run: Run) -> RunFix | None:
    from fixkit.fixes.tokenizer.in_run import RunFix
    from fixkit.fixes.tokenizer.vocabulary import find_tokenizer

    return None if find_tokenizer(run.tokenizer) is None else RunFix(run, run.model)


def _safety_net(run: Run) -> AbstractContextManager[object]:
    return safety_net(run.report.add, "tokenizer", "the tokenizer's checks")
