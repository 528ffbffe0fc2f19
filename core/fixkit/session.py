"""``fixkit.apply``, and the session through which adapters call the hooks."""

from __future__ import annotations

import atexit
import dataclasses
import importlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any, ClassVar

from torch import nn
from torch.utils.data import DataLoader

from fixkit.common.modules import is_fsdp_managed, unwrap_model
from fixkit.common.optimizers import holds
from fixkit.common.run_marker import mark_seen
from fixkit.config.load import ConfigSource, read_config
from fixkit.config.schema import Config, with_defaults
from fixkit.errors import FixkitError
from fixkit.explaining import explain
from fixkit.faults import safety_net
from fixkit.plugins import config_sections, load_plugins
from fixkit.report.finding import Finding
from fixkit.report.policy import Policy
from fixkit.report.report import Report
from fixkit.run import Run
from fixkit.stages import COLLATE, HEALTH, LOSS, MODEL_STAGES, PRECISION, STAGES, stage_index
from fixkit.steps import Steps, stopping

_sessions: weakref.WeakKeyDictionary[object, Session] = weakref.WeakKeyDictionary()


class Session:
    """One config and one report, shared by a model and the trainer that holds it.

    Args:
        config: A ``Config``, a mapping or a path. By default, the one that ``load_config`` finds.
        plugins: Modules or objects with hooks, for this session alone. ``config`` may set their
            sections.

    Attributes:
        config_given: Whether the config was passed or assigned, and not found.
        report: The findings so far.
        tokenizer: The tokenizer that the user passed to ``apply``, if any.
        plugins: The pluggy manager.
    """

    _config: Config
    _newest_report: ClassVar[Report | None] = None

    def __init__(self, config: ConfigSource = None, *, plugins: Iterable[object] = ()) -> None:
        self._extra_plugins = list(plugins)
        self.plugins = load_plugins(self._extra_plugins)
        self.report = Report()
        self.tokenizer: Any = None
        self.config = config

    @property
    def config(self) -> Config:
        """The settings in force. What is assigned is read like the constructor's argument."""
        self._config = with_defaults(self._config, self.plugins)
        return self._config

    @config.setter
    def config(self, source: ConfigSource) -> None:
        self._config = read_config(source, self.plugins)
        self.config_given = source is not None
        self.report.settings = self._config.report
        self.report.policy = Policy.of(self._config)

    @staticmethod
    def of(target: object) -> Session | None:
        """Return the session that a model or trainer, or the model inside it, already has."""
        return next((_sessions[known] for known in _aliases(target) if known in _sessions), None)

    @staticmethod
    def continuing() -> Session:
        """Return a session that adds to the newest report, whose model may be gone by now."""
        report = Session._newest_report
        session = next((s for s in _sessions.values() if s.report is report), None) or Session()
        session.report = report or session.report
        return session

    def adopt(self, target: object) -> None:
        """Make this the session of a model or trainer."""
        _sessions[target], Session._newest_report = self, self.report
        mark_seen()

    def describe(self, model: nn.Module, **facts: Any) -> Run:
        """Return the ``Run`` of ``model``. ``facts`` are the other fields that the caller knows."""
        if self.tokenizer is not None:
            facts["tokenizer"] = self.tokenizer
        facts = {**facts, **_sharding_in_place(model)}
        model = unwrap_model(model)
        facts["companions"] = [
            (name, other)
            for name, wrapped in facts.get("companions", ())
            if id(other := unwrap_model(wrapped)) not in map(id, model.modules())
            and next(other.parameters(), None) is not None  # Not a loss function or a metric.
        ]
        return Run(model=model, config=self.config, report=self.report, **facts)

    def fix(self, run: Run, *fixes: str) -> None:
        """Call the hooks of the named stages, or of all that change the model, in their order.

        With the last stage before the model runs come ``fixkit_fix_model`` and the companions:
        each that has no session of its own gets that stage too, and its precision is set if an
        optimizer holds it.
        """
        mark_seen()
        stages = sorted(fixes or MODEL_STAGES, key=stage_index)
        with self._calling("config"):
            self.plugins.hook.fixkit_validate(run=run)
        for stage in stages:
            self._call(stage, run)
        self.adopt(run.model)
        if LOSS in stages:
            with self._calling("plugins"):
                self.plugins.hook.fixkit_fix_model(run=run)
            self._fix_companions(run)

    def wrap_loader(
        self, run: Run, loader: object, *, training: bool = False, runs_apart: bool = False
    ) -> None:
        """Call ``fixkit_wrap_collator``, and give its result to ``loader`` as its ``collate_fn``.

        ``training`` says that the model will be trained on this loader's batches. ``runs_apart``
        says that whatever reads them can handle a ``SplitBatch``.
        """
        if not self._hook(COLLATE, run).get_hookimpls():
            return
        if not (isinstance(loader, DataLoader) or run.config.collate.enabled):
            return
        if not isinstance(loader, DataLoader):
            seen = f"The batches come from a {type(loader).__name__}, which is not a DataLoader."
            run.report.add(Finding(COLLATE, "warning", seen, "They are not checked.", COLLATE))
        elif loader.batch_sampler is None:
            run.report.add(Finding(COLLATE, "not_needed", "The data set makes its own batches."))
        else:
            data = loader.dataset if training else run.train_data
            run = dataclasses.replace(run, train_data=data, runs_apart=runs_apart)
            wrapped = self._call(COLLATE, run, collate_fn=loader.collate_fn)
            loader.collate_fn = loader.collate_fn if wrapped is None else wrapped

    def watch_steps(self, run: Run) -> Steps:
        """Call the hooks that follow training, as it starts. The result does not pickle."""
        watchers = []
        with self._calling("config"):
            watchers = self.plugins.hook.fixkit_watch_steps(run=run)
        watchers = [*watchers, *(self._call(HEALTH, run) or ())]
        return Steps(watchers, self.report, lambda error: self.explain(error, lambda: run))

    def explain(self, error: BaseException, describe: Callable[[], Run]) -> None:
        """Call ``fixkit_explain_error`` for an error that is leaving the run. It never raises.

        ``describe`` returns the run, and may fail on one that is half built. ``Steps.on_error``
        calls this too; an error is explained once.
        """
        explain(self.plugins, error, describe)

    def __getstate__(self) -> dict[str, Any]:
        # A trainer can be pickled for another process; a module, and so a manager, cannot.
        extra = [p.__name__ if isinstance(p, ModuleType) else p for p in self._extra_plugins]
        return {**vars(self), "plugins": None, "_extra_plugins": extra}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "config" in state:  # Pickle format 1.
            config = state.pop("config")
            state = {**state, "_config": config, "config_given": config != Config()}
        stored = state.get("_extra_plugins", ())
        extra = [importlib.import_module(p) if isinstance(p, str) else p for p in stored]
        vars(self).update(state, _extra_plugins=extra, plugins=load_plugins(extra))

    def _call(self, stage: str, run: Run, **arguments: Any) -> Any:
        with self._calling(stage):
            return self._hook(stage, run)(run=run, **arguments)
        return None

    @contextmanager
    def _calling(self, fix: str) -> Iterator[None]:
        """Record a hook's stop. Under ``observe`` hooks only look, so no fault ends the run."""
        net = safety_net(self.report.add, fix, f"the checks of {fix}")
        with stopping(self.report, fix), net if self.report.policy.observes else nullcontext():
            yield

    def _hook(self, stage: str, run: Run) -> Any:
        """Return a stage's hook without the plugins that have all their sections turned off."""
        hook = getattr(self.plugins.hook, STAGES[stage])
        sections = config_sections(self.plugins)
        turned_off = []
        for impl in hook.get_hookimpls():
            names = [name for name, (owner, _) in sections.items() if owner is impl.plugin]
            if names and all(_is_turned_off(run, name) for name in names):
                turned_off.append(impl.plugin)
                seen = "Turned off in the config."
                run.report.add(*(Finding(name, "not_needed", seen, setting=name) for name in names))
        return self.plugins.subset_hook_caller(hook.name, turned_off)

    def _fix_companions(self, run: Run) -> None:
        for name, model in run.companions:
            if Session.of(model) in (None, self):
                trained = any(holds(optimizer, model) for optimizer in run.optimizers)
                other = dataclasses.replace(
                    run, model=model, name=name, companions=(), tokenizer=None
                )
                self.fix(other, *[PRECISION] if trained else [], LOSS)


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
    known = Session.of(target)
    session = known or Session(config)
    before = session.config, session.config_given, session.tokenizer
    if known and config is not None:
        session.config = config
    if tokenizer is not None:
        session.tokenizer = tokenizer
    try:
        _adapt(target, session)
    except FixkitError:
        session.config, session.config_given, session.tokenizer = before
        raise
    return session.report


def _adapt(target: object, session: Session) -> None:
    if session.plugins.hook.fixkit_adapt(target=target, session=session):
        session.adopt(target)
    elif isinstance(target, nn.Module):
        session.fix(session.describe(target))
        seen = "A module has no data loader."
        session.report.add(Finding(COLLATE, "not_needed", seen, "See fixkit.Collator.", COLLATE))
        session.report.publish()
        _summarize_at_exit(session.report)
    else:
        kind = type(target)
        raise FixkitError(
            f"fixkit.apply has no adapter for {kind.__module__}.{kind.__qualname__}. "
            "Pass a torch.nn.Module, a transformers or Lightning Trainer, or a LudwigModel. "
            "For Composer, add fixkit_composer.FixKit() to the algorithms."
        )


def _summarize_at_exit(report: Report) -> None:
    """Nothing says when a bare module's training ends. Only the newest one gets a summary."""
    atexit.unregister(_close_report)
    atexit.register(_close_report, report)


def _close_report(report: Report) -> None:
    report.close()


def _is_turned_off(run: Run, section: str) -> bool:
    return not getattr(getattr(run.config, section, None), "enabled", True)


def _aliases(target: object) -> Iterator[object]:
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
        if is_fsdp_managed(module):
            return {"sharding": "fsdp", "wrapped": True}
        if type(module).__name__ == "DeepSpeedEngine":
            return {"sharding": "deepspeed", "wrapped": True}
    return {}
