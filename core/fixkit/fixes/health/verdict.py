"""Decides from the pooled evidence alone, so that every rank stops, or none."""

import re

from fixkit.errors import FixkitError
from fixkit.fixes.health.evidence import Evidence
from fixkit.fixes.health.wording import listed, updates, warning
from fixkit.report.finding import Finding

PATIENCE = 3
"""How many updates must show a fault that has innocent explanations in any single one."""

_MOST_STEPS = 20
_MOST_UPDATES = 100  # Counting those that a scaler skipped.
# Rows for new tokens, and experts, learn only from the batches that use them.
_WAITS_FOR_ITS_TURN = re.compile("embed|wte|token|expert", re.IGNORECASE)
_OVERRULE = "If that is meant, set health to false."
_CUTS = "Look for detach(), item() or no_grad() between the weights and the loss"


def stop_on_bad_weights(seen: Evidence, update: int) -> None:
    """Raise if tensors are meta or not finite. ``update`` is 0 before the first."""
    if seen.meta:
        raise FixkitError(
            f"Tensors are on the meta device, with no values: {listed(seen.meta)}. Name the "
            "checkpoint in init.weights, or call fixkit.load_weights(model, source) first."
        )
    if seen.nan_buffers and seen.bad_loss:
        raise FixkitError(
            f"The loss is not finite, and buffers hold NaN: {listed(seen.nan_buffers)}. "
            "to_empty() leaves junk in them. Load the model with fixkit.load_weights."
        )
    if seen.non_finite and not update:
        raise FixkitError(
            f"Weights hold NaN or infinity before training: {listed(seen.non_finite, 1)}. The "
            "checkpoint is damaged, or to_empty() left junk that nothing overwrote. Load sound "
            "weights, for instance with init.weights."
        )
    if seen.non_finite:
        raise FixkitError(
            f"Weights hold NaN or infinity after update {update}: {listed(seen.non_finite, 1)}. "
            "They cannot recover. Go back to sound weights, and lower the learning rate, clip the "
            "gradients, or use bf16 in place of fp16."
        )


def cut_by_checkpointing(names: list[str]) -> FixkitError:
    return FixkitError(
        f"No gradient reaches {listed(names)}: reentrant checkpointing drops gradients when the "
        "embeddings are frozen. Checkpoint with use_reentrant=False, or call "
        "model.enable_input_require_grads()."
    )


def detached_loss() -> Finding:
    seen = "The loss does not depend on any trainable parameter."
    done = f"{_CUTS}, frozen parameters, or reentrant checkpointing after frozen embeddings."
    return Finding("health", "stopped", seen, done, "health")


class Verdict:
    """The judgement of the first updates.

    Attributes:
        settled: Whether more updates would tell nothing more.
    """

    def __init__(self) -> None:
        self.settled = False
        self._seen = Evidence()
        self._updates = self._steps = self._moving_steps = self._steady_steps = 0
        self._without_gradients = self._with_zeros = self._orphaned = 0

    def add(self, seen: Evidence) -> None:
        """Take in one more update. Raises ``FixkitError`` if training cannot be training."""
        self._seen = seen
        self._updates += 1
        self._steps += seen.stepped
        self._moving_steps += seen.positive_rate
        self._steady_steps += seen.steady_rate and seen.nonzero
        if not seen.consumed:
            self._stop_on_gradients(seen)
            self._stop_on_orphans(seen)
        is_clear = self._learns() and not self._unreached() and not self._unheld()
        is_late = self._steps >= _MOST_STEPS or self._updates >= _MOST_UPDATES
        self.settled = is_clear or is_late or self._is_stuck()

    def summary(self) -> Finding:
        """Say what has been established so far."""
        seen = "The weights are finite"
        if self._learns():
            seen += ", gradients arrive and the weights move"
        elif self._seen.nonzero:
            seen += " and gradients arrive"
        return Finding("health", "not_needed", f"{seen}.", setting="health")

    def warnings(self) -> list[Finding]:
        """Return the doubts that are left, once this is settled or training has ended."""
        seen, span, found = self._seen, updates(self._updates), []
        if self._updates >= _MOST_UPDATES and not self._steps:
            done = "If a gradient scaler skips them all, something overflows fp16. Use bf16."
            found.append(warning(f"No optimizer stepped in {span}.", done, "no step"))
        is_barren = self.settled or self._without_gradients or self._with_zeros
        if not seen.nonzero and not self._learns() and is_barren:
            done = f"Check that the batches have targets. {_CUTS}."
            found.append(warning(f"All gradients were missing or zero in {span}.", done, "zeros"))
        if self._is_stuck():
            done = (
                "Look for a learning rate too small for the dtype, a clipping norm of zero, or "
                "zero_grad() before step()."
            )
            found.append(
                warning(f"Gradients arrive, but no weight moved in {span}.", done, "still")
            )
        waiting = set(seen.waiting)
        if names := [name for name in self._unreached() if name not in waiting]:
            done = (
                "Freeze them if they are unused. Otherwise look for detach(), no_grad(), or "
                "reentrant checkpointing after frozen layers."
            )
            found.append(
                warning(f"No gradient reached {listed(names)} in {span}.", done, "missing")
            )
        if names := self._unheld():
            done = "Build the optimizer after the last change to the model, or freeze them."
            text = f"Gradients reach {listed(names)}, which no optimizer holds."
            found.append(warning(text, done, "unheld"))
        if seen.nan_buffers:
            done = "Unless that marks them as unset, load the model with fixkit.load_weights."
            found.append(warning(f"Buffers hold NaN: {listed(seen.nan_buffers)}.", done, "buffers"))
        return found

    def _stop_on_gradients(self, seen: Evidence) -> None:
        is_cut = seen.reentrant and set(seen.reentrant) <= set(seen.missing)
        if is_cut and seen.gradients and (seen.targets or seen.differentiable):
            raise cut_by_checkpointing(seen.reentrant)
        if seen.trainable and all(map(_WAITS_FOR_ITS_TURN.search, seen.trainable)):
            return
        if not seen.gradients and not seen.moved:
            self._without_gradients += seen.differentiable
        elif seen.gradients and not seen.nonzero:
            self._with_zeros += seen.targets
        if not seen.gradients and not seen.moved and self._without_gradients >= PATIENCE:
            raise FixkitError(
                f"No parameter got a gradient in {updates(self._updates)}. {_CUTS}, and check "
                f"that something is trainable. {_OVERRULE}"
            )
        if not seen.nonzero and self._with_zeros >= PATIENCE:
            raise FixkitError(
                f"Every gradient was zero in {updates(self._updates)}, on batches with targets. "
                "Look for a loss that is multiplied by zero, weights that are all zero because "
                f"they never arrived, or fp16 with no gradient scaler. {_OVERRULE}"
            )

    def _stop_on_orphans(self, seen: Evidence) -> None:
        if not seen.gradients or seen.held_gradients or seen.moved or not seen.positive_rate:
            return
        self._orphaned += 1
        if seen.stale or self._orphaned >= PATIENCE:
            raise FixkitError(
                "The optimizer holds none of the parameters that get gradients, so no weight "
                "moves. Sharding, adding adapters, to_empty() and load_state_dict(assign=True) "
                f"replace or add parameters. Build the optimizer after them. {_OVERRULE}"
            )

    def _learns(self) -> bool:
        seen = self._seen
        # With zero gradients, it is weight decay that moves the weights.
        return seen.moved and (seen.nonzero or seen.consumed or not seen.gradients)

    def _is_stuck(self) -> bool:
        seen = self._seen
        return seen.held_gradients and not seen.moved and self._steady_steps >= PATIENCE - 1

    def _unreached(self) -> list[str]:
        """Parameters that an optimizer holds in vain, but for experts that had no turn."""
        seen = self._seen
        if not seen.nonzero or seen.consumed:
            return []
        excused = set(seen.unheld)
        busy = {_family(name) for name in set(seen.trainable).difference(seen.missing)}
        return [
            name
            for name in seen.missing
            if name not in excused and "expert" not in name.lower() and _family(name) not in busy
        ]

    def _unheld(self) -> list[str]:
        seen = self._seen
        if seen.masters or seen.consumed or not self._moving_steps:
            return []
        missing = set(seen.missing)
        return [name for name in seen.still if name not in missing]


def _family(name: str) -> str:
    """A key that is the same for the members of a list of modules."""
    return re.sub(r"\d+", "", name)
