"""Catches a head's ``F.linear`` call, and decides whether to defer it.

The head's own ``forward`` still runs, so the weight is the one that it would use: parametrised,
gathered by FSDP or a replica's. A pre-hook wraps the input in a tensor subclass, ``_MarkedInput``,
whose ``__torch_function__`` gets the ``F.linear`` call.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fixkit.common.hooks import TransientHook
from fixkit.common.host_sync import is_capturing
from fixkit.common.modules import is_fsdp_managed
from fixkit.common.tensors import is_dtensor, is_zero3
from fixkit.fixes.loss.chunked.linear import matmul_dtype
from fixkit.fixes.loss.chunked.sizes import chunk_rows, chunking_saves_memory
from fixkit.fixes.loss.deferred.deepspeed import has_plain_forward, replace_output
from fixkit.fixes.loss.deferred.head import WeightHistory
from fixkit.fixes.loss.deferred.linear import deferred_linear
from fixkit.fixes.loss.deferred.reporting import HeadReporter, LogitsUse, Stage
from fixkit.fixes.loss.deferred.storage import with_fallback
from fixkit.fixes.loss.torch_utils import has_dense_data, uncompiled

_reporters: weakref.WeakValueDictionary[str, HeadReporter] = weakref.WeakValueDictionary()
"""By key, since a function that runs while ``torch.compile`` traces takes only constants."""

_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"}
_MAX_WEIGHT_VERSIONS = 3
_TOO_SMALL = "the logits are too small to gain from chunks"


class HeadHook(TransientHook):
    """The pre-hook of a layer that maps onto the vocabulary."""

    def __init__(self, reporter: HeadReporter, chunk_tokens: int | None) -> None:
        self.reporter = reporter
        self.chunk_tokens = chunk_tokens
        self.observes = reporter.policy.observes
        self.fix = "" if self.observes else "loss"  # An adapter makes way for a hook that defers.
        self.history = WeightHistory()
        self.key = str(id(reporter))
        _reporters[self.key] = reporter

    def __call__(self, layer: nn.Linear, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        with_grad = torch.is_grad_enabled()
        if not args or not isinstance(args[0], Tensor):
            _note(self.key, Stage.FULL.value, "it is given its input by keyword", with_grad)
            return None
        hidden = args[0]
        chunk_size = self.chunk_tokens or chunk_rows(layer.out_features, hidden.device)
        if hidden.numel() <= chunk_size * layer.in_features or layer.out_features < 2:
            _note(self.key, Stage.TOO_SMALL.value, _TOO_SMALL, with_grad)
            return None
        if torch.compiler.is_compiling() and not _may_break_graph(
            self.key, with_grad, hidden.is_cpu
        ):
            return None
        return self._mark(layer, args, chunk_size)

    @uncompiled
    def _mark(
        self, layer: nn.Linear, args: tuple[Any, ...], chunk_size: int
    ) -> tuple[Any, ...] | None:
        if self.reporter.has_failed:
            return None
        call = _HeadCall(self, chunk_size, is_fsdp_managed(layer) or _is_partitioned(layer))
        marked = with_fallback(self.reporter, lambda: call.mark(layer, args[0]), lambda: None)
        return None if marked is None else (marked, *args[1:])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note(key: str, stage: int, reason: str, with_grad: bool) -> bool:
    """``HeadReporter.note``. Under ``torch.compile`` it runs while tracing, and breaks no graph."""
    _reporters[key].note(Stage(stage), reason, with_grad=with_grad)
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_break_graph(key: str, with_grad: bool, is_cpu: bool) -> bool:
    """Runs while ``torch.compile`` traces. Deferring breaks the graph, which may be forbidden."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    reporter = _reporters[key]
    try:
        tracer = InstructionTranslator.current_tx()
        is_fullgraph = tracer.one_graph or getattr(tracer, "error_on_graph_break", False)
    except AttributeError:  # torch.export runs the model with no such tracer.
        is_fullgraph = True
    if is_fullgraph:
        reason = "it is compiled with fullgraph=True or exported"
        reporter.note(Stage.FULL, reason, with_grad=with_grad)
    elif not is_cpu and _makes_cuda_graphs(tracer.output.compiler_fn):
        # Such a graph holds the weight's address, which copy-on-write can change.
        reason = "it is compiled into CUDA graphs, as by mode='reduce-overhead'"
        reporter.note(Stage.FULL, reason, with_grad=with_grad)
        return False
    elif reporter.policy.observes and with_grad:  # Another graph would round in another way.
        reporter.would_defer(f"{reporter.name} makes more than a chunk of logits in training.")
    return not (is_fullgraph or reporter.policy.observes)


def _makes_cuda_graphs(backend: Any) -> bool:
    """Dynamo's wrapper shows the name and the options of the backend inside it."""
    name = str(getattr(backend, "_compiler_name", ""))
    options = getattr(backend, "get_compiler_config", dict)() or {}
    return "cudagraphs" in name or bool(options.get("triton.cudagraphs"))


@dataclass
class _HeadCall:
    """One call of a head, on more than a chunk of tokens.

    Attributes:
        weight_is_freed: Whether the weight's memory is freed after the call, as under FSDP
            or ZeRO-3.
    """

    hook: HeadHook
    chunk_size: int
    weight_is_freed: bool

    def mark(self, layer: nn.Linear, hidden: Tensor) -> Tensor | None:
        """Return the input to give ``layer``, or None if its logits are simply to be computed."""
        if _is_being_transformed():
            self._note(Stage.FULL, "it is traced, or run under torch.func or forward-mode autograd")
        elif is_capturing():  # The label tokens, and so the chunks, would be those of one batch.
            self._note(Stage.FULL, "it is captured in a CUDA graph")
        elif not has_dense_data(hidden):
            self._note(Stage.FULL, f"it is given a {type(hidden).__name__}, not an ordinary tensor")
        elif self.hook.observes:
            self._observe(layer, hidden)
        elif _is_partitioned(layer) and not has_plain_forward(layer):
            self._note(Stage.FULL, "it is partitioned by ZeRO-3 and has a forward of its own")
        else:
            self._note(Stage.MARKED, "a hook or its forward does not pass its input to F.linear")
            if _is_partitioned(layer):
                return replace_output(layer, hidden, self.linear)
            return _MarkedInput.of(hidden, self)
        return None

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return deferred logits if that is safe and saves memory, and else ordinary ones."""
        logits = with_fallback(
            self.hook.reporter,
            lambda: self._deferred(input, weight, bias),
            lambda: F.linear(input, weight, bias),
        )
        return F.linear(input, weight, bias) if logits is None else logits

    def _deferred(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        # With arguments that are not valid, torch raises its usual error.
        if not (self._is_worthwhile(hidden, weight) and _is_valid(hidden, weight, bias)):
            return None
        history, dtype = self.hook.history, matmul_dtype(hidden)
        tokens = hidden.shape[:-1].numel()
        takes_grad = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)
        )
        # Copies of a weight that is larger than these logits must not pile up, step after step.
        # With no backward pass to save memory in, none is made unless torch would make a cast.
        is_cheap = self.hook.chunk_tokens is not None or tokens >= weight.shape[1]
        may_copy = is_cheap or takes_grad or weight.dtype != dtype
        snapshot = None
        if is_cheap or history.num_versions(weight.device) < _MAX_WEIGHT_VERSIONS:
            is_freed = self.weight_is_freed
            snapshot = history.snapshot(weight, dtype, is_freed=is_freed, may_copy=may_copy)
        if snapshot is None:
            self._note(Stage.NO_GAIN, "a copy of its weight would be larger than the logits")
            return None
        self._note(Stage.DEFERRED, "its logits are deferred, but no step has trained on them")
        use = LogitsUse(
            self.hook.reporter, tokens, len(weight), dtype.itemsize, self.chunk_size, takes_grad
        )
        return deferred_linear(hidden, weight, bias, snapshot, use)

    def _observe(self, layer: nn.Linear, hidden: Tensor) -> None:
        # A parametrisation may have state: do not run it.
        weight: Tensor | None = layer._parameters.get("weight")
        if weight is None or is_zero3(weight):
            weight = hidden.new_empty(()).expand(layer.out_features, layer.in_features)
        if self._is_worthwhile(hidden, weight) and torch.is_grad_enabled():
            tokens, itemsize = hidden.shape[:-1].numel(), matmul_dtype(hidden).itemsize
            self.hook.reporter.would_defer(
                self.hook.reporter.describe(tokens, layer.out_features, itemsize, "makes")
            )

    def _is_worthwhile(self, hidden: Tensor, weight: Tensor) -> bool:
        if reason := _unsupported_reason(weight):
            self._note(Stage.FULL, reason)
            return False
        tokens, dtype = hidden.shape[:-1].numel(), matmul_dtype(hidden)
        # A chunk size that the user chose applies even if it saves nothing.
        if self.hook.chunk_tokens or chunking_saves_memory(tokens, self.chunk_size, weight, dtype):
            return True
        self._note(Stage.NO_GAIN, _TOO_SMALL)
        return False

    def _note(self, stage: Stage, reason: str) -> None:
        self.hook.reporter.note(stage, reason, with_grad=torch.is_grad_enabled())


class _MarkedInput(Tensor):
    """A head's input. Any function but a cast or ``F.linear`` sees the tensor that was marked."""

    original: Tensor
    call: _HeadCall

    @staticmethod
    def of(original: Tensor, call: _HeadCall) -> _MarkedInput:
        """Return ``original``, marked."""
        with torch._C._DisableTorchDispatch():  # Under a dispatch mode, older torch refuses this.
            marked = original.as_subclass(_MarkedInput)
        marked.original, marked.call = original, call
        return marked

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        args, kwargs = tree_map_only(
            _MarkedInput, lambda t: t.original, (tuple(args), kwargs or {})
        )
        if isinstance(first, _MarkedInput) and func is F.linear:
            return first.call.linear(*args, **kwargs)
        result = func(*args, **kwargs)
        is_cast = getattr(func, "__name__", "") in _CASTS and isinstance(result, Tensor)
        return cls.of(result, first.call) if isinstance(first, _MarkedInput) and is_cast else result


def _is_partitioned(layer: nn.Module) -> bool:
    return any(map(is_zero3, layer.parameters()))


def _unsupported_reason(weight: Tensor) -> str | None:
    """Return why a head with this weight cannot be deferred, as a clause."""
    if is_dtensor(weight):
        return "it is tensor-parallel"
    if not has_dense_data(weight) or not weight.is_floating_point() or weight.dtype.itemsize < 2:
        return f"it has a quantised or wrapped weight ({type(weight).__name__}, {weight.dtype})"
    return None


def _is_valid(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = [hidden, weight] if bias is None else [hidden, weight, bias]
    return (
        weight.dim() == 2
        and hidden.shape[-1] == weight.shape[1] > 0
        and (bias is None or (has_dense_data(bias) and bias.shape == weight.shape[:1]))
        and len({(t.device, matmul_dtype(t)) for t in tensors}) == 1
    )


def _is_being_transformed() -> bool:
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
