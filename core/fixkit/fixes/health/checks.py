"""The errors and warnings of docs/health.md, each with its topic.

Whatever stops a run is decided from the merged observations, so that every rank stops, or none.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from fixkit.common.modules import unwrapped_name
from fixkit.common.text import listed
from fixkit.errors import FixkitError
from fixkit.fixes.health import model_info
from fixkit.fixes.health.observations import LossValue, Observations
from fixkit.report.finding import Finding

_PATIENCE = 3  # How many updates must show a fault that can be harmless in any single one.
_MAX_STEPS = 20
_MAX_UPDATES = 100  # Counting those that a scaler skipped.
_TOY_MODEL_SIZE = 1_000_000
# The embeddings of new tokens, and experts, get gradients only from the batches that use them.
_SPARSELY_USED = re.compile("embed|wte|token|expert", re.IGNORECASE)
_HOW_TO_TURN_OFF = "If that is intended, set health to false."
_LOOK_FOR_DETACH = "Look for detach(), item() or no_grad() between the weights and the loss"


def check_weights(seen: Observations, update: int) -> None:
    """Raise if tensors are meta or not finite. ``update`` is 0 before the first."""
    if seen.meta:
        raise _error(
            "meta tensors",
            f"Tensors are on the meta device, with no values: {_names(seen.meta)}. Name the "
            "checkpoint in init.weights, or call fixkit.load_weights(model, source) first.",
        )
    if seen.nan_buffers and seen.non_finite_loss:
        raise _error(
            "nan buffers and loss",
            f"The loss is not finite, and buffers hold NaN: {_names(seen.nan_buffers)}. "
            "to_empty() leaves them uninitialized. Load the model with fixkit.load_weights.",
        )
    if seen.non_finite and not update:
        raise _error(
            "non-finite initial weights",
            f"Weights hold NaN or infinity before training: {_names(seen.non_finite, 1)}. The "
            "checkpoint is damaged, or to_empty() left them uninitialized. Load valid weights, for "
            "instance with init.weights.",
        )
    if seen.non_finite:
        raise _error(
            "non-finite weights",
            f"Weights hold NaN or infinity after update {update}: {_names(seen.non_finite, 1)}. "
            "They cannot recover. Go back to an earlier checkpoint, and lower the learning rate, "
            "clip the gradients, or use bf16 in place of fp16.",
        )


def check_eval_mode(
    eval_modules: Iterable[tuple[str, nn.Module]], trained: Sequence[str]
) -> list[Finding]:
    """Warn of those of the modules that hold ``trained`` parameters, as a teacher does not."""
    names, turned_off = [], {}
    for name, module in eval_modules:
        if not any(each.startswith(f"{name}." if name else "") for each in trained):
            continue
        in_eval = [inner for inner in module.modules() if not inner.training]
        effects = ["dropout"] * any(map(model_info.has_dropout, in_eval))
        effects += ["activation checkpointing"] * any(map(model_info.is_checkpointed, in_eval))
        # A lone layer in eval mode, such as a batch norm, was put there on purpose.
        if effects or hasattr(module, "config"):
            names.append(unwrapped_name(name) or "The model")
            turned_off.update(dict.fromkeys(effects))
    if not names:
        return []
    seen = f"{_names(names)} {'is' if len(names) == 1 else 'are'} trained in eval mode"
    seen += f", which turns off {' and '.join(turned_off)}." if turned_off else "."
    done = "from_pretrained returns eval mode, and some trainers keep it. Call model.train()."
    return [_warning("eval mode", seen, done)]


def check_pretrained_loss(model: nn.Module, losses: Sequence[LossValue]) -> list[Finding]:
    """Warn if these first losses of a pretrained model are those of an untrained one."""
    uniform = model_info.uniform_loss(model)
    losses = [loss for loss in losses if math.isfinite(loss.mean)]
    if uniform is None or not losses or not model_info.predicts_tokens(model):
        return []
    counts = [loss.label_tokens or 1.0 for loss in losses]
    mean = sum(n * loss.mean for n, loss in zip(counts, losses, strict=True)) / sum(counts)
    if model_info.count_parameters(model) < _TOY_MODEL_SIZE:  # Published ones are often random.
        is_suspect = all(loss.is_uniform(uniform) for loss in losses)
    else:  # Random logits add half their variance, which grows with the model's width.
        is_suspect = uniform - 0.1 < mean < uniform + 2
    if not is_suspect:
        return []
    seen = (
        f"The model is pretrained, yet its first loss is {mean:.3f}, and a uniform guess gives "
        f"ln(vocabulary) = {uniform:.3f}."
    )
    done = "Check that its weights were loaded (see init.weights), and that its tokenizer matches."
    return [_warning("guessing", seen, done)]


class LearningChecks:
    """The checks on gradients and updates, which need several updates to be sure.

    Attributes:
        finished: Whether more updates would tell nothing more.
    """

    def __init__(self) -> None:
        self.finished = False
        self._seen = Observations()
        self._updates = self._steps = self._positive_lr_steps = self._steady_lr_steps = 0
        self._no_grad_updates = self._zero_grad_updates = self._stale_optimizer_updates = 0

    def add(self, seen: Observations) -> None:
        """Take in one more update. Raises ``FixkitError`` if the model cannot be learning."""
        self._seen = seen
        self._updates += 1
        self._steps += seen.stepped
        self._positive_lr_steps += seen.positive_lr
        self._steady_lr_steps += seen.steady_lr and seen.nonzero_grad
        if not seen.grads_consumed:
            self._check_reentrant_checkpointing(seen)
            if not (seen.trainable and all(map(_SPARSELY_USED.search, seen.trainable))):
                self._check_gradients_exist(seen)
                self._check_gradients_nonzero(seen)
            self._check_optimizer_params(seen)
        is_healthy = self._is_learning() and not self._without_grad() and not self._unoptimized()
        is_late = self._steps >= _MAX_STEPS or self._updates >= _MAX_UPDATES
        self.finished = is_healthy or is_late or self._is_stuck()

    def summary(self) -> Finding:
        """Say what has been verified so far."""
        if self._is_learning():
            topic = "learning"
            seen = "The weights are finite, get gradients and are updated."
        elif self._seen.nonzero_grad:
            topic, seen = "nonzero gradients", "The weights are finite and get gradients."
        else:
            topic, seen = "finite weights", "The weights are finite."
        return Finding("health", "not_needed", seen, setting="health", topic=topic)

    def warnings(self) -> Iterator[Finding]:
        """Yield the doubts that are left, once this has finished or training has ended."""
        seen, span = self._seen, self._span()
        if self._updates >= _MAX_UPDATES and not self._steps:
            done = "If a gradient scaler skips them all, something overflows fp16. Use bf16."
            yield _warning("no step", f"No optimizer stepped in {span}.", done)
        expected_grads = self.finished or self._no_grad_updates or self._zero_grad_updates
        if not seen.nonzero_grad and not self._is_learning() and expected_grads:
            done = f"Check that the batches have label tokens. {_LOOK_FOR_DETACH}."
            yield _warning("zeros", f"All gradients were missing or zero in {span}.", done)
        if self._is_stuck():
            done = (
                "Look for a learning rate too small for the dtype, a clipping norm of zero, or "
                "zero_grad() before step()."
            )
            yield _warning("still", f"There are gradients, but no weight changed in {span}.", done)
        not_yet_stepped = set(seen.not_yet_stepped)
        if names := [name for name in self._without_grad() if name not in not_yet_stepped]:
            done = (
                "Freeze them if they are unused. Otherwise look for detach(), no_grad(), or "
                "reentrant checkpointing after frozen layers."
            )
            yield _warning("missing", f"No gradient reached {_names(names)} in {span}.", done)
        if names := self._unoptimized():
            text = f"Gradients reach {_names(names)}, which no optimizer holds."
            done = "Build the optimizer after the last change to the model, or freeze them."
            yield _warning("unheld", text, done)
        if seen.nan_buffers:
            done = "Unless that marks them as unset, load the model with fixkit.load_weights."
            yield _warning("buffers", f"Buffers hold NaN: {_names(seen.nan_buffers)}.", done)

    def _check_reentrant_checkpointing(self, seen: Observations) -> None:
        all_missing = seen.reentrant and set(seen.reentrant) <= set(seen.no_grad)
        if all_missing and seen.any_grad and (seen.has_labels or seen.differentiable):
            raise reentrant_checkpointing_error(seen.reentrant)

    def _check_gradients_exist(self, seen: Observations) -> None:
        if seen.any_grad or seen.moved:
            return
        self._no_grad_updates += seen.differentiable
        if self._no_grad_updates >= _PATIENCE:
            raise _error(
                "no gradients",
                f"No parameter got a gradient in {self._span()}. {_LOOK_FOR_DETACH}, and check "
                f"that something is trainable. {_HOW_TO_TURN_OFF}",
            )

    def _check_gradients_nonzero(self, seen: Observations) -> None:
        if seen.nonzero_grad:
            return
        self._zero_grad_updates += seen.any_grad and seen.has_labels
        if self._zero_grad_updates >= _PATIENCE:
            raise _error(
                "zero gradients",
                f"Every gradient was zero in {self._span()}, on batches with label tokens. Look "
                "for a loss that is multiplied by zero, weights that are all zero because they "
                f"were never loaded, or fp16 with no gradient scaler. {_HOW_TO_TURN_OFF}",
            )

    def _check_optimizer_params(self, seen: Observations) -> None:
        if not seen.any_grad or seen.optimizer_has_grad or seen.moved or not seen.positive_lr:
            return
        self._stale_optimizer_updates += 1
        if seen.stale_optimizer or self._stale_optimizer_updates >= _PATIENCE:
            raise _error(
                "stale optimizer",
                "The optimizer holds none of the parameters that get gradients, so no weight "
                "moves. Sharding, adding adapters, to_empty() and load_state_dict(assign=True) "
                f"replace or add parameters. Build the optimizer after them. {_HOW_TO_TURN_OFF}",
            )

    def _is_learning(self) -> bool:
        seen = self._seen
        # With zero gradients, it is weight decay that moves the weights.
        return seen.moved and (seen.nonzero_grad or seen.grads_consumed or not seen.any_grad)

    def _is_stuck(self) -> bool:
        seen = self._seen
        return seen.optimizer_has_grad and not seen.moved and self._steady_lr_steps >= _PATIENCE - 1

    def _without_grad(self) -> list[str]:
        """Parameters in an optimizer that get no gradient, but for experts that were not chosen."""
        seen = self._seen
        if not seen.nonzero_grad or seen.grads_consumed:
            return []
        not_in_optimizer = set(seen.not_in_optimizer)
        used = {_without_indices(name) for name in set(seen.trainable).difference(seen.no_grad)}
        return [
            name
            for name in seen.no_grad
            if name not in not_in_optimizer
            if "expert" not in name.lower() and _without_indices(name) not in used
        ]

    def _unoptimized(self) -> list[str]:
        """Parameters that get gradients, are in no optimizer, and do not change."""
        seen = self._seen
        if seen.master_weights or seen.grads_consumed or not self._positive_lr_steps:
            return []
        no_grad = set(seen.no_grad)
        return [name for name in seen.never_updated if name not in no_grad]

    def _span(self) -> str:
        return "the first update" if self._updates == 1 else f"the first {self._updates} updates"


def reentrant_checkpointing_error(names: Sequence[str]) -> FixkitError:
    """Return the error for parameters whose gradients a reentrant checkpoint drops."""
    return _error(
        "reentrant checkpointing",
        f"No gradient reaches {_names(names)}: reentrant checkpointing drops gradients when the "
        "embeddings are frozen. Checkpoint with use_reentrant=False, or call "
        "model.enable_input_require_grads().",
    )


def detached_loss_finding() -> Finding:
    """Explain torch's error that the loss "does not require grad"."""
    seen = "The loss does not depend on any trainable parameter."
    causes = "frozen parameters, or reentrant checkpointing after frozen embeddings"
    done = f"{_LOOK_FOR_DETACH}, {causes}."
    return Finding("health", "stopped", seen, done, "health", "detached loss")


def non_finite_loss_warning(update: int) -> Finding:
    """Return the warning about a loss that was NaN or infinite."""
    seen = f"A loss was not finite at or shortly before update {update}."
    done = (
        "Look for an fp16 overflow, a learning rate that is too high, or a batch with no label "
        "token. Under a gradient scaler, such a step is skipped."
    )
    return _warning("non-finite loss", seen, done)


def deepspeed_warning() -> Finding:
    """Return the warning that most checks are skipped under DeepSpeed."""
    seen = "DeepSpeed keeps the gradients and the master weights to itself."
    done = "Only the model's weights, its mode and the loss are checked."
    return _warning("deepspeed", seen, done)


def check_failed_warning(error: str) -> Finding:
    """Return the warning that the health check itself raised."""
    return _warning("blind", f"The health check failed: {error}.", "Training goes on without it.")


def _error(topic: str, message: str) -> FixkitError:
    error = FixkitError(message)
    error.topic = topic
    return error


def _warning(topic: str, seen: str, done: str) -> Finding:
    return Finding("health", "warning", seen, done, "health", topic)


def _names(names: Sequence[str], most: int = 3) -> str:
    return listed(map(unwrapped_name, names), most)


def _without_indices(name: str) -> str:
    """A key that is the same for the members of a list of modules."""
    return re.sub(r"\d+", "", name)
