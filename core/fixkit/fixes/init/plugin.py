"""Hooks of the init fix. This is an entry module, so torch is imported only inside them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from fixkit.hookspecs import hookimpl

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.fixes.init.rules import Rules
    from fixkit.report.finding import Finding
    from fixkit.run import Run


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``init``."""
    from fixkit.fixes.init.config import InitConfig

    return {"init": InitConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Make the patches of torch follow this run's config, for its models."""
    from fixkit.fixes.init.rules import Rules, remember

    remember(run.model, Rules.of(run.config))


@hookimpl
def fixkit_load_weights(run: Run) -> None:
    """Load ``init.weights`` once, repair what other loads left, and stop a model with no values."""
    if "init" in run.called_again:  # The adapter cannot tell yet whether this model is trained.
        return
    from fixkit.fixes.init.prepare import net_unless_loading, prepare_model

    with net_unless_loading(run):
        prepare_model(run)


@hookimpl
def fixkit_watch_steps(run: Run) -> None:
    """Stop a run whose weights were not loaded. Any checkpoint has been read by now."""
    from fixkit.fixes.init.prepare import check_before_training, net_unless_loading
    from fixkit.steps import stopping

    if run.config.init.enabled:
        with stopping(run.report, "init"), net_unless_loading(run):
            check_before_training(run)


@hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Make ``load_state_dict`` work on the meta device, and see which keys a load leaves out."""
    return {"torch": _patch_torch, "transformers.modeling_utils": _patch_transformers}


def _patch_torch(torch: ModuleType) -> None:
    from fixkit.fixes.init import torch_patches, unmatched

    torch_patches.install(_default_rules)
    unmatched.report_first_uses(_add_to_last_report)


def _add_to_last_report(finding: Finding) -> None:
    from fixkit.session import Session

    Session.continuing().report.add(finding)


def _patch_transformers(modeling_utils: ModuleType) -> None:
    from fixkit.fixes.init import from_pretrained

    from_pretrained.install(modeling_utils, _default_rules)


def _default_rules() -> Rules:
    from fixkit.config.load import load_config
    from fixkit.fixes.init.rules import Rules

    return Rules.of(load_config())
