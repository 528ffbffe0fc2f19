"""Finds a model's output heads, and hooks them."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import nn

from fixkit.common.hooks import find_hook, remove_hooks
from fixkit.common.tensors import is_bnb_quantized
from fixkit.errors import FixkitError
from fixkit.fixes.loss.deferred.candidates import (
    matrix_shapes,
    vocabulary_layers,
    vocabulary_sizes,
    vocabulary_weights,
    widest_layer,
)
from fixkit.fixes.loss.deferred.intercept import HeadHook, SkippedHeadHook
from fixkit.fixes.loss.deferred.reporting import Evidence, HeadReporter, Stage
from fixkit.fixes.loss.deferred.torchscript import unhook_when_scripted
from fixkit.fixes.loss.deferred.weight_watch import WeightWatch, stop_watching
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
    # By id, since a torchmetrics module equals anything.
    declared = {id(head) for _, head in _declared_heads(model)}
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
    named = find_heads(model, head) if head is not None else {}
    heads = named or find_heads(model, None)
    installer = _Installer(model, notify, policy or Policy(), chunk_tokens, companion)
    for path, module in heads.items():
        installer.add_head(path, module, by_user=bool(named))
    if not named:
        installer.add_candidates()
    if installer.hooked and not heads:
        unhook_when_scripted(model, restore_logits)
    installer.finish()


def deferring_heads(model: nn.Module) -> set[str]:
    """Return the report's names of the heads that are hooked, and not known to train unchunked."""
    return {
        reporter.name
        for module in model.modules()
        for reporter in _reporters(module)
        if not (reporter.policy.observes or reporter.replaces or reporter.is_dismissed)
        and not reporter.has_reached(Stage.FULL, with_grad=True)
    }


def restore_logits(model: nn.Module) -> None:
    """Undo ``defer_logits``."""
    for module in model.modules():
        _unhook(module)


@dataclass
class _Installer:
    """Hooks the heads of one model, and leaves those that already have these settings."""

    model: nn.Module
    notify: Notify
    policy: Policy
    chunk_tokens: int | None
    companion: str
    hooked: set[int] = field(default_factory=set)
    has_row: bool = False

    @property
    def no_head_topic(self) -> str:
        return f"no head: {self.companion}" if self.companion else "no head"

    def add_head(self, path: str, head: nn.Module, *, by_user: bool) -> None:
        """Hook a head that the user or the model has named."""
        self.has_row = True
        reporter, layers = self._reporter(path, head, Evidence.NAMED), _vocab_layers(head)
        owners = {module: names for module in head.modules() if (names := _own_weights(module))}
        kind = type(head).__name__
        if quantised := next(filter(_is_quantised, layers), None):
            self._skip(head, reporter, f"it is quantised ({type(quantised).__name__})")
        elif layers or owners:
            self._hook(reporter, {layer: [] for layer in layers} or owners)
        elif by_user:
            seen = f"loss.head names a {kind}, which has no weight matrix in it."
            done = "The loss is not chunked. Name the layer that maps onto the vocabulary."
            self.notify(Finding("loss", "warning", seen, done, "loss.head", reporter.name))
        else:
            self._skip(head, reporter, f"it is a {kind}, with no floating-point weight matrix")

    def add_candidates(self) -> None:
        """Hook what may be a head, in the parts of the model that declare none."""
        model, evidence = self.model, Evidence.VOCABULARY
        declared = {id(m) for owner, _ in _declared_heads(model) for m in owner.modules()}
        if id(model) in declared:
            return
        layers = {
            p: layer for p, layer in vocabulary_layers(model).items() if id(layer) not in declared
        }
        if not (layers or declared):
            layers, evidence = widest_layer(model), Evidence.WIDTH
        for path, layer in layers.items():
            self.has_row = True
            reporter = self._reporter(path, layer, evidence)
            if _is_quantised(layer):
                self._skip(layer, reporter, f"it is quantised ({type(layer).__name__})")
            else:
                self._hook(reporter, {layer: []})
        if not layers and hasattr(model, "get_output_embeddings"):
            return  # As a classifier of transformers does, it says that it has no head.
        sizes = vocabulary_sizes(model)
        tied = {id(weight) for layer in layers.values() for weight in layer.parameters()}
        for path, module in model.named_modules():
            if id(module) not in declared and not isinstance(module, nn.Linear):
                names = vocabulary_weights(module, sizes)
                names = [name for name in names if id(module._parameters.get(name)) not in tied]
                self._add_weights(path, module, names)

    def finish(self) -> None:
        """Take off the hooks of an earlier config, and say so if there is no head."""
        for module in self.model.modules():
            if id(module) not in self.hooked and any(
                reporter.is_guess and reporter.notify == self.notify
                for reporter in _reporters(module)
            ):
                _unhook(module)
        if not (
            self.has_row or any(r.has_run for m in self.model.modules() for r in _reporters(m))
        ):
            seen = f"No language-model head was found in the {self.companion or 'model'}."
            done = "If it has one, name it in loss.head. Under torch.compile it must be a layer."
            self.notify(Finding("loss", "not_needed", seen, done, "loss.head", self.no_head_topic))

    def _add_weights(self, path: str, module: nn.Module, names: list[str]) -> None:
        """Most such weights are only looked up in, so each has no row until it projects."""
        if names and not isinstance(module, torch.jit.ScriptModule):
            name = path if names == ["weight"] else f"{path}.{names[0]}".lstrip(".")
            reporter = self._reporter(name, module, Evidence.WEIGHT)
            reporter.replaces = self.no_head_topic
            self._hook(reporter, {module: names})

    def _reporter(self, path: str, head: nn.Module, evidence: Evidence) -> HeadReporter:
        name = path.replace("base_model.model.", "") or "The model"
        name = f"The {self.companion}'s {name}" if self.companion else name
        # A head keeps its name in the report when its model is put inside another module.
        earlier = (r.name for m in head.modules() for r in _reporters(m) if r.notify == self.notify)
        name = next((old for old in earlier if name.endswith(f".{old}")), name)
        return HeadReporter(name, self.notify, self.policy, evidence)

    def _skip(self, head: nn.Module, reporter: HeadReporter, reason: str) -> None:
        self.hooked.add(id(head))
        restore_logits(head)
        head.register_forward_hook(SkippedHeadHook(reporter))
        reporter.note(Stage.FULL, reason, with_grad=True)

    def _hook(self, reporter: HeadReporter, modules: Mapping[nn.Module, list[str]]) -> None:
        """Hook the modules of one head. Each comes with the names of its weights to watch."""
        self.hooked.update(map(id, modules))
        if all(self._is_done(module, reporter) for module in modules):
            return
        for module, names in modules.items():
            _unhook(module)
            hooks = {name: HeadHook(reporter, self.chunk_tokens) for name in names}
            if marks_input := _may_project_input(module):
                hook = hooks.get("weight") or HeadHook(reporter, self.chunk_tokens)
                module.register_forward_pre_hook(hook)
            if hooks:
                module.register_forward_pre_hook(WeightWatch(hooks, is_only_hook=not marks_input))
        if not reporter.replaces:
            reporter.report()

    def _is_done(self, module: nn.Module, new: HeadReporter) -> bool:
        return any(
            (hook.reporter.name, hook.reporter.notify, hook.observes, hook.chunk_tokens)
            == (new.name, new.notify, new.policy.observes, self.chunk_tokens)
            and (new.is_guess or not hook.reporter.is_guess)
            for hook in _head_hooks(module)
        )


def _declared_heads(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each outermost module that declares a head, with that head."""
    head = None
    with contextlib.suppress(AttributeError, NotImplementedError):
        head = cast(Any, module).get_output_embeddings()
    if isinstance(head, nn.Module):
        yield module, head
    else:
        for child in module.children():
            yield from _declared_heads(child)


def _head_hooks(module: nn.Module) -> list[HeadHook]:
    hook, watch = find_hook(module, HeadHook), find_hook(module, WeightWatch)
    return [*([hook] if hook else []), *(watch.heads.values() if watch else [])]


def _reporters(module: nn.Module) -> list[HeadReporter]:
    hooks = (*_head_hooks(module), find_hook(module, SkippedHeadHook))
    return [hook.reporter for hook in hooks if hook is not None]


def _unhook(module: nn.Module) -> None:
    remove_hooks(module, HeadHook)
    remove_hooks(module, SkippedHeadHook)
    stop_watching(module)


def _vocab_layers(head: nn.Module) -> list[nn.Linear]:
    """Return the layers that map onto the vocabulary: the head, or it and its adapters."""
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    widest = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == widest]


def _own_weights(module: nn.Module) -> list[str]:
    if isinstance(module, nn.Embedding):  # Under FSDP, its weight may not show.
        return ["weight"]
    return [] if isinstance(module, nn.Linear) else list(matrix_shapes(module))


def _may_project_input(module: nn.Module) -> bool:
    is_embedding = isinstance(module, nn.Embedding)
    has_own_forward = type(module).forward is not nn.Embedding.forward
    return isinstance(module, nn.Linear) or (is_embedding and has_own_forward)


def _is_quantised(layer: nn.Linear) -> bool:
    """Such a layer passes its input to kernels of its own, which a subclass would break."""
    weight = layer._parameters.get("weight")
    return weight is not None and (not weight.is_floating_point() or is_bnb_quantized(weight))
