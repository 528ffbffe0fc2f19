"""Compares the values that a model holds with a source's, from a few of each tensor.

Random weights are about as far from a checkpoint as zero is. Weights that were trained from it, or
that it was trained from, are far nearer.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from fixkit.common.distributed import Groups, all_gather, raise_on_all_ranks
from fixkit.errors import FixkitError
from fixkit.fixes.init import adapters, ledger, names, parts, shards
from fixkit.fixes.init.plan import frozen_children
from fixkit.fixes.init.slots import Slot, slots_of
from fixkit.fixes.init.sources import Source, describe
from fixkit.fixes.init.stored import Stored

_SAMPLE = 256
_NEAR = 0.5


@dataclass(frozen=True)
class Likeness:
    """What a comparison has shown.

    Attributes:
        relation: How the model stands to the source. All ranks have the same answer.
        fingerprint: Stands for this rank's values, in fp32 or in bf16.
        known: Whether every rank has met its fingerprint before.
    """

    relation: Literal["same", "near", "other"]
    fingerprint: int
    known: bool


def compare(model: nn.Module, source: Source, known: Collection[int], groups: Groups) -> Likeness:
    """Compare ``model`` with ``source``. Every rank of ``groups`` must call it."""
    samples: list[tuple[bool, Tensor, Tensor]] = []
    # What is wrong with the source is for the load to say.
    with raise_on_all_ranks(groups), contextlib.suppress(FixkitError):
        shards.reshard(model)
        samples = list(_samples(model, source))
    near = [_is_near(ours, theirs) for is_matrix, ours, theirs in samples if is_matrix]
    # Beside pretrained weights, a random head would make each build look new.
    telling = [s for s in samples if 2 * sum(near) <= len(near) or _is_near(*s[1:])]
    fingerprint = hash(tuple(tuple(ours.bfloat16().tolist()) for _, ours, _ in telling))
    same = all(_is_same(ours, theirs) for _, ours, theirs in samples)
    heard = all_gather(groups, (near, same, fingerprint in known)).values()
    near = [flag for flags, _, _ in heard for flag in flags]
    is_known = bool(near) and all(flag for _, _, flag in heard)
    if 2 * sum(near) <= len(near):
        return Likeness("other", fingerprint, is_known)
    return Likeness("same" if all(flag for _, flag, _ in heard) else "near", fingerprint, is_known)


def keys_for(model: nn.Module, keys: Collection[str]) -> dict[Slot, str]:
    """Return the key for each parameter that has one. A teacher's count only if they fit better."""
    every = slots_of(model)
    frozen = frozen_children(model, every)
    slots = [slot for slot in every if slot.kind == "parameter"]
    options: list[dict[Slot, str]] = [{}]
    for some in ([slot for slot in slots if slot.name.partition(".")[0] not in frozen], slots):
        for called in ({s.name: s for s in some}, {adapters.base_name(s.name): s for s in some}):
            with contextlib.suppress(FixkitError):
                options.append({called[n]: k for n, k in names.match(keys, called, "").items()})
    return max(options, key=len)


def _samples(model: nn.Module, source: Source) -> Iterator[tuple[bool, Tensor, Tensor]]:
    if all(ledger.is_bare(slot) for slot in slots_of(model) if slot.kind == "parameter"):
        return
    entries: Mapping[str, Stored] = describe(source)
    keys = keys_for(model, entries)
    # New memory can still hold an earlier model. Only one name of a tie may show it as new.
    if any(ledger.is_bare(slot) for slot in keys):
        return
    for slot, key in keys.items():
        if _is_comparable(slot, entry := entries[key]):
            ours = slot.local.view(-1)[:_SAMPLE].cpu()
            theirs = parts.read(entry, slot.part, torch.empty_like(ours, dtype=entry.dtype))
            yield len(slot.shape) > 1, ours.double(), theirs.double()


def _is_comparable(slot: Slot, entry: Stored) -> bool:
    """Whether this rank's values are one stretch of the stored ones."""
    if not slot.loadable or slot.shape != entry.shape:
        return False
    local, part = slot.local, slot.part
    in_rows = tuple(map(len, part.box[1:])) == entry.shape[1:] and part.strides is None
    floats = local.is_floating_point() and entry.dtype.is_floating_point
    return in_rows and floats and local.is_contiguous() and local.numel() > 0


def _is_near(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).norm() <= _NEAR * theirs.norm())


def _is_same(ours: Tensor, theirs: Tensor) -> bool:
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    return any(torch.equal(ours, theirs.to(dtype).double()) for dtype in dtypes)
