"""Groups the tensors that are, or should be, one tensor, and makes them so."""

import contextlib
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.init import shards
from fixkit.fixes.init.slots import Slot, by_tensor, refill


def families(slots: Sequence[Slot], declared: Iterable[Sequence[str]]) -> list[list[Slot]]:
    """Group the saved slots that hold one tensor, or that ``declared`` ties by name."""
    saved = {slot.name: slot for slot in slots if slot.saved}
    label = {name: slot.identity for name, slot in saved.items()}
    for names in declared:
        known = [name for name in names if name in saved]
        joined = {label[n] for n in known if saved[n].shape == saved[known[0]].shape}
        if len(joined) > 1:
            label |= {name: label[known[0]] for name in label if label[name] in joined}
    groups: dict[Hashable, list[Slot]] = {}
    for name, slot in saved.items():
        groups.setdefault(label[name], []).append(slot)
    label_of = {slot.identity: label[name] for name, slot in saved.items()}
    for slot in slots:  # A second name for a saved tensor follows it.
        if not slot.saved and slot.identity in label_of:
            groups[label_of[slot.identity]].append(slot)
    return list(groups.values())


def can_tie(family: Sequence[Slot]) -> bool:
    """Whether one tensor can serve every slot with no change to dtype, device or trainability."""
    held = [slot.tensor for slot in family]
    if len(by_tensor(family)) == 1:
        return True
    if not all(slot.whole for slot in family):
        # FSDP goes on gathering and reducing each parameter that it was given.
        free = not any(shards.is_managed(slot.module) for slot in family)
        if not (free and all(map(shards.is_dtensor, held)) and shards.same_layout(held)):
            return False
    kinds = {(type(tensor), tensor.dtype, tensor.requires_grad) for tensor in held}
    return len(kinds) == 1 and len({tensor.device for tensor in held if not tensor.is_meta}) <= 1


def tie(family: Sequence[Slot], kept: Slot) -> None:
    """Put the tensor of ``kept`` in every slot of ``family``."""
    for group in by_tensor(family):
        dropped = group[0].tensor
        if group[0].identity == kept.identity:
            continue
        for slot in group:
            slot.put(kept.tensor)
        # An optimizer may still hold the dropped one. As an alias it costs no memory, and shows
        # which parameter took its place. If it cannot become one, it is merely left behind.
        if isinstance(dropped, nn.Parameter) and kept.whole:
            with contextlib.suppress(FixkitError):
                refill(dropped, kept.tensor.detach(), group[0].name)


def merge_in_optimizers(
    optimizers: Sequence[torch.optim.Optimizer], merged: Sequence[torch.Tensor], kept: torch.Tensor
) -> None:
    """Leave ``kept``, once, in the optimizers that hold any of the ``merged`` parameters."""
    lists = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    dropped = {id(tensor) for tensor in merged if tensor is not kept}
    for parameters in lists:
        for index in reversed([i for i, p in enumerate(parameters) if id(p) in dropped]):
            is_held = any(p is kept for some in lists for p in some)
            parameters[index : index + 1] = [] if is_held else [kept]


def spelt(family: Sequence[Slot]) -> str:
    """Return 'a = b', with one name for each distinct tensor."""
    return " = ".join(group[0].name for group in by_tensor(family))
