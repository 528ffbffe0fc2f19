"""Follows the gradients, the optimizers and the weights of this rank through the first updates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fixkit.fixes.health import modes, tensors
from fixkit.fixes.health.evidence import Evidence

# Marks of an optimizer that steps during the backward pass, or moves the gradients elsewhere.
_CONSUMERS = ("_post_accumulate_grad_hooks", "_in_backward_optimizers", "main_grad")


class Updates:
    """Gathers the part of the evidence that is about learning.

    Parameters are looked up afresh each time, since FSDP swaps them as it gathers and frees.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self.optimizers = [_innermost(optimizer) for optimizer in optimizers]
        self._before: dict[str, float] | None = None
        self._trainable: dict[str, None] = {}
        self._reached: set[str] = set()
        self._nonzero = self._held_gradients = self._masters = self._consumed = False
        self._earlier_rates: dict[int, float] = {}
        self._rates: dict[int, float] = {}
        self._stepped: set[int] = set()

    def note_gradients(self) -> None:
        """Look at the gradients. What was seen once stays seen, so any moment will do."""
        own, strays = self._tensors()
        if self._before is None:
            trainable = {name: p for name, p in {**own, **strays}.items() if p.requires_grad}
            self._before = tensors.fingerprints(trainable)
            self._consumed = any(map(_is_consumed, trainable.values()))
        self._trainable.update((name, None) for name, p in own.items() if p.requires_grad)
        self._reached.update(name for name, p in own.items() if tensors.has_gradient(p))
        self._masters |= any(map(tensors.has_gradient, strays.values()))
        self._held_gradients |= any(map(tensors.has_gradient, self._held()))
        self._nonzero = self._nonzero or any(
            tensor.is_leaf and tensor.grad is not None and tensors.may_be_nonzero(tensor.grad)
            for tensor in (*own.values(), *strays.values())
        )

    def note_step(self, optimizer: Optimizer) -> None:
        """``optimizer`` is about to step. Given a closure, it has yet to get its gradients."""
        skipped = getattr(optimizer, "found_inf", None)  # A fused optimizer skips by itself.
        if skipped is None or not bool(skipped):
            rates = (group.get("lr") for group in optimizer.param_groups)
            rate = max((1.0 if rate is None else float(rate) for rate in rates), default=0.0)
            self._rates[id(optimizer)] = rate
        self._stepped.update(id(tensor) for tensor in _held_by([optimizer]))
        # A script that calls loss.backward() itself shows its gradients only here.
        if self._before is not None or any(map(tensors.has_gradient, self._model.parameters())):
            self.note_gradients()

    def fill(self, evidence: Evidence) -> None:
        """Add what is known now that an update has ended."""
        own, strays = self._tensors()
        before = self._before or {}
        now = tensors.fingerprints({n: p for n, p in {**own, **strays}.items() if n in before})
        moved = {name for name, value in now.items() if value != before[name]}
        held = {id(tensor) for tensor in self._held()}
        rates, self._rates = self._rates, {}

        evidence.stepped = bool(rates) or not any(map(is_hookable, self.optimizers))
        evidence.positive_rate = any(rates.values())
        evidence.steady_rate = any(
            0 < rate <= self._earlier_rates.get(key, 0) for key, rate in rates.items()
        )
        self._earlier_rates.update(rates)
        evidence.trainable = list(self._trainable)
        evidence.gradients = bool(self._reached) or self._masters
        evidence.nonzero = self._nonzero
        evidence.held_gradients = self._held_gradients
        evidence.consumed = self._consumed
        evidence.moved = bool(moved)
        evidence.masters = self._masters or not moved.isdisjoint(strays)
        evidence.stale = len(strays) == len(held) > 0 and _are_lookalikes(strays, own)
        evidence.missing = [name for name in self._trainable if name not in self._reached]
        left_out = {name for name, parameter in own.items() if id(parameter) not in held}
        evidence.unheld = [name for name in self._trainable if name in left_out]
        evidence.still = [name for name in evidence.unheld if name not in moved]
        # What belongs to an optimizer that has not had its turn may rest on purpose.
        due = self._stepped or held
        evidence.reentrant = [n for n in modes.behind_reentrant(self._model) if id(own[n]) in due]
        idle = held - due
        evidence.waiting = [name for name in evidence.missing if id(own.get(name)) in idle]

    def _held(self) -> list[Tensor]:
        return _held_by(self.optimizers)

    def _tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the model's parameters, and what else the optimizers hold."""
        own: dict[str, Tensor] = dict(self._model.named_parameters())
        known = {id(parameter) for parameter in own.values()}
        return own, {
            f"<{id(tensor)}>": tensor for tensor in self._held() if id(tensor) not in known
        }


def is_hookable(optimizer: object) -> bool:
    """False for a wrapper that only claims to be a torch optimizer."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def are_gradients_used(model: nn.Module) -> bool:
    """Whether a backward pass has run, or could have run without leaving gradients."""
    return any(tensors.has_gradient(p) or _is_consumed(p) for p in model.parameters())


def _held_by(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(tensor): tensor for group in groups for tensor in group["params"]}.values())


def _is_consumed(parameter: Tensor) -> bool:
    marks = (getattr(parameter, name, None) for name in _CONSUMERS)
    return any(isinstance(mark, Tensor) or mark for mark in marks)


def _are_lookalikes(strays: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    def kind(tensor: Tensor) -> tuple[torch.Size, torch.dtype] | None:
        return None if nn.parameter.is_lazy(tensor) else (tensor.shape, tensor.dtype)

    return set(map(kind, strays.values())) <= set(map(kind, own.values()))


def _innermost(optimizer: Any) -> Any:
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        if inner is optimizer:
            break
        optimizer = inner
    return optimizer
