"""Packs the batches of ``Collator(pack=True)``."""

from typing import Any

import torch
from torch import nn

from fixkit.common.snapshot import cannot_restore
from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK, POSITIONS, fill_for
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.packing.layout import CACHE, Isolation, PackedRows, has_gaps
from fixkit.fixes.collate.packing.probe import (
    attention_kernel,
    cannot_pack,
    guess_isolation,
    looks_recurrent,
    probe_packing,
    refuse_compression,
    runs_on_ids,
)
from fixkit.fixes.collate.probe import cannot_run, parameter_device
from fixkit.fixes.collate.reporting import Reporter


def find_isolation(
    model: nn.Module | None, info: ModelInfo, reporter: Reporter
) -> Isolation | None:
    """Probe the model. If it cannot run, refuse it where its config rules packing out, or warn.

    Returns None, for batches that stay padded, if a probe might leave the model changed.
    """
    reason = "No model was given" if model is None else cannot_run(model)
    if model is not None:
        if info.encoder_decoder:
            raise cannot_pack(model, "it is an encoder-decoder")
        if not reason and (problem := cannot_restore(model)):
            reporter.warn(
                f"The model {problem}, so it was not run to test that it keeps samples apart.",
                "Batches are padded, and not packed.",
            )
            return None
        if not reason and not (reason := _awaits_its_kernel(model, info)):
            # FlashAttention's boundaries have no batch axis, so a batch has only position ids.
            return probe_packing(model, info, model, parameter_device(model), boundaries=False)
        refuse_compression(model)
        if looks_recurrent(model):
            raise cannot_pack(
                model, "one sample would leak into the next through its recurrent layers"
            )
        if not info.accepts(POSITIONS):
            raise cannot_pack(
                model, f"it takes no {POSITIONS}, so one sample would leak into the next"
            )
        reason = f"The model {reason}"
    reporter.warn(
        f"{reason}, so nothing has tested that it keeps packed samples apart.",
        "Pass a model= that can run. In a trainer with fixkit, the first step tests it.",
    )
    return guess_isolation(model, info)


def _awaits_its_kernel(model: nn.Module, info: ModelInfo) -> str:
    """FlashAttention needs a GPU and 16 bits, which a trainer may provide only later."""
    if "flash" not in attention_kernel(model) or runs_on_ids(model, info):
        return ""
    return "uses FlashAttention, which cannot run on its present device or dtype"


class PerRow(torch.Tensor):
    """False, with an entry for each row, so that it survives ``.to`` and the split of a batch."""

    def __bool__(self) -> bool:
        return False  # To read it would be a host sync.


def packed(
    batch: dict[Any, Any],
    lengths: list[int],
    isolation: Isolation,
    info: ModelInfo,
    fill: dict[str, float],
    reporter: Reporter,
) -> dict[Any, Any]:
    """Pack ``batch``, whose samples have these ``lengths`` and are padded on the right."""
    ids = batch[IDS]
    real = torch.arange(ids.shape[1], device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
    if MASK in batch:
        real &= batch[MASK].ne(0).cpu()
    _check(batch, real)
    if isolation.exceeds_sliding_window(real):
        reporter.warn(
            f"A sample is longer than the model's sliding window of {isolation.sliding_window}.",
            "A packing mask would override that sliding window, so such batches are padded.",
        )
        return batch
    rows = PackedRows(real, isolation.group(real), ids.device)
    result: dict[Any, Any] = {}
    for key, value in batch.items():
        if key in (MASK, POSITIONS) or str(key).removesuffix("_lengths") in batch.keys() - {key}:
            continue
        if isinstance(value, torch.Tensor) and value.shape[:2] == ids.shape:
            result[key] = rows.pack(value, fill.get(key, fill_for(key, info.pad_id)))
        elif isinstance(value, list):
            result[key] = [[value[sample] for sample in row] for row in rows.groups]
        elif value is not None:
            raise FixkitError(
                f"The key {key!r} does not hold one value for each token, so it has no place in a "
                "packed row. Drop it, or turn packing off."
            )
    if LABELS in result and _predicts_next(batch, info):
        # Unpacked, a first token is never predicted. Here the sample before would predict it.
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
        faults[f"{POSITIONS} that restart, as if packed already"] = jumps.any(1)
    for fault, flags in faults.items():
        if flags.any():
            raise FixkitError(
                f"Sample {int(flags.nonzero()[0])} has {fault}. Fix it, or turn packing off."
            )


def _predicts_next(batch: dict[Any, Any], info: ModelInfo) -> bool:
    """Whether the model will shift the labels, and they are not shifted already."""
    ids, labels = batch[IDS], batch[LABELS]
    if info.encoder_only or labels.shape != ids.shape:
        return False
    ignored = labels < 0
    if ((labels == ids) | ignored).all():
        return True
    # The last label of a shifted sample is a token that its ids do not hold.
    inner = batch[MASK][:, 1:].ne(0) if MASK in batch else ~ignored[:, 1:]
    shifted = ((labels[:, :-1] == ids[:, 1:]) | ignored[:, :-1] | ~inner).all()
    return info.causal and not (shifted and (inner & ~ignored[:, :-1]).any())
