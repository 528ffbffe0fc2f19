"""Checks that stored tensors can take the place of a model's: dtype, shape and range."""

from collections.abc import Sequence

import torch

from fixkit.errors import FixkitError
from fixkit.fixes.init import parts
from fixkit.fixes.init.slots import Slot
from fixkit.fixes.init.stored import Stored
from fixkit.fixes.init.wording import listed


def check_kinds(pairs: Sequence[tuple[Slot, Stored]], origin: str) -> None:
    """Raise ``FixkitError`` if a shape differs, or if a cast would give wrong weights."""
    for slot, entry in pairs:
        wanted = slot.tensor.dtype
        if entry.dtype != wanted and (
            entry.dtype.is_complex != wanted.is_complex
            or (slot.kind == "parameter" and min(entry.dtype.itemsize, wanted.itemsize) == 1)
            or (
                slot.kind == "parameter"
                and entry.dtype.is_floating_point != wanted.is_floating_point
            )
        ):
            raise FixkitError(
                f"{entry.key} is {entry.dtype} in {origin} and {wanted} in the model. One of them "
                "is quantised, so a cast would give wrong weights. Use the quantiser's own loader."
            )
    if wrong := [
        f"{slot.name} ({list(entry.shape)} saved, {list(slot.shape)} in the model)"
        for slot, entry in pairs
        if entry.shape != slot.shape
    ]:
        raise FixkitError(
            f"Shapes in {origin} do not fit the model: {listed(wrong)}. Build the model from the "
            "checkpoint's config, and resize embeddings only after loading."
        )


def check_range(pairs: Sequence[tuple[Slot, Stored]], origin: str) -> None:
    """Raise ``FixkitError`` if this rank's values would overflow float16."""
    for slot, entry in pairs:
        narrows = slot.tensor.dtype == torch.float16 and entry.dtype != torch.float16
        if narrows and slot.kind == "parameter" and _overflows_fp16(entry, slot):
            raise FixkitError(
                f"{entry.key} in {origin} has values beyond 65,504, which float16 cannot hold. "
                "Build the model in bfloat16 or float32."
            )


def _overflows_fp16(entry: Stored, slot: Slot) -> bool:
    values = torch.empty(slot.local.shape, dtype=entry.dtype, device="cpu")
    parts.read(entry, slot.part, values)
    return values.numel() > 0 and any(
        bool(end.isfinite() and end.half().isinf()) for end in torch.aminmax(values)
    )
