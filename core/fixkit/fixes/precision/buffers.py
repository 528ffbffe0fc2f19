"""Upcasts the buffers beside upcast parameters, and recomputes those that ``half()`` rounded."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.fixes.precision.mixed_dtype import HALF_DTYPES, is_mixed, is_quantized_layer


@dataclass
class BufferPlan:
    """New values for buffers.

    Attributes:
        values: The module, the buffer's name and its fp32 value.
        recomputed: The names of rounded buffers whose exact values were found.
        rounded: The names of those whose exact values were not.
    """

    values: list[tuple[nn.Module, str, torch.Tensor]] = field(default_factory=list)
    recomputed: list[str] = field(default_factory=list)
    rounded: list[str] = field(default_factory=list)

    def apply(self) -> int:
        """Store the values, keeping shared buffers shared. Return the bytes added."""
        added_bytes = 0
        for module, name, value in self.values:
            buffer = module.get_buffer(name)
            if buffer.dtype in HALF_DTYPES:
                added_bytes += 2 * buffer.numel()
                buffer.data = value
        return added_bytes


def plan_buffers(
    model: nn.Module, upcast: Sequence[nn.Parameter], dtypes: Sequence[torch.dtype], *, exact: bool
) -> BufferPlan:
    """Plan the buffers of a model whose ``upcast`` parameters just went from ``dtypes`` to fp32."""
    changed = {id(parameter) for parameter in upcast}
    all_fp32 = not is_mixed(model)
    plan, recomputer = BufferPlan(), _Recomputer(model)
    for module in dict.fromkeys(_trained_modules(model, changed)):
        half = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if buffer.dtype in dtypes
        }
        if not half or is_quantized_layer(module):
            continue
        computed = {
            name: buffer
            for name, buffer in half.items()
            if exact and name in module._non_persistent_buffers_set and _may_be_rounded(buffer)
        }
        found = recomputer.exact_values(module, computed) if computed else {}
        is_upcast = all_fp32 or any(id(p) in changed for p in module.parameters(recurse=False))
        for name, buffer in half.items():
            if name in found or is_upcast:
                plan.values.append((module, name, found.get(name, buffer).float()))
            if name in computed:
                names = plan.recomputed if name in found else plan.rounded
                if name not in names:
                    names.append(name)
    return plan


def _trained_modules(module: nn.Module, changed: set[int]) -> Iterator[nn.Module]:
    """Yield the modules outside wholly frozen parts, such as a teacher that is a child module."""
    held = [id(parameter) for parameter in module.parameters()]
    if not held or not changed.isdisjoint(held):
        yield module
        for child in module.children():
            yield from _trained_modules(child, changed)


def _may_be_rounded(buffer: torch.Tensor) -> bool:
    """False for masks, counters and the like, which fp16 holds exactly."""
    return not buffer.is_meta and not torch.equal(buffer, buffer.round())


class _Recomputer:
    """Finds exact values for one model's buffers, by running its constructors again."""

    def __init__(self, model: nn.Module) -> None:
        self._pretrained_models = list(filter(meta_replica.is_pretrained, model.modules()))
        self._replicas: dict[nn.Module, nn.Module | None] = {}

    def exact_values(
        self, module: nn.Module, rounded: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Return fp32 values for as many of these fp16 buffers of ``module`` as can be found.

        A value is accepted only if rounding it gives the present buffer bit for bit, so a wrong
        guess at a constructor's arguments changes nothing.
        """
        found: dict[str, torch.Tensor] = {}
        for replica in self._candidates(module):
            for name, buffer in rounded.items():
                value = None if replica is None else replica._buffers.get(name)
                if value is not None and value.dtype == torch.float32 and not value.is_meta:
                    value = value.detach().to(buffer.device)
                    if torch.equal(value.to(buffer.dtype), buffer):
                        found.setdefault(name, value)
            if len(found) == len(rounded):
                break
        return found

    def _candidates(self, module: nn.Module) -> Iterator[nn.Module | None]:
        """Yield a new instance of the module, then its match in a meta replica of the model."""
        yield _construct_again(module)
        for model in reversed(self._pretrained_models):
            path = next((name for name, each in model.named_modules() if each is module), None)
            if path is not None:
                if model not in self._replicas:
                    with _fp32_by_default():
                        self._replicas[model] = meta_replica.build_on_meta(model)
                replica = self._replicas[model]
                yield None if replica is None else dict(replica.named_modules()).get(path)


def _construct_again(module: nn.Module) -> nn.Module | None:
    """Call the module's class again, with the arguments that it stored, or else defaults."""
    if next(module.parameters(), None) is not None:
        return None  # That would allocate them all again.
    module_class = type(module)
    try:
        arguments = {
            name: copy.deepcopy(vars(module)[name])
            for name in inspect.signature(module_class.__init__).parameters
            if name in vars(module)
        }
        with meta_replica.dry_run(), _fp32_by_default():
            return module_class(**arguments)
    except Exception:  # Any constructor may refuse a guess. The caller reports the buffer.
        return None


@contextlib.contextmanager
def _fp32_by_default() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)
