"""Finds a model's output heads, and hooks them."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator
from typing import Any, cast

from torch import nn

from fixkit.common.hooks import find_hook, remove_hooks
from fixkit.common.tensors import is_bnb_quantized
from fixkit.errors import FixkitError
from fixkit.fixes.loss.deferred.intercept import HeadHook
from fixkit.fixes.loss.deferred.reporting import HeadReporter, Stage
from fixkit.report.finding import Finding, Notify
from fixkit.report.policy import Policy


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
    policy: Policy | None = None,
) -> None:
    """Make the heads of ``model`` return deferred logits. Doing it again replaces the settings.

    ``companion`` is the report's name for a model that is not the run's main one.
    """
    heads = find_heads(model, head) or find_heads(model, None)
    if not heads:
        seen = f"The {companion or 'model'} declares no language-model head, so none is chunked."
        done = "If it has one, name it in loss.head."
        topic = f"no head: {companion}" if companion else "no head"
        notify(Finding("loss", "not_needed", seen, done, "loss.head", topic))
        return
    for path, module in heads.items():
        name = path.replace("base_model.model.", "") or "The model"
        name = f"The {companion}'s {name}" if companion else name
        reporter = HeadReporter(_earlier_name(module, notify, name), notify, policy or Policy())
        if not _vocab_layers(module) and head is not None and find_heads(model, head):
            seen = f"loss.head names a {type(module).__name__}, which has no nn.Linear in it."
            done = "The loss is not chunked. Name the layer that maps onto the vocabulary."
            notify(Finding("loss", "warning", seen, done, "loss.head", reporter.name))
        else:
            _hook_head(module, reporter, chunk_tokens)


def deferring_heads(model: nn.Module) -> set[str]:
    """Return the report's names of the heads that are hooked, and not known to train unchunked."""
    hooks = filter(None, (find_hook(module, HeadHook) for module in model.modules()))
    return {
        hook.reporter.name
        for hook in hooks
        if not (hook.observes or hook.reporter.has_reached(Stage.FULL, with_grad=True))
    }


def restore_logits(model: nn.Module) -> None:
    """Undo ``defer_logits``."""
    for module in model.modules():
        remove_hooks(module, HeadHook)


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
    hooks = (find_hook(layer, HeadHook) for layer in _vocab_layers(head))
    earlier = (hook.reporter.name for hook in hooks if hook and hook.reporter.notify == notify)
    return next((old for old in earlier if name.endswith(f".{old}")), name)


def _hook_head(head: nn.Module, reporter: HeadReporter, chunk_tokens: int | None) -> None:
    """Hook the head's layers, unless that is unsupported or done already."""
    layers = _vocab_layers(head)
    if not layers:
        reason = f"it is a {type(head).__name__}, with no nn.Linear in it"
        reporter.note(Stage.FULL, reason, with_grad=True)
        return
    if quantised := next(filter(_is_quantised, layers), None):
        reporter.note(Stage.FULL, f"it is quantised ({type(quantised).__name__})", with_grad=True)
        return

    def is_done(layer: nn.Linear) -> bool:
        hook = find_hook(layer, HeadHook)
        return hook is not None and (
            (hook.reporter.name, hook.reporter.notify, hook.observes, hook.chunk_tokens)
            == (reporter.name, reporter.notify, reporter.policy.observes, chunk_tokens)
        )

    if not all(map(is_done, layers)):
        restore_logits(head)
        for layer in layers:
            layer.register_forward_pre_hook(HeadHook(reporter, chunk_tokens))
        reporter.report()


def _vocab_layers(head: nn.Module) -> list[nn.Linear]:
    """Return the layers that map onto the vocabulary: the head, or it and its adapters."""
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    widest = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == widest]


def _is_quantised(layer: nn.Linear) -> bool:
    """Such a layer passes its input to kernels of its own, which a subclass would break."""
    weight = layer._parameters.get("weight")
    return weight is not None and (not weight.is_floating_point() or is_bnb_quantized(weight))
