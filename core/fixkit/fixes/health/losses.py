"""Reads the losses: whether they had targets, are finite, and are better than a guess."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fixkit.fixes.health.wording import warning
from fixkit.report.finding import Finding
from fixkit.steps import Microbatch

# Attributes that transformers sets in from_pretrained, and not on a model made from a config.
_LOADED_MARKS = ("_weight_conversions", "_device_mesh")
_TOY_SIZE = 1_000_000


@dataclass(frozen=True)
class Reading:
    """The loss of one microbatch.

    Attributes:
        targets: How many it had, if that is known.
        mean: Its mean over them, or else the loss itself.
    """

    value: float
    differentiable: bool
    targets: float | None
    mean: float

    @property
    def had_something_to_learn(self) -> bool:
        """Whether it is a cross-entropy whose targets were not already certain."""
        return bool(self.targets) and self.mean != 0


def read(microbatch: Microbatch) -> Reading | None:
    """Wait for the loss. Returns None if it is not a scalar tensor."""
    if not _is_scalar(loss := microbatch.loss):
        return None
    value = loss.item()
    if (origin := microbatch.origin) is None:
        return Reading(value, loss.requires_grad, None, value)
    targets, scale = origin.targets.item(), origin.scale.item()
    mean = value / (targets * scale) if targets and scale else math.nan
    return Reading(value, loss.requires_grad, targets, mean)


class FiniteWatch:
    """Keeps on the device whether every loss was finite, so that nothing waits for it."""

    def __init__(self) -> None:
        self._finite: Tensor | None = None
        self.unread = 0

    def note(self, microbatch: Microbatch) -> None:
        if not _is_scalar(loss := microbatch.loss):
            return
        finite = loss.detach().isfinite().view(())
        if (origin := microbatch.origin) is not None:  # The mean over no target is NaN.
            finite = finite | (origin.targets == 0).to(finite.device)
        self._finite = finite if self._finite is None else self._finite.to(finite.device) & finite
        self.unread += 1

    def saw_non_finite(self) -> bool:
        """Wait for the losses since the last call."""
        finite, self._finite, self.unread = self._finite, None, 0
        return finite is not None and not bool(finite)


def non_finite_warning(update: int) -> Finding:
    seen = f"A loss was not finite at or shortly before update {update}."
    done = (
        "Look for an fp16 overflow, a learning rate that is too high, or a batch with no target. "
        "Under a gradient scaler, such a step is skipped."
    )
    return warning(seen, done, "non-finite loss")


def chance_level(model: nn.Module) -> float | None:
    """Return ln(vocabulary), the loss of a uniform guess, if the model's config has the size."""
    for module in model.modules():
        size = getattr(vars(module).get("config"), "vocab_size", None)
        if isinstance(size, int) and size > 1:
            return math.log(size)
    return None


def is_at(reading: Reading, level: float | None) -> bool:
    """Whether the loss is that of logits that are all the same."""
    return level is not None and abs(reading.mean - level) < 1e-4


def was_loaded(model: nn.Module) -> bool:
    """Whether ``from_pretrained`` made the model. In old releases its name is the only sign."""
    return any(
        any(mark in vars(module) for mark in _LOADED_MARKS) or not hasattr(module, "_tp_plan")
        for module in model.modules()
        if vars(module).get("name_or_path")
    )


def guessing_warning(model: nn.Module, readings: list[Reading]) -> list[Finding]:
    """Warn if these first losses of a pretrained model are those of an untrained one."""
    level = chance_level(model)
    readings = [reading for reading in readings if math.isfinite(reading.mean)]
    if level is None or not readings or not _predicts_tokens(model):
        return []
    weights = [reading.targets or 1.0 for reading in readings]
    mean = sum(w * reading.mean for w, reading in zip(weights, readings, strict=True)) / sum(
        weights
    )
    if _size(model) < _TOY_SIZE:  # Published toy models are random on purpose.
        suspect = all(is_at(reading, level) for reading in readings)
    else:  # Random logits add half their variance, which grows with the model's width.
        suspect = level - 0.1 < mean < level + 2
    if not suspect:
        return []
    seen = (
        f"The model is pretrained, yet its first loss is {mean:.3f}, and a uniform guess gives "
        f"ln(vocabulary) = {level:.3f}."
    )
    done = "Check that its weights arrived (see init.weights), and that the tokenizer is its own."
    return [warning(seen, done, "guessing")]


def _predicts_tokens(model: nn.Module) -> bool:
    """False for a backbone under a new head, whose loss has nothing to do with the vocabulary."""
    getters = [m.get_output_embeddings for m in model.modules() if _has_head_getter(m)]
    return not getters or any(callable(get) and get() is not None for get in getters)


def _has_head_getter(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")


def _size(model: nn.Module) -> int:
    sizes = (
        getattr(parameter, "ds_numel", None) or parameter.numel()
        for parameter in model.parameters()
        if not nn.parameter.is_lazy(parameter)
    )
    return sum(sizes)


def _is_scalar(loss: object) -> bool:
    return isinstance(loss, Tensor) and loss.numel() == 1 and torch.is_floating_point(loss)
