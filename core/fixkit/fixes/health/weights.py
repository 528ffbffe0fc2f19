"""Finds weights that are NaN or have no values, and stops a run whose loss depends on them.

Such a tensor proves nothing by itself, since no forward pass may read it. Nor does one loss that
is not finite, since a scaler or the script may skip that batch.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.common.hooks import TransientHook
from fixkit.common.loss_sampling import LossSampler
from fixkit.errors import FixkitError
from fixkit.fixes.health import findings, tensors
from fixkit.fixes.health.findings import names
from fixkit.fixes.health.observations import LossValue, is_scalar
from fixkit.report.finding import Notify
from fixkit.steps import Microbatch

_FIRST_UPDATES = 3
_WARN_AFTER = 10  # Losses in a row that are not finite.
_STOP_AFTER = 30
_LOSS_TOPIC = "non-finite loss"
_LOAD = "Name the checkpoint in init.weights, or call fixkit.load_weights(model, source) first."


class NonFiniteCheck:
    """Reads the first losses and then one in ten. Only a bad one has it read the weights.

    It stops a run only at fixed counts, so that ranks in step stop at the same microbatch.

    Args:
        model: The model.
        notify: Gets the warnings.
        alone: Whether this is the only rank. Otherwise one rank's bad weights stop the run only
            after an update, which spreads them to the others.
    """

    def __init__(self, model: nn.Module, notify: Notify, *, alone: bool) -> None:
        self._model, self._notify, self._alone = model, notify, alone
        self._bad_weights = tensors.non_finite(tensors.unpacked_parameters(model))
        self._bad_buffers = tensors.nan_buffers(model)
        self._sampler = LossSampler()
        self._updates = self._bad_losses = 0
        self._is_due = self._has_warned = self._saw_finite_loss = False
        self._spoiled_at: int | None = None  # The update after which bad weights were first seen.

    def before_backward(self, microbatch: Microbatch) -> None:
        """Count the losses in a row that are not finite."""
        self._is_due |= self._sampler.is_due(microbatch.loss)
        if not (self._is_due or self._bad_losses) or not is_scalar(microbatch.loss):
            self._is_due = False
        elif math.isfinite(microbatch.loss.item()):
            self._is_due, self._bad_losses, self._saw_finite_loss = False, 0, True
            self._spoiled_at = None
            if self._has_warned:
                self._has_warned = False
                self._notify(findings.all_clear(_LOSS_TOPIC, "The loss is finite again."))
        elif (loss := LossValue.read(microbatch)) is not None and loss.label_tokens == 0:
            self._is_due = False  # The mean over no label token is NaN, with zero gradients.
        else:
            self._bad_losses += 1

    def after_backward(self) -> None:
        """Raise if the weights are why the loss is not finite. By now FSDP has resharded them."""
        if self._is_due:
            self._is_due = False
            self._stop_if_certain()
            if self._bad_losses >= _WARN_AFTER:
                self._warn_of_losses()

    def after_update(self) -> None:
        """Have the loss that follows one of the first updates read, however long an update is."""
        self._updates += 1
        began_bad = self._bad_losses and (self._bad_weights or self._bad_buffers)
        if self._updates == 1 and self._alone and began_bad and self._spoiled():
            raise self._bad_start_error()  # A trainer's own check would end it with no cause.
        self._is_due = self._updates <= _FIRST_UPDATES or self._spoiled_at is not None

    def close(self) -> None:
        """Warn of what the end of training left no time to confirm."""
        if spoiled := self._spoiled():
            seen = f"Training ended with NaN or infinity in {names(spoiled)}."
            self._notify(findings.warning("non-finite weights", seen, self._advice()))
        elif self._bad_losses > 1 and not self._saw_finite_loss:
            self._warn_of_losses()

    def bad_tensors(self) -> list[str]:
        """Name the weights that are not finite now."""
        return [*self._bad_weights, *(self._spoiled() if self._updates else ())]

    def _spoiled(self) -> list[str]:
        """The trainable weights that were finite at the start, and are not now."""
        known = set(self._bad_weights)
        weights = self._model.named_parameters()
        return tensors.non_finite((n, p) for n, p in weights if p.requires_grad and n not in known)

    def _stop_if_certain(self) -> None:
        spoiled = self._spoiled()
        is_start = self._updates <= 1 or not self._saw_finite_loss
        if is_start and (self._bad_weights or self._bad_buffers):
            bad_fraction = tensors.fraction(self._bad_weights, self._weights())
            is_mostly_bad = bad_fraction > 0.5 and not self._saw_finite_loss
            is_mostly_bad &= self._alone or self._updates > 0
            is_hopeless = self._bad_losses >= _STOP_AFTER and self._has_bad_gradient()
            if spoiled or is_mostly_bad or is_hopeless:
                raise self._bad_start_error()
        if not spoiled:
            return
        if self._spoiled_at is None:  # A script that sees this loss may go back to a checkpoint.
            self._spoiled_at = self._updates
        # At the start another rank, whose weights were bad, is stopping now.
        if is_start or self._updates > self._spoiled_at or self._bad_losses >= _STOP_AFTER:
            raise findings.error(
                "non-finite weights",
                f"The loss is not finite, and weights hold NaN or infinity after update "
                f"{self._spoiled_at}: {names(spoiled, 1)}. They cannot recover. Go back to an "
                f"earlier checkpoint. {self._advice()}",
            )

    def _advice(self) -> str:
        if any(p.requires_grad and p.dtype == torch.float16 for p in self._model.parameters()):
            return "Use bf16, or train in fp32: `mode: fix` does with `precision.upcast: true`."
        return "Lower the learning rate, or clip the gradients."

    def _weights(self) -> dict[str, Tensor]:
        return dict(self._model.named_parameters())

    def _has_bad_gradient(self) -> bool:
        gradients = ((name, p.grad) for name, p in self._weights().items() if p.is_leaf)
        return bool(tensors.non_finite((n, grad) for n, grad in gradients if grad is not None))

    def _bad_start_error(self) -> FixkitError:
        if not self._bad_weights:
            return findings.error(
                "nan buffers and loss",
                f"The loss is not finite, and buffers hold NaN: {names(self._bad_buffers)}. "
                "to_empty() leaves them uninitialized. Load the model with fixkit.load_weights.",
            )
        return findings.error(
            "non-finite initial weights",
            "The loss is not finite, and weights held NaN or infinity before training: "
            f"{names(self._bad_weights, 1)}. The checkpoint is damaged, or to_empty() left them "
            f"uninitialized. {_LOAD}",
        )

    def _warn_of_losses(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        seen = f"{self._bad_losses} losses in a row were not finite."
        done = "Look for an fp16 overflow, or a division by zero. A scaler skips such steps."
        if not self._saw_finite_loss and (bad := [*self._bad_weights, *self._bad_buffers]):
            seen += f" These held NaN or infinity before training: {names(bad)}."
            done = _LOAD
        self._notify(findings.warning(_LOSS_TOPIC, seen, done))


class _CallRecorder(TransientHook):
    """Notes that a layer of torch's was called while its own tensors had no values."""

    def __init__(self) -> None:
        self.called: set[int] = set()

    def __call__(self, module: nn.Module, args: Any) -> None:
        own = (*module._parameters.values(), *module._buffers.values())
        if any(tensor is not None and tensor.is_meta for tensor in own):
            self.called.add(id(module))


class MetaCheck:
    """Stops a run that computes with meta tensors. Some operations return junk and do not raise.

    Raises:
        FixkitError: If all the parameters are on the meta device.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = tensors.meta_tensors(model)
        self._recorder = _CallRecorder()
        self._layers: dict[str, nn.Module] = {}
        if self._names and {name for name, _ in model.named_parameters()} <= set(self._names):
            raise findings.error("meta tensors", f"{_on_meta(self._names)} {_LOAD}")
        for name in self._names:
            owner = model.get_submodule(name.rpartition(".")[0])
            # Any other forward may fetch the weights itself, or leave them unread.
            if getattr(owner.forward, "__module__", "").startswith("torch.nn.modules."):
                self._layers[name] = owner
        layers = dict.fromkeys(self._layers.values())
        self._handles = [layer.register_forward_pre_hook(self._recorder) for layer in layers]

    def check(self) -> None:
        """Raise if a forward pass has read a meta tensor."""
        if used := self._used():
            raise findings.error("meta tensors", f"{_on_meta(used)} {_LOAD}")

    def explain(self, error: BaseException, notify: Notify) -> None:
        """Name the meta tensors, if they are what torch's ``error`` is about."""
        is_about_meta = "meta" in str(error).lower().split()
        if used := self._used() or (self._names if is_about_meta else []):
            notify(findings.explanation("meta tensors", _on_meta(used), _LOAD))

    def close(self) -> None:
        """Remove the hooks."""
        for handle in self._handles:
            handle.remove()
        self._handles, self._layers, self._names = [], {}, []

    def _used(self) -> list[str]:
        return [name for name, layer in self._layers.items() if id(layer) in self._recorder.called]


def _on_meta(tensor_names: list[str]) -> str:
    return f"Tensors are on the meta device, with no values: {names(tensor_names)}."
