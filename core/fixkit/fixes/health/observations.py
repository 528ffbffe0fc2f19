"""What one rank sees of the losses, gradients and weights, and how the ranks merge it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fixkit.common.distributed import all_gather, world_groups
from fixkit.common.optimizers import optimizer_params, step_was_skipped, unwrap_optimizer
from fixkit.fixes.health import model_info, tensors
from fixkit.steps import Microbatch

_ON_ALL_RANKS = {"intersect": True}
# Attributes that show an optimizer that steps in the backward pass, or takes the gradients away.
_GRAD_CONSUMERS = ("_post_accumulate_grad_hooks", "_in_backward_optimizers", "main_grad")


@dataclass
class Observations:
    """What is known after an update. Once merged, a flag is set if it is set on any rank.

    Attributes:
        error: The exception that kept a rank from observing, if any did.
        meta: Tensors on the meta device.
        non_finite: Weights that hold NaN or infinity.
        nan_buffers: Buffers that hold NaN.
        non_finite_loss: A loss of this update was not finite.
        has_labels: A loss of this update is known to have had label tokens left to learn.
        differentiable: A loss of this update was neither zero nor detached.
        stepped: An optimizer took this step; no scaler skipped it.
        positive_lr: It did so with a learning rate above zero.
        steady_lr: That learning rate was past its warm-up.
        trainable: Parameters that required a gradient at some backward pass.
        any_grad: Some tensor has had a gradient.
        nonzero_grad: Some gradient was not zero.
        optimizer_has_grad: A tensor that an optimizer holds has had a gradient.
        grads_consumed: Hooks may use up the gradients during the backward pass.
        moved: Some weight has changed.
        stale_optimizer: The optimizers hold none of the model's parameters, only tensors of the
            same shapes and dtypes.
        master_weights: The optimizers train tensors outside the model, which may be its copies.
        reentrant: Trained parameters whose gradients reentrant checkpointing may drop.
        no_grad: Trainable parameters that have had no gradient on any rank.
        not_yet_stepped: Those of them whose optimizer has not stepped yet.
        not_in_optimizer: Trainable parameters that no optimizer holds.
        never_updated: Those of them that have not changed on any rank.
    """

    error: str = ""
    meta: list[str] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)
    nan_buffers: list[str] = field(default_factory=list)
    non_finite_loss: bool = False
    has_labels: bool = False
    differentiable: bool = False
    stepped: bool = False
    positive_lr: bool = False
    steady_lr: bool = False
    trainable: list[str] = field(default_factory=list)
    any_grad: bool = False
    nonzero_grad: bool = False
    optimizer_has_grad: bool = False
    grads_consumed: bool = False
    moved: bool = False
    stale_optimizer: bool = False
    master_weights: bool = False
    reentrant: list[str] = field(default_factory=list)
    no_grad: list[str] = field(default_factory=list, metadata=_ON_ALL_RANKS)
    not_yet_stepped: list[str] = field(default_factory=list, metadata=_ON_ALL_RANKS)
    not_in_optimizer: list[str] = field(default_factory=list, metadata=_ON_ALL_RANKS)
    never_updated: list[str] = field(default_factory=list, metadata=_ON_ALL_RANKS)


def merge_across_ranks(local: Observations) -> Observations:
    """Return the observations of all ranks. Every rank must call it, and gets the same."""
    ranks = all_gather(world_groups(), local).values()
    merged = Observations()
    for each in fields(Observations):
        values = [getattr(rank, each.name) for rank in ranks]
        if each.metadata == _ON_ALL_RANKS:
            common = set(values[0]).intersection(*values[1:])
            value = [name for name in values[0] if name in common]
        elif isinstance(values[0], list):
            value = list(dict.fromkeys(name for names in values for name in names))
        else:
            value = next(filter(None, values), values[0])
        setattr(merged, each.name, value)
    return merged


@dataclass(frozen=True)
class LossValue:
    """The loss of one microbatch.

    Attributes:
        label_tokens: How many it was computed over, if that is known.
        mean: Its mean over them, or else the loss itself.
    """

    value: float
    requires_grad: bool
    label_tokens: float | None
    mean: float

    @staticmethod
    def read(microbatch: Microbatch) -> LossValue | None:
        """Copy the loss from the device. Returns None if it is not a scalar tensor."""
        if not _is_scalar(loss := microbatch.loss):
            return None
        value = loss.item()
        if (origin := microbatch.origin) is None:
            return LossValue(value, loss.requires_grad, None, value)
        count, scale = origin.targets.item(), origin.scale.item()
        mean = value / (count * scale) if count and scale else math.nan
        return LossValue(value, loss.requires_grad, count, mean)

    @property
    def has_labels_to_learn(self) -> bool:
        """Whether it is a cross-entropy whose labels the model was not already certain of."""
        return bool(self.label_tokens) and self.mean != 0

    def is_uniform(self, uniform_loss: float | None) -> bool:
        """Whether it is the loss of logits that are all the same."""
        return uniform_loss is not None and abs(self.mean - uniform_loss) < 1e-4


class FiniteLossFlag:
    """A flag on the device that says whether every loss was finite. Only reading it syncs.

    Attributes:
        unread: How many losses were recorded since it was last read.
    """

    def __init__(self) -> None:
        self._finite: Tensor | None = None
        self.unread = 0

    def record(self, microbatch: Microbatch) -> None:
        """Add this microbatch's loss."""
        if not _is_scalar(loss := microbatch.loss):
            return
        finite = loss.detach().isfinite().view(())
        if (origin := microbatch.origin) is not None:  # The mean over no label token is NaN.
            finite = finite | (origin.targets == 0).to(finite.device)
        self._finite = finite if self._finite is None else self._finite.to(finite.device) & finite
        self.unread += 1

    def saw_non_finite(self) -> bool:
        """Read the flag and reset it."""
        finite, self._finite, self.unread = self._finite, None, 0
        return finite is not None and not bool(finite)


class UpdateTracker:
    """Follows this rank's gradients, optimizers and weights through the first updates.

    Parameters are looked up afresh each time, since FSDP swaps them as it gathers and frees.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self._optimizers = [unwrap_optimizer(optimizer) for optimizer in optimizers]
        self._first_checksums: dict[str, float] | None = None
        self._trainable: dict[str, None] = {}
        self._had_grad: set[str] = set()
        self._nonzero_grad = self._optimizer_has_grad = False
        self._master_weights = self._grads_consumed = False
        self._previous_lrs: dict[int, float] = {}
        self._lrs: dict[int, float] = {}
        self._stepped_params: set[int] = set()

    def hookable_optimizers(self) -> list[Optimizer]:
        """Return the optimizers, but for wrappers that never ran ``Optimizer.__init__``."""
        return [each for each in self._optimizers if "_optimizer_step_pre_hooks" in vars(each)]

    def record_gradients(self) -> None:
        """Look at the gradients. What was seen once is remembered, so any moment will do."""
        own, external = self._parameters()
        if self._first_checksums is None:
            trainable = {name: p for name, p in {**own, **external}.items() if p.requires_grad}
            self._first_checksums = tensors.checksums(trainable)
            self._grads_consumed = any(map(_has_grad_consumer, trainable.values()))
        self._trainable.update((name, None) for name, p in own.items() if p.requires_grad)
        self._had_grad.update(name for name, p in own.items() if tensors.has_grad(p))
        self._master_weights |= any(map(tensors.has_grad, external.values()))
        self._optimizer_has_grad |= any(map(tensors.has_grad, optimizer_params(self._optimizers)))
        self._nonzero_grad = self._nonzero_grad or any(
            tensor.is_leaf and tensor.grad is not None and tensors.may_be_nonzero(tensor.grad)
            for tensor in (*own.values(), *external.values())
        )

    def record_step(self, optimizer: Optimizer) -> None:
        """``optimizer`` is about to step. If it has a closure, the gradients come later."""
        if not step_was_skipped(optimizer):
            lrs = (group.get("lr") for group in optimizer.param_groups)
            highest = max((1.0 if lr is None else float(lr) for lr in lrs), default=0.0)
            self._lrs[id(optimizer)] = highest
        self._stepped_params.update(map(id, optimizer_params([optimizer])))
        # A script that calls loss.backward() itself shows its gradients only here.
        has_started = self._first_checksums is not None
        if has_started or any(map(tensors.has_grad, self._model.parameters())):
            self.record_gradients()

    def fill(self, seen: Observations) -> None:
        """Add what is known now that an update has ended."""
        own, external = self._parameters()
        before = self._first_checksums or {}
        now = tensors.checksums({n: p for n, p in {**own, **external}.items() if n in before})
        moved = {name for name, value in now.items() if value != before[name]}
        held = set(map(id, optimizer_params(self._optimizers)))
        lrs, self._lrs = self._lrs, {}

        seen.stepped = bool(lrs) or not self.hookable_optimizers()
        seen.positive_lr = any(lrs.values())
        seen.steady_lr = any(0 < lr <= self._previous_lrs.get(key, 0) for key, lr in lrs.items())
        self._previous_lrs.update(lrs)
        seen.trainable = list(self._trainable)
        seen.any_grad = bool(self._had_grad) or self._master_weights
        seen.nonzero_grad = self._nonzero_grad
        seen.optimizer_has_grad = self._optimizer_has_grad
        seen.grads_consumed = self._grads_consumed
        seen.moved = bool(moved)
        seen.master_weights = self._master_weights or not moved.isdisjoint(external)
        seen.stale_optimizer = len(external) == len(held) > 0 and _same_shapes(external, own)
        seen.no_grad = [name for name in self._trainable if name not in self._had_grad]
        left_out = {name for name, parameter in own.items() if id(parameter) not in held}
        seen.not_in_optimizer = [name for name in self._trainable if name in left_out]
        seen.never_updated = [name for name in seen.not_in_optimizer if name not in moved]
        # With optimizers that take turns, as in a GAN, some parameters get no gradient on purpose.
        active = self._stepped_params or held
        at_risk = model_info.params_in_reentrant_checkpoints(self._model)
        seen.reentrant = [name for name in at_risk if id(own[name]) in active]
        idle = held - active
        seen.not_yet_stepped = [name for name in seen.no_grad if id(own.get(name)) in idle]

    def _parameters(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the model's parameters, and what else the optimizers hold."""
        own: dict[str, Tensor] = dict(self._model.named_parameters())
        known = set(map(id, own.values()))
        held = optimizer_params(self._optimizers)
        return own, {f"<{id(tensor)}>": tensor for tensor in held if id(tensor) not in known}


def backward_may_have_run(model: nn.Module) -> bool:
    """Whether there are gradients, or hooks that could have used them up."""
    return any(tensors.has_grad(p) or _has_grad_consumer(p) for p in model.parameters())


def _has_grad_consumer(parameter: Tensor) -> bool:
    values = (getattr(parameter, name, None) for name in _GRAD_CONSUMERS)
    return any(isinstance(value, Tensor) or value for value in values)


def _same_shapes(external: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    """Whether each external tensor has the shape and dtype of one of the model's parameters."""

    def spec(tensor: Tensor) -> tuple[torch.Size, torch.dtype] | None:
        return None if nn.parameter.is_lazy(tensor) else (tensor.shape, tensor.dtype)

    return set(map(spec, external.values())) <= set(map(spec, own.values()))


def _is_scalar(loss: object) -> bool:
    return isinstance(loss, Tensor) and loss.numel() == 1 and torch.is_floating_point(loss)
