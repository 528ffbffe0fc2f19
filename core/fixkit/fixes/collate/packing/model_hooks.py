"""``collate.pack``: hooks that pack the inputs of the model's backbone, and unpack its outputs.

The batch, the labels and the logits keep their padded shapes. So the trainer, the user's step, its
metrics and any teacher need no change, and a call that is not packed is still correct.
"""

import functools
import inspect
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fixkit.common.distributed import union, world_groups
from fixkit.common.hooks import TransientHook, find_hook, remove_hooks
from fixkit.common.host_sync import PendingRead, is_capturing, to_host
from fixkit.common.modules import has_shards, is_trainable
from fixkit.common.snapshot import cannot_restore
from fixkit.errors import FixkitError
from fixkit.faults import safety_net
from fixkit.fixes.collate.fields import IDS, LABELS, MASK, POSITIONS
from fixkit.fixes.collate.model_info import named_arguments, read_model_info
from fixkit.fixes.collate.packing.layout import CACHE, Isolation, PackedRows, has_gaps
from fixkit.fixes.collate.packing.probe import (
    NO_MASK,
    cannot_pack,
    probe_packing,
    trains_repeatably,
)
from fixkit.fixes.collate.samples import with_items
from fixkit.report.finding import Finding, Notify, Status
from fixkit.report.policy import Policy
from fixkit.steps import Microbatch, StepWatcher

SETTING, TOPIC = "collate.pack", "packing"
_PROMPT_CHECKS = 10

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
    return list(filter(is_trainable, found)) or found


def start_packing(model: nn.Module, notify: Notify, policy: Policy | None = None) -> None:
    """Register the hooks. The model is probed in its first training call, when it can run."""
    policy, backbones = policy or Policy(), find_backbones(model)
    if not backbones:
        reason = f"no forward in it takes {IDS}, {MASK} and {POSITIONS}"
        error = cannot_pack(model, f"{reason}, so one sample would leak into the next")
        if policy.mode == "fix":
            raise error
        notify(_not_packed(str(error)))
        return
    if policy.observes:
        change = _packed("Packing is on.", "", repeatable=True)
        notify(policy.decide(change, "test the model, and pack the batches that have padding"))
        return
    for backbone in backbones:
        hook = find_hook(backbone, _Pack)
        if hook is None or hook.notify is not notify:
            remove_hooks(backbone, _PackingHook)
            hook = _Pack(notify, policy)
            backbone.register_forward_pre_hook(hook, with_kwargs=True)
            backbone.register_forward_hook(_Unpack(hook), prepend=True)


def stop_packing(model: nn.Module) -> None:
    """Undo ``start_packing``."""
    for module in model.modules():
        remove_hooks(module, _PackingHook)


def _is_bypassed(model: nn.Module) -> bool:
    """Whether the model has the hooks, and no training call has gone through them."""
    hooks = _hooks_of(model)
    return bool(hooks) and not any(hook.called for hook in hooks)


def _hooks_of(model: nn.Module) -> list["_Pack"]:
    return [hook for module in model.modules() if (hook := find_hook(module, _Pack))]


def _packed(seen: str, done: str, *, repeatable: bool) -> Finding:
    if repeatable:
        return Finding("collate", "fixed", seen, done, SETTING, TOPIC, "same_result")
    seen += " In training it has dropout or the like, which acts differently on packed rows."
    return Finding("collate", "fixed", seen, done, SETTING, TOPIC, "changed_result")


def _not_packed(seen: str) -> Finding:
    return Finding("collate", "warning", seen, "Nothing is packed.", SETTING, TOPIC)


class _Unsupported(NamedTuple):
    """Why a call is not packed: the topic and the text of a warning."""

    topic: str
    seen: str


class _PackingHook(TransientHook):
    """Base of the two hooks."""


class _Pack(_PackingHook):
    """The forward pre-hook, which packs the inputs."""

    def __init__(self, notify: Notify, policy: Policy) -> None:
        self.notify, self._policy = notify, policy
        self.called = False
        self._isolation: Isolation | None = None
        self._repeatable = True
        self.call = threading.local()  # DataParallel runs its replicas in threads.
        self._reported: set[str] = set()
        self.padding = _PaddingCheck(notify)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Inputs | None:
        self.call.rows = None
        if not (module.training or torch.is_grad_enabled()):
            return None
        if is_capturing():  # Its replays would pack every batch as they pack this one.
            self._skip(_Unsupported("CUDA graph", "The model is captured in a CUDA graph."))
            return None
        names = inspect.signature(module.forward).parameters if args else ()
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        # Before any look at the data: under FSDP, all ranks must run the probe together.
        if not self.called:
            self._isolation, self.called = self._probe(module, inputs), True
        if (isolation := self._isolation) is None:
            return None
        mask = inputs.get(MASK)
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            seen = f"The model is called without a two-dimensional {MASK}."
            self._skip(_Unsupported("no 2D attention_mask", seen))
            return None
        given = inputs.get(POSITIONS)
        real, positions = to_host(mask.ne(0), given if isinstance(given, torch.Tensor) else None)
        self.padding.raise_if_read()
        if reason := _unsupported_reason(module, inputs, real, positions, isolation):
            self._skip(reason)
            return None
        rows = PackedRows(real, isolation.group(real), mask.device)
        if rows.samples.numel() >= real.numel():
            if "fixed" not in self._reported:
                self._notify_once(
                    "not_needed", "No batch so far has had padding that packing would save."
                )
            return None
        if "fixed" not in self._reported and not self._may_pack(real.shape, rows.samples.shape):
            self._isolation = None
            return None
        self.call.rows = rows
        inputs = {k: rows.pack(v) if _is_per_token(v, real.shape) else v for k, v in inputs.items()}
        no_cache = {CACHE: False} if isolation.caches else {}
        return (), {**inputs, MASK: None, **no_cache, **isolation.inputs(rows)}

    def _may_pack(self, shape: tuple[int, ...], packed_shape: tuple[int, ...]) -> bool:
        """Ask the mode about the first batch that packing would shrink, and report the answer."""
        old, new = (" x ".join(map(str, sizes)) for sizes in (shape, packed_shape))
        change = _packed(
            "Batches are padded, and the model was seen to keep packed samples apart.",
            f"They are packed inside it: the first from {old} tokens to {new}.",
            repeatable=self._repeatable,
        )
        self._reported.add("fixed")
        self.notify(outcome := self._policy.decide(change, "pack them"))
        return outcome is change

    def _probe(self, module: nn.Module, given: dict[str, Any]) -> Isolation | None:
        """Return how to pack this model's samples, or None, after a warning, for not at all."""

        def call(**inputs: Any) -> Any:
            output = module.forward(**inputs)  # Hooks that gather its shards have run already.
            if not all(_is_per_token(item, inputs[IDS].shape) for item in _top_tensors(output)):
                raise cannot_pack(
                    module, "it has an output for a whole sample, such as a pooled one"
                )
            return output

        tensors = (value for value in given.values() if isinstance(value, torch.Tensor))
        device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        sharded = has_shards(module)
        problem = "could not be examined"
        with safety_net(self.notify, "collate", "packing"):
            problem = cannot_restore(module, sharded=sharded)
        # A hook may be on one rank only, and the shards' ranks must all probe or none.
        if problems := union(world_groups() if sharded else [], [problem] if problem else []):
            untested = "so it was not run to test that it keeps samples apart"
            self.notify(_not_packed(f"The model {problems[0]}, {untested}."))
            return None
        info = read_model_info(None, module)
        try:
            isolation = probe_packing(module, info, call, device, boundaries=True)
        except FixkitError as error:
            if self._policy.mode != "fix" or error.topic == NO_MASK:  # The run works as it is.
                self.notify(_not_packed(str(error)))
                return None
            self._notify_once("stopped", str(error))
            raise
        self._repeatable = trains_repeatably(module, info, call, device)
        return isolation

    def _skip(self, reason: _Unsupported) -> None:
        # Generation is not reported.
        if torch.is_grad_enabled() and reason.seen not in self._reported:
            self._reported.add(reason.seen)
            done, topic = "Such a call is not packed.", f"{TOPIC}: {reason.topic}"
            self.notify(Finding("collate", "warning", reason.seen, done, SETTING, topic))

    def _notify_once(self, status: Status, seen: str, done: str = "") -> None:
        if status not in self._reported:
            self._reported.add(status)
            self.notify(Finding("collate", status, seen, done, SETTING, TOPIC))


class _Unpack(_PackingHook):
    """The forward hook, which gives the outputs their padded shape again."""

    def __init__(self, pack: _Pack) -> None:
        self._pack = pack

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        rows, self._pack.call.rows = getattr(self._pack.call, "rows", None), None
        return None if rows is None else self._unpacked(output, rows)

    def _unpacked(self, value: Any, rows: PackedRows) -> Any:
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
        if not flat and not _is_per_token(value, shape):
            raise FixkitError(
                f"Cannot unpack an output of shape {list(value.shape)}. Turn {SETTING} off."
            )
        padded = rows.unpack(value.unflatten(0, tuple(shape)) if flat else value)
        padded = padded.flatten(0, 1) if flat else padded
        if padded.requires_grad:
            real = rows.real.flatten() if flat else rows.real
            padded.register_hook(
                functools.partial(self._pack.padding.check, real.to(padded.device))
            )
        return padded


class _PaddingCheck:
    """Outputs at padding are meaningless after packing, so no loss may depend on them.

    On an accelerator, only the first backward passes wait for the answer. Later it comes with the
    next call's mask, or is fetched before the optimizer's step.
    """

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._answers: list[PendingRead] = []
        self._checks = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check(self, real: torch.Tensor, gradient: torch.Tensor | None) -> None:
        """The hook of an output that has tokens where ``real`` is true."""
        if gradient is None or not gradient.numel():
            return
        values = gradient.detach().reshape(*real.shape, -1)
        size = values.amax(-1).abs() + values.amin(-1).abs()  # Makes no copy of the gradient.
        is_read = size.nan_to_num(0, 0, 0).ne(0) & ~real
        self._answers.append(answer := PendingRead(is_read.any()))
        self._checks += 1
        if answer.has_arrived or self._checks <= _PROMPT_CHECKS:
            self.raise_if_read()

    def raise_if_read(self) -> None:
        """Stop the run if any gradient so far was not zero at padding."""
        answers, self._answers = self._answers, []
        if any(answer.result() for answer in answers):
            seen = (
                "The loss reads the model's output at padding, which packing does not compute. Set "
                "the labels of padding to -100 (on the left, also that of the first token), or "
                f"turn {SETTING} off."
            )
            self._notify(Finding("collate", "stopped", seen, "", SETTING))
            raise FixkitError(seen)


def _unsupported_reason(
    module: nn.Module,
    inputs: dict[str, Any],
    real: torch.Tensor,
    positions: Any,
    isolation: Isolation,
) -> _Unsupported | None:
    """Return why a call must not be packed, if so. ``real`` and ``positions`` are on the host."""
    for name, value in inputs.items():
        plain = value is None or isinstance(value, int | float | str)
        plain = plain or (isinstance(value, torch.Tensor) and value.ndim == 0)
        if name == LABELS and value is not None and not _is_headless(module):
            seen = "The model computes its loss in the same forward as its layers."
            return _Unsupported("loss in the backbone", seen)
        if not plain and not _is_per_token(value, real.shape):
            seen = f"The model is called with {name!r}, which has no value for each token."
            return _Unsupported(f"argument {name}", seen)
    if inputs.get("output_attentions") or getattr(
        getattr(module, "config", None), "output_attentions", False
    ):
        return _Unsupported("output_attentions", "The model is asked for its attention weights.")
    if has_gaps(real).any() or not real.any(1).all():
        return _Unsupported(
            "gap in attention_mask", f"A sample has a gap in its {MASK}, or no token."
        )
    if inputs.get(POSITIONS) is not None:
        own = real.cumsum(1) - 1 + isolation.first_position
        if not _is_per_token(positions, real.shape) or (positions != own)[real].any():
            seen = f"The model is called with {POSITIONS} that do not count each sample's tokens."
            return _Unsupported("custom position_ids", seen)
    if isolation.exceeds_sliding_window(real):
        limit = f"sliding window of {isolation.sliding_window}"
        return _Unsupported(limit, f"A sample is longer than the model's {limit}.")
    return None


def _is_headless(module: nn.Module) -> bool:
    """Whether a module says that it has no head, and so makes no use of labels."""
    head = getattr(module, "get_output_embeddings", None)
    return callable(head) and head() is None and not hasattr(module, "num_labels")


def _is_per_token(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == tuple(shape)


def _top_tensors(output: Any) -> list[torch.Tensor]:
    items = output.values() if isinstance(output, Mapping) else output
    items = [output] if isinstance(output, torch.Tensor) else items
    return [item for item in items if isinstance(item, torch.Tensor) and item.ndim]


class PackingWatcher(StepWatcher):
    """Warns if the training step bypasses the hooks, and removes them when training ends."""

    fix = "collate"

    def __init__(self, model: nn.Module, notify: Notify) -> None:
        self._model, self._notify = model, notify
        self._first = True
        self._hooks: list[_Pack] = []

    def after_backward(self, microbatch: Microbatch) -> None:
        if self._first:
            self._hooks = _hooks_of(self._model)
        for hook in self._hooks if microbatch.last else ():
            hook.padding.raise_if_read()

    def after_update(self) -> None:
        if self._first and _is_bypassed(self._model):
            seen = "The step does not call the module in which samples would be packed."
            self._notify(_not_packed(seen))
        self._first = False

    def close(self) -> None:
        stop_packing(self._model)
