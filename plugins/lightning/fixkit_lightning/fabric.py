"""The timetable for a ``Fabric``. Its models, optimizers and loaders can arrive in any order."""

from __future__ import annotations

import atexit
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from fixkit import Finding, FixkitError, Run, Session, Steps
from fixkit.adapting import Method, Parts, Wrapped, on_meta, tokenizer_of
from fixkit_lightning import facts, seams
from fixkit_lightning.choice import Request, choose, deliver


class _Timetable:
    """Follows one ``Fabric`` for as long as it lives, and into the processes that it launches."""

    def __init__(self, fabric: Any, requests: list[Request]) -> None:
        self.requests = requests
        self._fabric = fabric
        self._parts = Parts()
        self._settled: Session | None = None
        self._steps: Steps | None = None

    def __getstate__(self) -> tuple[Any, list[Request]]:
        return self._fabric, self.requests

    def __setstate__(self, state: tuple[Any, list[Request]]) -> None:
        _Timetable.__init__(self, *state)

    def start(self) -> None:
        fabric, strategy = self._fabric, self._fabric.strategy
        for owner, name, wrapper in (
            (fabric, "setup", self._setup),
            (fabric, "setup_module", self._setup),
            (strategy, "setup_module", self._setup_converted_module),
            (fabric, "setup_optimizers", self._setup_optimizers),
            (strategy, "process_dataloader", self._process_dataloader),
            (strategy, "load_checkpoint", self._load_checkpoint),
            (fabric, "backward", self._backward),
            (strategy, "optimizer_step", self._optimizer_step),
        ):
            Wrapped(owner, name, wrapper, travels=True)

    def catch_up(self, model: nn.Module) -> None:
        self._parts.add([model])
        self._parts.set_up.add(model)
        self._fix(model, "tokenizer", "loss")
        seen = "fixkit met this Fabric only after its first model was set up."
        for fix in ("init", "precision", "collate"):
            self._session().report.add(seams.moved(fix, seen, "Call fixkit.apply(fabric) first."))

    def _setup(self, setup: Method, /, module: Any, *args: Any, **kwargs: Any) -> Any:
        model = getattr(module, "_orig_mod", module)  # Under torch.compile.
        self._meet(model, *args)
        strategy, from_meta = self._fabric.strategy, on_meta(model)
        if facts.sharding_of(strategy) == "fsdp":  # The ranks must take the same path.
            from_meta = strategy.reduce_boolean_decision(from_meta, all=False)
        if from_meta:
            self._parts.from_meta.add(model)
        self._fix(model, "init", "tokenizer", "loss")
        result = setup(module, *args, **kwargs)
        self._parts.set_up.add(model)
        self._fix(model, "init")
        self._wrap_loaders()
        return result

    def _setup_converted_module(self, setup: Method, /, module: nn.Module) -> Any:
        if module in self._parts.all(nn.Module):  # After the cast to 16-true, before DDP or FSDP.
            self._fix(module, "precision")
        return setup(module)

    def _setup_optimizers(self, setup: Method, /, *optimizers: Any) -> Any:
        result = setup(*optimizers)
        self._meet(*optimizers)
        for model in self._parts.trained()[:1]:
            self._fix(model, "init", "tokenizer", "precision", "loss")
        self._wrap_loaders()
        return result

    def _process_dataloader(self, process: Method, /, loader: Any) -> Any:
        loader = process(loader)
        self._parts.add([loader])
        if (model := self._parts.main()) is not None and tokenizer_of(loader) is not None:
            self._fix(model, "tokenizer")
        self._wrap_loaders()
        return loader

    def _load_checkpoint(self, load: Method, /, path: Any, state: Any = None, **kwargs: Any) -> Any:
        remainder = load(path=path, state=state, **kwargs)
        for item in state.values() if isinstance(state, Mapping) else [state]:
            if isinstance(item, nn.Module):
                self._parts.restored.update(item.modules())
        return remainder

    def _backward(self, backward: Method, /, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        steps = self._watched()
        # The loop is the user's, and may accumulate in any way: the gradients stay as they are.
        steps.before_backward(tensor, share=None)
        _guarded(steps, backward, tensor, *args, **kwargs)
        steps.after_backward()

    def _optimizer_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        steps = self._watched()
        result = _guarded(steps, step, *args, **kwargs)
        steps.after_update()
        self._deliver()
        return result

    def _meet(self, *items: object) -> None:
        self._parts.add(items)
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()

    def _fix(self, model: nn.Module, *fixes: str) -> None:
        run = self._describe(model)
        try:
            if wanted := [fix for fix in fixes if self._parts.is_due(fix, run)]:
                self._session().fix(run, *wanted)
        except FixkitError:
            self._deliver()
            raise

    def _wrap_loaders(self) -> None:
        model = self._parts.main()
        run = self._describe(nn.Module() if model is None else model)
        for loader in self._parts.all(DataLoader):
            self._session().wrap_loader(run, loader)

    def _watched(self) -> Steps:
        if self._steps is not None:
            return self._steps
        session, model = self._session(), self._parts.main()
        if model is None:
            seen = "No model has gone through this Fabric's setup since fixkit was applied."
            done = "Call fixkit.apply(fabric) before that."
            for fix in ("init", "tokenizer", "precision", "loss", "health"):
                session.report.add(Finding(fix, "warning", seen, done, fix))
        steps = session.watch_steps(self._describe(model)) if model is not None else None
        self._steps = steps or Steps([], session.report)
        return self._steps

    def _session(self) -> Session:
        """Return the session, which is settled when the first model arrives."""
        if self._settled is not None:
            return self._settled
        model = self._parts.main()
        session = choose(self.requests, Session.of(self._fabric if model is None else model))
        session.adopt(self._fabric)
        if model is not None:
            self._settled = session
            if self._fabric.global_rank == 0:  # For a loop that takes no step.
                atexit.register(_publish, session, self.requests)
        return session

    def _describe(self, model: nn.Module) -> Run:
        """Return the run of ``model``. Beside one that is trained, any other is a teacher."""
        parts, strategy = self._parts, self._fabric.strategy
        trained = parts.trained()
        teachers = [other for other in parts.all(nn.Module) if other not in trained]
        known = facts.of_strategy(strategy, strategy.precision)
        wrapped = model in parts.set_up and known["sharding"] != "none"
        return self._session().describe(
            model,
            name="teacher" if trained and model not in trained else "",
            companions=[("teacher", other) for other in teachers if model in trained],
            training=True if model in trained else None,
            optimizers=parts.optimizers_of(model),
            tokenizer=parts.tokenizer(model),
            wrapped=wrapped,
            materializes=known["sharding"] == "fsdp" and not wrapped,
            resuming=model in parts.restored,
            **known,
        )

    def _deliver(self) -> None:
        if self._fabric.local_rank == 0:
            deliver(self._session(), self.requests)


def attach(fabric: Any, requests: list[Request]) -> _Timetable:
    """Put the timetable in place, if it is not. These requests go before earlier ones."""
    timetable = _timetable_of(fabric)
    if timetable is None:
        timetable = _Timetable(fabric, [])
        timetable.start()
    known = [request.session for request in timetable.requests]
    timetable.requests[:0] = [request for request in requests if request.session not in known]
    return timetable


def attach_late(fabric: Any, request: Request, module: Any) -> None:
    """Attach after the first ``setup``, if the entry point could not before it."""
    if _timetable_of(fabric) is None:
        attach(fabric, [request]).catch_up(module.module)


def _timetable_of(fabric: Any) -> _Timetable | None:
    wrapper = getattr(vars(fabric).get("setup"), "wrapper", None)
    timetable = getattr(wrapper, "__self__", None)
    return timetable if isinstance(timetable, _Timetable) else None


def _publish(session: Session, requests: list[Request]) -> None:
    session.report.publish()
    deliver(session, requests)


def _guarded(steps: Steps, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except BaseException as error:
        steps.on_error(error)
        raise
