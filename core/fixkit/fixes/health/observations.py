"""What this rank sees of the losses, gradients and updates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fixkit.common.optimizers import optimizer_params, step_was_skipped, unwrap_optimizer
from fixkit.fixes.health import model_info, tensors
from fixkit.steps import Microbatch

# Attributes that show an optimizer that steps in the backward pass, or takes the gradients away.
_GRAD_CONSUMERS = ("_post_accumulate_grad_hooks", "_in_backward_optimizers", "main_grad")


@dataclass(frozen=True)
class LossValue:
    """The loss of one microbatch.

    Attributes:
        label_tokens: How many it was computed over, if it is a multiple of one cross-entropy.
        mean: Its mean over them, or else the loss itself.
    """

    value: float
    label_tokens: float | None
    mean: float

    @staticmethod
    def read(microbatch: Microbatch) -> LossValue | None:
        """Copy the loss from the device. Returns None if it is not a scalar tensor."""
        if not is_scalar(loss := microbatch.loss):
            return None
        value = loss.item()
        if (origin := microbatch.origin) is None:
            return LossValue(value, None, value)
        count, scale = origin.targets.item(), origin.scale.item()
        return LossValue(value, count, value / (count * scale) if count and scale else math.nan)

    @property
    def is_nonzero(self) -> bool:
        """Whether it is finite, and was not weighted by zero."""
        return math.isfinite(self.value) and self.value != 0

    def is_uniform(self, uniform_loss: float) -> bool:
        """Whether it is the loss of logits that are all the same."""
        return abs(self.mean - uniform_loss) < 2e-5


class UpdateTracker:
    """Follows this rank's gradients, optimizers and weights. What was seen once is remembered.

    Parameters are looked up afresh each time, since FSDP swaps them as it gathers and frees.

    Attributes:
        steps: How many steps the optimizers have taken that no scaler skipped.
        positive_lr_steps: How many of them had a learning rate above zero.
        steady_lr_steps: How many of those had gradients, and were past the warm-up.
        any_grad: Some tensor has had a gradient.
        nonzero_grad: Some gradient was not zero.
        optimizer_has_grad: A tensor that an optimizer holds has had a gradient.
        grads_consumed: Hooks may use up the gradients during the backward pass.
        moved: The tensors that had changed when ``record_weights`` was last called.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self._optimizers = [unwrap_optimizer(optimizer) for optimizer in optimizers]
        self._first_checksums: dict[str, float] | None = None
        self._trainable: dict[str, None] = {}
        self._had_grad: set[str] = set()
        self._lrs: dict[int, float] = {}
        self.steps = self.positive_lr_steps = self.steady_lr_steps = 0
        self.any_grad = self.nonzero_grad = self.optimizer_has_grad = self.grads_consumed = False
        self.moved: set[str] = set()

    def hookable_optimizers(self) -> list[Optimizer]:
        """Return the optimizers, but for wrappers that never ran ``Optimizer.__init__``."""
        return [each for each in self._optimizers if "_optimizer_step_pre_hooks" in vars(each)]

    def record_gradients(self) -> None:
        """Look at the gradients."""
        own, external = self._parameters()
        every = {**own, **external}
        if self._first_checksums is None:
            self.record_weights()
            self.grads_consumed = any(map(_has_grad_consumer, every.values()))
        self._trainable.update((name, None) for name, p in own.items() if p.requires_grad)
        self._had_grad.update(name for name, p in every.items() if tensors.has_grad(p))
        self.any_grad = bool(self._had_grad)
        self.optimizer_has_grad |= any(map(tensors.has_grad, optimizer_params(self._optimizers)))
        self.nonzero_grad = self.nonzero_grad or any(
            tensor.is_leaf and tensor.grad is not None and tensors.may_be_nonzero(tensor.grad)
            for tensor in reversed(every.values())
        )

    def record_step(self, optimizer: Optimizer, *, gradients: bool) -> None:
        """``optimizer`` is about to step. If it has a closure, the gradients come later."""
        # A script that calls loss.backward() itself shows its gradients only here.
        has_started = self._first_checksums is not None
        if gradients and (has_started or any(map(tensors.has_grad, self._model.parameters()))):
            self.record_gradients()
        if step_was_skipped(optimizer):
            return
        lrs = (group.get("lr") for group in optimizer.param_groups)
        lr = max((1.0 if lr is None else float(lr) for lr in lrs), default=0.0)
        self.steps += 1
        self.positive_lr_steps += lr > 0
        self.steady_lr_steps += self.nonzero_grad and 0 < lr <= self._lrs.get(id(optimizer), 0)
        self._lrs[id(optimizer)] = lr

    def record_weights(self) -> None:
        """Compare each trainable tensor with what it was when it was first seen."""
        own, external = self._parameters()
        trainable = {name: p for name, p in own.items() if p.requires_grad}
        now = tensors.checksums({**trainable, **external})
        self._first_checksums = before = {**now, **(self._first_checksums or {})}
        self.moved |= {name for name, value in now.items() if value != before[name]}

    def local_trainable(self) -> list[str]:
        """Name the trainable parameters of which this rank holds any values."""
        own, _ = self._parameters()
        known = (name for name in self._trainable if name in own)
        return [name for name in known if tensors.local_values(own[name]) is not None]

    def with_grad(self) -> list[str]:
        """Name the parameters that have had a gradient."""
        return [name for name in self._trainable if name in self._had_grad]

    def without_grad(self) -> list[str]:
        """Name the parameters that have had no gradient, though their optimizer has stepped."""
        own, _ = self._parameters()
        # With optimizers that take turns, as in a GAN, some parameters get no gradient on purpose.
        active = set(map(id, optimizer_params(self._stepped())))
        idle = (name for name in self.local_trainable() if name not in self._had_grad)
        return [name for name in idle if id(own[name]) in active]

    def cut_by_checkpointing(self) -> list[str]:
        """Name the parameters in reentrant checkpoints, if none of them has had a gradient."""
        at_risk = set(model_info.params_in_reentrant_checkpoints(self._model))
        if not at_risk or not at_risk.isdisjoint(self._had_grad):
            return []
        return [name for name in self.without_grad() if name in at_risk]

    def replaced(self) -> list[str]:
        """Name the parameters that seem to have replaced some which an optimizer still holds."""
        own, external = self._parameters()
        stepped = set(map(id, optimizer_params(self._stepped())))
        live = self._had_grad | self.moved
        if not any(id(t) in stepped for t in external.values()) or not live.isdisjoint(external):
            return []
        held = set(map(id, optimizer_params(self._optimizers)))
        unmoved = (name for name in self.with_grad() if name in own and name not in self.moved)
        return [name for name in unmoved if id(own[name]) not in held]

    def has_stale_optimizer(self) -> bool:
        """Whether the optimizers hold only unused copies of the model's parameters."""
        own, external = self._parameters()
        if not external or len(external) < len(optimizer_params(self._optimizers)):
            return False
        if self.optimizer_has_grad or any(getattr(o, "state", None) for o in self._optimizers):
            return False
        return set(map(_spec, external.values())) <= set(map(_spec, own.values()))

    def _stepped(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._optimizers if id(optimizer) in self._lrs]

    def _parameters(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the model's parameters, and what else the optimizers hold."""
        own: dict[str, Tensor] = dict(self._model.named_parameters())
        known = set(map(id, own.values()))
        held = optimizer_params(self._optimizers)
        return own, {f"<{id(tensor)}>": tensor for tensor in held if id(tensor) not in known}


def backward_may_have_run(model: nn.Module) -> bool:
    """Whether there are gradients, or hooks that could have used them up."""
    return any(tensors.has_grad(p) or _has_grad_consumer(p) for p in model.parameters())


def is_scalar(loss: object) -> bool:
    """Whether the loss is one number that can be read."""
    is_number = isinstance(loss, Tensor) and loss.numel() == 1 and torch.is_floating_point(loss)
    return is_number and not getattr(loss, "is_meta", False)


def _has_grad_consumer(parameter: Tensor) -> bool:
    values = (getattr(parameter, name, None) for name in _GRAD_CONSUMERS)
    return any(isinstance(value, Tensor) or value for value in values)


def _spec(tensor: Tensor) -> tuple[torch.Size, torch.dtype] | None:
    return None if nn.parameter.is_lazy(tensor) else (tensor.shape, tensor.dtype)
