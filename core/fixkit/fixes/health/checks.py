"""Whether the model is learning, and whether it is set up to.

A loss can start late, and a learning rate can stay at zero for long. So a run that has not learned
yet gets a warning, late, which is withdrawn once it does. Only a dead end stops it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from fixkit.common.modules import unwrapped_name
from fixkit.errors import FixkitError
from fixkit.fixes.health import findings, model_info, tensors
from fixkit.fixes.health.findings import names
from fixkit.fixes.health.observations import LossValue, UpdateTracker
from fixkit.report.finding import Finding

_FEWEST_UPDATES = 3  # A shorter run gives no ground for doubt.
_FIRST_UPDATES = 10
_PATIENCE = 100
_MOST_EMBEDDINGS = 2
_TOY_MODEL_SIZE = 1_000_000
_FEWEST_LABEL_TOKENS = 20
_LOOK_FOR_DETACH = "Look for detach(), item() or no_grad() between the weights and the loss"
_REBUILD = (
    "Sharding, adding adapters, resizing embeddings, to_empty() and load_state_dict(assign=True) "
    "replace or add parameters. Build the optimizer after them."
)
_NON_REENTRANT = "Checkpoint with use_reentrant=False, or call model.enable_input_require_grads()."


class LearningCheck:
    """Judges what a tracker has seen, update by update.

    Args:
        model: The model.
        tracker: Its tracker.
        sharded: Whether this rank holds only a part of each parameter.
    """

    def __init__(self, model: nn.Module, tracker: UpdateTracker, *, sharded: bool) -> None:
        self._model, self._seen, self._sharded = model, tracker, sharded
        self._updates = 0
        self._has_nonzero_loss = self._has_labels = self._has_read_weights = False

    @property
    def needs_gradients(self) -> bool:
        """Whether another look at the gradients could tell anything."""
        return not self._seen.nonzero_grad or self._updates < _FEWEST_UPDATES

    @property
    def is_learning(self) -> bool:
        """Whether weights have moved. With zero gradients, it is weight decay that moves them."""
        seen = self._seen
        return bool(seen.moved) and (seen.nonzero_grad or seen.grads_consumed or not seen.any_grad)

    def add_loss(self, loss: LossValue) -> None:
        """Take in the loss of a microbatch."""
        self._has_nonzero_loss |= loss.is_nonzero
        self._has_labels |= bool(loss.label_tokens)

    def add_update(self) -> bool:
        """Take in an update. Return whether it was judged, as the first and every tenth are.

        Raises:
            FixkitError: If the model can never learn.
        """
        self._updates += 1
        if self._updates > _FIRST_UPDATES and self._updates % _FIRST_UPDATES:
            return False
        self._seen.record_weights()
        self._stop_if_weights_are_zero()
        self._stop_if_optimizer_is_stale()
        return True

    def is_blind(self) -> bool:
        """Whether all that learns may be on other ranks, as the embeddings of new tokens are."""
        is_late = self._updates >= _FEWEST_UPDATES
        if not (self._sharded and is_late) or self._seen.nonzero_grad:
            return False
        return len(self._seen.local_trainable()) <= _MOST_EMBEDDINGS

    def summary(self, not_finite: Sequence[str]) -> Finding:
        """Say what has been verified so far."""
        facts, topic = [] if not_finite else ["are finite"], "finite weights"
        if self.is_learning:
            facts, topic = [*facts, "get gradients", "are updated"], "learning"
        elif self._seen.nonzero_grad:
            facts, topic = [*facts, "get gradients"], "nonzero gradients"
        listed = " and ".join(filter(None, [", ".join(facts[:-1]), *facts[-1:]]))
        text = [f"The weights {listed}."] if facts else []
        if not_finite:
            text.append(f"NaN or infinity is in {names(not_finite)}.")
        if self.is_learning and self._sees_gradients() and (idle := self._seen.without_grad()):
            text.append(f"No gradient reached {names(idle)} in {self._span()}.")
        return findings.all_clear(topic, " ".join(text))

    def partial_faults(self) -> Iterator[Finding]:
        """Yield a warning for each part of a learning model that is left out by mistake."""
        if not self._sees_gradients():
            return
        if cut := self._seen.cut_by_checkpointing():
            yield findings.warning("reentrant checkpointing", _cut(cut), _NON_REENTRANT)
        if new := self._seen.replaced():
            seen = f"No optimizer holds {names(new)}, and one holds tensors that are not in use."
            yield findings.warning("unheld", seen, _REBUILD)

    def doubt(self, *, ended: bool) -> Finding | None:
        """Say why the model has not learned, once it has had its time."""
        seen, span = self._seen, self._span()
        if self._updates < (_FEWEST_UPDATES if ended else _FIRST_UPDATES) or seen.grads_consumed:
            return None
        if seen.nonzero_grad and seen.positive_lr_steps and not seen.optimizer_has_grad:
            text = f"No optimizer held a parameter that got a gradient in {span}."
            return findings.warning("stale optimizer", text, _REBUILD)
        is_late = self._updates >= _PATIENCE
        if not (is_late or ended):
            return None
        if is_late and not seen.steps and seen.hookable_optimizers():
            done = "If a gradient scaler skips them all, something overflows fp16. Use bf16."
            return findings.warning("no step", f"No optimizer stepped in {span}.", done)
        # A policy loss is zero, and rightly has no gradient, while all its advantages are zero.
        if not seen.nonzero_grad and (is_late or self._has_labels or self._has_nonzero_loss):
            done = (
                "Unless the loss starts later, check that it is not multiplied by zero, and that "
                f"the batches have label tokens. {_LOOK_FOR_DETACH}."
            )
            return findings.warning("zeros", f"All gradients were missing or zero in {span}.", done)
        if seen.steady_lr_steps >= _FEWEST_UPDATES - 1:
            text = f"There are gradients, but no weight changed in {span}."
            done = (
                "Look for a learning rate too small for the dtype, a clipping norm of zero, or "
                "zero_grad() before step()."
            )
            return findings.warning("still", text, done)
        return None

    def _stop_if_weights_are_zero(self) -> None:
        """Zeros in every layer give zero gradients on any batch, so they stay zeros."""
        seen = self._seen
        if self._has_read_weights or seen.nonzero_grad or seen.grads_consumed:
            return
        if not (seen.any_grad and self._has_nonzero_loss):
            return
        self._has_read_weights = True
        is_zero = tensors.are_zeros(self._model.named_parameters())
        if is_zero and model_info.has_hidden_layer(self._model):
            raise findings.error(
                "zero gradients",
                "The weights are zeros, and so is every gradient: they were never loaded or "
                "initialized. load_state_dict loads nothing into a model on the meta device. Name "
                "the checkpoint in init.weights, or call fixkit.load_weights(model, source).",
            )

    def _stop_if_optimizer_is_stale(self) -> None:
        seen = self._seen
        should_move = seen.nonzero_grad and seen.positive_lr_steps
        if should_move and not seen.moved and seen.has_stale_optimizer():
            raise findings.error(
                "stale optimizer",
                f"The optimizer holds none of the model's parameters, so none moves. {_REBUILD}",
            )

    def _sees_gradients(self) -> bool:
        return self._seen.nonzero_grad and not self._seen.grads_consumed

    def _span(self) -> str:
        return "the first update" if self._updates == 1 else f"the first {self._updates} updates"


def check_eval_mode(
    eval_modules: Iterable[tuple[str, nn.Module]], trained: Sequence[str]
) -> list[Finding]:
    """Warn of those of the modules that hold ``trained`` parameters, if the mode matters."""
    found, turned_off = [], {}
    for name, module in eval_modules:
        if not any(each.startswith(f"{name}." if name else "") for each in trained):
            continue
        in_eval = [inner for inner in module.modules() if not inner.training]
        effects = ["dropout"] * any(map(model_info.has_dropout, in_eval))
        effects += ["activation checkpointing"] * any(map(model_info.is_checkpointed, in_eval))
        if effects:
            found.append(unwrapped_name(name) or "The model")
            turned_off.update(dict.fromkeys(effects))
    if not found:
        return []
    seen = f"{names(found)} {'is' if len(found) == 1 else 'are'} trained in eval mode"
    seen += f", which turns off {' and '.join(turned_off)}."
    done = "from_pretrained returns eval mode, and some trainers keep it. Call model.train()."
    return [findings.warning("eval mode", seen, done)]


def check_pretrained_loss(model: nn.Module, losses: Sequence[LossValue]) -> list[Finding]:
    """Warn if these first losses of a pretrained model are those of an untrained one."""
    uniform = model_info.uniform_loss(model)
    losses = [loss for loss in losses if math.isfinite(loss.mean)]
    if uniform is None or not losses or not model_info.predicts_tokens(model):
        return []
    mean = losses[0].mean
    if not all(loss.is_uniform(uniform) for loss in losses):
        # A loss of another kind, or of a few tokens, can have any value. Toy models are random.
        count = sum(loss.label_tokens or 0 for loss in losses)
        is_toy = model_info.count_body_parameters(model) < _TOY_MODEL_SIZE
        if is_toy or count < _FEWEST_LABEL_TOKENS:
            return []
        mean = sum((loss.label_tokens or 0) * loss.mean for loss in losses) / count
        if not uniform - 0.1 < mean < uniform + 2:  # Random logits add half their variance.
            return []
    seen = (
        f"The model is pretrained, yet its first loss is {mean:.3f}, and a uniform guess gives "
        f"ln(vocabulary) = {uniform:.3f}."
    )
    done = "Check that its weights were loaded (see init.weights), and that its tokenizer matches."
    return [findings.warning("guessing", seen, done)]


def reentrant_checkpointing_error(cut: Sequence[str]) -> FixkitError:
    """Return the error for a loss that reentrant checkpointing has left with no gradient."""
    return findings.error("reentrant checkpointing", " ".join(reentrant_checkpointing(cut)))


def reentrant_checkpointing(cut: Sequence[str]) -> tuple[str, str]:
    """Return why these parameters get no gradient, and the remedy."""
    return _cut(cut), _NON_REENTRANT


def detached_loss_finding(trainable: Sequence[str]) -> Finding:
    """Explain torch's error that the loss "does not require grad"."""
    seen = f"The loss has no graph, though {names(trainable)} can be trained."
    return findings.explanation("detached loss", seen, f"{_LOOK_FOR_DETACH}.")


def _cut(parameters: Sequence[str]) -> str:
    return (
        f"No gradient reaches {names(parameters)}: reentrant checkpointing drops gradients when "
        "the embeddings are frozen."
    )
