"""Computes the real values of a placeholder."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.deferred.nodes import Node
from fixkit.fixes.loss.deferred.placeholder import Placeholder
from fixkit.fixes.loss.deferred.program import ProgramStep, resolve
from fixkit.fixes.loss.job import Job


def shared_values(tensor: Placeholder, operation: str) -> Tensor:
    """Return the values as a view of the storage, which is real from now on."""
    cell = tensor.cell
    if cell.value is None:
        assert cell.node is not None
        if cell.count > cell.chunk:
            cell.witness.materialized(operation)
        with torch.inference_mode(False):  # The values outlive the mode that asks for them.
            cell.value = _compute(cell.node, cell.count, cell.chunk).view(-1)
        cell.node, cell.former = None, weakref.ref(cell.node)
    return cell.value.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def values_to_read(tensor: Placeholder, operation: str) -> Tensor:
    """Return the values for an operation that neither writes to them nor returns a view."""
    if tensor.cell.node is not None and tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not is_small(tensor):
        return shared_values(tensor, operation)
    axis = tensor.vocabulary_axis()
    assert axis is not None
    with torch.no_grad():
        node = tensor.matrix(axis)
    assert node is not None
    shape = [*tensor.shape[:axis], *tensor.shape[axis + 1 :], tensor.shape[axis]]
    rows = _compute(node, tensor.numel() // shape[-1], tensor.cell.chunk)
    return rows.view(shape).movedim(-1, axis)


def is_small(tensor: Placeholder) -> bool:
    """Whether ``tensor`` shows at most a chunk of its storage and needs no gradient.

    Its gradient would be as large as the storage.
    """
    if tensor.cell.node is None or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    axis = tensor.vocabulary_axis()
    return axis is not None and tensor.numel() <= tensor.cell.chunk * tensor.cell.width


def real(tensor: Placeholder, operation: str) -> Tensor:
    """Return an ordinary tensor in place of ``tensor``, to read, with the same way back."""
    result: Tensor = _Real.apply(tensor, operation)  # type: ignore[no-untyped-call]
    return result


class _Real(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Placeholder, operation: str) -> Tensor:
        return shared_values(tensor, operation).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _compute(node: Node, count: int, chunk: int) -> Tensor:
    step = ProgramStep(resolve(node), lambda values, ids: (values,))
    return Job(step.heads, step, count, chunk).run()[0][0]
