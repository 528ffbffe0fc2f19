"""The matmuls of a head. Their factors may be in half precision; their sums are in fp32."""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.positions import spans
from fixkit.fixes.loss.chunked.sizes import block_slice_rows

_TILE = 512  # Three fp32 tiles of this side take 3 MiB.
_THINNEST = 64  # Thinner factors do not repay their copies.
_X86_INSTRUCTIONS = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}


def write_product(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``out[:] = left @ right + bias``, rounded once, to the dtype of ``left``."""
    if _is_faster_in_fp32(left, right):
        *outer, inner = _tiles(left, right)
        for rows, columns in itertools.product(*outer):
            tile = left.new_zeros(out[rows, columns].shape, dtype=torch.float32)
            for terms in inner:
                tile.addmm_(left[rows, terms].float(), right[terms, columns].float())
            if bias is not None:
                tile += bias[columns]
            out[rows, columns] = tile if out.dtype == left.dtype else tile.to(left.dtype)
    elif out.dtype != left.dtype:
        out.copy_(write_product(left.new_empty(out.shape), left, right, bias))
    elif bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)
    return out


def product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``."""
    return write_product(left.new_empty(len(left), right.shape[1]), left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor, *, widen: bool = True) -> None:
    """``total += left @ right``, where ``total`` may be wider than the factors.

    No half-precision sum runs across chunks, so the error does not grow with their number.

    Args:
        widen: Whether a CPU multiplies in the dtype of ``total`` even where that is slower. It
            spares the product a rounding.
    """
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _has_widening_matmul(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif _is_faster_in_fp32(left, right):
        for rows, columns, terms in itertools.product(*_tiles(left, right)):
            total[rows, columns].addmm_(left[rows, terms].float(), right[terms, columns].float())
    else:
        dtype = total.dtype if widen and total.is_cpu else left.dtype
        right = right.to(dtype)
        size = block_slice_rows(max(right.shape) if widen else right.shape[1], total.device)
        for part, factor in zip(total.split(size), left.split(size), strict=True):
            part += factor.to(dtype) @ right


def _tiles(left: Tensor, right: Tensor) -> list[list[slice]]:
    """Cut a product's rows, columns and terms. Thin factors get small tiles, to save memory."""
    sizes = len(left), right.shape[1], len(right)
    side = min(_TILE, 3 * min(sizes) // 2)
    return [[slice(*ends) for ends in spans(0, size, side)] for size in sizes]


def _is_faster_in_fp32(left: Tensor, right: Tensor) -> bool:
    return left.is_cpu and min(len(left), *right.shape) >= _THINNEST and _cpu_emulates(left.dtype)


@functools.cache
def _cpu_emulates(dtype: torch.dtype) -> bool:
    """Whether torch says that this CPU has no instructions for a half-precision ``dtype``."""
    capabilities: dict[str | None, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return capabilities.get(_X86_INSTRUCTIONS.get(dtype)) is False


@functools.cache
def _has_widening_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Try the matmul with an fp32 result that newer releases of torch have on some devices."""
    factor = torch.ones(16, 16, dtype=dtype, device=device)
    total = torch.full((16, 16), 2.0**-12, dtype=torch.float32, device=device)
    try:
        torch.addmm(total, factor.T, factor, out_dtype=total.dtype, out=total)
    except (TypeError, RuntimeError):
        return False
    return bool((total == 16 + 2.0**-12).all())
