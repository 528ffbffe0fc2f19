"""Finds out, by running a model on a few tokens, which padding leaves its output alone."""

from dataclasses import dataclass

import torch
from torch import nn

from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.names import IDS, MASK, POSITIONS
from fixkit.fixes.collate.trial import (
    cannot_run,
    distance,
    main_output,
    ordinary_ids,
    rounding,
    undisturbed,
)

_TOKENS = 8
_PADDING = 5


@dataclass(frozen=True)
class Tolerance:
    """The padding that a model tolerates.

    Attributes:
        not_left: Why it cannot be padded on the left. Empty if it can.
        not_right: Why padding on the right may change its output. Empty if it does not.
        first_position: The position id of a sample's first token, if it takes ``position_ids``.
        needs_positions: Whether left padding changes its output unless they are given.
        looks_ahead: Whether a token's output depends on later tokens.
    """

    not_left: str = ""
    not_right: str = ""
    first_position: int | None = None
    needs_positions: bool = False
    looks_ahead: bool = False


def probe(model: nn.Module, facts: Facts) -> Tolerance:
    """Measure what the model tolerates. A causal model that is padded on the right is not run."""
    untested = "The tokenizer did not pad on the left when the Collator was built."
    if not facts.accepts(IDS) or (facts.causal and not facts.left):
        return Tolerance(not_left=untested if facts.accepts(IDS) else "")
    if obstacle := cannot_run(model):
        reason = f"The model {obstacle}, so it could not be run to test its padding."
        return Tolerance(reason, "" if facts.causal else reason)
    try:
        with undisturbed(model):
            trial = _Trial(model, facts)
            right = "" if trial.unchanged(left=False) else _CHANGES
            if not facts.left:
                return Tolerance(untested, right)
            first = trial.first_position()
            if not trial.unchanged(left=True, first=first):
                return Tolerance("Padding on the left changes this model's output.", right)
            needed = first is not None and trial.needs_positions(first)
            return Tolerance("", right, first, needed, not facts.causal and trial.looks_ahead())
    except Exception as error:  # Any model may be passed, and may need other inputs.
        reason = f"The model could not be run to test its padding ({type(error).__name__})."
        return Tolerance(reason, "" if facts.causal else reason)


_CHANGES = "This model's output changes when a sample is padded."


class _Trial:
    """One short sample, run alone and then padded in different ways."""

    def __init__(self, model: nn.Module, facts: Facts) -> None:
        self._model = model
        self._facts = facts
        parameters = list(model.parameters())
        self._device = parameters[0].device if parameters else torch.device("cpu")
        self._ids = ordinary_ids(model, facts, _TOKENS)
        self._rounding = rounding(model)
        self._alone = self._run(self._ids, [1] * _TOKENS, None)

    def first_position(self) -> int | None:
        """Return the first of the position ids that the model gives itself."""
        if not self._facts.accepts(POSITIONS):
            return None
        for first in dict.fromkeys((0, self._facts.pad_id + 1, 1, 2)):
            if first < 8:  # A larger one could be past the table, which a GPU does not survive.
                given = self._run(self._ids, [1] * _TOKENS, first)
                if distance(given, self._alone) < 1e-6:
                    return first
        return None

    def unchanged(self, *, left: bool, first: int | None = None) -> bool:
        """Whether the padded sample gives what it gives alone, to rounding."""
        padded = self._padded(left, first, self._facts.pad_id)
        if not distance(padded, self._alone) <= 8 * self._rounding:
            return False
        if not self._facts.causal:  # Other heads may look for the pad id itself.
            return True
        # Equal shapes round alike, so this shows a leak that half precision would hide above.
        return distance(self._padded(left, first, self._ids[0]), padded) <= self._rounding

    def needs_positions(self, first: int) -> bool:
        """Whether left padding without position ids is clearly further off than with them."""
        given, omitted = (
            distance(self._padded(True, start, self._facts.pad_id), self._alone)
            for start in (first, None)
        )
        return not omitted <= max(4 * given, 2 * self._rounding)

    def looks_ahead(self) -> bool:
        """Whether the output for the first token changes with the last token."""
        other = self._run([*self._ids[:-1], self._ids[0]], [1] * _TOKENS, None)
        return other.ndim < 3 or not torch.equal(other[:, 0], self._alone[:, 0])

    def _padded(self, left: bool, first: int | None, fill: int) -> torch.Tensor:
        ids, mask = [fill] * _PADDING, [0] * _PADDING
        if left:
            output = self._run(ids + self._ids, mask + [1] * _TOKENS, first)
        else:
            output = self._run(self._ids + ids, [1] * _TOKENS + mask, first)
        if output.shape == self._alone.shape:
            return output
        if not left:
            return output[:, :-_PADDING]
        virtual = output.shape[1] - _TOKENS - _PADDING  # An adapter's own tokens come first.
        return torch.cat([output[:, :virtual], output[:, -_TOKENS:]], dim=1)

    def _run(self, ids: list[int], mask: list[int], first: int | None) -> torch.Tensor:
        inputs = {IDS: torch.tensor([ids])}
        if self._facts.accepts(MASK):
            inputs[MASK] = torch.tensor([mask])
        if first is not None:
            inputs[POSITIONS] = positions(torch.tensor([mask]), first)
        if self._facts.encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([self._ids[:3]])
        inputs = {key: value.to(self._device) for key, value in inputs.items()}
        return main_output(self._model(**inputs))


def positions(mask: torch.Tensor, first: int) -> torch.Tensor:
    """Number the real tokens of ``mask``, ``[..., S]``, from ``first``."""
    return (mask.ne(0).cumsum(-1) - 1).clamp(min=0) + first
