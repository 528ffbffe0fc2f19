"""``load_weights``: fills a meta or empty model from a checkpoint."""

from collections.abc import Sequence

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.findings import Finding
from fixkit.init import ledger, repair, ties
from fixkit.init.plan import Plan, make_plan
from fixkit.init.slots import Slot, by_tensor, exchange, home_device, obstacle, slots_of
from fixkit.init.sources import Source, describe, name_of
from fixkit.init.stored import Stored
from fixkit.init.wording import tensors


def load_weights(
    model: nn.Module,
    source: Source,
    *,
    device: torch.device | str | int | None = None,
    initialize: Sequence[str] = (),
) -> list[Finding]:
    """Fill ``model`` in place, and restore its ties and non-persistent buffers.

    Parameters keep their identity, dtype and ``requires_grad``, so an optimizer stays valid.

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
    if (reason := obstacle(model)) is not None:
        raise FixkitError(
            f"Cannot load weights into this model: {reason}. Load them before it is sharded, "
            "quantised or offloaded, or with the library that did so."
        )
    target = None if device is None else _usable(device)
    patterns = [initialize] if isinstance(initialize, str) else initialize
    origin = name_of(source)
    slots = slots_of(model)
    empty = any(slot.tensor.is_meta for slot in slots if slot.saved)
    with torch.inference_mode(False), torch.no_grad():
        stored = describe(source)
        plan = make_plan(model, stored, origin, patterns)
        _carry_out(plan, slots, target, {entry.storage for entry in stored.values()})
    ledger.forget_emptied(model)
    repair.mark_initialised(model)

    seen = "The model was on the meta device." if empty else "The model was already in memory."
    done = f"{'Loaded' if empty else 'Overwrote'} {tensors(len(plan.loads))} from {origin}."
    if casts := {
        (e.dtype, g[0].tensor.dtype) for g, e in plan.loads if e.dtype != g[0].tensor.dtype
    }:
        changes = ", ".join(sorted(f"{old} to {new}" for old, new in casts))
        done += f" Cast {changes.replace('torch.', '')}."
    return [Finding("init", "fixed", seen, done, "init.weights"), *plan.findings]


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


def _carry_out(
    plan: Plan, slots: Sequence[Slot], device: torch.device | None, borrowed: set[int]
) -> None:
    """Write the plan. ``borrowed`` holds the addresses of the storages of the caller's tensors."""
    home = home_device(slots) if device is None else device
    jobs: list[tuple[list[Slot], Stored | torch.Tensor]] = [*plan.loads, *plan.values]

    def filled(group: list[Slot], origin: Stored | torch.Tensor) -> torch.Tensor:
        like = group[0].tensor
        place = home if like.is_meta or device is not None else like.device
        return _write(origin, torch.empty(like.shape, dtype=like.dtype, device=place))

    # Meta tensors go first: that is where memory can run out, and it can still be undone.
    undo = []
    later = [job for job in jobs if not job[0][0].tensor.is_meta]
    try:
        for group, origin in [job for job in jobs if job[0][0].tensor.is_meta]:
            first = by_tensor(group)[0]
            undo.append((first, exchange(first, filled(first, origin))))
    except BaseException:
        for first, old in undo:
            exchange(first, old)
        raise

    for group, origin in later:
        tensor = group[0].tensor
        # Memory that is not the tensor's own, such as a mapped file, is replaced, not written to.
        storage = tensor.untyped_storage()
        own = storage.resizable() and storage.data_ptr() not in borrowed
        if own and group[0].saved and device in (None, tensor.device) and 0 not in tensor.stride():
            _write(origin, tensor)
        else:
            exchange(by_tensor(group)[0], filled(group, origin))

    for group, _ in jobs:
        ties.tie(group, group[0])
    if device is not None:
        for group in by_tensor(slots):
            if group[0].tensor.device != device:
                exchange(group, group[0].tensor.detach().to(device))


def _write(origin: Stored | torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    if isinstance(origin, Stored):
        origin.copy_into(out)
    else:
        out.copy_(origin)
    return out
