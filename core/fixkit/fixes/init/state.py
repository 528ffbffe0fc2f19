"""What fixkit has seen happen to each tensor and module, often before any report exists.

Nothing is stored on a model and nothing here keeps one alive. Every submodule has its own record,
so the records are found again after the model is wrapped or unwrapped.
"""

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.fixes.init.tensor_refs import TensorRef, by_tensor, tensor_refs
from fixkit.report.finding import Finding

_SENTINEL_LENGTH = 64


class TensorState(enum.Enum):
    """Where a tensor's values come from."""

    NORMAL = enum.auto()
    """Nothing is known against them: the tensor was built as usual, or a load has filled it."""

    META = enum.auto()
    """It was left on the meta device, for the framework to materialize."""

    EMPTY = enum.auto()
    """The script's ``to_empty()`` materialized it, and no load has filled it since."""

    INITIALIZED = enum.auto()
    """The framework materialized it and ran its initialiser, and no load has filled it since."""

    LOADED = enum.auto()
    """The patched ``load_state_dict`` materialized and filled it."""


@dataclass(frozen=True)
class Stamp:
    """A tensor as ``to_empty()`` left it, to see later whether the script has set it.

    Attributes:
        identity: The ``id`` of the tensor. A weak reference would keep it from being swapped.
        version: Its version counter.
        kind: Its device and dtype.
        head: Its first values, as text, in which NaN equals NaN.
        filled: Whether fixkit gave it its values.
    """

    identity: int
    version: int
    kind: tuple[torch.device, torch.dtype]
    head: str
    filled: bool


@dataclass
class TensorRecord:
    """One tensor's state. The last five fields matter only around a framework's ``to_empty()``.

    Attributes:
        state: Where its values come from.
        tie: A token that it shares with the parameters that it was seen tied to.
        missed: Whether its last load met it on the meta device, and so did nothing. If fixkit
            could not have helped, the reason.
        stamp: Set for a buffer that went through ``to_empty()``.
        emptied_id: The ``id`` of the tensor that ``to_empty()`` made.
        first_shape: Its shape when the model was left on meta. The tokenizer fix may resize it.
        preserve: Whether it had values then, which must survive the framework's initialiser.
        lost: Whether it had values then, and the mode let ``to_empty()`` discard them.
        backup: Those values, from the framework's ``to_empty()`` until they are restored.
        initial_values: Its first values as the initialiser left them, if a load on meta missed it.
    """

    state: TensorState = TensorState.NORMAL
    tie: object = None
    missed: bool | str = False
    stamp: Stamp | None = None
    emptied_id: int | None = None
    first_shape: tuple[int, ...] | None = None
    preserve: bool = False
    lost: bool = False
    backup: torch.Tensor | None = None
    initial_values: torch.Tensor | None = None


@dataclass
class ModuleRecord:
    """What has happened to one module.

    Attributes:
        tensors: The records of its own tensors.
        findings: What was done to it, or to a model that it is part of.
        source: The ``init.weights`` that it was loaded from, or kept its values against.
        loaded: Whether it was loaded from that source.
        selected_as: The ``init.module`` that named it. A later wrapper changes its name.
        repaired: Whether its ties and buffers have been checked, which is done only once.
        flagged: Whether fixkit marked it as initialised, for transformers.
        meets_initializer: Whether its trainer would have initialised it, had it stayed on meta.
        deferred: Whether its model was left on the meta device for a framework to materialize.
    """

    tensors: dict[str, TensorRecord] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    source: str | None = None
    loaded: bool = False
    selected_as: str | None = None
    repaired: bool = False
    flagged: bool = False
    meets_initializer: bool = False
    deferred: bool = False


_records: WeakKeyDictionary[nn.Module, ModuleRecord] = WeakKeyDictionary()


def module_record(module: nn.Module) -> ModuleRecord:
    """Return the record of ``module``, starting one if need be."""
    return _records.setdefault(module, ModuleRecord())


def module_records(model: nn.Module) -> list[ModuleRecord]:
    """Return the records that ``model`` and its submodules already have."""
    return [_records[module] for module in model.modules() if module in _records]


def record(ref: TensorRef) -> TensorRecord:
    """Return the record of a tensor, starting one if need be."""
    return module_record(ref.module).tensors.setdefault(ref.attr, TensorRecord())


def tensor_records(model: nn.Module) -> Iterator[TensorRecord]:
    """Yield the records that the tensors of ``model`` already have."""
    for module in module_records(model):
        yield from module.tensors.values()


def add_findings(model: nn.Module, findings: Iterable[Finding]) -> None:
    """Keep ``findings`` for the report of any model that shares a module with ``model``."""
    for finding in findings:
        for module in model.modules():
            if finding not in (kept := module_record(module).findings):
                kept.append(finding)


def findings_of(model: nn.Module) -> list[Finding]:
    """Return the findings that were kept for any part of ``model``."""
    return list(dict.fromkeys(f for module in module_records(model) for f in module.findings))


def state_of(ref: TensorRef) -> TensorState:
    """Return a tensor's state."""
    return peek(ref).state


def is_emptied(ref: TensorRef) -> bool:
    """Whether ``to_empty()`` made a tensor, and no load has filled it since."""
    return state_of(ref) in (TensorState.EMPTY, TensorState.INITIALIZED)


def count(model: nn.Module, *states: TensorState) -> int:
    """Return how many tensors of ``model`` are in one of these states."""
    return sum(tensor.state in states for tensor in tensor_records(model))


def reset(model: nn.Module, old: TensorState) -> None:
    """Make every tensor that is in the state ``old`` a normal one."""
    for tensor in tensor_records(model):
        if tensor.state is old:
            tensor.state = TensorState.NORMAL


def set_emptied(ref: TensorRef, state: TensorState) -> None:
    """Record that ``to_empty()`` made this tensor, and write the sentinel into it.

    The sentinel is negative zero in its first values. That computes as zero and no initialiser
    writes it. Unlike a version counter it survives casts, broadcasts and FSDP's flattening.
    """
    tensor = record(ref)
    tensor.state, tensor.stamp, tensor.emptied_id = state, None, id(ref.tensor)
    if ref.loadable and ref.tensor.is_floating_point() and ref.local.is_contiguous():
        first_values(ref).fill_(-0.0)
    elif ref.is_plain and not ref.persistent:
        stamp(ref, filled=False)


def stamp(ref: TensorRef, *, filled: bool) -> None:
    """Record a buffer as it is now."""
    record(ref).stamp = _stamp_of(ref, filled)


def untouched_stamp(ref: TensorRef) -> Stamp | None:
    """Return a buffer's stamp if the script has at most moved or cast it since."""
    if (then := peek(ref).stamp) is None or not ref.is_plain or ref.tensor.is_meta:
        return None
    now = _stamp_of(ref, then.filled)
    if now.kind == then.kind:
        return then if now == then else None
    return then if now.head == then.head or now.kind[1] != then.kind[1] else None


def _stamp_of(ref: TensorRef, filled: bool) -> Stamp:
    tensor = ref.tensor
    version = 0 if tensor.is_inference() else tensor._version
    head = repr(first_values(ref).tolist())
    return Stamp(id(tensor), version, (tensor.device, tensor.dtype), head, filled)


def set_filled(ref: TensorRef) -> None:
    """Record that a load has written to this tensor."""
    tensor = record(ref)
    if tensor.state is not TensorState.LOADED:
        tensor.state = TensorState.NORMAL
    tensor.backup = tensor.initial_values = tensor.stamp = None
    tensor.missed = tensor.lost = False


def is_unwritten(ref: TensorRef) -> bool:
    """Whether this rank can see that nothing has written to a tensor since ``to_empty()``."""
    if not is_emptied(ref) or not ref.loadable:
        return False
    if not (ref.tensor.is_floating_point() and ref.local.is_contiguous()):
        # It cannot hold the sentinel. Its version counter can tell, unless it has been replaced,
        # as sharding and frameworks do.
        counts = state_of(ref) is TensorState.EMPTY and ref.is_plain
        counts = counts and peek(ref).emptied_id == id(ref.tensor)
        return counts and (ref.tensor.is_inference() or ref.tensor._version == 0)
    if ref.flat is not None and ref.region.start:  # The sentinel is on another rank.
        return False
    values = first_values(ref).float()
    return len(values) > 0 and bool(((values == 0) & values.signbit()).all())


def lacks_values(ref: TensorRef) -> bool:
    """Whether a tensor is on meta, uninitialized, or holds only what the framework put there."""
    return ref.tensor.is_meta or state_of(ref) is TensorState.INITIALIZED or is_unwritten(ref)


def loaded_by_fixkit(ref: TensorRef) -> bool:
    """Whether this tensor has its values because fixkit loaded them, or chose to keep them."""
    has_source = ref.module in _records and _records[ref.module].source is not None
    return has_source or state_of(ref) is TensorState.LOADED


def first_values(ref: TensorRef) -> torch.Tensor:
    """Return the first few values that this rank holds, as a view."""
    local = ref.local
    dense = local.is_contiguous() and not local.is_meta
    return local.view(-1)[:_SENTINEL_LENGTH] if dense else torch.empty(0, device="cpu")


def remember_ties(refs: Sequence[TensorRef]) -> None:
    """Record which parameters are tied, ahead of a call that may untie them."""
    for group in by_tensor(ref for ref in refs if ref.kind == "parameter"):
        if len(group) > 1:
            tie = object()
            for ref in group:
                record(ref).tie = tie


def known_ties(refs: Sequence[TensorRef]) -> list[list[str]]:
    """Return the groups of names that were seen tied."""
    groups: dict[object, list[str]] = {}
    for ref in refs:
        if (tie := peek(ref).tie) is not None:
            groups.setdefault(tie, []).append(ref.name)
    return list(groups.values())


def set_hf_initialized(model: nn.Module) -> None:
    """Flag the filled parts of a transformers model as a normal build flags them.

    A build on the meta device leaves the flag out, and a later ``init_weights()`` or
    ``post_init()`` would then replace the loaded weights with random ones.
    """
    pretrained = filter(meta_replica.is_pretrained, model.modules())
    for module in {module for top in pretrained for module in top.modules()}:
        refs = tensor_refs(module)
        if not any(ref.tensor.is_meta or state_of(ref) is TensorState.EMPTY for ref in refs):
            module_record(module).flagged |= not vars(module).get("_is_hf_initialized")
            vars(module)["_is_hf_initialized"] = True


def unset_hf_initialized(model: nn.Module) -> None:
    """Undo ``set_hf_initialized``."""
    for module in model.modules():
        if module_record(module).flagged:
            vars(module).pop("_is_hf_initialized", None)
            module_record(module).flagged = False


def peek(ref: TensorRef) -> TensorRecord:
    """Return a tensor's record without starting one."""
    tensors = _records[ref.module].tensors if ref.module in _records else {}
    return tensors.get(ref.attr) or TensorRecord()
