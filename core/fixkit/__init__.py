"""Fixes for the five failures that cost language-model fine-tuners days.

Names load on first use, so importing fixkit imports no torch and changes nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fixkit._moved import add_old_modules

if TYPE_CHECKING:
    from fixkit.commands.run.in_process import enable as enable
    from fixkit.config.load import find_config_file as find_config_file
    from fixkit.config.load import load_config as load_config
    from fixkit.config.schema import Config as Config
    from fixkit.config.section import Section as Section
    from fixkit.errors import ConfigError as ConfigError
    from fixkit.errors import FixkitError as FixkitError
    from fixkit.fixes.collate.collator import Collator as Collator
    from fixkit.fixes.init.load import load_weights as load_weights
    from fixkit.fixes.loss.functional import linear_cross_entropy as linear_cross_entropy
    from fixkit.fixes.loss.functional import linear_kl_div as linear_kl_div
    from fixkit.fixes.loss.functional import linear_log_probs as linear_log_probs
    from fixkit.fixes.precision.upcast import upcast_trainable as upcast_trainable
    from fixkit.fixes.tokenizer.normalize import normalize_tokenizer as normalize_tokenizer
    from fixkit.hookspecs import hookimpl as hookimpl
    from fixkit.report.finding import Finding as Finding
    from fixkit.report.policy import Policy as Policy
    from fixkit.report.report import Report as Report
    from fixkit.run import Run as Run
    from fixkit.session import Session as Session
    from fixkit.session import apply as apply
    from fixkit.steps import Microbatch as Microbatch
    from fixkit.steps import Steps as Steps
    from fixkit.steps import StepWatcher as StepWatcher

__version__ = "0.1.0"

add_old_modules(__name__)

_HOMES = {
    "Collator": "fixes.collate.collator",
    "Config": "config.schema",
    "ConfigError": "errors",
    "Finding": "report.finding",
    "FixkitError": "errors",
    "Microbatch": "steps",
    "Policy": "report.policy",
    "Report": "report.report",
    "Run": "run",
    "Section": "config.section",
    "Session": "session",
    "StepWatcher": "steps",
    "Steps": "steps",
    "apply": "session",
    "enable": "commands.run.in_process",
    "find_config_file": "config.load",
    "hookimpl": "hookspecs",
    "linear_cross_entropy": "fixes.loss.functional",
    "linear_kl_div": "fixes.loss.functional",
    "linear_log_probs": "fixes.loss.functional",
    "load_config": "config.load",
    "load_weights": "fixes.init.load",
    "normalize_tokenizer": "fixes.tokenizer.normalize",
    "upcast_trainable": "fixes.precision.upcast",
}


def load_ipython_extension(shell: object) -> None:
    """``%load_ext fixkit`` calls ``fixkit.enable()``."""
    import_module(f"fixkit.{_HOMES['enable']}").enable()


if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fixkit' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"fixkit.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
