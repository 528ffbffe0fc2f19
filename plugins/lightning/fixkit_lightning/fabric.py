"""Event handlers for a ``Fabric``, which can set up models, optimizers and loaders in any order."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from fixkit import Finding, FixkitError, Run, Session, Steps
from fixkit.adapting import (
    Method,
    Parts,
    Passes,
    Wrapped,
    is_trainable,
    on_meta,
    postpone,
    tokenizer_of,
    unwrap_model,
)
from fixkit_lightning import describe, private_api
from fixkit_lightning.choice import Request, choose, is_among, share_findings

_STAGES = ("init", "tokenizer", "precision", "loss")


class FabricHooks:
    """Follows one ``Fabric`` for as long as it lives, and into the processes that it launches."""

    def __init__(self, fabric: Any, requests: list[Request]) -> None:
        self.requests = requests
        self._fabric = fabric
        self._parts, self._passes = Parts(), Passes()
        self._chosen: Session | None = None
        self._steps: Steps | None = None
        self._can_weigh = False
        self._early_loaders: list[Wrapped] = []

    def __getstate__(self) -> tuple[Any, list[Request]]:
        return self._fabric, self.requests

    def __setstate__(self, state: tuple[Any, list[Request]]) -> None:
        FabricHooks.__init__(self, *state)

    def install(self) -> None:
        """Wrap the methods of the fabric and its strategy."""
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
        """Do what can still be done for a model that was set up before ``install``."""
        self._parts.add([model])
        self._parts.set_up.add(model)
        self._fix(model, *_STAGES, waiting=["init", "precision"])
        seen = "fixkit was attached to this Fabric only after its first model was set up."
        done = "Call fixkit.apply(fabric) first."
        for fix in ("init", "precision", "collate"):
            self._session().report.add(private_api.warning(fix, "attached late", seen, done))

    def _setup(self, setup: Method, /, module: Any, *args: Any, **kwargs: Any) -> Any:
        model = unwrap_model(module)
        self._add(model, *args)
        strategy, from_meta = self._fabric.strategy, on_meta(model)
        if describe.sharding_of(strategy) == "fsdp":  # The ranks must take the same path.
            from_meta = strategy.reduce_boolean_decision(from_meta, all=False)
        if from_meta:
            self._parts.from_meta.add(model)
        self._fix(model, *_STAGES, waiting=["precision"])  # Fabric has yet to cast the model.
        result = setup(module, *args, **kwargs)
        self._parts.set_up.add(model)
        self._passes.follow(result[0] if isinstance(result, tuple) else result)
        self._fix(model, "init")
        self._wrap_loaders()
        return result

    def _setup_converted_module(self, setup: Method, /, module: nn.Module) -> Any:
        # This comes after the cast to 16-true, and before DDP or FSDP.
        if (model := unwrap_model(module)) in self._parts.all(nn.Module):
            self._fix(model, "precision")
        return setup(module)

    def _setup_optimizers(self, setup: Method, /, *optimizers: Any) -> Any:
        result = setup(*optimizers)
        self._add(*optimizers)
        for model in self._parts.trained()[:1]:
            self._fix(model, *_STAGES)
        if self._parts.main() is not None:
            self._wrap_loaders()
        return result

    def _process_dataloader(self, process: Method, /, loader: Any) -> Any:
        loader = process(loader)
        self._parts.add([loader])
        model = self._parts.main()
        if model is None and hasattr(loader, private_api.START_ITERATION):
            # The model's hooks come first, unless the script reads a batch before it has a model.
            wrapped = Wrapped(loader, private_api.START_ITERATION, self._start_iteration)
            self._early_loaders.append(wrapped)
            return loader
        if model is not None and tokenizer_of(loader) is not None:
            self._fix(model, "tokenizer")
        self._wrap_loaders()
        return loader

    def _start_iteration(self, start: Method, /) -> Any:
        self._wrap_loaders()
        return start()

    def _load_checkpoint(self, load: Method, /, path: Any, state: Any = None, **kwargs: Any) -> Any:
        remainder = load(path=path, state=state, **kwargs)
        for item in state.values() if isinstance(state, Mapping) else [state]:
            if isinstance(item, nn.Module):
                self._parts.restored.update(item.modules())
        return remainder

    def _backward(self, backward: Method, /, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        steps = self._watched()
        is_plain = self._can_weigh and not args and kwargs.keys() <= {"model"}
        tensor = steps.before_backward(tensor, **self._passes.next(is_plain=is_plain))
        _reporting_errors(steps, backward, tensor, *args, **kwargs)
        steps.after_backward()

    def _optimizer_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        steps = self._watched()
        result = _reporting_errors(steps, step, *args, **kwargs)
        steps.after_update()
        self._share_findings()
        return result

    def _add(self, *items: object) -> None:
        self._parts.add(items)
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()

    def _fix(self, model: nn.Module, *stages: str, waiting: Sequence[str] = ()) -> None:
        run = self._describe(model)
        not_due = [
            stage for stage in stages if stage in waiting or not self._parts.is_due(stage, run)
        ]
        # A teacher gets only the stages that are due. Another model may yet get an optimizer.
        if run.name and not (model.training and is_trainable(model)):
            stages = tuple(stage for stage in stages if stage not in not_due)
        try:
            if stages:
                self._session().fix(postpone(run, *not_due), *stages)
        except FixkitError:
            self._share_findings()
            raise

    def _wrap_loaders(self) -> None:
        while self._early_loaders:
            self._early_loaders.pop().remove()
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
        run = None if model is None else self._describe(model)
        steps = None if run is None else session.watch_steps(run)
        # FSDP and DeepSpeed keep accumulated gradients where they cannot be rescaled.
        is_replicated = run is not None and run.sharding in ("none", "ddp")
        self._can_weigh = is_replicated and len(self._parts.trained()) == 1
        self._steps = steps or Steps([], session.report)
        return self._steps

    def _session(self) -> Session:
        """Return the session, which is chosen for good when the first model is set up."""
        if self._chosen is not None:
            return self._chosen
        model = self._parts.main()
        earlier = Session.of(self._fabric if model is None else model)
        session = choose(self.requests, Request(earlier))
        session.adopt(self._fabric)
        if model is not None:
            self._chosen = session
            if self._fabric.global_rank == 0:  # A loop does not say when it ends.
                atexit.register(_publish, session, self.requests)
                atexit.unregister(_close)  # Of a sweep, only the last loop gets a summary.
                atexit.register(_close, weakref.ref(self), session)
        return session

    def _describe(self, model: nn.Module) -> Run:
        """Return the run of ``model``. Beside one that is trained, any other is a teacher."""
        parts, strategy = self._parts, self._fabric.strategy
        trained = parts.trained()
        teachers = [other for other in parts.all(nn.Module) if other not in trained]
        known = describe.of_strategy(strategy, strategy.precision)
        wrapped = model in parts.set_up and known["sharding"] != "none"
        return self._session().describe(
            model,
            name="teacher" if trained and model not in trained else "",
            companions=[("teacher", other) for other in teachers if model in trained],
            training=True if model in trained else None,
            optimizers=parts.optimizers_of(model),
            tokenizer=parts.tokenizer(model),
            datasets=parts.all(DataLoader),
            wrapped=wrapped,
            materializes=known["sharding"] == "fsdp" and not wrapped,
            resuming=model in parts.restored,
            manual_loop=True,
            **known,
        )

    def _share_findings(self) -> None:
        if self._fabric.local_rank == 0:
            share_findings(self._session(), self.requests)


def attach(fabric: Any, requests: list[Request]) -> FabricHooks:
    """Install the event handlers, once, and give them these requests."""
    hooks = _hooks_of(fabric)
    if hooks is None:
        hooks = FabricHooks(fabric, [])
        hooks.install()
    hooks.requests[:0] = [request for request in requests if not is_among(request, hooks.requests)]
    return hooks


def attach_late(fabric: Any, request: Request, module: Any) -> None:
    """Attach after the first ``setup``, if the entry point could not before it."""
    if _hooks_of(fabric) is None:
        attach(fabric, [request]).catch_up(module.module)


def _hooks_of(fabric: Any) -> FabricHooks | None:
    wrapper = getattr(vars(fabric).get("setup"), "wrapper", None)
    hooks = getattr(wrapper, "__self__", None)
    return hooks if isinstance(hooks, FabricHooks) else None


def _close(hooks: weakref.ref[FabricHooks], session: Session) -> None:
    if (alive := hooks()) is not None and alive._steps is not None:
        alive._steps.close()
    session.report.close()


def _publish(session: Session, requests: list[Request]) -> None:
    session.report.publish()
    share_findings(session, requests)


def _reporting_errors(steps: Steps, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except BaseException as error:
        steps.on_error(error)
        raise
