"""Hooks of the checkpoint fix. This is an entry module, so torch is imported only inside them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fixkit.faults import safety_net
from fixkit.hookspecs import hookimpl
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from torch import nn

    from fixkit.common.conversion import FindConversions
    from fixkit.config.section import Section
    from fixkit.fixes.checkpoint.checks import Checkpoint
    from fixkit.run import Run

_checked: weakref.WeakKeyDictionary[nn.Module, set[bool]] = weakref.WeakKeyDictionary()
"""For each model, whether a state dict, and whether a folder, was checked since training began."""


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``checkpoint``."""
    from fixkit.fixes.checkpoint.config import CheckpointConfig

    return {"checkpoint": CheckpointConfig}


@hookimpl
def fixkit_watch_steps(run: Run) -> None:
    """Have the next save checked, and give the fix its row."""
    _checked.pop(run.model, None)
    if not any(finding.fix == "checkpoint" for finding in run.report.findings):
        enabled = run.config.checkpoint.enabled
        seen = "No save or resume has been seen." if enabled else "Turned off in the config."
        run.report.add(Finding("checkpoint", "not_needed", seen, setting="checkpoint"))


@hookimpl
def fixkit_plan_save(run: Run, writer: str) -> None:
    """Say whether the saves will succeed, and hold every tensor that is trained or new."""
    from fixkit.fixes.checkpoint import checks

    if run.config.checkpoint.enabled:
        with safety_net(run.report.add, "checkpoint", "the check of what will be saved"):
            run.report.add(*checks.before_training(run, writer, _find_conversions()))


@hookimpl
def fixkit_retry_save(
    run: Run, error: Exception, state_dict: Mapping[str, Any] | None, save: Callable[[Any], object]
) -> bool | None:
    """Save again with copies of the tied tensors, if those are what the save failed on."""
    from fixkit.common.modules import has_shards
    from fixkit.fixes.checkpoint import tied

    settings = run.config.checkpoint
    if not (settings.enabled and settings.copy_tied and tied.is_about_ties(error)):
        return None
    if has_shards(run.model):  # Other ranks may take part in the save.
        return None
    with safety_net(run.report.add, "checkpoint", "a second try at the save"):
        state = run.model.state_dict() if state_dict is None else state_dict
        change = tied.rescue(tied.tied_names(state) or ["views of one tensor"])
        if (finding := run.policy.decide(change, tied.WOULD)) is change:
            save(tied.untied(state))
        run.report.add(finding)
        return finding is change or None
    return None


@hookimpl
def fixkit_check_saved(run: Run, checkpoint: Checkpoint) -> None:
    """Check the first checkpoint's keys, and at each save whether an adapter will load."""
    from fixkit.fixes.checkpoint import checks, contents

    if not _looks(run):
        return
    with safety_net(run.report.add, "checkpoint", "the check of the saved checkpoint"):
        done, is_state = _checked.setdefault(run.model, set()), isinstance(checkpoint, Mapping)
        if is_state not in done:
            done.add(is_state)
            run.report.add(*checks.after_save(run, checkpoint, _find_conversions()))
        if not isinstance(checkpoint, Mapping) and contents.is_adapter(checkpoint, run.model):
            run.report.add(*checks.resized(run), *checks.unloaded(run, checkpoint))


@hookimpl
def fixkit_check_restored(run: Run, checkpoint: Checkpoint) -> None:
    """Compare the model with the checkpoint that was just loaded back into it."""
    from fixkit.fixes.checkpoint import checks

    if _looks(run):
        with safety_net(run.report.add, "checkpoint", "the check of the resumed weights"):
            run.report.add(*checks.after_resume(run, checkpoint, _find_conversions()))


@hookimpl
def fixkit_explain_error(run: Run, error: BaseException) -> Finding | None:
    """Name the tied tensors that a save has failed on."""
    from fixkit.fixes.checkpoint import tied

    if not (run.config.checkpoint.enabled and tied.is_about_ties(error)):
        return None
    ties = tied.tied_names(dict(run.model.named_parameters(remove_duplicate=False)))
    return tied.explanation(ties) if ties else None


def _looks(run: Run) -> bool:
    """Only the first rank is sure to have the files, and it needs nothing of the others."""
    from fixkit.common.distributed import get_rank

    return bool(run.config.checkpoint.enabled) and run.rank == get_rank() == 0


def _find_conversions() -> FindConversions:
    from fixkit.plugins import find_plugins

    find: FindConversions = find_plugins()[0].hook.fixkit_convert_weights
    return find
