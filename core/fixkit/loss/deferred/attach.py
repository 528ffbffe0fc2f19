"""Finds a model's output head and puts the hooks on it."""

from __future__ import annotations

import difflib
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.errors import FixkitError
from fixkit.findings import Finding, Notify
from fixkit.loss.deferred.intercept import mark, report_lost_mark
from fixkit.loss.deferred.source import protect_readers_of
from fixkit.loss.deferred.witness import Witness
from fixkit.loss.functions import uncompiled
from fixkit.module_hooks import TransientHook, find_hook, remove_hooks


class _LossHook(TransientHook):
    def __init__(self, witness: Witness, chunk_tokens: int | None = None) -> None:
        self.witness = witness
        self.chunk_tokens = chunk_tokens


class _BeforeLayer(_LossHook):
    def __call__(self, layer: nn.Linear, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if torch.compiler.is_compiling() and not _may_break_graph(self):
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
        if not torch.compiler.is_compiling() or _may_break_graph(self):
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


def find_head(model: nn.Module, name: str | None) -> tuple[str, nn.Module] | None:
    """Return the name and module of the output head: the named one, or the model's own choice."""
    modules = dict(model.named_modules())
    if name is not None:
        # A wrapper, such as PEFT's, puts a prefix before the name that the user knows.
        found = [name] if name in modules else [n for n in modules if n.endswith(f".{name}")]
        if len(found) == 1:
            return name, modules[found[0]]
        linear = [n for n, module in modules.items() if isinstance(module, nn.Linear)]
        nearest = found or difflib.get_close_matches(name, linear, n=3, cutoff=0)
        raise FixkitError(
            f"loss.head is {name!r}, and the model has {len(found) or 'no'} modules of that name. "
            f"Name one of its linear layers, such as: {', '.join(nearest) or '(it has none)'}."
        )
    for module in modules.values():
        getter = getattr(module, "get_output_embeddings", None)
        if getter is not None:
            try:
                head = getter()
            except NotImplementedError:
                return None
            return next(((n, m) for n, m in modules.items() if m is head), None)
    return None


def defer_logits(
    model: nn.Module, notify: Notify, *, head: str | None = None, chunk_tokens: int | None = None
) -> None:
    """Make the head of ``model`` return deferred logits. Doing it again replaces the settings."""
    found = find_head(model, head)
    if found is None:
        seen = "The model declares no language-model head."
        notify(
            Finding("loss", "not_needed", seen, "If it has one, name it in loss.head.", "loss.head")
        )
        return
    name, module = found
    layers = _projections(module)
    hooks = [find_hook(layer, _BeforeLayer) for layer in layers]
    if hooks and all(
        h and (h.witness.notify, h.chunk_tokens) == (notify, chunk_tokens) for h in hooks
    ):
        return

    for part in (model, *module.modules()):
        remove_hooks(part, _LossHook)
    witness = Witness(name.rpartition("base_model.model.")[2] or "The model", notify)
    if not layers:
        witness.stepped_aside(f"is a {type(module).__name__}, with no nn.Linear in it")
        return
    for layer in layers:
        if _is_quantised(layer):
            witness.stepped_aside(f"is quantised ({type(layer).__name__})")
            return
    for layer in layers:
        layer.register_forward_pre_hook(_BeforeLayer(witness, chunk_tokens))
        layer.register_forward_hook(_AfterLayer(witness))
    model.register_forward_hook(_AfterModel(witness))
    loading = (getattr(hook, "hook", None) for hook in model._load_state_dict_pre_hooks.values())
    if not any(isinstance(hook, _BeforeLoad) for hook in loading):
        model._register_load_state_dict_pre_hook(_BeforeLoad(), with_module=True)
    witness.attached(layers[0].out_features)


def _projections(head: nn.Module) -> list[nn.Linear]:
    """Return the layers that map onto the vocabulary: the head, or it and its adapters."""
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    widest = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == widest]


def _is_quantised(layer: nn.Linear) -> bool:
    """Such layers pass their input to kernels of their own, which must not meet a marked one."""
    weight = layer._parameters.get("weight")
    return weight is not None and (not weight.is_floating_point() or hasattr(weight, "quant_state"))


@torch.compiler.assume_constant_result
def _may_break_graph(hook: _LossHook) -> bool:
    """Runs while ``torch.compile`` traces. Deferring breaks the graph, which may be forbidden."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        tracer = InstructionTranslator.current_tx()
        whole = tracer.one_graph or getattr(tracer, "error_on_graph_break", False)
    except AttributeError:  # torch.export runs the model with no such tracer.
        whole = True
    if whole:
        hook.witness.head_has_run = True
        hook.witness.stepped_aside("is compiled with fullgraph=True or exported")
    return not whole
