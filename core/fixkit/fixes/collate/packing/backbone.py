"""Packs a trainer's batches where they enter the model's layers, and unpacks what comes out.

The batch, the labels and the logits keep their shapes. So the trainer, the user's step, its metrics
and any other model that gets the batch need know nothing, and a call that is left alone is right.
"""

import functools
import inspect
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fixkit.common.hooks import TransientHook, find_hook, remove_hooks
from fixkit.errors import FixkitError
from fixkit.fixes.collate.facts import named_arguments, read_facts
from fixkit.fixes.collate.names import IDS, LABELS, MASK, POSITIONS
from fixkit.fixes.collate.packing.isolation import CACHE, Isolation
from fixkit.fixes.collate.packing.probe import probe, refusal
from fixkit.fixes.collate.packing.rows import Rows, has_gaps
from fixkit.fixes.collate.values import with_items
from fixkit.report.finding import Finding, Notify, Status

SETTING, TOPIC = "collate.pack", "packing"

_Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def find_backbones(model: nn.Module) -> list[nn.Module]:
    """Return the innermost modules that take ids, a mask and positions; trainable ones if any."""
    takers = [m for m in model.modules() if named_arguments(m) >= {IDS, MASK, POSITIONS}]
    found: list[nn.Module] = []
    for module in takers:
        inner = [other for other in module.modules() if other is not module and other in takers]
        # A multimodal model makes the masks for the text model inside it.
        multimodal = hasattr(getattr(module, "config", None), "text_config")
        wanted = not inner or (multimodal and _is_headless(module))
        if wanted and not any(module in outer.modules() for outer in found):
            found.append(module)
    return [m for m in found if any(p.requires_grad for p in m.parameters())] or found


def start_packing(model: nn.Module, notify: Notify) -> None:
    """Put the hooks on. The first training call tests the model, which by then can run."""
    backbones = find_backbones(model)
    if not backbones:
        raise refusal(
            model,
            f"no forward in it takes {IDS}, {MASK} and {POSITIONS}, so one sample would leak into "
            "the next",
        )
    for backbone in backbones:
        hook = find_hook(backbone, _Pack)
        if hook is None or hook.notify is not notify:
            remove_hooks(backbone, _PackingHook)
            hook = _Pack(notify)
            backbone.register_forward_pre_hook(hook, with_kwargs=True)
            backbone.register_forward_hook(_Unpack(hook), prepend=True)


def stop_packing(model: nn.Module) -> None:
    """Undo ``start_packing``."""
    for module in model.modules():
        remove_hooks(module, _PackingHook)


def bypassed(model: nn.Module) -> bool:
    """Whether the model has the hooks, and no training call has gone through them."""
    hooks = [hook for module in model.modules() if (hook := find_hook(module, _Pack))]
    return bool(hooks) and all(hook.isolation is None for hook in hooks)


class _PackingHook(TransientHook):
    """Base of the two hooks."""


class _Pack(_PackingHook):
    def __init__(self, notify: Notify) -> None:
        self.notify = notify
        self.isolation: Isolation | None = None
        self.call = threading.local()  # DataParallel runs its replicas in threads.
        self._said: set[str] = set()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Inputs | None:
        self.call.rows = None
        if not (module.training or torch.is_grad_enabled()):
            return None
        names = inspect.signature(module.forward).parameters if args else ()
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        # Before any look at the data: under FSDP, all ranks must run the trial together.
        isolation = self.isolation = self.isolation or self._probe(module, inputs)
        mask = inputs.get(MASK)
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            self._leave(f"The model is called without a two-dimensional {MASK}.")
            return None
        real = mask.ne(0).cpu()
        if reason := _obstacle(module, inputs, real, isolation):
            self._leave(reason)
            return None
        rows = Rows(real, isolation.group(real), mask.device)
        if rows.samples.numel() >= real.numel():
            if "fixed" not in self._said:
                self._say("not_needed", "No batch so far has had padding that packing would save.")
            return None
        (count, width), (new_count, new_width) = real.shape, rows.samples.shape
        self._say(
            "fixed",
            "Batches are padded, and the model was seen to keep packed samples apart.",
            f"They are packed inside it: the first from {count} x {width} tokens to "
            f"{new_count} x {new_width}.",
        )
        self.call.rows = rows
        inputs = {k: rows.pack(v) if _along(v, real.shape) else v for k, v in inputs.items()}
        no_cache = {CACHE: False} if isolation.caches else {}
        return (), {**inputs, MASK: None, **no_cache, **isolation.inputs(rows)}

    def _probe(self, module: nn.Module, given: dict[str, Any]) -> Isolation:
        def call(**inputs: Any) -> Any:
            output = module.forward(**inputs)  # Hooks that gather its shards have run already.
            if not all(_along(item, inputs[IDS].shape) for item in _top_tensors(output)):
                raise refusal(module, "it has an output for a whole sample, such as a pooled one")
            return output

        tensors = (value for value in given.values() if isinstance(value, torch.Tensor))
        device = next((tensor.device for tensor in tensors), "cpu")
        try:
            return probe(module, read_facts(None, module), call, device)
        except FixkitError as error:
            self._say("stopped", str(error))
            raise

    def _leave(self, reason: str) -> None:
        if torch.is_grad_enabled() and reason not in self._said:  # Generation goes unremarked.
            self._said.add(reason)
            self.notify(
                Finding("collate", "warning", reason, "Such a call is not packed.", SETTING)
            )

    def _say(self, status: Status, seen: str, done: str = "") -> None:
        if status not in self._said:
            self._said.add(status)
            self.notify(Finding("collate", status, seen, done, SETTING, TOPIC))


class _Unpack(_PackingHook):
    def __init__(self, pack: _Pack) -> None:
        self._pack = pack

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        rows, self._pack.call.rows = getattr(self._pack.call, "rows", None), None
        return None if rows is None else self._unpacked(output, rows)

    def _unpacked(self, value: Any, rows: Rows) -> Any:
        if isinstance(value, dict):
            for key in list(value):
                value[key] = self._unpacked(value[key], rows)
            return value
        if isinstance(value, list | tuple):
            return with_items(value, [self._unpacked(item, rows) for item in value])
        if not isinstance(value, torch.Tensor) or value.ndim == 0:
            return value
        shape = rows.samples.shape
        flat = value.ndim == 2 and len(value) == shape.numel()  # The logits of a router.
        if not flat and not _along(value, shape):
            raise FixkitError(
                f"Cannot unpack an output of shape {list(value.shape)}. Turn {SETTING} off."
            )
        padded = rows.unpack(value.unflatten(0, tuple(shape)) if flat else value)
        padded = padded.flatten(0, 1) if flat else padded
        if padded.requires_grad:
            real = rows.real.flatten() if flat else rows.real
            padded.register_hook(functools.partial(self._check_gradient, ~real.to(padded.device)))
        return padded

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check_gradient(self, padding: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """What a packed model gives at padding means nothing, so no loss may depend on it."""
        if gradient is not None and gradient[padding].nan_to_num(0, 0, 0).any():
            seen = (
                "The loss reads the model's output at padding, which packing does not compute. Set "
                "the labels of padding to -100 (on the left, also that of the first token), or "
                f"turn {SETTING} off."
            )
            self._pack.notify(Finding("collate", "stopped", seen, "", SETTING))
            raise FixkitError(seen)


def _obstacle(
    module: nn.Module, inputs: dict[str, Any], real: torch.Tensor, isolation: Isolation
) -> str:
    """Return why a call must not be packed, if there is a reason."""
    for name, value in inputs.items():
        plain = value is None or isinstance(value, int | float | str)
        plain = plain or (isinstance(value, torch.Tensor) and value.ndim == 0)
        if name == LABELS and value is not None and not _is_headless(module):
            return "The model computes its loss in the same forward as its layers."
        if not plain and not _along(value, real.shape):
            return f"The model is called with {name!r}, which has no value for each token."
    if inputs.get("output_attentions") or getattr(
        getattr(module, "config", None), "output_attentions", False
    ):
        return "The model is asked for its attention weights."
    if has_gaps(real).any() or not real.any(1).all():
        return f"A sample has a gap in its {MASK}, or no token."
    if (given := inputs.get(POSITIONS)) is not None:
        own = real.cumsum(1) - 1 + isolation.first_position
        if not _along(given, real.shape) or (given.cpu() != own)[real].any():
            return f"The model is called with {POSITIONS} that do not count each sample's tokens."
    if isolation.outruns_window(real):
        return f"A sample is longer than the model's attention window of {isolation.window}."
    return ""


def _is_headless(module: nn.Module) -> bool:
    """Whether a module says that it has no head, and so makes no use of labels."""
    head = getattr(module, "get_output_embeddings", None)
    return callable(head) and head() is None and not hasattr(module, "num_labels")


def _along(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == tuple(shape)


def _top_tensors(output: Any) -> list[torch.Tensor]:
    items = output.values() if isinstance(output, Mapping) else output
    items = [output] if isinstance(output, torch.Tensor) else items
    return [item for item in items if isinstance(item, torch.Tensor) and item.ndim]
