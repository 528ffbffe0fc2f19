"""A module hook that belongs to one model, and so does nothing in a copy of it."""

from collections.abc import Callable
from typing import Any

import torch

from fixkit.common.hooks import TransientHook
from fixkit.common.host_sync import is_capturing


class OwnHook(TransientHook):
    """Calls ``function``, outside any compiled graph, and not while a CUDA graph is captured."""

    fix = "tokenizer"

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._function)(*args)
        elif not is_capturing():
            self._function(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        make, arguments = self.__reduce__()
        return make(*arguments)
