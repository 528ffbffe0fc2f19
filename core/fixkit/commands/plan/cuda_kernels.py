"""Makes fake CPU tensors allocate what CUDA's kernels would, where the two differ by much."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor

from fixkit.fixes.loss.chunked.linear import matmul_dtype

Function = Callable[..., Any]


@contextlib.contextmanager
def cuda_kernels() -> Iterator[None]:
    """Replace a few functions, for fake tensors only.

    A torch function mode would be tidier, but it is off while a checkpointed block is recomputed.
    """
    replacements: list[tuple[object, str, Function]] = [
        (F, "scaled_dot_product_attention", _attention),
        (F, "dropout", _dropout),
        (F, "layer_norm", _layer_norm),
        (F, "softmax", _in_fp32),
        (F, "log_softmax", _in_fp32),
        (torch, "pow", _power),
    ]
    with contextlib.ExitStack() as stack:
        for namespace, name, replacement in replacements:
            stack.enter_context(
                mock.patch.object(namespace, name, _if_fake(getattr(namespace, name), replacement))
            )
        yield


def _if_fake(original: Function, replacement: Function) -> Function:
    def either(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()), None)
        if isinstance(first, FakeTensor):
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return either


class _EfficientAttention(torch.autograd.Function):
    """Saves its inputs, its output and a log-sum-exp, but no ``[length, length]`` scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        *batch, heads, length, _ = query.shape
        output = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-3, -2)
        log_sum_exp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, *_ = ctx.saved_tensors
        total = torch.empty_like(query, dtype=torch.float32)
        grads = torch.empty_like(total, dtype=query.dtype), *map(torch.empty_like, (key, value))
        learns = ctx.needs_input_grad[3]
        return *grads, bias.new_empty(*query.shape[:-1], key.shape[-2]) if learns else None


def _attention(
    _: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    dtype = matmul_dtype(query)
    inputs = (None if part is None else part.to(dtype) for part in (query, key, value, attn_mask))
    return _EfficientAttention.apply(*inputs)  # type: ignore[no-untyped-call]


def _dropout(
    _: Function, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """CUDA keeps a mask of bytes, and the CPU one of floats."""
    return torch.native_dropout(input, p, True)[0] if training and p > 0 else input


def _layer_norm(original: Function, *args: Any, **kwargs: Any) -> Any:
    return original(
        *map(_autocast_to_fp32, args),
        **{key: _autocast_to_fp32(item) for key, item in kwargs.items()},
    )


def _in_fp32(original: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _autocasting() and len(args) < 3 and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    return original(input, *args, **kwargs)


def _power(original: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(_autocast_to_fp32(input), *args, **kwargs)


def _autocast_to_fp32(value: Any) -> Any:
    """CUDA's autocast runs these functions in fp32. The CPU's leaves them alone."""
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.float() if is_float and _autocasting() else value


def _autocasting() -> bool:
    return matmul_dtype(torch.empty(0, dtype=torch.float32, device="cpu")) != torch.float32
