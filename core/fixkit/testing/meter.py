"""Shows whether a run made its full logits, without timing it or reading the process's memory."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """Notes how many elements the largest storage has that an operation returns."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.largest = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for part in tree_leaves(result):
            if type(part) is torch.Tensor and not part.is_meta:
                size = part.untyped_storage().nbytes() // part.element_size()
                self.largest = max(self.largest, size)
        return result
