"""Finds a new model beside parts that ``init.weights`` was dealt with for, as a second student is
beside the first one's teacher.
"""

from collections.abc import Collection, Iterator

from torch import nn

from fixkit.common.distributed import Groups, all_gather, raise_on_all_ranks
from fixkit.fixes.init import ledger, likeness, names, shards
from fixkit.fixes.init.slots import obstacle, slots_of
from fixkit.fixes.init.sources import Source, describe


def find(model: nn.Module, source: Source, groups: Groups) -> dict[str, nn.Module]:
    """Return, by name, the trainable parts with no history that most of ``source`` is for."""
    old = {
        slot.module
        for slot in slots_of(model)
        if slot.kind == "parameter" and ledger.record_of(slot.module).source
    }
    found = {name: part for name, part in _parts(model, "", old) if _may_be_a_model(part)}
    if not found:  # As at almost every call, which then reads and sends nothing.
        return {}
    with raise_on_all_ranks(groups):
        keys = [key for key in describe(source) if not names.is_stale(key, ())]
    return {
        n: part for n, part in found.items() if 2 * len(likeness.keys_for(part, keys)) > len(keys)
    }


def is_due(part: nn.Module, model: nn.Module, groups: Groups) -> bool:
    """Whether a newcomer is what will be trained. If not, it may be an average of the weights."""
    own = set(part.parameters())
    alone = not any(p.requires_grad and p not in own for p in model.parameters())
    bare = any(ledger.is_bare(slot) for slot in slots_of(part) if slot.kind == "parameter")
    return any(all_gather(groups, alone or bare).values())


def _parts(
    module: nn.Module, name: str, old: Collection[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    if not any(inner in old for inner in module.modules()):
        yield name, module
        return
    for label, child in shards.unwrapped(module).named_children():
        yield from _parts(child, f"{name}.{label}".lstrip("."), old)


def _may_be_a_model(part: nn.Module) -> bool:
    """An adapter's half or a new head has one matrix."""
    matrices = sum(s.kind == "parameter" and len(s.shape) > 1 for s in slots_of(part))
    return matrices > 1 and any(p.requires_grad for p in part.parameters()) and not obstacle(part)
