"""Fixes for the five failures that cost language-model fine-tuners days.

Names load on first use, so importing fixkit imports no torch and changes nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fixkit.collate.collator import Collator as Collator
    from fixkit.config.schema import Config as Config
    from fixkit.config.section import Section as Section
    from fixkit.config.sources import find_config_file as find_config_file
    from fixkit.config.sources import load_config as load_config
    from fixkit.errors import ConfigError as ConfigError
    from fixkit.errors import FixkitError as FixkitError
    from fixkit.findings import Finding as Finding
    from fixkit.hookspecs import hookimpl as hookimpl
    from fixkit.init.load import load_weights as load_weights
    from fixkit.loss.functions import linear_cross_entropy as linear_cross_entropy
    from fixkit.loss.functions import linear_kl_div as linear_kl_div
    from fixkit.loss.functions import linear_log_probs as linear_log_probs
    from fixkit.precision.upcast import upcast_trainable as upcast_trainable
    from fixkit.report import Report as Report
    from fixkit.run import Run as Run
    from fixkit.session import Session as Session
    from fixkit.session import apply as apply
    from fixkit.steps import Microbatch as Microbatch
    from fixkit.steps import Steps as Steps
    from fixkit.steps import StepWatcher as StepWatcher
    from fixkit.tokenizer.normalize import normalize_tokenizer as normalize_tokenizer

__version__ = "0.1.0"

_HOMES = {
    "Collator": "collate.collator",
    "Config": "config.schema",
    "ConfigError": "errors",
    "Finding": "findings",
    "FixkitError": "errors",
    "Microbatch": "steps",
    "Report": "report",
    "Run": "run",
    "Section": "config.section",
    "Session": "session",
    "StepWatcher": "steps",
    "Steps": "steps",
    "apply": "session",
    "find_config_file": "config.sources",
    "hookimpl": "hookspecs",
    "linear_cross_entropy": "loss.functions",
    "linear_kl_div": "loss.functions",
    "linear_log_probs": "loss.functions",
    "load_config": "config.sources",
    "load_weights": "init.load",
    "normalize_tokenizer": "tokenizer.normalize",
    "upcast_trainable": "precision.upcast",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fixkit' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"fixkit.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
