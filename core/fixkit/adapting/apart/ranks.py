"""Makes a rank whose batch is in parts send what a rank with a whole batch sends.

The ranks cannot tell each other whose batch is split: that would cost every run a collective. So
only the last part goes through DDP, and it does exactly as a whole batch does.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fixkit.adapting.apart.refusal import CannotRunApart
from fixkit.adapting.patching import Method, Wrapped
from fixkit.common.distributed import world_groups

_COLLECTIVES = re.compile(r"_?(all_?(reduce|gather|to)|broadcast|reduce|gather|scatter|send|recv)")


@contextlib.contextmanager
def without_collectives(model: nn.Module) -> Iterator[None]:
    """Run the block on this rank alone. It skips DDP and barriers, and stops at any collective."""
    with contextlib.ExitStack() as stack:
        for ddp in _ddp_wrappers(model):
            stack.enter_context(Wrapped(ddp, "forward", functools.partial(_call, ddp.module)))
        # Every function of torch.distributed ends in a method of this class, however imported.
        for name in dir(distributed.ProcessGroup) if world_groups() else ():
            if name.endswith("barrier"):
                stack.enter_context(_replacing(name, _Finished))
            elif _COLLECTIVES.match(name):
                stack.enter_context(_replacing(name, functools.partial(_refuse, name)))
        yield


@contextlib.contextmanager
def delayed_reduction(model: nn.Module) -> Iterator[Callable[[Tensor], None] | None]:
    """Keep DDP from reducing gradients until the function that this yields is called with a loss.

    DDP expects each gradient once, but reentrant checkpointing makes it once for each part. So the
    earlier parts' gradients accumulate first, as under ``no_sync``. Without DDP, it yields None.
    """
    with contextlib.ExitStack() as stack:
        reducers = []
        for ddp in _ddp_wrappers(model):
            if ddp.static_graph:
                raise CannotRunApart("DDP was told that every step has the same graph.")
            reducers.append(_DelayedReducer(ddp))
            stack.callback(setattr, ddp, "reducer", ddp.reducer)
            ddp.reducer = reducers[-1]  # type: ignore[assignment]
            stack.enter_context(Wrapped(ddp, "_distributed_broadcast_coalesced", _keep_versions))

        def start(loss: Tensor) -> None:
            for reducer in reducers:
                reducer.start(loss)

        yield start if reducers else None


class _DelayedReducer:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._reducer, self._finds_unused = ddp.reducer, ddp.find_unused_parameters
        self._is_due = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        self._is_due = True

    def start(self, loss: Tensor) -> None:
        if self._is_due:
            self._is_due = False
            self._reducer.prepare_for_backward([loss] if self._finds_unused else [])


def _keep_versions(broadcast: Method, /, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """DDP copies rank 0's buffers over those that the earlier parts have saved for backward."""
    return broadcast([tensor.data for tensor in tensors], *args, **kwargs)


def _ddp_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _call(module: nn.Module, _: Method, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


@contextlib.contextmanager
def _replacing(name: str, replacement: Callable[[], Any]) -> Iterator[None]:
    kind, thread = distributed.ProcessGroup, threading.get_ident()
    own, method = vars(kind)[name], getattr(kind, name)

    def replaced(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread and group.size() > 1
        return replacement() if is_ours else method(group, *args, **kwargs)

    setattr(kind, name, replaced)
    try:
        yield
    finally:
        setattr(kind, name, own)


class _Finished:
    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return True


def _refuse(name: str) -> None:
    raise CannotRunApart(
        f"The step talks to the other ranks ({name.strip('_')}), which may have fewer parts to run."
    )
