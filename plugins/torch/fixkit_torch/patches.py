"""The patches of torch under ``fixkit run``, which find plain loops and tell them of each event.

Those that run in every step are made only once a language model has an optimizer.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

import fixkit
from fixkit.adapting import TransientHook, holds, safety_net
from fixkit_torch import claims, ddp
from fixkit_torch.objects import Objects

if TYPE_CHECKING:
    from fixkit import Finding, Session

_MOST_REPORTS = 3  # For models of one kind. Meta-learning makes one for each task.


class Patches:
    """Installs the patches, and handles their events."""

    def __init__(self) -> None:
        self._objects = Objects()
        self._undo = contextlib.ExitStack()
        self._follows_steps = self._in_backward = False
        self._session: Session | None = None
        self._unscaled: Any = WeakIdKeyDictionary()
        self._kind: object = None
        self._reports = self._rank = 0

    def install(self) -> None:
        """Patch torch, and take in the objects that exist already."""
        register = nn.modules.module.register_module_module_registration_hook
        self._undo.enter_context(register(self._on_child))
        self._after(nn.Module, "__setstate__", self._on_copy)
        self._after(nn.Module, "_load_from_state_dict", self._on_load)
        self._after(nn.Module, "to_empty", self._on_empty)
        self._after(torch.amp.GradScaler, "__init__", self._on_scaler)
        self._after(Optimizer, "add_param_group", self._on_optimizer)
        if "torch._dynamo" in sys.modules:  # Optimizers import it. Discarded ones are no loops.
            gc.collect()
        kinds = (nn.Module, torch.amp.GradScaler, Optimizer)
        existing = [found for found in gc.get_objects() if issubclass(type(found), kinds)]
        for found in sorted(existing, key=lambda one: isinstance(one, Optimizer)):
            if isinstance(found, nn.Module):
                self._objects.add(found)
            elif isinstance(found, Optimizer):
                self._on_optimizer(found)
            else:
                self._on_scaler(found)

    def uninstall(self) -> None:
        """End as the process's exit does, and give torch its own functions back."""
        self._undo.close()

    def _on_child(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        if not torch.compiler.is_compiling():
            self._objects.add(module)
            for loop in claims.loops():
                loop.on_wrapped(module, child)

    def _on_copy(self, module: nn.Module, *_: Any, **__: Any) -> None:
        self._objects.add(module)

    def _on_load(self, module: nn.Module, state_dict: Any, prefix: str, *_: Any, **__: Any) -> None:
        # from_pretrained may load one layer at a time, and so with no prefix.
        if prefix and any(prefix + name in state_dict for name in module._parameters):
            self._objects.loaded.add(module)

    def _on_empty(self, module: nn.Module, *_: Any, **__: Any) -> None:
        self._objects.loaded.difference_update(module.modules())

    def _on_scaler(self, scaler: Any, *_: Any, **__: Any) -> None:
        self._objects.scalers.add(scaler)

    def _on_optimizer(self, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        if "_optimizer_step_post_hooks" not in vars(optimizer):  # A wrapper of another one.
            return
        with safety_net(_print, "plugins", "the fixes for a plain loop"):
            loops = [loop for loop in claims.loops() if holds(optimizer, loop.model)]
            for loop in loops or self._new_loops(optimizer):
                loop.add_optimizer(optimizer)

    def _new_loops(self, optimizer: Optimizer) -> list[Any]:
        models = self._objects.language_models()
        models = [m for m in models if holds(optimizer, m) and not claims.is_claimed(m)]
        if not models or claims.is_in_a_trainer():
            return []
        from fixkit_torch.loop import Loop

        self._follow_steps()
        on_all_ranks = any(self._objects.ddp_of(model) is not None for model in models)
        for earlier in claims.loops():  # In a sweep, this frees the previous model.
            if on_all_ranks or not earlier.is_distributed:  # Ranks restart their watchers together.
                earlier.wait()
        return [Loop(model, self._objects, self._new_session) for model in models]

    def _new_session(self, model: nn.Module) -> Session:
        """Return a new session, or the last one once its report would only repeat itself."""
        kind, last = (type(model), fixkit.find_config_file()), self._session
        self._kind, self._reports = kind, self._reports + 1 if kind == self._kind else 1
        is_repeat = self._reports > _MOST_REPORTS
        if last is None or not is_repeat or last.report.summary["needs_attention"]:
            last = self._session = fixkit.Session()
        self._rank = ddp.rank()
        return last

    def _follow_steps(self) -> None:
        if self._follows_steps:
            return
        self._follows_steps = True
        for owner, name, wrapper in (
            (DataLoader, "__iter__", _iterate),
            (torch._dynamo.callback.CompilationCallbackHandler, "run_start_callbacks", _compile),
            (torch.autograd, "backward", self._backward),
            (torch.amp.GradScaler, "update", _update_scaler),
            (torch.jit._recursive, "create_script_module", _script),
        ):
            self._around(owner, name, wrapper)
            setattr(owner, name, torch.compiler.disable(getattr(owner, name)))
        self._around(torch.amp.GradScaler, "scale", self._scale)
        atexit.register(self._close)
        self._undo.callback(atexit.unregister, self._close)
        self._undo.callback(self._close)

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:  # Reentrant checkpointing.
            return backward(tensors, *args, **kwargs)
        tensors = self._before_backward(tensors, _is_plain(*args, **kwargs))
        self._in_backward = True
        try:
            backward(tensors, *args, **kwargs)
        except BaseException:
            _tell("on_failed_backward")
            raise
        finally:
            self._in_backward = False
        return _tell("after_backward")

    def _before_backward(self, tensors: Any, is_plain: bool) -> Any:
        """Return what to run the backward pass on."""
        loops = [loop for loop in claims.loops() if loop.steps is not None]
        # One rank may train a model of its own, and all must still agree on this.
        is_plain &= (sum(loop.is_distributed for loop in loops) or len(loops)) == 1
        if not isinstance(tensors, torch.Tensor):
            scaler, given, is_plain = None, None, False
        else:
            unscaled = self._unscaled.pop(tensors, None)
            scaler, given = unscaled if unscaled and not tensors._version else (None, tensors)
        loss = given
        for loop in loops:
            loss = loop.before_backward(loss, is_plain=is_plain)
        if loss is given:
            return tensors
        return loss if scaler is None else scaler.scale(loss)

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        is_new = isinstance(scaled, torch.Tensor) and scaled is not outputs
        if is_new and not torch.compiler.is_compiling():
            self._unscaled[scaled] = scaler, outputs
        return scaled

    def _close(self) -> None:
        """A loop does not say when it ends. Python keeps the error that has ended a script."""
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        for loop in claims.loops():
            loop.close(error)
        last = None if self._rank else self._session
        if last is not None and last not in claims.handed_over:
            last.report.close()  # Its model may be gone by now.

    def _after(self, owner: Any, name: str, handler: Callable[..., None]) -> None:
        def wrapper(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            handler(*args, **kwargs)
            return result

        self._around(owner, name, wrapper)

    def _around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)
        self._undo.callback(setattr, owner, name, original)


def _is_plain(
    grad_tensors: Any = None, retain_graph: Any = None, *args: Any, **kwargs: Any
) -> bool:
    """Whether ``backward`` gets only the loss. One rank may retain the graph, to log from it."""
    return all(one is None or one is False for one in (grad_tensors, *args, *kwargs.values()))


def _tell(event: str, *args: Any) -> None:
    for loop in claims.loops():
        getattr(loop, event)(*args)


def _iterate(start: Any, loader: Any) -> Any:
    for loop in claims.loops()[-1:]:
        loop.on_loader(loader)
    return start(loader)


def _compile(run_callbacks: Any, *args: Any, **kwargs: Any) -> None:
    _tell("on_compile")
    run_callbacks(*args, **kwargs)


def _update_scaler(update: Any, *args: Any, **kwargs: Any) -> None:
    update(*args, **kwargs)
    _tell("on_scaler_update")


def _script(create: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """TorchScript would try to compile fixkit's hooks, and fail."""
    with contextlib.ExitStack() as restore:
        for module in model.modules():
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = vars(module)[name]
                kept = {k: hook for k, hook in hooks.items() if not isinstance(hook, TransientHook)}
                if len(kept) < len(hooks):
                    restore.callback(vars(module).update, {name: hooks})
                    vars(module)[name] = type(hooks)(kept)
        return create(model, *args, **kwargs)


def _print(finding: Finding) -> None:
    print(f"fixkit: {finding.message}", file=sys.stderr)
