"""What a model's own code says about its ties and its computed tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.fixes.init import shards
from fixkit.fixes.init.shell import shell
from fixkit.fixes.init.slots import Slot, by_tensor, slots_of


class Blueprint:
    """Answers questions about one model, building each twin at most once.

    Args:
        model: The model.
        plain: Whether to run the code of modules other than transformers models too.
    """

    def __init__(self, model: nn.Module, plain: bool = True) -> None:
        self._model = model
        self._plain = plain
        self._twins: dict[nn.Module, nn.Module | None] = {}

    def ties(self) -> list[list[str]]:
        """Return the groups of parameter names that a normally built model ties."""
        return list(self._ties(self._model, ""))

    def computed(self, slot: Slot) -> torch.Tensor | None:
        """Return the value that a buffer has in a normally built model, on the CPU, if known."""
        for module, path in self._owners(slot):
            if (built := self._twin(module)) is None:
                continue
            with contextlib.suppress(AttributeError):
                owner = built.get_submodule(path)
                value = getattr(owner, slot.attr)
                if _fits(value, slot) and meta_replica.agree(slot.module, owner):
                    values = torch.empty(value.shape, dtype=slot.tensor.dtype, device="cpu")
                    return values.copy_(value.detach())
        if not self._plain:
            return None
        with meta_replica.dry_run():
            return _written_by(_reset, slot, self._flat)

    def initial(self, slot: Slot) -> torch.Tensor | None:
        """Return starting values for a tensor, on the CPU, if an initialiser sets all of it."""
        if slot.kind != "parameter":
            return self.computed(slot)
        initialisers = [
            initialiser
            for module, _ in self._owners(slot)
            if meta_replica.is_pretrained(module)
            if callable(initialiser := getattr(module, "_init_weights", None))
        ]
        for initialiser in (*initialisers[:1], _reset):
            if (values := _written_by(initialiser, slot, self._flat)) is not None:
                return values
        return None

    @functools.cached_property
    def _flat(self) -> list[Slot]:
        return [slot for slot in slots_of(self._model) if slot.flat is not None]

    def _twin(self, module: nn.Module) -> nn.Module | None:
        if module not in self._twins:
            wanted = self._plain or meta_replica.is_pretrained(module)
            self._twins[module] = meta_replica.build_on_meta(module) if wanted else None
        return self._twins[module]

    def _owners(self, slot: Slot) -> Iterator[tuple[nn.Module, str]]:
        """Yield the slot's module and then its ancestors, each with the path down to the module."""
        parts = slot.name.split(".")[:-1]
        chain = [shards.unwrapped(self._model)]
        for part in parts:
            child = chain[-1]._modules[part]
            assert child is not None
            chain.append(shards.unwrapped(child))
        for depth in reversed(range(len(chain))):
            yield chain[depth], ".".join(parts[depth:])

    def _ties(self, module: nn.Module, prefix: str) -> Iterator[list[str]]:
        module = shards.unwrapped(module)
        if next(module.parameters(), None) is None and not self._flat:
            return
        built = self._twin(module)
        if (stand_in := self._tied_shell(module) if built is None else built) is not None:
            for group in by_tensor(s for s in slots_of(stand_in) if s.kind == "parameter"):
                if len(group) > 1:
                    yield [prefix + slot.name for slot in group]
        for name, child in module.named_children():
            if built is None or name not in built._modules:  # Added after the constructor.
                yield from self._ties(child, f"{prefix}{name}.")

    def _tied_shell(self, module: nn.Module) -> nn.Module | None:
        if not (self._plain and hasattr(type(module), "tie_weights")):
            return None
        hollow = shell(module, self._flat)
        try:
            with meta_replica.dry_run():
                type(module).tie_weights(hollow)  # type: ignore[attr-defined]
        except Exception:  # The user's code. A tie that stays unknown is named by the caller.
            return None
        return hollow


def _reset(module: nn.Module) -> None:
    type(module).reset_parameters(module)  # type: ignore[attr-defined]


def _fits(value: object, slot: Slot) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta and value.shape == slot.shape


def _written_by(
    initialiser: Callable[[nn.Module], object], slot: Slot, flat: Sequence[Slot]
) -> torch.Tensor | None:
    """Run ``initialiser`` on a shell of the slot's module. Return the tensor if all is set."""
    like = slot.tensor
    # NaN shows what was skipped. Integers have none, so two different fills must end up equal.
    fills = [float("nan")] if like.is_floating_point() or like.is_complex() else [0, 1]
    results = []
    for fill in fills:
        probe = Slot(slot.name, shell(slot.module, flat), slot.attr, slot.kind)
        values = torch.full(slot.shape, fill, dtype=like.dtype, device="cpu")
        probe.put(nn.Parameter(values, False) if slot.kind == "parameter" else values)
        try:
            initialiser(probe.module)
            result = probe.tensor
        except Exception:  # The user's code, or no such method. The caller names the tensor.
            return None
        if not _fits(result, slot):
            return None
        results.append(result.detach().to("cpu", like.dtype))
    return results[0] if torch.equal(results[0], results[-1]) else None
