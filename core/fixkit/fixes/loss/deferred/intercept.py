"""Catches a head's ``F.linear`` or matmul, and decides whether to defer it.

The head's own ``forward`` still runs, so the weight is the one that it would use: parametrised,
gathered by FSDP or a replica's. A pre-hook wraps the input in a tensor subclass, ``_MarkedInput``,
whose ``__torch_function__`` gets that call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fixkit.common.hooks import TransientHook, remove_hooks
from fixkit.common.host_sync import is_capturing
from fixkit.common.modules import is_fsdp_managed
from fixkit.common.tensors import is_dtensor, is_zero3
from fixkit.fixes.loss.chunked.linear import matmul_dtype
from fixkit.fixes.loss.chunked.sizes import chunk_rows, chunking_saves_memory
from fixkit.fixes.loss.deferred import tracing
from fixkit.fixes.loss.deferred.deepspeed import (
    has_plain_forward,
    has_replaced_linear,
    replace_output,
)
from fixkit.fixes.loss.deferred.head import WeightHistory
from fixkit.fixes.loss.deferred.linear import deferred_linear
from fixkit.fixes.loss.deferred.projection import CASTS, Projection, as_projection
from fixkit.fixes.loss.deferred.reporting import Evidence, HeadReporter, LogitsUse, Stage
from fixkit.fixes.loss.deferred.slices import SliceCounter
from fixkit.fixes.loss.deferred.storage import checkpoint_region, with_fallback
from fixkit.fixes.loss.torch_utils import has_dense_data, uncompiled

_MAX_WEIGHT_VERSIONS = 3
_TOO_SMALL = "the logits are too small to gain from chunks"
_NO_PROJECTION = "a hook or its forward does not pass its input to F.linear or a matmul"


class HeadHook(TransientHook):
    """The pre-hook of a layer that maps onto the vocabulary: an ``nn.Linear`` or an embedding.

    Attributes:
        marks_input: Whether the layer has been called with hidden states.
    """

    def __init__(self, reporter: HeadReporter, chunk_tokens: int | None) -> None:
        self.reporter = reporter
        self.chunk_tokens = chunk_tokens
        self.observes = reporter.policy.observes
        self.fix = "" if self.observes else "loss"  # An adapter makes way for a hook that defers.
        self.history = WeightHistory()
        self.slices = SliceCounter()
        self.marks_input = False
        self.key = tracing.key_of(reporter)
        self._ran_in_checkpoint = False

    def __call__(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        with_grad, hidden = torch.is_grad_enabled(), args[0] if args else None
        width, hidden_size = _weight_shape(layer)
        if isinstance(layer, nn.Embedding) and not (
            isinstance(hidden, Tensor) and hidden.is_floating_point()
        ):
            return None
        if not isinstance(hidden, Tensor):
            tracing.note(self.key, Stage.FULL.value, "it is given its input by keyword", with_grad)
            return None
        if torch.compiler.is_compiling() and not self._is_worth_a_break(hidden, width, hidden_size):
            return None
        return self._mark(layer, args)

    def defer(self, projection: Projection, *, weight_is_freed: bool) -> Tensor | None:
        """Return the deferred logits of a projection outside any layer, or None to compute them."""
        hidden, weight, _ = projection
        if self.reporter.has_failed or self.reporter.is_dismissed:
            return None
        call = self._begin(hidden, len(weight), weight.shape[1], weight_is_freed)
        if call is None or not call.is_supported(hidden):
            return None
        if checkpoint_region() is not None:  # Its second run might not be caught.
            call.note(Stage.FULL, "a checkpointed function multiplies by its weight")
            return None
        if self.observes:
            call.observe(hidden, weight)
            return None
        return call.deferred(*projection)

    def _is_worth_a_break(self, hidden: Tensor, width: int, hidden_size: int) -> bool:
        """Runs while ``torch.compile`` traces. A break at each slice would cost too much."""
        with_grad, default_size = torch.is_grad_enabled(), chunk_rows(width, hidden.device)
        calls = tracing.count_call(self.key) if with_grad else 1
        size = (self.chunk_tokens or default_size) * hidden_size
        if with_grad and calls * hidden.numel() > default_size * hidden_size:
            tracing.note_large(self.key)
        if calls * hidden.numel() <= size or width < 2:
            tracing.note(self.key, Stage.TOO_SMALL.value, _TOO_SMALL, with_grad)
        elif hidden.numel() <= size:
            tracing.note(self.key, Stage.FULL.value, "it is compiled, and called on slices", True)
        else:
            return bool(tracing.may_break_graph(self.key, with_grad, hidden.is_cpu))
        return False

    @uncompiled
    def _mark(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self.marks_input = True
        if self.reporter.has_failed:
            return None
        # A checkpointed function must do in its second run what it did in its first.
        if self.reporter.is_dismissed and not self._ran_in_checkpoint:
            remove_hooks(layer, HeadHook)
            return None

        def mark() -> Tensor | None:
            is_freed = is_fsdp_managed(layer) or _is_partitioned(layer)
            call = self._begin(args[0], *_weight_shape(layer), is_freed)
            if call is not None and self.reporter.is_guess:
                self._ran_in_checkpoint |= checkpoint_region() is not None
            return None if call is None else call.mark(layer, args[0])

        marked = with_fallback(self.reporter, mark, lambda: None)
        return None if marked is None else (marked, *args[1:])

    def _begin(
        self, hidden: Tensor, width: int, hidden_size: int, weight_is_freed: bool
    ) -> _HeadCall | None:
        """Return None unless this call, or the step that it is a slice of, has large logits."""
        with_grad, default_size = torch.is_grad_enabled(), chunk_rows(width, hidden.device)
        chunk_size = self.chunk_tokens or default_size
        tokens, is_long = hidden.numel() // max(hidden_size, 1), True
        if tokens <= chunk_size and with_grad and _may_be_slice(hidden):
            tokens, is_long = self.slices.add(hidden, chunk_size)
        if tokens <= chunk_size or width < 2:
            self.reporter.note(Stage.TOO_SMALL, _TOO_SMALL, with_grad=with_grad)
            if with_grad and hidden.dim() < 3 and self.reporter.evidence is Evidence.WIDTH:
                self.reporter.dismiss("it has one small output for each sample")
            return None
        if with_grad and tokens > default_size and not hidden.is_meta:
            self.reporter.is_large = True
        if not is_long:
            self.reporter.note(Stage.FULL, "it is called on a few tokens at a time", with_grad=True)
            return None
        return _HeadCall(self, width, chunk_size, tokens, weight_is_freed, with_grad)


class SkippedHeadHook(TransientHook):
    """The forward hook of a head that cannot be deferred. It finds out if that matters."""

    def __init__(self, reporter: HeadReporter) -> None:
        self.reporter = reporter
        self.key = tracing.key_of(reporter)

    def __call__(self, head: nn.Module, args: tuple[Any, ...], logits: object) -> None:
        if isinstance(logits, Tensor) and logits.requires_grad and logits.dim() > 1:
            width = logits.shape[-1]
            if logits.numel() > chunk_rows(width, logits.device) * width:
                tracing.note_large(self.key)


def _weight_shape(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    return layer.out_features, layer.in_features


def _may_be_slice(hidden: Tensor) -> bool:
    """Whether autograd will keep this call's logits. A checkpointed function keeps none."""
    is_ordinary = has_dense_data(hidden) and not is_being_transformed()
    return is_ordinary and checkpoint_region() is None


@dataclass
class _HeadCall:
    """One call of a head, in a step with more than a chunk of tokens.

    Attributes:
        step_tokens: The call's tokens or, if it is one slice of many, those of all.
        weight_is_freed: Whether the weight's memory is freed after the call, as under FSDP
            or ZeRO-3.
    """

    hook: HeadHook
    width: int
    chunk_size: int
    step_tokens: int
    weight_is_freed: bool
    with_grad: bool

    def is_supported(self, hidden: Tensor) -> bool:
        """Whether logits can be deferred here at all. If not, the report is told why."""
        if is_being_transformed():
            self.note(Stage.FULL, "it is traced, or run under torch.func or forward-mode autograd")
        elif is_capturing():  # The label tokens, and so the chunks, would be those of one batch.
            self.note(Stage.FULL, "it is captured in a CUDA graph")
        elif not has_dense_data(hidden):
            self.note(Stage.FULL, f"it is given a {type(hidden).__name__}, not an ordinary tensor")
        else:
            return True
        return False

    def mark(self, layer: Any, hidden: Tensor) -> Tensor | None:
        """Return the input to give ``layer``, or None if its logits are simply to be computed."""
        if not self.is_supported(hidden):
            return None
        if self.hook.observes:
            # A parametrisation may have state: do not run it.
            weight: Tensor | None = layer._parameters.get("weight")
            if weight is None or is_zero3(weight):
                weight = hidden.new_empty(()).expand(_weight_shape(layer))
            self.observe(hidden, weight)
            return None
        if _is_partitioned(layer) and not has_plain_forward(layer):
            self.note(Stage.FULL, "it is partitioned by ZeRO-3 and has a forward of its own")
            return None
        self.note(Stage.MARKED, _NO_PROJECTION)
        reporter = self.hook.reporter
        if hidden.grad_fn is not None and not reporter.has_reached(Stage.NO_GAIN, with_grad=True):
            hidden.register_hook(lambda _: reporter.missed())
        if (_is_partitioned(layer) or has_replaced_linear()) and has_plain_forward(layer):
            return replace_output(layer, hidden, lambda *args: self.run(F.linear, args, {}))
        return _MarkedInput.of(hidden, self)

    def run(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a torch function on the head's input. Defer it if it makes the logits."""

        def deferred() -> Tensor | None:
            projection = as_projection(func, args, kwargs)
            if projection is None or 2 * len(projection.weight) <= self.width:
                return None
            # With gradients turned off since, this may be the inside of an autograd function.
            is_inside = self.with_grad and not torch.is_grad_enabled()
            return None if is_inside else self.deferred(*projection)

        logits = with_fallback(self.hook.reporter, deferred, lambda: func(*args, **kwargs))
        return func(*args, **kwargs) if logits is None else logits

    def deferred(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """Return deferred logits, if that is safe and saves memory."""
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
        is_cheap = self.hook.chunk_tokens is not None or self.step_tokens >= weight.shape[1]
        may_copy = is_cheap or takes_grad or weight.dtype != dtype
        snapshot = None
        if is_cheap or history.num_versions(weight.device) < _MAX_WEIGHT_VERSIONS:
            is_freed = self.weight_is_freed
            snapshot = history.snapshot(weight, dtype, is_freed=is_freed, may_copy=may_copy)
        if snapshot is None:
            self.note(Stage.NO_GAIN, "a copy of its weight would be larger than the logits")
            return None
        outcome = "but no step has trained on them" if takes_grad else "and computed where read"
        self.note(Stage.DEFERRED, f"its logits are deferred, {outcome}")
        use = LogitsUse(
            self.hook.reporter, tokens, len(weight), dtype.itemsize, self.chunk_size, takes_grad
        )
        use.step_tokens = self.step_tokens
        return deferred_linear(hidden, weight, bias, snapshot, use)

    def observe(self, hidden: Tensor, weight: Tensor) -> None:
        """Under ``mode: observe``, report what would be deferred."""
        if self._is_worthwhile(hidden, weight) and torch.is_grad_enabled():
            itemsize = matmul_dtype(hidden).itemsize
            self.hook.reporter.would_defer(
                self.hook.reporter.describe(self.step_tokens, self.width, itemsize, "makes")
            )

    def _is_worthwhile(self, hidden: Tensor, weight: Tensor) -> bool:
        if reason := _unsupported_reason(weight):
            self.note(Stage.FULL, reason)
            return False
        tokens, dtype = self.step_tokens, matmul_dtype(hidden)
        # A chunk size that the user chose applies even if it saves nothing.
        if self.hook.chunk_tokens or chunking_saves_memory(tokens, self.chunk_size, weight, dtype):
            return True
        self.note(Stage.NO_GAIN, _TOO_SMALL)
        return False

    def note(self, stage: Stage, reason: str) -> None:
        """Tell the report what became of this call."""
        self.hook.reporter.note(stage, reason, with_grad=torch.is_grad_enabled())


class _MarkedInput(Tensor):
    """A head's input. Any function but a cast or a projection sees the tensor that was marked."""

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
        call = next(t.call for t in tree_leaves((args, kwargs)) if isinstance(t, _MarkedInput))
        is_first = any(isinstance(t, _MarkedInput) for t in args[: 1 + (func is torch.einsum)])
        args, kwargs = tree_map_only(
            _MarkedInput, lambda t: t.original, (tuple(args), kwargs or {})
        )
        if not is_first:
            return func(*args, **kwargs)
        result = call.run(func, args, kwargs)
        is_cast = getattr(func, "__name__", "") in CASTS and isinstance(result, Tensor)
        return cls.of(result, call) if is_cast else result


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


def is_being_transformed() -> bool:
    """Whether ``torch.jit.trace``, ``torch.func`` or forward-mode autograd runs the model."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
