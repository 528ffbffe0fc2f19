"""``Collator``: a ``collate_fn`` for ragged and nested samples."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fixkit.collate.columns import top_columns
from fixkit.collate.facts import pads_left, read_facts
from fixkit.collate.layout import Rules, lay_out
from fixkit.collate.names import LABELS, MASK
from fixkit.collate.notices import Notices
from fixkit.collate.plain import plain_batch
from fixkit.collate.probe import probe
from fixkit.errors import FixkitError


class Collator:
    """Pads samples into a dict of tensors, with the right fill and a mask for each field.

    Args:
        tokenizer: Gives the pad id and the side to pad on. It needs no pad token, and is never
            changed. A processor that holds a tokenizer will do.
        model: The model that the batches are for. Only keys that its ``forward`` names are added.
            Unless it is causal and padded on the right, it is run on a few tokens now, to find the
            padding that leaves its output alone. No reference to it is kept.
        pack: Reserved for packing several samples into a row.
        fill: Values to pad with, by key, for fields whose name does not give the right one.

    Attributes:
        tokenizer: The tokenizer that was given.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        model: nn.Module | None = None,
        pack: bool = False,
        fill: Mapping[str, float] | None = None,
    ) -> None:
        if pack:
            raise FixkitError("Packing is not available in this release. Leave out pack=True.")
        if isinstance(tokenizer, str | nn.Module):
            raise FixkitError(
                f"Collator takes a tokenizer first, not a {type(tokenizer).__name__}. "
                "Call Collator(tokenizer, model=model)."
            )
        if model is not None and not isinstance(model, nn.Module):
            raise FixkitError(f"model= takes a torch.nn.Module, not a {type(model).__name__}.")
        if not isinstance(fill, Mapping | None) or not all(
            isinstance(value, int | float) for value in (fill or {}).values()
        ):
            raise FixkitError(f"fill= takes a number for each key, as in {{'tags': -1}}: {fill!r}.")
        self.tokenizer = tokenizer
        self._fill = dict(fill or {})
        self._facts = read_facts(tokenizer, model)
        self._tolerance = None if model is None else probe(model, self._facts)
        self._notices = Notices()

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        """Return the batch for ``samples``, which are left as they are."""
        columns = top_columns(samples)
        facts = self._facts
        if not facts.accepts("label") and facts.accepts(LABELS) and LABELS not in columns:
            columns = {LABELS if key == "label" else key: rows for key, rows in columns.items()}
        left, tolerance = pads_left(self.tokenizer), self._tolerance
        special = left or self._fill or (tolerance and tolerance.not_right)
        if not special and facts.accepts(MASK) and (batch := plain_batch(columns, facts.pad_id)):
            return batch
        return lay_out(columns, Rules(facts, tolerance, left, self._fill, self._notices))
