"""Hooks a model's output head, catches its ``F.linear`` call, and decides whether to defer it.

The head's own ``forward`` still runs, so the weight is the one that it would use: parametrised,
gathered by FSDP or a replica's. A pre-hook wraps the input in a tensor subclass, ``_MarkedInput``,
whose ``__torch_function__`` gets the ``F.linear`` call.
"""

from __future__ import annotations

import contextlib
import difflib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fixkit.common.hooks import TransientHook, find_hook, remove_hooks
from fixkit.common.modules import is_fsdp_managed
from fixkit.common.tensors import is_bnb_quantized, is_dtensor, is_zero3
from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.linear import matmul_dtype
from fixkit.fixes.loss.chunked.sizes import chunk_rows, chunking_saves_memory
from fixkit.fixes.loss.deferred.head import copy_weights_before_write
from fixkit.fixes.loss.deferred.reporting import HeadReporter
from fixkit.fixes.loss.deferred.tensor import deferred_linear
from fixkit.fixes.loss.torch_utils import has_dense_data, uncompiled
from fixkit.report.finding import Finding, Notify

_reporters: weakref.WeakValueDictionary[str, HeadReporter] = weakref.WeakValueDictionary()
"""By key, since a function that runs while ``torch.compile`` traces takes only constants."""

_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"}

_pending = threading.local()
"""Its ``call`` is the head call whose input was marked and has not reached ``F.linear`` yet."""


class _LossHook(TransientHook):
    fix = "loss"

    def __init__(self, reporter: HeadReporter, chunk_tokens: int | None = None) -> None:
        self.reporter = reporter
        self.chunk_tokens = chunk_tokens
        self.key = str(id(reporter))
        _reporters[self.key] = reporter


class _LinearPreHook(_LossHook):
    def __call__(self, layer: nn.Linear, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if torch.compiler.is_compiling() and not _may_break_graph(self.key):
            return None
        return self._mark(layer, args)

    @uncompiled
    def _mark(self, layer: nn.Linear, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self.reporter.head_has_run = True
        if not args or not isinstance(args[0], Tensor):
            self.reporter.skipped("is given its input by keyword")
            return None
        return _mark_input(layer, args[0], self.chunk_tokens, self.reporter), *args[1:]


class _LinearHook(_LossHook):
    def __call__(self, layer: nn.Linear, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() or _may_break_graph(self.key):
            _report_missed_linear()


class _ModelHook(_LossHook):
    def __call__(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() and not self.reporter.head_has_run:
            self.reporter.skipped(
                "was not called by the model, which may have a fused loss (Liger, Unsloth, TRL)"
            )


class _LoadStateDictPreHook(TransientHook):
    def __call__(self, model: nn.Module, *_: Any) -> None:
        copy_weights_before_write(model.parameters())


def find_heads(model: nn.Module, name: str | None) -> dict[str, nn.Module]:
    """Return the output heads by name: those called ``name``, or those that the model declares.

    There are several where a model holds a student and a teacher.
    """
    modules = dict(model.named_modules())
    if name in modules:
        return {str(name): modules[name]}
    if name is not None:
        # A wrapper, such as PEFT's, puts a prefix before the name that users know.
        return {path: module for path, module in modules.items() if path.endswith(f".{name}")}
    declared = set(map(id, _declared_heads(model)))  # A torchmetrics module equals anything.
    return {path: module for path, module in modules.items() if id(module) in declared}


def check_head(model: nn.Module, name: str) -> None:
    """Raise unless ``name``, the value of ``loss.head``, names a module."""
    if not find_heads(model, name):
        layers = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
        nearest = difflib.get_close_matches(name, layers, n=3, cutoff=0)
        raise FixkitError(
            f"loss.head is {name!r}, and the model has no module of that name. Name one of its "
            f"linear layers, such as: {', '.join(nearest) or '(it has none)'}."
        )


def defer_logits(
    model: nn.Module,
    notify: Notify,
    *,
    head: str | None = None,
    chunk_tokens: int | None = None,
    companion: str = "",
) -> None:
    """Make the heads of ``model`` return deferred logits. Doing it again replaces the settings.

    ``companion`` is the report's name for a model that is not the run's main one.
    """
    heads = find_heads(model, head) or find_heads(model, None)
    if not heads:
        seen = f"The {companion or 'model'} declares no language-model head."
        done = "If it has one, name it in loss.head."
        notify(Finding("loss", "not_needed", seen, done, "loss.head", "no head"))
        return
    for path, module in heads.items():
        name = path.replace("base_model.model.", "") or "The model"
        name = f"The {companion}'s {name}" if companion else name
        reporter = HeadReporter(_earlier_name(module, notify, name), notify)
        if _hook_head(module, reporter, chunk_tokens) and len(heads) == 1:
            for part in model.modules():
                remove_hooks(part, _ModelHook)
            model.register_forward_hook(_ModelHook(reporter))
    load_hooks = (getattr(hook, "hook", None) for hook in model._load_state_dict_pre_hooks.values())
    if not any(isinstance(hook, _LoadStateDictPreHook) for hook in load_hooks):
        model._register_load_state_dict_pre_hook(_LoadStateDictPreHook(), with_module=True)


def restore_logits(model: nn.Module) -> None:
    """Undo ``defer_logits``."""
    for module in model.modules():
        remove_hooks(module, _LossHook)


def _declared_heads(module: nn.Module) -> Iterator[nn.Module]:
    head = None
    with contextlib.suppress(AttributeError, NotImplementedError):
        head = cast(Any, module).get_output_embeddings()
    if isinstance(head, nn.Module):
        yield head
    else:
        for child in module.children():
            yield from _declared_heads(child)


def _earlier_name(head: nn.Module, notify: Notify, name: str) -> str:
    """A head keeps its name in the report when its model is put inside another module."""
    hooks = (find_hook(layer, _LinearPreHook) for layer in _vocab_layers(head))
    earlier = (hook.reporter.name for hook in hooks if hook and hook.reporter.notify == notify)
    return next((old for old in earlier if name.endswith(f".{old}")), name)


def _hook_head(head: nn.Module, reporter: HeadReporter, chunk_tokens: int | None) -> bool:
    """Hook the head's layers. Return False if that is unsupported or done already."""
    layers = _vocab_layers(head)
    if not layers:
        reporter.skipped(f"is a {type(head).__name__}, with no nn.Linear in it")
        return False
    if quantised := next(filter(_is_quantised, layers), None):
        reporter.skipped(f"is quantised ({type(quantised).__name__})")
        return False
    wanted = (reporter.name, reporter.notify, chunk_tokens)
    hooks = [find_hook(layer, _LinearPreHook) for layer in layers]
    if all(h and (h.reporter.name, h.reporter.notify, h.chunk_tokens) == wanted for h in hooks):
        return False
    restore_logits(head)
    for layer in layers:
        layer.register_forward_pre_hook(_LinearPreHook(reporter, chunk_tokens))
        layer.register_forward_hook(_LinearHook(reporter))
    reporter.hooked(layers[0].out_features)
    return True


def _vocab_layers(head: nn.Module) -> list[nn.Linear]:
    """Return the layers that map onto the vocabulary: the head, or it and its adapters."""
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    widest = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == widest]


def _is_quantised(layer: nn.Linear) -> bool:
    """Such a layer passes its input to kernels of its own, which a subclass would break."""
    weight = layer._parameters.get("weight")
    return weight is not None and (not weight.is_floating_point() or is_bnb_quantized(weight))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_break_graph(key: str) -> bool:
    """Runs while ``torch.compile`` traces. Deferring breaks the graph, which may be forbidden."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        tracer = InstructionTranslator.current_tx()
        is_fullgraph = tracer.one_graph or getattr(tracer, "error_on_graph_break", False)
    except AttributeError:  # torch.export runs the model with no such tracer.
        is_fullgraph = True
    if is_fullgraph:
        _reporters[key].head_has_run = True
        _reporters[key].skipped("is compiled with fullgraph=True or exported")
    return not is_fullgraph


@dataclass
class _HeadCall:
    """One call of a head.

    Attributes:
        forced: Whether the user chose ``chunk_size``, so that it applies even if it saves nothing.
        weight_is_freed: Whether the weight's memory is freed after the call, as under FSDP.
    """

    chunk_size: int
    forced: bool
    weight_is_freed: bool
    reporter: HeadReporter

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return deferred logits if that is safe and saves memory, and else ordinary ones."""
        _pending.call = None
        tokens = input.shape[:-1].numel()
        if reason := _unsupported_reason(weight):
            self.reporter.skipped(reason)
        elif not _is_valid(input, weight, bias):
            pass  # torch raises its usual error below.
        elif self.forced or chunking_saves_memory(
            tokens, self.chunk_size, weight, matmul_dtype(input)
        ):
            return deferred_linear(
                input,
                weight,
                bias,
                chunk_size=self.chunk_size,
                reporter=self.reporter,
                weight_is_freed=self.weight_is_freed,
            )
        else:
            self.reporter.too_small(tokens, weight.shape[0])
        return F.linear(input, weight, bias)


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


def _mark_input(
    layer: nn.Linear, hidden: Tensor, chunk_tokens: int | None, reporter: HeadReporter
) -> Tensor:
    """Return the input to give ``layer``: marked, unless its logits are simply to be computed."""
    _pending.call = None
    if _is_being_transformed():
        reporter.skipped("is being traced, or run under torch.func or forward-mode autograd")
        return hidden
    tokens = hidden.shape[:-1].numel()
    chunk_size = chunk_tokens or chunk_rows(layer.out_features, hidden.device)
    if tokens <= chunk_size or layer.out_features < 2:
        reporter.too_small(tokens, layer.out_features)
        return hidden
    if not has_dense_data(hidden):
        reporter.skipped(f"is given a {type(hidden).__name__}, not an ordinary tensor")
        return hidden
    weight_is_freed = is_fsdp_managed(layer)
    _pending.call = _HeadCall(chunk_size, chunk_tokens is not None, weight_is_freed, reporter)
    return _MarkedInput.of(hidden, _pending.call)


@uncompiled
def _report_missed_linear() -> None:
    """After the layer has run, warn if its marked input never reached ``F.linear``."""
    call, _pending.call = getattr(_pending, "call", None), None
    if call is not None:
        call.reporter.skipped("has a hook or a forward that does not pass its input to F.linear")


def _unsupported_reason(weight: Tensor) -> str | None:
    """Return why a head with this weight cannot be deferred, to follow the head's name."""
    if is_zero3(weight):
        return "is partitioned by ZeRO-3, which frees its weight between uses"
    if is_dtensor(weight):
        return "is tensor-parallel"
    if not has_dense_data(weight) or not weight.is_floating_point() or weight.dtype.itemsize < 2:
        return f"has a quantised or wrapped weight ({type(weight).__name__}, {weight.dtype})"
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
