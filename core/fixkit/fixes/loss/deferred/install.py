"""Finds a model's output head and puts the hooks on it."""

from __future__ import annotations

import contextlib
import difflib
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from fixkit.common.hooks import TransientHook, find_hook, remove_hooks
from fixkit.errors import FixkitError
from fixkit.fixes.loss.deferred.intercept import mark, report_lost_mark
from fixkit.fixes.loss.deferred.source import protect_readers_of
from fixkit.fixes.loss.deferred.witness import Witness
from fixkit.fixes.loss.functional import uncompiled
from fixkit.report.finding import Finding, Notify

_witnesses: weakref.WeakValueDictionary[str, Witness] = weakref.WeakValueDictionary()
"""A function that runs while ``torch.compile`` traces can be given constants only."""


class _LossHook(TransientHook):
    fix = "loss"

    def __init__(self, witness: Witness, chunk_tokens: int | None = None) -> None:
        self.witness = witness
        self.chunk_tokens = chunk_tokens
        self.key = str(id(witness))
        _witnesses[self.key] = witness


class _BeforeLayer(_LossHook):
    def __call__(self, layer: nn.Linear, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if torch.compiler.is_compiling() and not _may_break_graph(self.key):
            return None
        return self._mark(layer, args)

    @uncompiled
    def _mark(self, layer: nn.Linear, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self.witness.head_has_run = True
        if not args or not isinstance(args[0], Tensor):
            self.witness.stepped_aside("is given its input by keyword")
            return None
        return mark(layer, args[0], self.chunk_tokens, self.witness), *args[1:]


class _AfterLayer(_LossHook):
    def __call__(self, layer: nn.Linear, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() or _may_break_graph(self.key):
            report_lost_mark()


class _AfterModel(_LossHook):
    def __call__(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() and not self.witness.head_has_run:
            self.witness.stepped_aside(
                "was not called by the model, which may have a fused loss (Liger, Unsloth, TRL)"
            )


class _BeforeLoad(TransientHook):
    def __call__(self, model: nn.Module, *_: Any) -> None:
        protect_readers_of(model.parameters())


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
    """Refuse a name that is no module's."""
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
        notify(Finding("loss", "not_needed", seen, done, "loss.head"))
        return
    for path, module in heads.items():
        name = path.replace("base_model.model.", "") or "The model"
        name = f"The {companion}'s {name}" if companion else name
        witness = Witness(_earlier_name(module, notify, name), notify)
        if _hook_head(module, witness, chunk_tokens) and len(heads) == 1:
            for part in model.modules():
                remove_hooks(part, _AfterModel)
            model.register_forward_hook(_AfterModel(witness))
    loading = (getattr(hook, "hook", None) for hook in model._load_state_dict_pre_hooks.values())
    if not any(isinstance(hook, _BeforeLoad) for hook in loading):
        model._register_load_state_dict_pre_hook(_BeforeLoad(), with_module=True)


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
    """A head keeps its row in the report when its model is put inside another module."""
    hooks = (find_hook(layer, _BeforeLayer) for layer in _projections(head))
    earlier = (hook.witness.name for hook in hooks if hook and hook.witness.notify == notify)
    return next((old for old in earlier if name.endswith(f".{old}")), name)


def _hook_head(head: nn.Module, witness: Witness, chunk_tokens: int | None) -> bool:
    """Return whether new hooks were put on."""
    layers = _projections(head)
    if not layers:
        witness.stepped_aside(f"is a {type(head).__name__}, with no nn.Linear in it")
        return False
    if quantised := next(filter(_is_quantised, layers), None):
        witness.stepped_aside(f"is quantised ({type(quantised).__name__})")
        return False
    wanted = (witness.name, witness.notify, chunk_tokens)
    hooks = [find_hook(layer, _BeforeLayer) for layer in layers]
    if all(h and (h.witness.name, h.witness.notify, h.chunk_tokens) == wanted for h in hooks):
        return False
    restore_logits(head)
    for layer in layers:
        layer.register_forward_pre_hook(_BeforeLayer(witness, chunk_tokens))
        layer.register_forward_hook(_AfterLayer(witness))
    witness.attached(layers[0].out_features)
    return True


def _projections(head: nn.Module) -> list[nn.Linear]:
    """Return the layers that map onto the vocabulary: the head, or it and its adapters."""
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    widest = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == widest]


def _is_quantised(layer: nn.Linear) -> bool:
    """Such layers pass their input to kernels of their own, which must not meet a marked one."""
    weight = layer._parameters.get("weight")
    return weight is not None and (not weight.is_floating_point() or hasattr(weight, "quant_state"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_break_graph(key: str) -> bool:
    """Runs while ``torch.compile`` traces. Deferring breaks the graph, which may be forbidden."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        tracer = InstructionTranslator.current_tx()
        whole = tracer.one_graph or getattr(tracer, "error_on_graph_break", False)
    except AttributeError:  # torch.export runs the model with no such tracer.
        whole = True
    if whole:
        _witnesses[key].head_has_run = True
        _witnesses[key].stepped_aside("is compiled with fullgraph=True or exported")
    return not whole
