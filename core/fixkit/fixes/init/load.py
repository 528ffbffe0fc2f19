"""``load_weights``: fills a meta or empty model from a checkpoint."""

from collections.abc import Sequence

import torch
from torch import nn

from fixkit.common.distributed import Groups, raise_on_all_ranks
from fixkit.errors import FixkitError
from fixkit.fixes.init import ledger, parts, ranks, repair, shards, stored, ties
from fixkit.fixes.init.plan import Plan, make_plan
from fixkit.fixes.init.slots import Slot, by_tensor, exchange, home_device, obstacle, slots_of
from fixkit.fixes.init.sources import Source, describe, name_of
from fixkit.fixes.init.wording import tensors
from fixkit.report.finding import Finding


def load_weights(
    model: nn.Module,
    source: Source,
    *,
    device: torch.device | str | int | None = None,
    initialize: Sequence[str] = (),
) -> list[Finding]:
    """Fill ``model`` in place, and restore its ties and non-persistent buffers.

    Parameters keep their identity, dtype and ``requires_grad``, so an optimizer stays valid.
    For a sharded model every rank must call it. Each reads its shards, and all fail if one does.

    Args:
        model: A module on the meta device, after ``to_empty()``, or built as usual.
        source: A safetensors or torch file, a shard index, a folder, a hub id or a state dict.
        device: Where the model ends up. By default, tensors that have memory stay where they are
            and the others join them, or go to torch's default device.
        initialize: Patterns, such as ``"score.*"``, for tensors that the source may lack. Those
            are set by the model's own initialiser.

    Returns:
        What was seen and done. A ``warning`` names anything that was left out or not checked.

    Raises:
        FixkitError: The source is unreadable or does not fit. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise FixkitError(f"load_weights fills a torch.nn.Module, not a {type(model).__name__}.")
    return load(model, source, device, [initialize] if isinstance(initialize, str) else initialize)


def load(
    model: nn.Module,
    source: Source,
    device: torch.device | str | int | None,
    initialize: Sequence[str],
    groups: Groups | None = None,
) -> list[Finding]:
    """Do what ``load_weights`` says, with the ranks of ``groups``, or else the model's own."""
    if (reason := shards.unfamiliar(model)) is not None:
        raise FixkitError(f"Cannot load weights into shards: {reason}. Load them before sharding.")
    shards.reshard(model)
    groups = shards.groups_of(model) if groups is None else groups
    random_state = ranks.random_state(groups if initialize else [])
    with torch.inference_mode(False), torch.no_grad():
        with raise_on_all_ranks(groups), ranks.same_random_numbers(random_state):
            if (reason := obstacle(model)) is not None:
                raise FixkitError(
                    f"Cannot load weights into this model: {reason}. Load them before it is "
                    "sharded, quantised or offloaded, or with the library that did so."
                )
            homes = Homes(model, None if device is None else _usable(device))
            origin, slots = name_of(source), slots_of(model)
            empty = any(ledger.is_bare(slot) for slot in slots if slot.saved)
            entries = describe(source)
            plan = make_plan(model, entries, origin, initialize)
        with raise_on_all_ranks(groups):
            _carry_out(plan, slots, homes, {entry.storage for entry in entries.values()})
            shards.refresh(model)
    for group in [*(group for group, _ in plan.loads), *(group for group, _ in plan.values)]:
        for slot in group:
            record = ledger.record_of(slot.module)
            record.reinitialised.discard(slot.attr)
            record.rescued.pop(slot.attr, None)
    ledger.forget_emptied(model)
    repair.mark_initialised(model)

    seen = "The model was on the meta device." if empty else "The model was already in memory."
    done = f"{'Loaded' if empty else 'Overwrote'} {tensors(len(plan.loads))} from {origin}."
    if shards.is_sharded(model):
        done += " Each rank read its own shards."
    if casts := {
        (e.dtype, g[0].tensor.dtype) for g, e in plan.loads if e.dtype != g[0].tensor.dtype
    }:
        changes = ", ".join(sorted(f"{old} to {new}" for old, new in casts))
        done += f" Cast {changes.replace('torch.', '')}."
    return [Finding("init", "fixed", seen, done, "init.weights"), *plan.findings]


class Homes:
    """Says on which device each tensor of a model belongs, and gives it memory there."""

    def __init__(self, model: nn.Module, device: torch.device | None) -> None:
        slots = slots_of(model)
        self.device = device
        self._home = device or shards.compute_device(model) or home_device(slots)
        self._offloaded = shards.offloaded_shards(model)
        placed = [slot for slot in slots if not (slot.whole or slot.tensor.is_meta)]
        if moved := [slot for slot in placed if device not in (None, slot.tensor.device)]:
            raise FixkitError(
                f"The shards of {moved[0].name} are on {moved[0].tensor.device} and cannot move to "
                f"{device}. Leave `device` out."
            )

    def give_memory(self, group: Sequence[Slot]) -> torch.Tensor:
        """Give new, undefined memory to the tensor that ``group`` holds. Return the old content."""
        like = group[0].tensor
        place = self._home if like.is_meta or self.device is not None else like.device
        if group[0].whole:
            return exchange(group, torch.empty(like.shape, dtype=like.dtype, device=place))
        offloaded = self.device is None and id(like) in self._offloaded
        return exchange(group, torch.empty_like(like, device="cpu" if offloaded else place))


def _usable(device: torch.device | str | int) -> torch.device:
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise FixkitError(
            f"Cannot load weights onto {device!r} ({error}). Name another."
        ) from error
    if found.type == "meta":
        raise FixkitError("The meta device holds no values. Name a real one, such as 'cpu'.")
    return found


def _carry_out(plan: Plan, slots: Sequence[Slot], homes: Homes, borrowed: set[int]) -> None:
    """Write the plan. ``borrowed`` holds the addresses of the storages of the caller's tensors."""
    device = homes.device
    jobs = [*plan.loads, *((g, stored.of_tensor(g[0].name, values)) for g, values in plan.values)]

    # Meta tensors go first: that is where memory can run out, and it can still be undone.
    undo = []
    later = [job for job in jobs if not job[0][0].tensor.is_meta]
    try:
        for group, entry in [job for job in jobs if job[0][0].tensor.is_meta]:
            first = by_tensor(group)[0]
            undo.append((first, homes.give_memory(first)))
            parts.write(entry, first[0])
    except BaseException:
        for first, old in undo:
            exchange(first, old)
        raise

    for group, entry in later:
        if group[0].whole and not _can_overwrite(group[0], device, borrowed):
            homes.give_memory(by_tensor(group)[0])
        # Through the tensor itself where possible, so that autograd knows of the change.
        out = group[0].tensor.detach() if group[0].whole else group[0].local
        parts.read(entry, group[0].part, out)

    for group, _ in jobs:
        ties.tie(group, group[0])
    if device is not None:
        for group in by_tensor(slots):
            if group[0].tensor.device != device:
                exchange(group, group[0].tensor.detach().to(device))


def _can_overwrite(slot: Slot, device: torch.device | None, borrowed: set[int]) -> bool:
    # Memory that is not the tensor's own, such as a mapped file, is replaced, not written to.
    tensor = slot.tensor
    storage = tensor.untyped_storage()
    own = storage.resizable() and storage.data_ptr() not in borrowed
    return own and slot.saved and device in (None, tensor.device) and 0 not in tensor.stride()
