"""A tensor with a shape, strides and a place in autograd, whose storage is an expression.

The storage is a ``[num_tokens, width]`` matrix, and is computed only when it is materialized.
"""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fixkit.fixes.loss.deferred.deepspeed import lets_none_through
from fixkit.fixes.loss.deferred.expression import Call, Node, SelectTokens, detached
from fixkit.fixes.loss.deferred.storage import LazyStorage
from fixkit.fixes.loss.torch_utils import version_of

PlaceholderT = TypeVar("PlaceholderT", bound="Placeholder")

NO_DATA = (
    "These logits were deferred by fixkit and have no memory, which code that bypasses torch's "
    "dispatcher has asked for. Give it `logits.as_subclass(torch.Tensor)`, or set `loss: false`."
)


class Placeholder(Tensor):
    """A view of a ``LazyStorage``. Its strides say which tokens and vocabulary entries it shows.

    Attributes:
        grad_is_recorded: Whether the expression has every operation that autograd would
            backpropagate through.
        cloned_from: If this is a clone, made under ``no_grad``, of a tensor that requires a
            gradient, that tensor's expression. DDP makes such clones of a model's outputs.
        was_recorded: If this is a ``detach`` of a tensor that requires a gradient, whether that
            gradient is recorded. ZeRO-3 detaches every module's outputs, and reattaches them.
        has_data: Whether it has been given the memory of its materialized storage.
    """

    lazy_storage: LazyStorage
    grad_is_recorded: bool
    cloned_from: Node | None
    was_recorded: bool
    has_data: bool

    @classmethod
    def make(
        cls: type[PlaceholderT],
        storage: LazyStorage,
        like: Tensor,
        *,
        grad_is_recorded: bool,
    ) -> PlaceholderT:
        """Return a placeholder with the geometry and dtype of the meta tensor ``like``."""
        made: PlaceholderT = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=storage.device,
        )
        made.lazy_storage = storage
        made.grad_is_recorded = grad_is_recorded
        made.cloned_from = None
        made.was_recorded = made.has_data = False
        # C++ that reads the address directly would otherwise follow a null pointer.
        torch._C._set_storage_access_error_msg(made, NO_DATA)
        if storage.value is not None:
            made.take_data(storage.value)
        return made

    def take_data(self, value: Tensor) -> None:
        """Point at the materialized storage ``value``, so that C++ can read this tensor too."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            with torch.inference_mode(self.is_inference()):
                data = value.new_empty(0).set_(
                    value.untyped_storage(), self.storage_offset(), self.shape, self.stride()
                )
                if not (data.is_cpu or torch._has_compatible_shallow_copy_type(self, data)):
                    data = Tensor._make_subclass(type(self), data)  # For an out-of-tree backend.
            if not torch._has_compatible_shallow_copy_type(self, data):
                return  # As on an out-of-tree backend. Torch's operations still find the values.
            self.data = data
        self.has_data = True

    def as_meta(self) -> Tensor:
        """Return a meta tensor with this one's geometry."""
        storage = self.lazy_storage
        flat = torch.empty(storage.num_tokens * storage.width, dtype=self.dtype, device="meta")
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def vocabulary_axis(self) -> int | None:
        """Return the axis along the vocabulary, if the other axes step from token to token."""
        width = self.lazy_storage.width
        across = [d for d in range(self.dim()) if self.shape[d] > 1 and self.stride(d) % width]
        if len(across) != 1 or self.stride(across[0]) != 1 or self.numel() == 0:
            return None
        fits = self.storage_offset() % width + self.shape[across[0]] <= width
        return across[0] if fits else None

    def token_positions(self, axis: int) -> Tensor:
        """Return each token's position in the storage, with ``axis`` reduced to size one."""
        width = self.lazy_storage.width
        shape = [1 if d == axis else size for d, size in enumerate(self.shape)]
        strides = [stride // width for stride in self.stride()]
        positions = torch.arange(self.lazy_storage.num_tokens, device=self.lazy_storage.head_device)
        return positions.as_strided(shape, strides, self.storage_offset() // width)

    def covers_storage(self) -> bool:
        """Whether this tensor is the whole storage, in order, with the vocabulary last."""
        storage = self.lazy_storage
        whole = self.numel() == storage.num_tokens * storage.width and self.is_contiguous()
        return whole and self.shape[-1] == storage.width

    def expression(self) -> Node | None:
        """Return the storage's expression as this tensor sees it, in the current grad mode.

        None if it is materialized, or if the gradient passes through code that was not recorded,
        such as a custom ``autograd.Function``.
        """
        node = self.lazy_storage.node
        if node is None:
            return None
        if not (self.requires_grad and torch.is_grad_enabled()):
            return detached(node)
        if self.is_leaf or version_of(self) != self.lazy_storage.writes:
            return None
        if isinstance(self.grad_fn, BackwardCFunction):
            # DDP copies a model's outputs in a function that leaves their gradients as they are.
            is_ddp_sink = type(self.grad_fn).__name__ == "_DDPSinkBackward"
            if is_ddp_sink and self.cloned_from is not None and not self.lazy_storage.writes:
                self.lazy_storage.node = self.cloned_from
                self.grad_is_recorded, self.cloned_from = True, None
            elif self.was_recorded and lets_none_through(self.grad_fn):
                self.grad_is_recorded = True
            elif not (is_ddp_sink or hasattr(self.grad_fn, "is_deferred_head")):
                return None
        return self.lazy_storage.node if self.grad_is_recorded else None

    def matrix(self, axis: int, positions: Tensor | None = None) -> Node | None:
        """Return the expression of this view as a matrix: of its tokens, or of ``positions``."""
        node = self.expression()
        if node is None:
            return None
        if positions is not None or not self.covers_storage():
            selected = self.token_positions(axis) if positions is None else positions
            node = SelectTokens(node, selected.reshape(-1))
        start, width = self.storage_offset() % self.lazy_storage.width, self.shape[axis]
        if width != self.lazy_storage.width:
            node = Call(
                torch.ops.aten.slice.Tensor, [node, 1, start, start + width], requires_grad=True
            )
        return node


def materialize_storage(tensor: Placeholder, operation: str) -> Tensor:
    """Compute and keep the whole storage, and return the view of it that ``tensor`` is."""
    value = tensor.lazy_storage.materialize(operation)
    if not tensor.has_data:
        tensor.take_data(value)
    return value.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def values_to_read(tensor: Placeholder, operation: str) -> Tensor:
    """Return the values for an operation that neither writes to them nor returns a view."""
    if tensor.lazy_storage.node is not None and tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not is_small(tensor):
        return materialize_storage(tensor, operation)
    axis = tensor.vocabulary_axis()
    assert axis is not None
    with torch.no_grad():
        node = tensor.matrix(axis)
    assert node is not None
    shape = [*tensor.shape[:axis], *tensor.shape[axis + 1 :], tensor.shape[axis]]
    values = tensor.lazy_storage.compute(node, tensor.numel() // shape[-1], shape[-1])
    return values.view(shape).movedim(-1, axis)


def is_small(tensor: Placeholder) -> bool:
    """Whether ``tensor`` shows at most a chunk of its storage and needs no gradient.

    Its gradient would be as large as the storage.
    """
    storage = tensor.lazy_storage
    if storage.node is None or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    axis = tensor.vocabulary_axis()
    return axis is not None and tensor.numel() <= storage.chunk_size * storage.width


def materialize(tensor: Placeholder, operation: str) -> Tensor:
    """Return an ordinary tensor to read in place of ``tensor``. Its gradient flows back to it."""
    tensor.lazy_storage.read_blocks()
    result: Tensor = _Materialize.apply(tensor, operation)  # type: ignore[no-untyped-call]
    return result


class _Materialize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Placeholder, operation: str) -> Tensor:
        return materialize_storage(tensor, operation).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
