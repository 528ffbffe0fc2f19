"""Numbers from lists and numpy arrays as tensors. Nothing else here needs numpy."""

import sys
from typing import Any

import torch

numpy: Any = sys.modules.get("numpy")
"""The module, which torch imports if it is installed. Without it, no sample holds an array."""

NDARRAY: tuple[type[Any], ...] = () if numpy is None else (numpy.ndarray,)
NUMPY_NUMBERS: tuple[type[Any], ...] = () if numpy is None else (numpy.number, numpy.bool_)


def is_ndarray(value: object) -> bool:
    """Whether ``value`` is a numpy array of any kind."""
    return isinstance(value, NDARRAY)


def to_tensor(value: Any) -> torch.Tensor | None:
    """Return a copy of rectangular numbers, or None for anything else. Floats keep all digits.

    Raises:
        OverflowError: If an unsigned integer is too large for torch.
    """
    try:
        if numpy is None:
            if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
                return torch.stack(list(value))
            tensor = torch.tensor(value)
            return (
                torch.tensor(value, dtype=torch.float64) if tensor.is_floating_point() else tensor
            )
        array = numpy.array(value, order="C")  # Several times as fast as torch on lists.
        if array.dtype.kind == "u" and array.itemsize > 1:
            if array.size and int(array.max()) >= 2**63:
                raise OverflowError
            array = array.astype("int64")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError, RuntimeError):
        return None


def as_tensor(value: Any, *, wide: bool = True) -> torch.Tensor | None:
    """Return real numbers as a tensor on the CPU, to read. None if ``value`` is something else.

    ``wide`` makes integers 64 bits, so that they compare rightly with any id and with -100.
    """
    try:
        tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else to_tensor(value)
    except (OverflowError, RuntimeError):
        return None
    if tensor is None or tensor.is_complex() or tensor.is_nested or tensor.is_sparse:
        return None
    return tensor.long() if wide and is_integer(tensor) else tensor


def is_integer(tensor: torch.Tensor | None) -> bool:
    """Whether there is a tensor, and it holds integers."""
    if tensor is None:
        return False
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors have equal shapes and values, whatever their dtypes."""
    return one.shape == other.shape and bool((one == other).all())


def from_first(flags: torch.Tensor) -> torch.Tensor:
    """Return flags, ``[..., S]``, that are true from the first true one on."""
    return flags.cumsum(-1) > 0


def until_last(flags: torch.Tensor) -> torch.Tensor:
    """Return flags, ``[..., S]``, that are true up to the last true one."""
    return from_first(flags.flip(-1)).flip(-1)
