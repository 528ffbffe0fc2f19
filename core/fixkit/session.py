"""``fixkit.apply``, and the session through which adapters call the hooks."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from fixkit.adapting.facts import holds
from fixkit.config.sources import ConfigSource, load_config
from fixkit.errors import FixkitError
from fixkit.findings import Finding
from fixkit.launch.seen import mark_seen
from fixkit.manager import load_plugins
from fixkit.report import Report
from fixkit.run import Run
from fixkit.steps import Steps, stopping

_MODEL_HOOKS = {
    "init": "fixkit_load_weights",
    "tokenizer": "fixkit_normalize_tokenizer",
    "precision": "fixkit_set_precision",
    "loss": "fixkit_chunk_loss",
}

_sessions: weakref.WeakKeyDictionary[object, Session] = weakref.WeakKeyDictionary()


class Session:
    """One config and one report, shared by a model and the trainer that holds it.

    Attributes:
        config: The settings in force.
        report: The findings so far.
        tokenizer: The tokenizer that the user passed to ``apply``, if any.
        plugins: The pluggy manager.
    """

    def __init__(self, config: ConfigSource = None) -> None:
        self.config = load_config(config)
        self.report = Report(self.config.report)
        self.tokenizer: Any = None
        self.plugins = load_plugins()

    @staticmethod
    def of(target: object) -> Session | None:
        """Return the session that a model or trainer, or the model inside it, already has."""
        return next((_sessions[known] for known in _stand_ins(target) if known in _sessions), None)

    def adopt(self, target: object) -> None:
        """Make this the session of a model or trainer."""
        _sessions[target] = self
        mark_seen()

    def describe(self, model: nn.Module, **facts: Any) -> Run:
        """Return the ``Run`` of ``model``. ``facts`` are the other fields that the caller knows."""
        if self.tokenizer is not None:
            facts["tokenizer"] = self.tokenizer
        facts = {**facts, **_sharding_in_place(model)}
        model = _unwrapped(model)
        facts["companions"] = [
            (name, other)
            for name, wrapped in facts.get("companions", ())
            if id(other := _unwrapped(wrapped)) not in map(id, model.modules())
            and next(other.parameters(), None) is not None  # Not a loss function or a metric.
        ]
        return Run(model=model, config=self.config, report=self.report, **facts)

    def fix(self, run: Run, *fixes: str) -> None:
        """Call the hooks of the named fixes, or else of init, tokenizer, precision and loss.

        The loss fix is the last before the model runs. So with it come ``fixkit_fix_model`` and
        the companions: each that has no session of its own gets the loss fix too, and the
        precision fix if an optimizer holds it.
        """
        mark_seen()
        with stopping(self.report, "config"):
            self.plugins.hook.fixkit_validate(run=run)
        for fix in fixes or _MODEL_HOOKS:
            if self._enabled(run, fix):
                with stopping(self.report, fix):
                    getattr(self.plugins.hook, _MODEL_HOOKS[fix])(run=run)
        self.adopt(run.model)
        if not fixes or "loss" in fixes:
            with stopping(self.report, "plugins"):
                self.plugins.hook.fixkit_fix_model(run=run)
            self._fix_companions(run)

    def wrap_loader(self, run: Run, loader: object, *, training: bool = False) -> None:
        """Call the collate hook, and give its result to ``loader`` as its ``collate_fn``.

        ``training`` says that the model will be trained on this loader's batches.
        """
        if not self._enabled(run, "collate"):
            return
        if not isinstance(loader, DataLoader):
            seen = f"The batches come from a {type(loader).__name__}, which is not a DataLoader."
            run.report.add(Finding("collate", "warning", seen, "They are not checked.", "collate"))
        elif loader.batch_sampler is None:
            run.report.add(Finding("collate", "not_needed", "The data set makes its own batches."))
        else:
            run = dataclasses.replace(run, train_data=loader.dataset) if training else run
            with stopping(self.report, "collate"):
                wrapped = self.plugins.hook.fixkit_wrap_collator(
                    run=run, collate_fn=loader.collate_fn
                )
            loader.collate_fn = loader.collate_fn if wrapped is None else wrapped

    def watch_steps(self, run: Run) -> Steps:
        """Call the hooks that follow training, as it starts. The result does not pickle."""
        with stopping(self.report, "config"):
            watchers = self.plugins.hook.fixkit_watch_steps(run=run)
        if self._enabled(run, "health"):
            with stopping(self.report, "health"):
                watchers += self.plugins.hook.fixkit_check_health(run=run)
        return Steps(watchers, self.report)

    def __getstate__(self) -> dict[str, Any]:
        # A trainer can be pickled for another process; a manager that holds modules cannot.
        return {**self.__dict__, "plugins": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, plugins=load_plugins())

    def _fix_companions(self, run: Run) -> None:
        for name, model in run.companions:
            if Session.of(model) in (None, self):
                trained = any(holds(optimizer, model) for optimizer in run.optimizers)
                other = dataclasses.replace(
                    run, model=model, name=name, companions=(), tokenizer=None
                )
                self.fix(other, *["precision"] if trained else [], "loss")

    def _enabled(self, run: Run, fix: str) -> bool:
        enabled: bool = getattr(run.config, fix).enabled
        if not enabled:
            run.report.add(Finding(fix, "not_needed", "Turned off in the config.", setting=fix))
        return enabled


def apply(target: object, config: ConfigSource = None, *, tokenizer: Any = None) -> Report:
    """Turn the fixes on for a model or a trainer. Applying twice equals applying once.

    Args:
        target: An ``nn.Module``, or a trainer that an installed adapter knows.
        config: A ``Config``, a mapping or a path. By default the config that the target, or its
            model, was given before; failing that, the one that ``load_config`` finds.
        tokenizer: The model's tokenizer, where the target does not hold one.

    Returns:
        The report, which goes on collecting findings while the run lasts.
    """
    config = None if config is None else load_config(config)
    session = Session.of(target) or Session(config)
    before = session.config, session.tokenizer
    if config is not None:
        session.config = config
    if tokenizer is not None:
        session.tokenizer = tokenizer
    session.report.settings = session.config.report
    try:
        _adapt(target, session)
    except FixkitError:
        session.config, session.tokenizer = before
        raise
    return session.report


def _adapt(target: object, session: Session) -> None:
    if session.plugins.hook.fixkit_adapt(target=target, session=session):
        session.adopt(target)
    elif isinstance(target, nn.Module):
        session.fix(session.describe(target))
        seen = "A module has no data loader."
        session.report.add(
            Finding("collate", "not_needed", seen, "See fixkit.Collator.", "collate")
        )
        session.report.publish()
    else:
        kind = type(target)
        raise FixkitError(
            f"fixkit.apply has no adapter for {kind.__module__}.{kind.__qualname__}. "
            "Pass a torch.nn.Module, a transformers or Lightning Trainer, or a LudwigModel. "
            "For Composer, add fixkit_composer.FixKit() to the algorithms."
        )


def _stand_ins(target: object) -> Iterator[object]:
    """Yield the target, its model, and the modules that are that model under a wrapper."""
    if isinstance(target, Hashable):
        yield target
    model = target if isinstance(target, nn.Module) else getattr(target, "model", None)
    if isinstance(model, nn.Module):
        count = len(list(model.parameters()))
        for module in model.modules():
            if module in _sessions and len(list(module.parameters())) == count:
                yield module


def _sharding_in_place(model: nn.Module) -> dict[str, Any]:
    """Return what the model itself shows of how it is spread over ranks."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return {"sharding": "ddp", "wrapped": True}
        if getattr(module, "_is_fsdp_managed_module", False):
            return {"sharding": "fsdp", "wrapped": True}
        if type(module).__name__ == "DeepSpeedEngine":
            return {"sharding": "deepspeed", "wrapped": True}
    return {}


def _unwrapped(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (compiled := model._modules.get("_orig_mod")) is not None:
            model = compiled
        else:
            return model
