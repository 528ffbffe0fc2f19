"""What happened to modules before any report existed.

Nothing is stored on a model and nothing here keeps one alive. Records hang on every submodule, so
they are found again after the model is wrapped or unwrapped.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fixkit.fixes.init.slots import Slot, by_tensor
from fixkit.report.finding import Finding


@dataclass
class Record:
    """The history of one module.

    Attributes:
        findings: What was done to it, or to a model that it is part of.
        arrived: Its tensors that a ``load_state_dict`` took off the meta device.
        emptied: Its saved tensors that ``to_empty()`` replaced and no load has filled since.
        ties: For each parameter that was seen tied, a mark shared with the others.
        source: The ``init.weights`` that it was loaded from, or was found not to need.
        inspected: Whether it was compared with a twin, which is done only once.
        held: The whole of each tensor that the script loaded, while other ranks may lack it.
        awaited: Whether it was left on the meta device for a framework to give it memory.
        shapes: The shapes of its tensors at that time. The tokenizer fix may add rows.
        valued: Its tensors that had values at that time.
        rescued: Their values, from when the framework emptied them until they are put back.
        reinitialised: Its other tensors that the framework emptied, and fixkit has not loaded.
        owed: The first values of each tensor that a load missed, as the initialiser left them.
    """

    findings: list[Finding] = field(default_factory=list)
    arrived: set[str] = field(default_factory=set)
    emptied: set[str] = field(default_factory=set)
    ties: dict[str, object] = field(default_factory=dict)
    source: str | None = None
    inspected: bool = False
    held: dict[str, torch.Tensor] = field(default_factory=dict)
    awaited: bool = False
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    valued: set[str] = field(default_factory=set)
    rescued: dict[str, torch.Tensor] = field(default_factory=dict)
    reinitialised: set[str] = field(default_factory=set)
    owed: dict[str, torch.Tensor] = field(default_factory=dict)


_records: WeakKeyDictionary[nn.Module, Record] = WeakKeyDictionary()


def record_of(module: nn.Module) -> Record:
    """Return the record of ``module``, starting one if need be."""
    return _records.setdefault(module, Record())


def records_in(model: nn.Module) -> list[Record]:
    """Return the records that ``model`` and its submodules already have."""
    return [_records[module] for module in model.modules() if module in _records]


def note(model: nn.Module, findings: Iterable[Finding]) -> None:
    """Keep ``findings`` for the report of any model that shares a module with ``model``."""
    for finding in findings:
        for module in model.modules():
            if finding not in (kept := record_of(module).findings):
                kept.append(finding)


def findings_in(model: nn.Module) -> list[Finding]:
    """Return what was noted for any part of ``model``."""
    return list(dict.fromkeys(f for record in records_in(model) for f in record.findings))


def is_emptied(slot: Slot) -> bool:
    """Whether ``to_empty()`` made this tensor and no load has filled it since."""
    return slot.module in _records and slot.attr in _records[slot.module].emptied


def is_unwritten(slot: Slot) -> bool:
    """Whether ``to_empty()`` made this tensor and nothing at all was seen to write to it since."""
    if not (is_emptied(slot) and slot.whole):  # Sharding starts a new version counter.
        return False
    return slot.tensor.is_inference() or slot.tensor._version == 0


def is_bare(slot: Slot) -> bool:
    """Whether this tensor is on the meta device, or has had no load since it left it."""
    reinitialised = slot.module in _records and slot.attr in _records[slot.module].reinitialised
    return slot.tensor.is_meta or reinitialised or is_unwritten(slot)


def was_loaded(slot: Slot) -> bool:
    """Whether this tensor has its values only because fixkit loaded them."""
    record = _records.get(slot.module)
    return record is not None and (slot.attr in record.arrived or record.source is not None)


def remember_ties(slots: Sequence[Slot]) -> None:
    """Note which parameters are tied, ahead of a call that may untie them."""
    for group in by_tensor(slot for slot in slots if slot.kind == "parameter"):
        if len(group) > 1:
            mark = object()
            for slot in group:
                record_of(slot.module).ties[slot.attr] = mark


def known_ties(slots: Sequence[Slot]) -> list[list[str]]:
    """Return the names of the slots that were seen tied."""
    groups: dict[object, list[str]] = {}
    for slot in slots:
        if slot.module in _records and (mark := _records[slot.module].ties.get(slot.attr)):
            groups.setdefault(mark, []).append(slot.name)
    return list(groups.values())


def forget_emptied(model: nn.Module) -> None:
    """Note that every tensor of ``model`` now has its values."""
    for record in records_in(model):
        record.emptied.clear()
        record.owed.clear()
