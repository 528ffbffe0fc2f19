"""Catches the ``F.linear`` call inside a head, and decides whether to defer it.

The head's own ``forward`` still runs, so the weight is the one that it would use: parametrised,
gathered by FSDP or a replica's. Its input is marked, which brings ``F.linear`` here.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fixkit.fixes.loss.checks import is_plain
from fixkit.fixes.loss.chunked.linear import matmul_dtype
from fixkit.fixes.loss.chunked.sizes import chunk_rows, chunking_saves_memory
from fixkit.fixes.loss.deferred.defer import deferred_linear
from fixkit.fixes.loss.deferred.witness import Witness
from fixkit.fixes.loss.functional import uncompiled

_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"}

_waiting = threading.local()
"""``request`` is the call of a head whose input was marked and has not reached ``F.linear``."""


@dataclass
class Request:
    """One call of a head.

    Attributes:
        forced: Whether the user chose ``chunk``, so that it is used even where it saves nothing.
        transient: Whether the weight's memory is freed after the call.
    """

    chunk: int
    forced: bool
    transient: bool
    witness: Witness

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return deferred logits if that is safe and worth it, and else real ones."""
        _waiting.request = None
        tokens = input.shape[:-1].numel()
        if reason := _obstacle(weight):
            self.witness.stepped_aside(reason)
        elif not _is_valid(input, weight, bias):
            pass  # torch raises its usual error below.
        elif self.forced or chunking_saves_memory(tokens, self.chunk, weight, matmul_dtype(input)):
            return deferred_linear(
                input,
                weight,
                bias,
                chunk=self.chunk,
                witness=self.witness,
                transient=self.transient,
            )
        else:
            self.witness.too_small(tokens, weight.shape[0])
        return F.linear(input, weight, bias)


class MarkedInput(Tensor):
    """A head's input. Any function but a cast or ``F.linear`` sees the tensor that was marked."""

    original: Tensor
    request: Request

    @staticmethod
    def of(original: Tensor, request: Request) -> MarkedInput:
        """Return ``original``, marked."""
        with torch._C._DisableTorchDispatch():  # Under a dispatch mode, older torch refuses this.
            marked = original.as_subclass(MarkedInput)
        marked.original, marked.request = original, request
        return marked

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        args, kwargs = tree_map_only(MarkedInput, lambda t: t.original, (tuple(args), kwargs or {}))
        if isinstance(first, MarkedInput) and func is F.linear:
            return first.request.linear(*args, **kwargs)
        result = func(*args, **kwargs)
        is_cast = getattr(func, "__name__", "") in _CASTS and isinstance(result, Tensor)
        return (
            cls.of(result, first.request) if isinstance(first, MarkedInput) and is_cast else result
        )


def mark(layer: nn.Linear, hidden: Tensor, chunk_tokens: int | None, witness: Witness) -> Tensor:
    """Return the input to give ``layer``: marked, unless its logits are simply to be computed."""
    _waiting.request = None
    if _is_being_transformed():
        witness.stepped_aside("is being traced, or run under torch.func or forward-mode autograd")
        return hidden
    tokens = hidden.shape[:-1].numel()
    chunk = chunk_tokens or chunk_rows(layer.out_features, hidden.device)
    if tokens <= chunk or layer.out_features < 2:
        witness.too_small(tokens, layer.out_features)
        return hidden
    if not is_plain(hidden):
        witness.stepped_aside(f"is given a {type(hidden).__name__}, not an ordinary tensor")
        return hidden
    transient = getattr(layer, "_is_fsdp_managed_module", False)
    _waiting.request = Request(chunk, chunk_tokens is not None, transient, witness)
    return MarkedInput.of(hidden, _waiting.request)


@uncompiled
def report_lost_mark() -> None:
    """Call after the layer has run."""
    request, _waiting.request = getattr(_waiting, "request", None), None
    if request is not None:
        request.witness.stepped_aside("has a hook or a forward that keeps its input from F.linear")


def _obstacle(weight: Tensor) -> str | None:
    """Return why a head with this weight cannot be deferred, to follow the head's name."""
    if hasattr(weight, "ds_id"):
        return "is partitioned by ZeRO-3, which frees its weight between uses"
    if hasattr(weight, "device_mesh"):
        return "is tensor-parallel"
    if not is_plain(weight) or not weight.is_floating_point() or weight.dtype.itemsize < 2:
        return f"has a quantised or wrapped weight ({type(weight).__name__}, {weight.dtype})"
    return None


def _is_valid(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = [hidden, weight] if bias is None else [hidden, weight, bias]
    return (
        weight.dim() == 2
        and hidden.shape[-1] == weight.shape[1] > 0
        and (bias is None or (is_plain(bias) and bias.shape == weight.shape[:1]))
        and len({(t.device, matmul_dtype(t)) for t in tensors}) == 1
    )


def _is_being_transformed() -> bool:
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
