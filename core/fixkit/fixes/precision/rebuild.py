"""Recomputes the buffers that a module's constructor makes."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from fixkit.common import meta_replica


class Rebuilder:
    """Finds exact values for the buffers of one model, in fresh instances of its classes."""

    def __init__(self, model: nn.Module) -> None:
        self._owners = [module for module in model.modules() if meta_replica.is_pretrained(module)]
        self._twins: dict[nn.Module, nn.Module | None] = {}

    def exact_values(
        self, module: nn.Module, rounded: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Return fp32 values for as many of these fp16 buffers of ``module`` as can be found.

        A value is accepted only if rounding it gives the present buffer bit for bit, so a wrong
        guess at a constructor's arguments changes nothing.
        """
        found: dict[str, torch.Tensor] = {}
        for twin in self._candidates(module):
            for name, buffer in rounded.items():
                value = None if twin is None else twin._buffers.get(name)
                if value is not None and value.dtype == torch.float32 and not value.is_meta:
                    value = value.detach().to(buffer.device)
                    if torch.equal(value.to(buffer.dtype), buffer):
                        found.setdefault(name, value)
            if len(found) == len(rounded):
                break
        return found

    def _candidates(self, module: nn.Module) -> Iterator[nn.Module | None]:
        """Yield a twin of the module alone, then its counterpart in a twin of the whole model."""
        yield _guess(module)
        for owner in reversed(self._owners):
            path = next((name for name, each in owner.named_modules() if each is module), None)
            if path is not None:
                if owner not in self._twins:
                    with _fp32_by_default():
                        self._twins[owner] = meta_replica.build_on_meta(owner)
                twin = self._twins[owner]
                yield None if twin is None else dict(twin.named_modules()).get(path)


def _guess(module: nn.Module) -> nn.Module | None:
    """Call the module's class again, with the arguments that it kept and defaults for the rest."""
    if next(module.parameters(), None) is not None:
        return None  # That would allocate them all again.
    kind = type(module)
    try:
        arguments = {
            name: copy.deepcopy(vars(module)[name])
            for name in inspect.signature(kind.__init__).parameters
            if name in vars(module)
        }
        with meta_replica.dry_run(), _fp32_by_default():
            return kind(**arguments)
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
