"""Everything that fixkit asks of torchao: a step of its Adam, and its 8-bit tensors."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fixkit.errors import FixkitError

_SMALLEST = 4096  # Below this, the table of codes costs more than it saves.
_SEED = 0x5EED_0000


def require(setting: str) -> None:
    """Raise ``FixkitError`` unless torchao works here."""
    try:
        from torchao.optim.subclass_8bit import OptimState8bit  # noqa: F401
    except (ImportError, AttributeError, RuntimeError, OSError) as error:
        raise FixkitError(
            f"{setting} needs torchao, which could not be imported: {error}. Install a release "
            f"of torchao that was made for torch {torch.__version__} (fixkit's extra 'optim'), "
            "or set it to keep."
        ) from error
    if not hasattr(torch.compiler, "set_stance"):
        raise FixkitError(f"{setting} needs torch 2.6 or later. Upgrade it, or set it to keep.")


def block_size(values: Tensor) -> int | None:
    """Return how many of these values can share one scale, or None if 8 bits do not suit them."""
    count = values.numel()
    if count < _SMALLEST or not values.is_contiguous():
        return None
    return next(
        (size for size in (*range(256, 31, -1), *range(257, 2049)) if not count % size), None
    )


def is_8bit(moment: object) -> bool:
    return type(moment).__name__ == "OptimState8bit"


def in_8_bits(like: Tensor, values: Tensor | None, *, signed: bool) -> Tensor:
    """Return ``values``, or else zeros, in 8 bits and in the shape of ``like``."""
    from torchao.optim.subclass_8bit import OptimState8bit

    moment: Tensor = OptimState8bit.zeros(like.shape, signed, block_size(like), like.device)
    return moment if values is None else moment.copy_(values.to(like.device).float().contiguous())


def adam_step(
    states: Mapping[Tensor, dict[str, Tensor]],
    options: Mapping[str, Any],
    *,
    decoupled: bool,
    stochastic: bool,
) -> None:
    """Update these tensors from their ``grad``. Each moment stays in the form that it has."""
    from torchao.optim import Adam8bit, AdamW8bit

    kind = AdamW8bit if decoupled else Adam8bit
    adam = kind(list(states), **options, bf16_stochastic_round=stochastic)
    adam.state.update(states)
    # torchao compiles its step. On a CPU that needs a C++ compiler, and seconds for each shape.
    is_cpu = all(tensor.device.type == "cpu" for tensor in states)
    with torch.compiler.set_stance("force_eager") if is_cpu else contextlib.nullcontext():
        inspect.unwrap(kind.step)(adam)  # Unwrapped, so that global hooks see one step, not two.


@contextlib.contextmanager
def same_noise_on_every_rank(tensors: Sequence[Tensor], step: int) -> Iterator[None]:
    """Replicas that rounded differently would drift apart. The script's own stream is kept."""
    devices = {tensor.device for tensor in tensors}
    generators = [torch.default_generator] + [
        getattr(torch, device.type).default_generators[device.index]
        for device in devices
        if hasattr(getattr(torch, device.type, None), "default_generators")
    ]
    before = [generator.get_state() for generator in generators]
    try:
        for index, generator in enumerate(generators):
            generator.manual_seed(_SEED + step * len(generators) + index)
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)
