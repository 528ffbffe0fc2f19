"""Keeps the import paths of earlier releases working, for programs and for pickles.

``MOVED`` has each public name, and each class inside a pickled public object, by its old module.
A value is the module that has the name now, or ``module:name`` if it was renamed too.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _to(module: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, module)


MOVED: dict[str, dict[str, str]] = {
    "adapting.collators": _to("adapting", "without_guard"),
    "adapting.facts": _to("adapting", "holds", "on_meta", "rereading_if_cast"),
    "adapting.overrides": _to("adapting.patching", "Overrides", "_blank"),
    "adapting.parts": _to("adapting", "Parts"),
    "adapting.tokenizers": _to("adapting", "tokenizer_of"),
    "adapting.wrapping": _to("adapting", "Method", "Wrapped", "is_spawning"),
    "cli": _to("commands.cli", "app", "main"),
    "collate.collator": _to("fixes.collate.collator", "Collator"),
    "collate.config": _to("fixes.collate.config", "CollateConfig"),
    "collate.eos": {"Finder": "fixes.collate.labels.eos:MaskedEosFinder"},
    "collate.facts": {"Facts": "fixes.collate.model_info:ModelInfo"},
    "collate.guard": {
        "Guard": "fixes.collate.guard",
        "_Once": "fixes.collate.reporting:NotifyOnce",
    },
    "collate.notices": {"Notices": "fixes.collate.reporting:Reporter"},
    "collate.packing.batch": {"PerRow": "fixes.collate.packing.batch"},
    "collate.packing.isolation": {
        "Isolation": "fixes.collate.packing.layout",
        "Way": "fixes.collate.packing.layout:PackingMethod",
    },
    "collate.probe": {"Tolerance": "fixes.collate.probe:PaddingSupport"},
    "collate.retry": {"Retry": "fixes.collate.pickle_compat:Retired"},
    "collate.tally": {
        "Counts": "fixes.collate.truncation",
        "Tally": "fixes.collate.truncation:SampleCounter",
    },
    "collate.targets": {"TargetSearch": "fixes.collate.labels.empty:LabelTokenCheck"},
    "collate.text.encoder": {"Encoder": "fixes.collate.chat.encode"},
    "collate.text.rows": {"TextBatch": "fixes.collate.chat.batch"},
    "collate.text.stops": {"Stops": "fixes.collate.chat.encode:StopTokens"},
    "collate.text.template": {"Template": "common.chat_template:TurnFormat"},
    "config.sources": _to("config.load", "find_config_file", "load_config"),
    "findings": _to("report.finding", "Finding", "Notify", "Status"),
    "health.config": _to("fixes.health.config", "HealthConfig"),
    "init.config": _to("fixes.init.config", "InitConfig"),
    "init.load": _to("fixes.init.load", "load_weights"),
    "loss.config": _to("fixes.loss.config", "LossConfig"),
    "loss.functions": _to(
        "fixes.loss.functional", "linear_cross_entropy", "linear_kl_div", "linear_log_probs"
    ),
    "origin": {"Origin": "common.loss_graph:CrossEntropyInfo"},
    "precision.config": _to("fixes.precision.config", "PrecisionConfig"),
    "precision.upcast": _to("fixes.precision.upcast", "upcast_trainable"),
    "relay": _to("report.workers", "Relay"),
    "report": _to("report.report", "FORMAT_VERSION", "Report"),
    "tokenizer.config": _to("fixes.tokenizer.config", "TokenizerConfig"),
    "tokenizer.normalize": _to("fixes.tokenizer.normalize", "normalize_tokenizer"),
}
_STILL_THERE = ("adapting", "config", "report")


def moved_name(module: str, name: str) -> Any:
    """Return what ``name`` of the old ``module`` is now. It imports the new module."""
    target = MOVED.get(module.removeprefix("fixkit."), {}).get(name)
    if target is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, new_name = target.partition(":")
    return getattr(import_module(f"fixkit.{home}"), new_name or name)


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return moved_name(self.__name__, name)


def add_old_modules(package: str) -> None:
    """Make the old modules under ``package`` importable. Its ``__init__`` calls this."""
    prefix = f"{package}."
    old = (f"fixkit.{path}" for path in MOVED)
    below = (path.removeprefix(prefix) for path in old if path.startswith(prefix))
    for child in dict.fromkeys(rest.partition(".")[0] for rest in below):
        name = prefix + child
        if name.removeprefix("fixkit.") not in _STILL_THERE:
            module = sys.modules[name] = _OldModule(name)
            module.__spec__ = ModuleSpec(name, None)
            setattr(sys.modules[package], child, module)
            add_old_modules(name)
