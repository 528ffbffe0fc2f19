"""Records each optimizer step of this process, in any trainer, and stops it after the last.

A step's loss is the sum of what was backpropagated for it, without a gradient scaler's factor.
Several optimizers make one step, and so does an optimizer inside another. A step that a scaler
skips does not count. Peak memory is that allocated on CUDA, or else the process's resident size.
"""

import contextlib
import os
import resource
import sys
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
import wrapt
from torch import Tensor, distributed
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fixkit.commands.compare import summaries
from fixkit.commands.compare.records import Ending, Progress, Scratch, Step, TensorStep
from fixkit.commands.compare.summaries import Summary, local_values, summarize
from fixkit.commands.compare.tolerance import MOST_BACKWARD_PASSES, MOST_SKIPPED, coarsest
from fixkit.common.distributed import is_initialized
from fixkit.common.host_sync import is_capturing
from fixkit.common.optimizers import optimizer_params, step_was_skipped

_MOST_COPIED = 1 << 23  # Elements. A copy of larger weights would show in the peak memory.
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass
class _Before:
    """What was read as an optimizer began its step."""

    frame: FrameType
    parameters: list[Tensor]
    weights: list[Summary]
    copies: list[Tensor] | None
    grads: list[Summary] | None


@dataclass
class _Update:
    """What has happened since the last step."""

    losses: list[Tensor] = field(default_factory=list)
    unclipped_norms: dict[int, float] = field(default_factory=dict)
    backward_passes: int = 0


class StepRecorder:
    """Follows torch's global optimizer hooks, backward passes, clipping and gradient scalers.

    Args:
        scratch: Gets the steps.
        on_step: Called after each is written.
        stop: Called after the last, before the trainer goes on. It does not return.
    """

    def __init__(
        self, scratch: Scratch, on_step: Callable[[], None], stop: Callable[[], NoReturn]
    ) -> None:
        self._scratch, self._on_step, self._stop = scratch, on_step, stop
        self._last_step = scratch.plan().steps
        self._progress: Progress | None = None
        self._counts: Counter[int] = Counter()
        self._yet_to_step: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._before: _Before | None = None
        self._update = _Update()
        self._in_backward = False
        self._loss_scale = 1.0
        self._stepped_under_scaler = False
        self._skipped = 0
        self._precision = "fp32"
        self._clock: float | None = None

    def install(self) -> None:
        """Hook torch, for good."""
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        wrapt.wrap_function_wrapper(Optimizer, "__init__", self._build_optimizer)
        wrapt.wrap_function_wrapper(torch.autograd, "backward", self._backward)
        for name in {"clip_grad_norm_", "clip_grads_with_norm_"} & set(dir(torch.nn.utils)):
            wrapt.wrap_function_wrapper(torch.nn.utils, name, self._clip)
        wrapt.wrap_function_wrapper(torch.autocast, "__enter__", self._enter_autocast)
        wrapt.wrap_function_wrapper(torch.amp.GradScaler, "scale", self._scale)
        wrapt.wrap_function_wrapper(torch.amp.GradScaler, "update", self._update_scaler)

    def _build_optimizer(self, init: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        init(*args, **kwargs)
        self._yet_to_step.add(optimizer)

    def _enter_autocast(self, enter: Any, autocast: Any, args: Any, kwargs: Any) -> Any:
        if getattr(autocast, "_enabled", False):
            self._note_dtype(getattr(autocast, "fast_dtype", None))
        return enter(*args, **kwargs)

    def _scale(self, scale: Any, scaler: Any, args: Any, kwargs: Any) -> Any:
        scaled = scale(*args, **kwargs)
        self._loss_scale = scaler.get_scale()
        return scaled

    def _update_scaler(self, update: Any, scaler: Any, args: Any, kwargs: Any) -> None:
        update(*args, **kwargs)
        stepped, self._stepped_under_scaler = self._stepped_under_scaler, False
        self._loss_scale = 1.0
        if scaler.is_enabled() and not stepped:
            self._update = _Update()
            self._skipped += 1
            if self._skipped >= MOST_SKIPPED:
                self._end("skipped")

    def _backward(self, backward: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if self._in_backward:  # Reentrant checkpointing.
            return backward(*args, **kwargs)
        roots = args[0] if args else kwargs["tensors"]
        roots = roots if isinstance(roots, list | tuple) else [roots]
        with self._measuring():
            for root in (root for root in roots if isinstance(root, Tensor)):
                if root.numel() == 1:
                    self._update.losses.append(local_values(root).float() / self._loss_scale)
                if not self._counts and not self._update.backward_passes:
                    self._note_dtypes_in_graph(root)
        self._update.backward_passes += 1
        if self._update.backward_passes > MOST_BACKWARD_PASSES:
            self._end("no optimizer")
        self._in_backward = True
        try:
            return backward(*args, **kwargs)
        finally:
            self._in_backward = False

    def _clip(self, clip: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = args[0] if args else kwargs.pop("parameters")
        parameters = [given] if isinstance(given, Tensor) else list(given)
        with self._measuring():
            for parameter in parameters:
                if parameter.grad is not None:
                    norm = summaries.norm(local_values(parameter.grad))
                    self._update.unclipped_norms.setdefault(id(parameter), norm)
        return clip(parameters, *args[1:], **kwargs)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._yet_to_step.discard(optimizer)
        frame = sys._getframe(1)
        if self._before is not None and _is_inside(frame, self._before.frame):
            return  # A wrapper's inner optimizer, or a base class's step.
        self._before = None
        parameters = optimizer_params([optimizer])
        if not parameters or step_was_skipped(optimizer):
            return
        if (
            self._counts[id(parameters[0])] >= self._last_step
        ):  # Another optimizer steps less often.
            self._end("steps")
        with self._measuring():
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            is_small = sum(parameter.numel() for parameter in parameters) <= _MOST_COPIED
            self._before = _Before(
                frame,
                parameters,
                weights=[summarize(local_values(parameter)) for parameter in parameters],
                copies=[local_values(p).to("cpu", copy=True) for p in parameters]
                if is_small
                else None,
                grads=None if has_closure else _read_grads(parameters, optimizer),
            )

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        before = self._before
        if before is None or before.frame is not sys._getframe(1):
            return
        update, self._update, self._before = self._update, _Update(), None
        _synchronize()
        seconds = None if self._clock is None else time.perf_counter() - self._clock
        with self._measuring():
            step = Step(self._read_tensors(before, update), seconds=seconds, skipped=self._skipped)
            step.loss = sum(float(loss) for loss in update.losses) if update.losses else None
        step.device, step.peak_bytes = _peak_memory(before.parameters[0].device)
        step.precision = self._precision
        self._stepped_under_scaler, self._skipped = True, 0
        # By its parameters, so that an optimizer which is built anew goes on counting.
        self._counts[key := id(before.parameters[0])] += 1
        self._write_progress(None)
        self._scratch.append_step(self._counts[key], step)
        self._on_step()
        may_have_others = self._last_step == 1 and self._yet_to_step
        if min(self._counts.values()) >= self._last_step and not may_have_others:
            self._end("steps")
        self._clock = time.perf_counter()

    def _read_tensors(self, before: _Before, update: _Update) -> list[TensorStep]:
        grads = before.grads or _read_grads(before.parameters, None)
        tensors = []
        for index, (parameter, grad) in enumerate(zip(before.parameters, grads, strict=True)):
            self._note_dtype(parameter.dtype)
            if parameter.is_cuda and _matmuls_use_tf32():
                self._precision = coarsest([self._precision, "tf32"])
            values = local_values(parameter)
            old, new = before.weights[index], summarize(values)
            change = new.projection - old.projection
            change_norm = float(np.linalg.norm(change))
            if before.copies is not None:
                change_norm = summaries.norm(values.cpu().float() - before.copies[index])
            tensors.append(
                TensorStep(
                    shape=tuple(parameter.shape),
                    replicas=summaries.replicas(parameter, _world_size()),
                    grad_norm=update.unclipped_norms.get(id(parameter), grad.norm),
                    change_norm=change_norm,
                    is_exact=before.copies is not None,
                    grad_projection=grad.projection,
                    change_projection=change,
                    grad_sample=grad.sample,
                    change_sample=new.sample - old.sample,
                )
            )
        # One call may have clipped the gradients of several optimizers.
        own = set(map(id, before.parameters))
        self._update.unclipped_norms = {
            key: norm for key, norm in update.unclipped_norms.items() if key not in own
        }
        return tensors

    def _note_dtype(self, dtype: Any) -> None:
        self._precision = coarsest([self._precision, _PRECISIONS.get(dtype, "fp32")])

    def _note_dtypes_in_graph(self, root: Tensor) -> None:
        """Trained weights may be in fp32 where frozen ones, or their working copies, are not."""
        waiting, seen = [root.grad_fn], {None, root.grad_fn}
        while waiting:
            node: Any = waiting.pop()
            with contextlib.suppress(AttributeError, RuntimeError):  # Not every node has them.
                for metadata in node._input_metadata:
                    self._note_dtype(metadata.dtype)
            new = {parent for parent, _ in getattr(node, "next_functions", ())} - seen
            seen |= new
            waiting += new

    def _write_progress(self, ending: Ending | None) -> None:
        if self._progress is None:
            self._progress = Progress(_rank(), _world_size(), time.time())
        self._progress.ending = ending
        self._scratch.write_progress(self._progress)

    def _end(self, ending: Ending) -> NoReturn:
        self._on_step()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self._write_progress(ending)
        self._stop()

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        """Leave the block out of the step's time. Its errors are not the script's crashes."""
        if is_capturing():
            print("The step is captured in a CUDA graph. Compare it without one.", file=sys.stderr)
            self._end("fault")
        _synchronize()
        start = time.perf_counter()
        try:
            with torch.no_grad(), np.errstate(all="ignore"):
                yield
        except Exception:
            traceback.print_exc()
            self._end("fault")
        if self._clock is not None:
            self._clock += time.perf_counter() - start


def _read_grads(parameters: list[Tensor], optimizer: Optimizer | None) -> list[Summary]:
    scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales them itself.
    factor = 1.0 if scale is None else 1 / float(scale)
    return [
        summaries.zeros(len(local_values(parameter)))
        if parameter.grad is None
        else summarize(local_values(parameter.grad)).scaled(factor)
        for parameter in parameters
    ]


def _is_inside(frame: FrameType | None, outer: FrameType) -> bool:
    """A count of open steps would not do: a step that raises calls no hook."""
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is outer


def _rank() -> int:
    if is_initialized():
        return distributed.get_rank()
    return int(os.environ.get("LOCAL_RANK", 0)) if _world_size() > 1 else 0


def _world_size() -> int:
    if is_initialized():
        return distributed.get_world_size()
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's, with no process group.


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def _matmuls_use_tf32() -> bool:
    """``allow_tf32`` raises once a script has set ``fp32_precision``, as transformers does."""
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # torch 2.9
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def _peak_memory(device: torch.device) -> tuple[str, int]:
    if torch.cuda.is_initialized():
        return "cuda", torch.cuda.max_memory_allocated(device if device.type == "cuda" else None)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return "cpu", peak if sys.platform == "darwin" else peak * 1024
