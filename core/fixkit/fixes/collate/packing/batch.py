"""Packs the batches of a ``Collator``."""

from typing import Any

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, MASK, POSITIONS, fill_for
from fixkit.fixes.collate.notices import Notices
from fixkit.fixes.collate.packing.isolation import CACHE, Isolation
from fixkit.fixes.collate.packing.probe import (
    looks_recurrent,
    probe,
    refusal,
    refuse_compression,
    untested,
)
from fixkit.fixes.collate.packing.rows import Rows, has_gaps
from fixkit.fixes.collate.trial import cannot_run


def find_isolation(model: nn.Module | None, facts: Facts, notices: Notices) -> Isolation:
    """Probe the model if it can be run. If not, refuse what is plainly unfit, and warn."""
    reason = "No model was given" if model is None else cannot_run(model)
    if model is not None:
        if facts.encoder_decoder:
            raise refusal(model, "it is an encoder-decoder")
        if not reason:
            return probe(model, facts, model, next((p.device for p in model.parameters()), "cpu"))
        refuse_compression(model)
        if looks_recurrent(model):
            raise refusal(model, "one sample would leak into the next through its recurrent layers")
        if not facts.accepts(POSITIONS):
            raise refusal(model, f"it takes no {POSITIONS}, so one sample would leak into the next")
        reason = f"The model {reason}"
    notices.warn(
        f"{reason}, so nothing has tested that it keeps packed samples apart.",
        "Pass a model= that can run. In a trainer with fixkit, the first step tests it.",
    )
    return untested(model, facts)


class PerRow(torch.Tensor):
    """A flag with an entry for each row, so that it survives ``.to`` and the split of a batch."""

    def __bool__(self) -> bool:
        return bool(self.as_subclass(torch.Tensor).any())


def packed(
    batch: dict[Any, Any],
    lengths: list[int],
    isolation: Isolation,
    facts: Facts,
    fill: dict[str, float],
    notices: Notices,
) -> dict[Any, Any]:
    """Return ``batch``, which is padded on the right from ``lengths``, in shared rows."""
    ids = batch[IDS]
    real = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
    if MASK in batch:
        real &= batch[MASK].ne(0).cpu()
    _check(batch, real)
    if isolation.outruns_window(real):
        notices.warn(
            f"A sample is longer than the model's attention window of {isolation.window}.",
            "This model cannot be given both a window and packed rows, so such batches are padded.",
        )
        return batch
    rows = Rows(real, isolation.group(real), ids.device)
    result: dict[Any, Any] = {}
    for key, value in batch.items():
        if key in (MASK, POSITIONS) or str(key).removesuffix("_lengths") in batch.keys() - {key}:
            continue
        if isinstance(value, torch.Tensor) and value.shape[:2] == ids.shape:
            result[key] = rows.pack(value, fill.get(key, fill_for(key, facts.pad_id)))
        elif isinstance(value, list):
            result[key] = [[value[sample] for sample in row] for row in rows.groups]
        elif value is not None:
            raise FixkitError(
                f"The key {key!r} does not hold one value for each token, so it has no place in a "
                "packed row. Drop it, or turn packing off."
            )
    if LABELS in result and _predicts_next(batch, facts):
        # Alone, a first token is no target. Here the sample before would have to predict it.
        result[LABELS][rows.positions == 0] = int(fill.get(LABELS, IGNORE))
    result.update(isolation.inputs(rows))
    if CACHE in result:
        result[CACHE] = torch.zeros_like(rows.samples[:, 0], dtype=torch.bool).as_subclass(PerRow)
    return result


def _check(batch: dict[Any, Any], real: torch.Tensor) -> None:
    faults = {"no token": ~real.any(1), f"a gap in its {MASK}": has_gaps(real)}
    labels, positions = batch.get(LABELS), batch.get(POSITIONS)
    if isinstance(labels, torch.Tensor) and labels.shape == real.shape and MASK in batch:
        trained = labels.ge(0).cpu()
        faults[f"labels where its {MASK} is 0"] = (trained & ~real).any(1)
    if isinstance(positions, torch.Tensor) and positions.shape == real.shape:
        jumps = (positions.diff() != 1).cpu() & real[:, 1:] & real[:, :-1]
        faults[f"{POSITIONS} that start again, as if packed already"] = jumps.any(1)
    for fault, rows in faults.items():
        if rows.any():
            raise FixkitError(
                f"Row {int(rows.nonzero()[0])} has {fault}. Mend it, or turn packing off."
            )


def _predicts_next(batch: dict[Any, Any], facts: Facts) -> bool:
    """Whether the model will shift the labels, and they are not shifted already."""
    ids, labels = batch[IDS], batch[LABELS]
    if facts.encoder_only or labels.shape != ids.shape:
        return False
    ignored = labels < 0
    if ((labels == ids) | ignored).all():
        return True
    # The last label of a shifted sample is a token that its ids do not hold.
    inner = batch[MASK][:, 1:].ne(0) if MASK in batch else ~ignored[:, 1:]
    shifted = ((labels[:, :-1] == ids[:, 1:]) | ignored[:, :-1] | ~inner).all()
    return facts.causal and not (shifted and (inner & ~ignored[:, :-1]).any())
